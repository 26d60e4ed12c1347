"""Takes each delivery through the stages, and reports what became of it."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import structlog

from aw_bridge.jetstream.dead_letters import Letter
from aw_bridge.worker.delivery import Abandon, Delivery, Outcome, Redeliver, Reply
from aw_ledger.ledger import LeaseLost, LedgerUnavailable
from aw_runtime.core.codec import Unreadable, decode_turn
from aw_runtime.engine.context import History
from aw_runtime.engine.faults import locate
from aw_runtime.engine.turn import Watcher
from aw_serve.dispatch import settle
from aw_serve.dispatch.admission import Admission, Queue, Unrecorded
from aw_serve.dispatch.decide import (
    MAX_CRASHES,
    CloseOther,
    Discard,
    Recover,
    Resume,
    Situation,
    Start,
    carries_on,
    decide,
    refuse_agent,
)
from aw_serve.dispatch.execute import TurnExecutor
from aw_serve.dispatch.identity import CONTROL_OPERATIONS, Dispatch, identify
from aw_serve.dispatch.operations import Operations
from aw_serve.dispatch.scheduler import Place, Scheduler
from aw_serve.dispatch.settle import Settled, Settler
from aw_serve.dispatch.verdicts import UNAVAILABLE, Refuse
from aw_serve.packs.catalog import Catalog
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.store import SessionStore
from aw_serve.telemetry.metrics import Metrics
from aw_serve.telemetry.report import Report, Reporter

if TYPE_CHECKING:
    from aw_serve.telemetry.tracing import Tracing

log = structlog.get_logger()
_AWAY = Refuse(
    "invoke_failed", "The service can't reach its records right now. Please try again later.", True
)


class Handler:
    def __init__(
        self,
        store: SessionStore,
        queue: Queue,
        catalog: Catalog,
        metrics: Metrics,
        tracing: "Tracing | None",
        dedup: str,
        clock: Callable[[], float],
    ) -> None:
        self._store, self._tracing, self._dedup, self._clock = store, tracing, dedup, clock
        self._scheduler = Scheduler(store.ledger.durable)
        self._admission = Admission(store, self._scheduler, queue, clock)
        self._executor = TurnExecutor(catalog, store, metrics, clock)
        self._settler = Settler(store, clock, [metrics.watch])
        self._operations = Operations(store, self._settler)
        self._reporter = Reporter(metrics)
        self._active = 0

    async def hand_over(self) -> None:
        """Start no new write, wait for those that are running, and hand the rest back."""
        self._store.retry.closing = True
        self._scheduler.close()
        self._executor.hand_over()
        while self._active:
            await asyncio.sleep(0.01)

    async def handle(self, delivery: Delivery) -> Outcome:
        dispatch = identify(delivery, self._dedup, self._clock())
        self._active += 1
        try:
            if self._tracing:
                with self._tracing.span(delivery.request) as span:
                    outcome, span.report = outcome, report = await self._route(dispatch, [span.watch])
            else:
                outcome, report = await self._route(dispatch, [])
        finally:
            self._active -= 1
        if isinstance(outcome, Reply) and outcome.letter:
            outcome.letter.session_id = dispatch.session_id
        self._scheduler.note_put_back(dispatch, isinstance(outcome, Redeliver) and not report.agent)
        self._reporter.report(delivery, outcome, report, self._clock() - dispatch.arrived)
        return outcome

    async def _route(self, dispatch: Dispatch, watchers: list[Watcher]) -> Settled:
        request = dispatch.request
        try:
            if fault := request.fault:
                letter = Letter("invalid_request", fault)
                return settle.refusal(Refuse("invalid_request", fault, letter=letter, detail=fault))
            if request.operation in CONTROL_OPERATIONS and not dispatch.expired:
                return await self._operations.perform(dispatch)
            with self._scheduler.schedule(dispatch, dispatch.ticket(self._store.new_token())) as place:
                return await self._serve(place, watchers)
        except LedgerUnavailable:
            return settle.put_back(dispatch, 0, _AWAY) if self._store.retry.waits else settle.refusal(_AWAY)
        except Exception as error:
            # A fault of our own is treated as a crash: the lease runs out, and the journal is carried on.
            detail = locate(error)
            log.error("unexpected error", error=detail, correlation_id=request.correlation_id)
            letter = Letter("crashed", detail, wrote=True)
            failed = Refuse("invoke_failed", "The service failed.", letter=letter, detail=detail)
            if dispatch.delivery.count >= MAX_CRASHES:
                return settle.refusal(failed)
            return settle.put_back(dispatch, self._store.lease_seconds, failed)

    async def _serve(self, place: Place, watchers: list[Watcher]) -> Settled:
        dispatch, wanted = place.dispatch, self._executor.history_wanted(place.dispatch)
        while isinstance(admitted := await self._admission.admit(place, wanted), Lease):
            try:
                with admitted as lease:
                    journal = self._store.journal(lease)
                    found, history = await self._look(place, journal)
                    decision = decide(dispatch, found)
                    if isinstance(decision, Start | Recover | Resume):
                        execution = self._executor.prepare(place, decision, journal, not history, watchers)
                        await self._executor.execute(execution, history, lease)
                        return await self._settler.settle_turn(execution, journal)
                    if isinstance(decision, Discard):
                        return await self._settler.discard(place, decision, journal)
                    if not isinstance(decision, CloseOther):
                        return await self._settler.settle_verdict(place, decision, leased=True)
                    await self._settler.close_run(journal, found.state, decision.why)
            except LeaseLost:
                # In core mode nobody else will answer this message, so it comes again as its own duplicate.
                if dispatch.delivery.redeliverable:
                    return Abandon(), Report("abandoned")
            except LedgerUnavailable:
                if self._store.retry.waits:
                    raise
                return await self._proceed(place, watchers)
            place.ticket.token = self._store.new_token()
        if isinstance(admitted, Unrecorded):
            return await self._proceed(place, watchers)
        return await self._settler.settle_verdict(place, admitted)

    async def _look(self, place: Place, journal: RunJournal) -> tuple[Situation, History]:
        """Read all that `decide` goes by, and the history that the turn would have."""
        dispatch, store, claim = place.dispatch, self._store, journal.lease.claim
        found, turns = Situation(claim.run, crashes=max(claim.crashes, place.lost_deliveries)), claim.history
        try:
            state = found.state = await journal.load()
            if state and carries_on(dispatch, claim.run):
                count = max(1, state.start.spec.limits.max_history_turns)
                turns = await store.retry.call(partial(store.ledger.history, dispatch.session, count))
                if claim.run.park:
                    found.agent = await self._executor.agent_of(state, dispatch.cutoff)
            else:
                found.agent = self._executor.agent(dispatch.request.tenant, dispatch.request.target)
                turns = [] if state else turns
            return found, [decode_turn(turn) for turn in turns]
        except Unreadable as error:
            found.unreadable = error
            return found, []

    async def _proceed(self, place: Place, watchers: list[Watcher]) -> Settled:
        request = place.dispatch.request
        refused = refuse_agent(request.target, self._executor.agent(request.tenant, request.target))
        if request.operation == "aw.resume":
            refused = Refuse("invoke_failed", UNAVAILABLE, retryable=True)
        if not refused:
            return self._settler.settle_unrecorded(
                place, await self._executor.execute_unrecorded(place, watchers)
            )
        reply, report = settle.refusal(refused)
        self._settler.leave_later(place, reply.body)
        return reply, report
