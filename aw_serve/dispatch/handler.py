"""Takes each piece of work from its arrival to its ack: route it, report what became of it, and answer it."""

import asyncio
from contextlib import nullcontext
from typing import TYPE_CHECKING

import structlog

from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.outcomes import Redeliver, Reply
from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_runtime.engine.faults import locate
from aw_serve.dispatch.conclusion import Concluder
from aw_serve.dispatch.operations import Operations
from aw_serve.dispatch.rules import settle
from aw_serve.dispatch.rules.admit import malformed
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.settle import Settled
from aw_serve.dispatch.rules.verdicts import MAX_CRASHES, PassOn, our_own_fault, unreadable
from aw_serve.dispatch.rules.writes import MAYBE, UNTOUCHED
from aw_serve.dispatch.settle import Settler
from aw_serve.dispatch.turns import TurnServer
from aw_serve.dispatch.work import Attempt, Work, now
from aw_serve.sessions.store import SessionStore
from aw_serve.sharing.sharing import Sharing
from aw_serve.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from aw_serve.telemetry.tracing import Tracing

log = structlog.get_logger()


class Handler:
    def __init__(
        self,
        store: SessionStore,
        sharing: Sharing,
        turns: TurnServer,
        operations: Operations,
        settler: Settler,
        concluder: Concluder,
        metrics: Metrics,
        tracing: "Tracing | None",
    ) -> None:
        self._store, self._sharing, self._turns, self._operations = store, sharing, turns, operations
        self._settler, self._concluder, self._metrics, self._tracing = settler, concluder, metrics, tracing
        self._unsettled = 0

    async def hand_over(self) -> None:
        """Start no new write, wait for those that are running, and hand all other work back."""
        self._store.retry.close()
        self._sharing.wake_all()
        self._turns.hand_over()
        self._operations.hand_over()
        while self._unsettled:
            await asyncio.sleep(0.01)

    def give_way(self, giving: bool) -> None:
        """While this replica gives way, it puts back what waits for the ledger, for a replica that can reach it."""
        if self._store.retry.give_way(giving):
            self._sharing.wake_all()

    async def handle(self, dispatch: Dispatch, work: Work) -> Settled:
        try:
            settled = await self._concluder.with_letter(dispatch, work, await self._settle(dispatch, work))
            self._report(dispatch, work, settled)
            await self._concluder.conclude(dispatch, work, settled)
        except GeneratorExit:
            raise
        except BaseException as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # Left alone, the message would come back and fail again for ever.
            log.error(
                "unexpected error", error=type(error).__name__, correlation_id=dispatch.request.correlation_id
            )
            settled = settle.refusal(our_own_fault(type(error).__name__))
            await self._concluder.conclude(dispatch, work, settled)
        return settled

    async def _settle(self, dispatch: Dispatch, work: Work) -> Settled:
        self._unsettled, settled = self._unsettled + 1, None
        try:
            with self._tracing.span(dispatch.request) if self._tracing else nullcontext() as span:
                settled = await self._route(Attempt(dispatch, work, [span.watch] if span else []))
                if span:
                    span.report = settled.report
            return settled
        finally:
            self._unsettled -= 1
            ran_nothing = settled and not settled.report.agent and settled.report.outcome != "set_aside"
            self._sharing.fleet.end(work.slot, refund=bool(ran_nothing))

    async def _route(self, attempt: Attempt) -> Settled:
        dispatch = attempt.dispatch
        if refused := malformed(dispatch):
            return settle.refusal(refused)
        writes = UNTOUCHED if dispatch.is_operation else MAYBE  # Unless a stage knows better
        try:
            try:
                if dispatch.is_operation:
                    return await self._operations.perform(attempt)
                return await self._turns.serve(attempt)
            except LaterFormat as error:
                return await self._settler.pass_on(attempt, PassOn(Letter("unreadable", str(error)), writes))
        except LedgerDamaged as error:
            return settle.refusal(unreadable(str(error)))
        except LedgerUnavailable:
            return settle.without_ledger(dispatch, writes, waits=self._store.retry.waits)
        except Exception as error:
            # A fault of our own is treated as a crash: the lease runs out, and the journal is carried on.
            log.error("unexpected error", error=locate(error), correlation_id=dispatch.request.correlation_id)
            if attempt.work.deliveries >= MAX_CRASHES:
                return settle.refusal(our_own_fault(locate(error)))
            return settle.put_back(dispatch, self._store.lease_seconds, our_own_fault(locate(error)))

    def _report(self, dispatch: Dispatch, work: Work, settled: Settled) -> None:
        request, report, outcome = dispatch.request, settled.report, settled.outcome
        self._metrics.count_dispatch(request.tenant, report.outcome)
        self._metrics.replays.inc(isinstance(outcome, Reply) and outcome.replayed)
        letter = outcome.letter if isinstance(outcome, Reply | Redeliver) else None
        optional = {
            "dead_letter": letter and letter.reason,
            "operation": request.operation.startswith("aw.") and not request.fault and request.operation,
            "detail": report.detail,
        }
        (log.debug if report.outcome in ("set_aside", "timer") else log.info)(
            "dispatch",
            outcome=report.outcome,
            correlation_id=request.correlation_id,
            tenant=request.tenant,
            env=request.env,
            agent=report.agent or request.target[:128],
            run_id=report.run_id,
            digest=report.digest,
            delivery=work.deliveries,
            ms=round((now() - dispatch.arrived) * 1000),
            **{name: value for name, value in optional.items() if value},
        )
