"""Ends a dispatch. Only this commits, leaves a session's queue or builds a reply."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from aw_bridge.jetstream.dead_letters import Letter
from aw_bridge.protocol import responses
from aw_bridge.worker.delivery import Abandon, Outcome, Redeliver, Reply
from aw_ledger.ledger import LeaseLost, LedgerUnavailable, Result, Stored, Ticket
from aw_runtime.core.state import State
from aw_runtime.engine.turn import Turn, Watcher, cancelled
from aw_serve.dispatch.decide import Discard
from aw_serve.dispatch.execute import Execution
from aw_serve.dispatch.identity import Dispatch
from aw_serve.dispatch.responses import response_of, run_id_in
from aw_serve.dispatch.scheduler import Place
from aw_serve.dispatch.verdicts import EXPIRED, UNREADABLE, OutOfTime, PutBack, Refuse, RepeatPark, Verdict
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.queries import run_state
from aw_serve.sessions.store import SessionStore
from aw_serve.telemetry.report import Report

Settled = tuple[Outcome, Report]
_TIMEOUT = "The request's turn didn't come in time."
_OVERLOADED = Refuse("overloaded", "The service is busy. Please try again.", retryable=True)


def refusal(refuse: Refuse) -> tuple[Reply, Report]:
    """For a dispatch that has nothing in the ledger."""
    body = responses.failure(refuse.code, refuse.message, retryable=refuse.retryable)
    run_id = refuse.letter.run_id if refuse.letter else ""
    return Reply(body, letter=refuse.letter), Report(refuse.code, run_id=run_id, detail=refuse.detail)


def put_back(dispatch: Dispatch, delay: float = 0, otherwise: Refuse = _OVERLOADED) -> Settled:
    """In core mode nothing comes again, so it is refused."""
    return (Redeliver(delay), Report("put_back")) if dispatch.delivery.redeliverable else refusal(otherwise)


def _result(ticket: Ticket, body: bytes, *, final: bool = False, effects: bool = False) -> Result:
    return Result(ticket.dispatch, ticket.position, ticket.delivery, body, final, effects)


class Settler:
    """`watchers` see the events that close other dispatches' runs."""

    def __init__(
        self, store: SessionStore, clock: Callable[[], float], watchers: Sequence[Watcher] = ()
    ) -> None:
        self._store, self._ledger, self._retry = store, store.ledger, store.retry
        self._clock, self._watchers = clock, watchers

    async def settle_turn(self, execution: Execution, journal: RunJournal) -> Settled:
        state, lease = execution.turn.state, journal.lease
        if lease.lost:
            raise LeaseLost
        if not state.at_rest:
            await journal.flush(state)
            await self._release(lease.ticket)
            return Redeliver(), Report.of("put_back", state)
        code, body = response_of(state)
        result = _result(lease.ticket, body, final=state.final, effects=state.effects > 0)
        await self._commit_in_time(execution.dispatch, journal, state, result)
        if execution.live:
            execution.live.close(state)
        return Reply(body, letter=execution.letter), Report.of(code, state)

    def settle_unrecorded(self, place: Place, execution: Execution) -> Settled:
        state = execution.turn.state
        if not state.at_rest:
            return Redeliver(), Report.of("put_back", state)
        if execution.live:
            execution.live.close(state)
        code, body = response_of(state)
        self.leave_later(place, body)
        return Reply(body), Report.of(code, state)

    async def settle_verdict(self, place: Place, verdict: Verdict, *, leased: bool = False) -> Settled:
        dispatch, ticket = place.dispatch, place.ticket
        if leased:
            await self._release(ticket, keep_place=not isinstance(verdict, Refuse) or verdict.remembered)
        match verdict:
            case Stored():
                return await self.replay(dispatch, verdict)
            case Abandon():
                return verdict, Report("abandoned")
            case OutOfTime():
                return await self._out_of_time(place, verdict)
            case PutBack():
                outcome, report = put_back(dispatch, verdict.delay)
                if isinstance(outcome, Reply):
                    self.leave_later(place, outcome.body)
                return outcome, report
            case RepeatPark(state):
                code, body = response_of(state)
                reply, report = Reply(body), Report(code, run_id=state.start.run_id)
            case Refuse():
                reply, report = refusal(verdict)
                if not verdict.remembered:
                    return reply, report
        await self._retry.call(partial(self._ledger.leave, ticket, _result(ticket, reply.body)))
        return reply, report

    async def settle_operation(self, ticket: Ticket, output: dict[str, Any]) -> Settled:
        result = _result(ticket, responses.success(output), final=True, effects=True)
        await self._retry.call(partial(self._ledger.leave, ticket, result))
        return Reply(result.body), Report("ok")

    async def replay(self, dispatch: Dispatch, stored: Stored) -> Settled:
        run_id, letter = run_id_in(stored.body), None
        if dispatch.expired:
            state = await self._retry.call(partial(run_state, self._ledger, run_id)) if run_id else None
            letter = Letter("expired", EXPIRED, run_id, state.writes > 0 if state else bool(run_id))
        duplicate = stored.position != dispatch.delivery.position
        return Reply(stored.body, True, duplicate, letter), Report("replayed", run_id=run_id)

    async def discard(self, place: Place, decision: Discard, journal: RunJournal) -> Settled:
        run, wrote = journal.lease.run, journal.lease.run.progress > 0
        if run.dispatch != place.ticket.dispatch:
            await self.close_run(journal, None, "")
            return await self.settle_verdict(place, decision.refusal)
        reply, report = refusal(decision.refusal)
        result = _result(place.ticket, reply.body, final=wrote, effects=wrote)
        await self._commit_in_time(place.dispatch, journal, None, result)
        return reply, report

    async def close_run(self, journal: RunJournal, state: State | None, why: str) -> None:
        """End a run that nobody is running, or park it if a write is in doubt."""
        run = journal.lease.run
        if state:
            Turn(state, journal, self._watchers).stop(cancelled(why))
            body, final, effects = response_of(state)[1], state.final, state.effects > 0
        else:
            body, final, effects = responses.failure("invoke_failed", UNREADABLE), True, True
        # A parked run's dispatch has had its answer.
        result = None if run.park else Result(run.dispatch, run.position, 0, body, final, effects)
        await self._retry.call(partial(self._commit, journal, state, result))

    def leave_later(self, place: Place, body: bytes) -> None:
        """Once the ledger is back, give up the place and the lease, lest the session wait for an orphan."""
        ticket = replace(place.ticket)

        async def leave() -> None:
            with suppress(LeaseLost):
                await self._ledger.release(ticket, True)
            await self._ledger.leave(ticket, _result(ticket, body))

        if place.known:
            self._retry.in_background(leave)

    async def _out_of_time(self, place: Place, verdict: OutOfTime) -> Settled:
        """It is retryable only if no copy of the dispatch is at work, or has been."""
        dispatch, ticket = place.dispatch, place.ticket
        body = responses.failure("timeout", _TIMEOUT, retryable=True)
        try:
            async with asyncio.timeout(dispatch.time_to_answer(self._clock())):
                untouched = await self._retry.call(partial(self._ledger.leave, ticket, _result(ticket, body)))
        except (TimeoutError, LedgerUnavailable):
            untouched = dispatch.delivery.count == 1
            self.leave_later(place, body)
        letter = Letter("expired", EXPIRED, wrote=verdict.maybe_ran or not untouched)
        return refusal(Refuse("timeout", _TIMEOUT, untouched, letter=letter if dispatch.expired else None))

    async def _commit_in_time(
        self, dispatch: Dispatch, journal: RunJournal, state: State | None, result: Result
    ) -> None:
        """If the ledger is still away at the deadline, the answer goes out and the commit follows."""
        commit, deadline = partial(self._commit, journal, state, result), dispatch.delivery.deadline
        try:
            async with asyncio.timeout(
                max(deadline - 0.03 - self._clock(), 0.05) if deadline < math.inf else None
            ):
                return await self._retry.call(commit)
        except LedgerUnavailable:
            if self._retry.waits and dispatch.delivery.redeliverable:
                raise  # The replica is closing, and another will carry the run on.
        except TimeoutError:
            pass
        return self._retry.in_background(commit)

    async def _commit(self, journal: RunJournal, state: State | None, result: Result | None) -> None:
        store = self._store
        if state and state.park:
            await store.index.add_parked(state)
        if state and state.start.spec.limits.daily_token_cap_per_tenant is not None:
            await store.usage.write()  # A capped agent's tokens count at once.
        await journal.commit(state, result)
        if state and state.parks and not state.park:
            store.index.remove_parked(state.start)

    async def _release(self, ticket: Ticket, keep_place: bool = True) -> None:
        await self._retry.call(partial(self._ledger.release, ticket, keep_place))
