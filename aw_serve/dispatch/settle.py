"""Ends a dispatch. It has the run committed, or leaves the session's queue, and builds the reply."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import structlog

from aw_bridge.protocol import responses
from aw_bridge.protocol.letters import Letter
from aw_bridge.worker.delivery import Abandon, Outcome, Redeliver, Reply
from aw_ledger.errors import LeaseLost, LedgerDamaged, LedgerUnavailable
from aw_ledger.records import MAX_PASSED_SECONDS, Result, Route, Sequel, Stored, Ticket
from aw_runtime.core.state import Ending, State
from aw_runtime.core.stops import cancelled, timed_out
from aw_serve.dispatch.commit import Committer, outcome_for, result_for
from aw_serve.dispatch.decide import Discard
from aw_serve.dispatch.execute import Execution
from aw_serve.dispatch.identity import Dispatch
from aw_serve.dispatch.replay import replay
from aw_serve.dispatch.requesters import first_sequel, headers_after_park, waits
from aw_serve.dispatch.responses import response_of
from aw_serve.dispatch.scheduler import Place
from aw_serve.dispatch.verdicts import (
    EXPIRED,
    FORGOTTEN,
    REQUESTER_LEFT,
    UNAVAILABLE,
    UNFINISHED,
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
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.queries import forgotten_at
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.timers import MAX_AGAIN_SECONDS, is_overdue
from aw_serve.telemetry.report import Report

log = structlog.get_logger()
Settled = tuple[Outcome, Report]
Answered = tuple[Reply, Report]
TOMBSTONE = responses.failure("cancelled", FORGOTTEN)
PASS_ON_SECONDS = 1
OVERDUE_SECONDS = 1
"""By then it is past its deadline, so the shared subject gets no second response."""
_TIMEOUT = "The request's turn didn't come in time."
_OVERLOADED = Refuse("overloaded", "The service is busy. Please try again.", retryable=True)


def refusal(refuse: Refuse) -> Answered:
    """For a dispatch that has nothing in the ledger."""
    body = responses.failure(refuse.code, refuse.message, retryable=refuse.retryable)
    run_id = refuse.letter.run_id if refuse.letter else ""
    return Reply(body, letter=refuse.letter), Report(refuse.code, run_id=run_id, detail=refuse.detail)


def success(output: dict[str, Any]) -> Answered:
    return Reply(responses.success(output)), Report("ok")


def put_back(dispatch: Dispatch, delay: float = 0, otherwise: Refuse = _OVERLOADED) -> Settled:
    """In core mode the request wouldn't come again, so it is refused."""
    if dispatch.delivery.redeliverable:
        return Redeliver(delay), Report("put_back")
    return refusal(otherwise)


def cautious(place: Place, refuse: Refuse) -> Refuse:
    """For a refusal that is made without the ledger's word on what its request has done."""
    return refuse.after_a_write() if place.may_have_run else refuse


class Settler:
    """`after_leaving` is told the tenant and session of a place that was given up in the background."""

    def __init__(
        self,
        store: SessionStore,
        committer: Committer,
        after_leaving: Callable[[str, str], Awaitable[None]],
        clock: Callable[[], float],
    ) -> None:
        self._store, self._ledger, self._retry = store, store.ledger, store.retry
        self._committer, self._after_leaving, self._clock = committer, after_leaving, clock
        self._loop = asyncio.get_running_loop()

    async def settle_turn(self, execution: Execution, journal: RunJournal) -> Settled:
        state, lease = execution.turn.state, journal.lease
        if lease.lost:
            raise LeaseLost
        if not state.at_rest:
            await journal.flush(state)
            await self._release(lease.ticket)
            return Redeliver(execution.delay), Report.of("put_back", state)
        dispatch, ticket, position = execution.dispatch, lease.ticket, journal.run.position
        if state.park and lease.run.cancel and await forgotten_at(self._ledger, ticket.session, position):
            execution.turn.stop(cancelled())  # No park outlasts a forget.
        if state.park and is_overdue(state, time.time()):
            execution.turn.stop(timed_out(REQUESTER_LEFT))  # Its time ran out after it had parked.
        code, body = response_of(state, ran_before=execution.lost)
        reply, sequel = Reply(body, letter=execution.letter), None
        if journal.parked_before:
            reply.headers = headers_after_park(dispatch, state.start)
        elif waits(state.start):
            sequel = first_sequel(dispatch, state, self._clock())
            reply.silent = sequel.hold == "held"
        if dispatch.delivery.timer:
            # Its outcome is the earlier request's, so that a forget sent since erases it.
            ticket = replace(ticket, position=position)
        settled: Answered = reply, Report.of(code, state)
        result = outcome_for(ticket, body, state)
        if dispatch.delivery.again and not state.completed:
            # A master that has been replaced doesn't know what the other delivery has done since.
            result = replace(result, plain=False)
        settled = await self._conclude(dispatch, journal, state, result, settled, sequel)
        settled[0].silent |= lease.ticket.taken_over
        if execution.live and not settled[0].silent:
            execution.live.close(state)
        return settled

    def answer_if_overdue(self, execution: Execution) -> asyncio.TimerHandle:
        """Unless cancelled first. At its deadline a turn may still be in a write, or in code that is slow to stop."""
        dispatch = execution.dispatch
        when = math.inf if dispatch.expired else (dispatch.cutoff + dispatch.delivery.deadline) / 2
        return self._loop.call_at(when, partial(self._answer_overdue, execution))

    def answer_at_cutoff(self, dispatch: Dispatch, late: Refuse) -> asyncio.TimerHandle:
        """Unless cancelled first. The work goes on, with the message still held."""
        answer = partial(dispatch.delivery.answer_early, refusal(late)[0].body)
        return self._loop.call_at(math.inf if dispatch.expired else dispatch.cutoff, answer)

    def _answer_overdue(self, execution: Execution) -> None:
        ending = Ending("timeout", message=UNFINISHED)
        execution.dispatch.delivery.answer_early(response_of(replace(execution.turn.state, ending=ending))[1])

    def settle_unrecorded(self, place: Place, execution: Execution) -> Settled:
        state = execution.turn.state
        if not state.at_rest:
            return Redeliver(), Report.of("put_back", state)
        if execution.live:
            execution.live.close(state)
        code, body = response_of(state, ran_before=place.may_have_run)
        self.leave_later(place, body)
        self._store.usage.add_turn(state)
        return Reply(body), Report.of(code, state)

    async def settle_verdict(self, place: Place, verdict: Verdict, *, leased: bool = False) -> Settled:
        dispatch, ticket = place.dispatch, place.ticket
        if isinstance(verdict, PassOn):
            return await self.pass_on(dispatch, verdict, ticket if leased else None)
        if isinstance(verdict, NothingDue) and (state := verdict.tell):
            tell = partial(self._ledger.tell, ticket.session, state.start.run_id, response_of(state)[1])
            await self._retry.call(partial(tell, token=ticket.token))
        if leased:
            leaves = isinstance(verdict, NothingDue) or (
                isinstance(verdict, Refuse) and not verdict.remembered
            )
            if leaves or isinstance(verdict, RepeatPark):
                await self._let_go(place, verdict, keep_place=not leaves)
            else:
                await self._release(ticket)
        match verdict:
            case Stored():
                return await replay(self._store, dispatch, verdict)
            case Abandon():
                return verdict, Report("abandoned")
            case NothingDue():
                return Reply(b""), Report("timer")
            case LeftAside():
                return Abandon(), Report("set_aside")
            case Overdue():
                if not dispatch.expired:
                    dispatch.delivery.answer_early(responses.failure("timeout", UNFINISHED))
                return put_back(dispatch, OVERDUE_SECONDS, cautious(place, _OVERLOADED))
            case OutOfTime():
                return await self._out_of_time(place, verdict)
            case PutBack():
                outcome, report = put_back(dispatch, verdict.delay, cautious(place, _OVERLOADED))
                if isinstance(outcome, Reply):
                    self.leave_later(place, outcome.body)
                return outcome, report
            case RepeatPark(state):
                code, body = response_of(state)
                reply, report = Reply(body), Report(code, run_id=state.start.run_id)
            case Refuse():
                lost = place.lost_deliveries or place.writes  # The ledger may not know what those did.
                reply, report = refusal(verdict.after_a_write() if lost else verdict)
                if not verdict.remembered:
                    return reply, report
        result = replace(result_for(ticket, reply.body), plain=not isinstance(verdict, RepeatPark))
        await self._retry.call(partial(self._ledger.leave, ticket, result))
        return reply, report

    async def settle_operation(self, dispatch: Dispatch, ticket: Ticket, output: dict[str, Any]) -> Settled:
        """If another copy has stored its answer meanwhile, that is this one's too."""
        reply, report = success(output)
        result = result_for(ticket, reply.body, final=True, effects=True)
        if not await self._retry.call(partial(self._ledger.leave, ticket, result)) and (
            stored := await self._retry.call(partial(self._ledger.result, ticket.session, ticket.dispatch))
        ):
            return await replay(self._store, dispatch, stored)
        return reply, report

    async def pass_on(self, dispatch: Dispatch, verdict: PassOn, holder: Ticket | None = None) -> Settled:
        """Leave the session as it is, and the message to another replica. `holder` has the lease, if anyone has."""
        delivery, letter = dispatch.delivery, verdict.letter
        passed = await self._retry.call(partial(self._ledger.pass_on, dispatch.ticket("")))
        again = delivery.redeliverable and passed < MAX_PASSED_SECONDS
        if holder:
            await self._release(holder, keep_place=again and not delivery.timer)
        report = Report("put_back", run_id=letter.run_id, detail=letter.detail)
        if delivery.timer:  # It goes on trying, ever more seldom, and says so once.
            just_overdue = 0 <= passed - MAX_PASSED_SECONDS < MAX_AGAIN_SECONDS
            return Redeliver(letter=letter if just_overdue else None), report
        if not again:
            retryable, kept = not letter.wrote, letter if delivery.in_stream else None
            return refusal(Refuse("invoke_failed", UNAVAILABLE, retryable, letter=kept, detail=letter.detail))
        left = dispatch.cutoff - self._clock()
        delay = PASS_ON_SECONDS if dispatch.expired else min(PASS_ON_SECONDS, left / 4)
        if not dispatch.expired and left < 0.3:
            delivery.answer_early(responses.failure("timeout", _TIMEOUT, retryable=not letter.wrote))
            delay = 0.5
        return Redeliver(delay), report

    async def discard(self, place: Place, decision: Discard, journal: RunJournal) -> Settled:
        run, wrote = journal.run, journal.run.progress > 0
        if run.dispatch != place.ticket.dispatch:
            await self._committer.close_run(journal, None, cancelled())
            return await self.settle_verdict(place, decision.refusal)
        reply, report = refusal(decision.refusal)
        result = result_for(place.ticket, reply.body, final=wrote, effects=wrote)
        return await self._conclude(place.dispatch, journal, None, result, (reply, report))

    def leave_later(self, place: Place, body: bytes) -> None:
        """Once the ledger is back, give up the place and the lease, lest the session wait for an orphan."""
        ticket = replace(place.ticket)

        async def leave() -> None:
            with suppress(LeaseLost):
                await self._ledger.release(ticket, True)
            await self._ledger.leave(ticket, result_for(ticket, body))
            if place.dispatch.delivery.in_stream:
                await self._after_leaving(place.dispatch.request.tenant, ticket.session)

        if place.known or place.may_have_run:
            self._retry.in_background(leave)

    async def _out_of_time(self, place: Place, verdict: OutOfTime) -> Settled:
        """It is retryable only if no copy of the dispatch is at work, or has been."""
        dispatch, ticket = place.dispatch, place.ticket
        retryable = not verdict.maybe_ran and not place.writes
        body = responses.failure("timeout", _TIMEOUT, retryable=retryable)
        try:
            async with asyncio.timeout(dispatch.time_to_answer(self._clock())):
                untouched = await self._retry.call(
                    partial(self._ledger.leave, ticket, result_for(ticket, body))
                )
        except (TimeoutError, LedgerUnavailable):
            untouched = not place.may_have_run
            self.leave_later(place, body)
        retryable &= untouched
        letter = Letter("expired", EXPIRED, wrote=not retryable) if dispatch.expired else None
        return refusal(Refuse("timeout", _TIMEOUT, retryable, letter=letter))

    async def _conclude(
        self,
        dispatch: Dispatch,
        journal: RunJournal,
        state: State | None,
        result: Result,
        settled: Answered,
        sequel: Sequel | None = None,
    ) -> Answered:
        """Commit. If the ledger is away, answer at the deadline, and hold the message until the commit is made."""
        commit, delivery = partial(self._committer.commit, journal, state, result, sequel), dispatch.delivery
        unsafe = self._ledger.replicates and not result.plain
        try:
            until = max(delivery.deadline - 0.03, self._clock() + 0.05)
            async with asyncio.timeout_at(until):
                kept = await journal.insist(commit, state, always=unsafe and not self._retry.waits)
        except (LedgerUnavailable, TimeoutError) as error:
            if isinstance(error, LedgerUnavailable) and self._retry.waits and delivery.redeliverable:
                raise  # The replica is closing or is cut off, and another will carry the run on.
            if isinstance(error, TimeoutError) or not settled[0].silent:
                unsure = unsafe or settled[0].silent
                delivery.answer_early(responses.failure("timeout", UNFINISHED) if unsure else result.body)
            delivery.slot.give_back()
            route = sequel.route if sequel and delivery.early and settled[0].silent else None
            try:
                if sequel and route:
                    # It has had its one response, whether or not an earlier attempt was stored.
                    heard = replace(sequel, route=Route(route.key, b""))
                    commit = partial(self._committer.commit, journal, state, result, heard)
                kept = await self._retry.call(commit, always=True)
                if route:
                    tell = partial(
                        self._ledger.tell, dispatch.session, journal.run.id, result.body, route.key
                    )
                    await self._retry.call(tell, always=True)
            except (LedgerUnavailable, LedgerDamaged, LeaseLost) as cause:
                if isinstance(cause, LeaseLost):
                    if delivery.early and delivery.early.body != result.body:
                        raise  # The caller has heard only that it is late, so the ledger still has the last word.
                    # The new holder may find a write in doubt, and the results stream keeps only the first outcome.
                    settled[0].duplicate |= not result.plain
                return self._uncommitted(journal, settled, cause)
        if not kept:
            return Reply(TOMBSTONE, headers=settled[0].headers), Report("cancelled", run_id=journal.run.id)
        return settled

    def _uncommitted(self, journal: RunJournal, settled: Answered, cause: Exception) -> Answered:
        why = "another holder took the session" if isinstance(cause, LeaseLost) else f"Redis failed ({cause})"
        run_id, detail = journal.run.id, f"it was answered, but its outcome was not stored, since {why}"
        log.error("an answered turn was not committed", run_id=run_id, detail=detail)
        letter = Letter("uncommitted", detail, run_id, wrote=True)
        return replace(settled[0], letter=letter, silent=False), settled[1]

    async def _let_go(self, place: Place, verdict: Verdict, *, keep_place: bool) -> None:
        """Its verdict says that there is a park, or none. A master that has been replaced may be wrong on that."""
        late = verdict if isinstance(verdict, Refuse) and verdict.retryable else Refuse("timeout", UNFINISHED)
        timer = self.answer_at_cutoff(place.dispatch, late)
        release = partial(self._ledger.release, place.ticket, keep_place, sure=True)
        try:
            await self._retry.call(release, on_error=place.vacate)
        finally:
            timer.cancel()

    async def _release(self, ticket: Ticket, keep_place: bool = True) -> None:
        await self._retry.call(partial(self._ledger.release, ticket, keep_place))
