"""Ends a dispatch. Only this commits, leaves a session's queue or builds a reply."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import structlog

from aw_bridge.jetstream.dead_letters import Letter
from aw_bridge.protocol import responses
from aw_bridge.worker.delivery import Abandon, Outcome, Redeliver, Reply
from aw_ledger.ledger import (
    MAX_PASSED_SECONDS,
    LeaseLost,
    LedgerDamaged,
    LedgerUnavailable,
    Notice,
    Result,
    Route,
    Sequel,
    Stored,
    Ticket,
)
from aw_runtime.core.events import Stopped
from aw_runtime.core.state import Ending, State
from aw_runtime.engine.timers import Timeout, Timer
from aw_runtime.engine.turn import Turn, Watcher, cancelled
from aw_serve.dispatch.commit import Committer, Telling
from aw_serve.dispatch.decide import Discard
from aw_serve.dispatch.execute import Execution
from aw_serve.dispatch.identity import Dispatch
from aw_serve.dispatch.notices import for_dead_letters, for_results
from aw_serve.dispatch.requesters import Headers, has_heard, ids_of, origin_of, route_of, waits
from aw_serve.dispatch.responses import response_of, run_id_in
from aw_serve.dispatch.scheduler import Place
from aw_serve.dispatch.verdicts import (
    EXHAUSTED,
    EXPIRED,
    FORGOTTEN,
    NEVER_CAME_BACK,
    UNAVAILABLE,
    UNFINISHED,
    UNREADABLE,
    LeftAside,
    NothingDue,
    OutOfTime,
    PassOn,
    PutBack,
    Refuse,
    RepeatPark,
    Verdict,
)
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.queries import is_forgotten, run_state
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.timers import MAX_AGAIN_SECONDS, deadline_of
from aw_serve.telemetry.report import Report
from aw_serve.tenants.tenants import Tenants

log = structlog.get_logger()
Settled = tuple[Outcome, Report]
Answered = tuple[Reply, Report]
TOMBSTONE = responses.failure("cancelled", FORGOTTEN)
PASS_ON_SECONDS = 1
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
    """It is refused if it wouldn't come again: in core mode, or at the consumer's `max_deliver`."""
    if dispatch.delivery.redeliverable:
        return Redeliver(delay), Report("put_back")
    if dispatch.delivery.in_stream and not otherwise.letter:
        otherwise = replace(otherwise, letter=Letter("exhausted", EXHAUSTED, wrote=True))
    return refusal(otherwise)


def _result(ticket: Ticket, body: bytes, *, final: bool = False, effects: bool = False) -> Result:
    return Result(ticket.dispatch, ticket.position, ticket.delivery, body, final, effects, plain=not effects)


def _outcome(ticket: Ticket, body: bytes, state: State) -> Result:
    """A run that has parked may yet have effects, by its resume."""
    return _result(ticket, body, final=state.final, effects=bool(state.effects or state.parks))


class Settler:
    """`watchers` see the events that close other dispatches' runs."""

    def __init__(
        self,
        store: SessionStore,
        clock: Callable[[], float],
        watchers: Sequence[Watcher] = (),
        committer: Committer | None = None,
    ) -> None:
        self._store, self._ledger, self._retry = store, store.ledger, store.retry
        self._clock, self._watchers = clock, watchers
        self.committer = committer or Committer(store, Telling(), Tenants(None))
        self.after_leaving: Callable[[str, str], Awaitable[None]] | None = None
        self._loop = asyncio.get_running_loop()

    async def settle_turn(self, execution: Execution, journal: RunJournal) -> Settled:
        state, lease = execution.turn.state, journal.lease
        if lease.lost:
            raise LeaseLost
        if not state.at_rest:
            await journal.flush(state)
            await self._release(lease.ticket)
            return Redeliver(), Report.of("put_back", state)
        if (
            state.park
            and lease.run.cancel
            and await is_forgotten(self._ledger, lease.ticket.session, journal.run.position)
        ):
            execution.turn.stop(cancelled())  # No park outlasts a forget.
        code, body = response_of(state)
        dispatch, reply, sequel = execution.dispatch, Reply(body, letter=execution.letter), None
        if journal.parked_before:
            reply.headers = self._headers_after_park(dispatch, state)
        elif waits(state.start):
            reply.silent = bool(state.park) and self._can_wait(dispatch, state)
            route = route_of(dispatch, state.start, self._clock())
            interrupted = state.ending and state.ending.interrupted
            sequel = Sequel(
                hold="held" if reply.silent else "interrupted" if interrupted else "once", route=route
            )
        # A timer's outcome belongs to the request before it, so that a forget sent since then erases it.
        ticket = (
            replace(lease.ticket, position=journal.run.position) if dispatch.delivery.timer else lease.ticket
        )
        result = _outcome(ticket, body, state)
        settled = await self._conclude(
            dispatch, journal, state, result, (reply, Report.of(code, state)), sequel
        )
        settled[0].silent |= lease.ticket.taken_over
        if execution.live and not settled[0].silent:
            execution.live.close(state)
        return settled

    def _can_wait(self, dispatch: Dispatch, state: State) -> bool:
        return time.time() < deadline_of(state) and not dispatch.delivery.early

    def _headers_after_park(self, dispatch: Dispatch, state: State) -> Headers:
        return [*(ids_of(state.start) if dispatch.delivery.timer else ()), *origin_of(state.start)]

    def answer_if_overdue(self, execution: Execution) -> Timer:
        """Unless cancelled first. At its deadline a turn may still be in a write, or in code that is slow to stop."""
        dispatch = execution.dispatch
        when = math.inf if dispatch.expired else (dispatch.cutoff + dispatch.delivery.deadline) / 2
        return Timer(self._loop, when, partial(self._answer_overdue, execution))

    def answer_at_cutoff(self, dispatch: Dispatch, late: Refuse) -> Timer:
        """Unless cancelled first. The work goes on, with the message still held."""
        answer = partial(dispatch.delivery.answer_early, refusal(late)[0].body)
        return Timer(self._loop, math.inf if dispatch.expired else dispatch.cutoff, answer)

    def _answer_overdue(self, execution: Execution) -> None:
        ending = Ending("timeout", message=UNFINISHED)
        execution.dispatch.delivery.answer_early(response_of(replace(execution.turn.state, ending=ending))[1])

    def settle_unrecorded(self, place: Place, execution: Execution) -> Settled:
        state = execution.turn.state
        if not state.at_rest:
            return Redeliver(), Report.of("put_back", state)
        if execution.live:
            execution.live.close(state)
        code, body = response_of(state)
        self.leave_later(place, body)
        self._store.usage.add_turn(state)
        return Reply(body), Report.of(code, state)

    async def settle_verdict(self, place: Place, verdict: Verdict, *, leased: bool = False) -> Settled:
        dispatch, ticket = place.dispatch, place.ticket
        if isinstance(verdict, PassOn):
            return await self.pass_on(dispatch, verdict, ticket if leased else None)
        if isinstance(verdict, NothingDue) and (state := verdict.tell):
            await self._retry.call(
                partial(self._ledger.tell, ticket.session, state.start.run_id, response_of(state)[1])
            )
        if leased:
            leaves = isinstance(verdict, NothingDue) or (
                isinstance(verdict, Refuse) and not verdict.remembered
            )
            await self._release(ticket, keep_place=not leaves)
        match verdict:
            case Stored():
                return await self.replay(dispatch, verdict)
            case Abandon():
                return verdict, Report("abandoned")
            case NothingDue():
                return Reply(b""), Report("timer")
            case LeftAside():
                return Abandon(), Report("set_aside")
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
        result = replace(_result(ticket, reply.body), plain=not isinstance(verdict, RepeatPark))
        await self._retry.call(partial(self._ledger.leave, ticket, result))
        return reply, report

    async def settle_operation(self, ticket: Ticket, output: dict[str, Any]) -> Settled:
        reply, report = success(output)
        await self._retry.call(
            partial(self._ledger.leave, ticket, _result(ticket, reply.body, final=True, effects=True))
        )
        return reply, report

    async def pass_on(self, dispatch: Dispatch, verdict: PassOn, holder: Ticket | None = None) -> Settled:
        """Leave the session as it is, and the message to another replica. `holder` has the lease, if anyone has."""
        delivery, letter = dispatch.delivery, verdict.letter
        passed = await self._retry.call(partial(self._ledger.pass_on, dispatch.ticket("")))
        again = delivery.redeliverable and passed < MAX_PASSED_SECONDS
        if holder:
            await self._release(holder, keep_place=again and not delivery.timer)
        if delivery.timer:  # It goes on trying, ever more seldom, and says so once.
            first_time = 0 <= passed - MAX_PASSED_SECONDS < MAX_AGAIN_SECONDS
            return Redeliver(letter=letter if first_time else None), Report(
                "put_back", run_id=letter.run_id, detail=letter.detail
            )
        if not again:
            retryable, kept = not letter.wrote, letter if delivery.in_stream else None
            return refusal(Refuse("invoke_failed", UNAVAILABLE, retryable, letter=kept, detail=letter.detail))
        left = dispatch.cutoff - self._clock()
        delay = PASS_ON_SECONDS if dispatch.expired else min(PASS_ON_SECONDS, left / 4)
        if not dispatch.expired and left < 0.3:
            delivery.answer_early(responses.failure("timeout", _TIMEOUT, retryable=not letter.wrote))
            delay = 0.5
        return Redeliver(delay), Report("put_back", run_id=letter.run_id, detail=letter.detail)

    async def replay(self, dispatch: Dispatch, stored: Stored) -> Settled:
        run_id, state = run_id_in(stored.body), None
        own = dispatch.delivery.timer or stored.position == dispatch.delivery.position
        reply = Reply(stored.body, True, duplicate=not own or stored.hold == "told")
        if run_id and (dispatch.expired or dispatch.resumes or stored.hold == "held"):
            state = await self._retry.call(partial(run_state, self._ledger, run_id))
        if state and dispatch.resumes:
            reply.headers = self._headers_after_park(dispatch, state)
        if stored.hold:
            await self._wait_for_end(dispatch, stored, state, reply)
        if dispatch.expired and not reply.silent:
            reply.letter = Letter("expired", EXPIRED, run_id, state.writes > 0 if state else bool(run_id))
        return reply, Report("replayed", run_id=run_id)

    async def _wait_for_end(
        self, dispatch: Dispatch, stored: Stored, state: State | None, reply: Reply
    ) -> None:
        """A copy of a request that waits is answered only if the one response doesn't reach it."""
        if stored.hold == "held" and dispatch.request.on_park == "answer" and reply.duplicate:
            return
        route = route_of(dispatch, state.start if state else None, self._clock())
        reply.silent = not route or has_heard(dispatch, stored, route)
        if stored.hold == "held" and route and not reply.silent:
            ended = await self._retry.call(partial(self._ledger.await_end, dispatch.ticket(""), route))
            reply.body, reply.silent = ended or reply.body, not ended

    async def discard(self, place: Place, decision: Discard, journal: RunJournal) -> Settled:
        run, wrote = journal.run, journal.run.progress > 0
        if run.dispatch != place.ticket.dispatch:
            await self.close_run(journal, None, cancelled())
            return await self.settle_verdict(place, decision.refusal)
        reply, report = refusal(decision.refusal)
        result = _result(place.ticket, reply.body, final=wrote, effects=wrote)
        return await self._conclude(place.dispatch, journal, None, result, (reply, report))

    async def close_run(self, journal: RunJournal, state: State | None, event: Stopped) -> None:
        """End a run that nobody is running, or park it if a write is in doubt."""
        run, told = journal.run, {}
        owner, was_parked = (
            Ticket(journal.lease.ticket.session, run.dispatch, run.position, 0, ""),
            bool(run.park),
        )
        if state:
            told = for_dead_letters(state) if event.code == "park_expired" and state.in_doubt else {}
            Turn(state, journal, self._watchers, self._store.session_seconds).stop(event)
            result = _outcome(owner, response_of(state)[1], state)
            # A message that may yet come back stores its own outcome.
            if self.committer.telling.results and (was_parked or event.detail == NEVER_CAME_BACK):
                id_ = f"{run.id} ended" if was_parked else run.position
                told |= for_results(state.start, id_, parked=journal.parked_before > 0)
        else:
            result = _result(owner, responses.failure("invoke_failed", UNREADABLE), final=True, effects=True)
        sequel = Sequel(notice=Notice("", b"", result.body))
        if state and state.park and waits(state.start) and not journal.parked_before:
            sequel = replace(sequel, hold="held")  # Its request gives the route when it comes back.
        # A parked run's dispatch has had its answer.
        await self._retry.call(
            partial(self.committer.commit, journal, state, None if was_parked else result, sequel, told)
        )

    def leave_later(self, place: Place, body: bytes) -> None:
        """Once the ledger is back, give up the place and the lease, lest the session wait for an orphan."""
        ticket = replace(place.ticket)

        async def leave() -> None:
            with suppress(LeaseLost):
                await self._ledger.release(ticket, True)
            await self._ledger.leave(ticket, _result(ticket, body))
            if self.after_leaving and place.dispatch.delivery.in_stream:
                await self.after_leaving(place.dispatch.request.tenant, ticket.session)

        if place.known or place.dispatch.delivery.again:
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
        commit, delivery = partial(self.committer.commit, journal, state, result, sequel), dispatch.delivery
        unsafe = self._ledger.replicates and not result.plain
        try:
            with Timeout(self._loop, max(delivery.deadline - 0.03, self._clock() + 0.05)):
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
                if (
                    sequel and route
                ):  # It has had its one response, whether or not an earlier attempt was stored.
                    commit = partial(
                        self.committer.commit,
                        journal,
                        state,
                        result,
                        replace(sequel, route=Route(route.key, b"")),
                    )
                kept = await self._retry.call(commit, always=True)
                if route:
                    tell = partial(
                        self._ledger.tell, dispatch.session, journal.run.id, result.body, route.key
                    )
                    await self._retry.call(tell, always=True)
            except (LedgerUnavailable, LedgerDamaged, LeaseLost) as cause:
                return self._uncommitted(journal, settled, cause)
        return (
            settled
            if kept
            else (Reply(TOMBSTONE, headers=settled[0].headers), Report("cancelled", run_id=journal.run.id))
        )

    def _uncommitted(self, journal: RunJournal, settled: Answered, cause: Exception) -> Answered:
        why = "another holder took the session" if isinstance(cause, LeaseLost) else f"Redis failed ({cause})"
        run_id, detail = journal.run.id, f"it was answered, but its outcome was not stored, since {why}"
        log.error("an answered turn was not committed", run_id=run_id, detail=detail)
        return replace(
            settled[0], letter=Letter("uncommitted", detail, run_id, wrote=True), silent=False
        ), settled[1]

    async def _release(self, ticket: Ticket, keep_place: bool = True) -> None:
        await self._retry.call(partial(self._ledger.release, ticket, keep_place))
