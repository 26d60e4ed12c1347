"""Ends a dispatch that runs no turn: it leaves its session's queue, is put back, or gets its stored result."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from aw_bridge.protocol.outcomes import Abandon, Reply
from aw_ledger.errors import LeaseLost, LedgerUnavailable
from aw_ledger.records import Stored, Ticket
from aw_serve.dispatch.replay import replay
from aw_serve.dispatch.rules import settle
from aw_serve.dispatch.rules.responses import response_of
from aw_serve.dispatch.rules.settle import STILL_AT_WORK, Settled
from aw_serve.dispatch.rules.verdicts import (
    LeftAside,
    NothingDue,
    OutOfTime,
    Overdue,
    PassOn,
    PutBack,
    Refuse,
    RepeatPark,
    Verdict,
)
from aw_serve.dispatch.rules.writes import MAYBE
from aw_serve.dispatch.work import Attempt, now
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.store import SessionStore
from aw_serve.sharing.fleet import Fleet
from aw_serve.sharing.place import Place
from aw_serve.telemetry.report import Report

_OVERDUE_SECONDS = 1
"""An overdue request comes back after its deadline, so that the shared subject gets no second response."""


class Settler:
    def __init__(self, store: SessionStore, fleet: Fleet) -> None:
        self._store, self._ledger, self._retry, self._fleet = store, store.ledger, store.retry, fleet

    async def settle(self, attempt: Attempt, place: Place, ticket: Ticket, verdict: Verdict) -> Settled:
        """For a dispatch that doesn't hold the lease."""
        dispatch = attempt.dispatch
        match verdict:
            case Stored():
                return await replay(self._store, dispatch, verdict)
            case Abandon():
                return Settled(verdict, Report("abandoned"))
            case LeftAside():
                return Settled(Abandon(), Report("set_aside"))
            case NothingDue():
                return Settled(Reply(b"", to_results=False), Report("timer"))
            case PassOn():
                return await self.pass_on(attempt, verdict)
            case OutOfTime():
                return await self._out_of_time(attempt, place, ticket, verdict)
            case Overdue():
                if not dispatch.expired:
                    attempt.work.answer_early(STILL_AT_WORK)
                return settle.put_back(dispatch, _OVERDUE_SECONDS)
            case PutBack(delay):
                settled = settle.put_back(dispatch, delay, writes=attempt.unconfirmed_writes)
                self.leave_later(attempt, place, ticket, settled)
                return settled
            case RepeatPark(parked, requested):
                return await self._leave(ticket, settle.repeated_park(parked, requested), plain=False)
            case Refuse():
                settled = settle.refusal(verdict, attempt.writes)
                return await self._leave(ticket, settled) if verdict.remembered else settled

    async def release_and_settle(
        self, attempt: Attempt, place: Place, lease: Lease, verdict: Refuse | RepeatPark | NothingDue | PassOn
    ) -> Settled:
        ticket = lease.ticket
        if isinstance(verdict, PassOn):
            return await self.pass_on(attempt, verdict, ticket)
        if isinstance(verdict, NothingDue) and (state := verdict.tell):
            owe = partial(
                self._ledger.notices.owe_response, ticket.session, state.start.run_id, response_of(state)[1]
            )
            await self._retry.call(partial(owe, token=ticket.token))
        release = partial(self._ledger.release, ticket, **settle.release_for(verdict)._asdict())
        late_body = STILL_AT_WORK
        if isinstance(verdict, Refuse) and verdict.transient:
            late_body = settle.refusal(verdict, attempt.writes).reply.body
        with attempt.answering_at(attempt.dispatch.cutoff, lambda: late_body):
            await self._retry.call(release, on_error=place.vacate)
        return await self.settle(attempt, place, ticket, verdict)

    async def pass_on(self, attempt: Attempt, verdict: PassOn, holder: Ticket | None = None) -> Settled:
        """Leave the session as it is, and the message to another replica. `holder` has the lease, if anyone has."""
        dispatch = attempt.dispatch
        passed_for = await self._retry.call(
            partial(self._ledger.pass_on, dispatch.session, dispatch.position)
        )
        passed = settle.pass_on(
            dispatch, replace(verdict, writes=verdict.writes | attempt.writes), passed_for, now()
        )
        if holder:
            await self._retry.call(partial(self._ledger.release, holder, keep_place=passed.keep_place))
        if passed.early_answer:
            attempt.work.answer_early(passed.early_answer)
        return passed.settled

    def leave_later(self, attempt: Attempt, place: Place, ticket: Ticket, settled: Settled) -> None:
        """For a dispatch that is answered without the ledger. Its session would otherwise wait for it as an orphan."""

        async def leave() -> None:
            with suppress(LeaseLost):
                await self._ledger.release(ticket, keep_place=True)
            await self._ledger.leave(ticket, settle.result_for(ticket, settled.reply.body))
            if attempt.dispatch.source.sets_aside:
                await self._fleet.list_next(attempt.dispatch.request.tenant, ticket.session)

        if isinstance(settled.outcome, Reply) and (
            place.spot.stage == "queued" or attempt.unconfirmed_writes
        ):
            self._retry.in_background(leave)

    async def _leave(self, ticket: Ticket, settled: Settled, *, plain: bool = True) -> Settled:
        result = replace(settle.result_for(ticket, settled.reply.body), plain=plain, origin=settled.origin)
        await self._retry.call(partial(self._ledger.leave, ticket, result))
        return settled

    async def _out_of_time(
        self, attempt: Attempt, place: Place, ticket: Ticket, verdict: OutOfTime
    ) -> Settled:
        """The ledger lets a dispatch leave only if no copy of it is at work, or has been."""
        dispatch = attempt.dispatch
        untouched = settle.out_of_time(dispatch, attempt.writes | verdict.writes)
        leave = partial(self._ledger.leave, ticket, settle.result_for(ticket, untouched.reply.body))
        try:
            async with asyncio.timeout(dispatch.time_to_answer(now())):
                return untouched if await self._retry.call(leave) else settle.out_of_time(dispatch, MAYBE)
        except (TimeoutError, LedgerUnavailable):
            self.leave_later(attempt, place, ticket, untouched)
            return settle.out_of_time(dispatch, attempt.unconfirmed_writes | verdict.writes)
