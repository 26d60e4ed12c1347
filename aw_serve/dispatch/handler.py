"""Routes each request, and reports what became of it."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import structlog

from aw_bridge.jetstream.dead_letters import Letter
from aw_bridge.protocol import responses
from aw_bridge.worker.bridge import Bridge
from aw_bridge.worker.delivery import Abandon, Delivery, Outcome, PutBack, Reply
from aw_ledger.ledger import LeaseLost, Ledger, LedgerUnavailable
from aw_runtime.engine.faults import locate
from aw_serve.dispatch.admission import Admission
from aw_serve.dispatch.dispatch import Dispatch
from aw_serve.dispatch.execute import Turns
from aw_serve.dispatch.identity import CONTROL_OPERATIONS, identify, new_token
from aw_serve.dispatch.runner import MAX_CRASHES, Runner
from aw_serve.packs.catalog import Catalog
from aw_serve.sessions.control import Control
from aw_serve.sessions.renewer import Sweeper
from aw_serve.sessions.retry import Patience
from aw_serve.sessions.usage import Books
from aw_serve.settings import Settings
from aw_serve.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from aw_serve.telemetry.tracing import Tracing

_MARGIN = 0.1
_AWAY = "The service can't reach its records right now. Please try again later."


class Invoker:
    def __init__(
        self,
        settings: Settings,
        bridge: Bridge,
        ledger: Ledger,
        catalog: Catalog,
        metrics: Metrics,
        tracing: "Tracing | None",
    ) -> None:
        self._settings, self._ledger, self._metrics, self._tracing = settings, ledger, metrics, tracing
        self._patience = Patience(wait=settings.on_ledger_error == "wait", on_error=metrics.ledger_errors.add)
        self._admission = Admission(ledger, self._patience, bridge, settings.lease_seconds)
        self._sweeper = Sweeper(ledger, self._patience, settings.lease_seconds)
        self._books = Books(ledger, self._patience)
        self._control = Control(ledger, self._patience, self._books, self._sweeper.cancel)
        self._turns = Turns(catalog, self._books, metrics)
        self._runner = Runner(
            ledger, self._patience, self._admission, self._sweeper, self._books, self._turns
        )
        self._clock = asyncio.get_running_loop().time
        self._log = structlog.get_logger().bind()
        self._active = 0

    async def run(self) -> None:
        await asyncio.gather(self._sweeper.run(), self._books.run())

    async def hand_over(self) -> None:
        """Start no new write, wait for those that are running, and hand the rest back."""
        self._patience.closing = True
        self._admission.close()
        self._turns.hand_over()
        while self._active:
            await asyncio.sleep(0.01)

    async def aclose(self) -> None:
        await self._patience.aclose()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._books.write(), 1)

    async def invoke(self, delivery: Delivery) -> Outcome:
        request, now = delivery.request, self._clock()
        ticket = identify(request, delivery.position, delivery.count, self._settings.dedup)
        cutoff = delivery.deadline - min(_MARGIN, (request.deadline_ms or 0) / 5000)
        dispatch = Dispatch(delivery, request, ticket, now, cutoff, expired=now >= delivery.deadline)
        self._active += 1
        try:
            if self._tracing:
                with self._tracing.span(dispatch):
                    return await self._handle(dispatch)
            return await self._handle(dispatch)
        finally:
            self._active -= 1

    async def _handle(self, dispatch: Dispatch) -> Outcome:
        delivery, request = dispatch.delivery, dispatch.request
        outcome: Outcome
        try:
            if request.fault:
                dispatch.detail = request.fault
                outcome = dispatch.refusal(
                    "invalid_request", request.fault, letter=Letter("invalid_request", request.fault)
                )
            elif request.operation in CONTROL_OPERATIONS and not dispatch.expired:
                outcome = await self._operate(dispatch)
            else:
                outcome = await self._serve(dispatch)
        except LedgerUnavailable:
            put_back = delivery.redeliverable and self._patience.waits
            outcome = PutBack() if put_back else dispatch.refusal("invoke_failed", _AWAY, retryable=True)
        except Exception as error:
            # A fault of our own is treated as a crash: the lease runs out, and the journal is carried on.
            dispatch.detail = locate(error)
            self._log.error("unexpected error", error=dispatch.detail, correlation_id=request.correlation_id)
            crashes = delivery.count if dispatch.crashes is None else dispatch.crashes
            if delivery.redeliverable and crashes < MAX_CRASHES:
                outcome = PutBack(self._settings.lease_seconds)
            else:
                letter = Letter("crashed", dispatch.detail, dispatch.run_id, wrote=True)
                outcome = dispatch.refusal("invoke_failed", "The service failed.", letter=letter)
        self._report(dispatch, outcome)
        return outcome

    async def _serve(self, dispatch: Dispatch) -> Outcome:
        while True:
            with suppress(LeaseLost):
                return await self._runner.serve(dispatch)
            if dispatch.delivery.redeliverable:
                return Abandon()
            # In core mode nobody else will answer this message, so it comes again as its own duplicate.
            dispatch.ticket.token = new_token()

    async def _operate(self, dispatch: Dispatch) -> Reply:
        ticket, operation = dispatch.ticket, dispatch.request.operation
        output: dict[str, Any]
        try:
            async with asyncio.timeout(min(dispatch.cutoff - self._clock(), 1e6)):
                if stored := await self._patience.insist(
                    lambda: self._ledger.result(ticket.session, ticket.dispatch)
                ):
                    return dispatch.replay(stored.body, stored.position)
                if operation == "aw.status":
                    output = await self._control.status(ticket.session)
                elif operation == "aw.cancel":
                    output = {"cancelled": await self._control.cancel(ticket)}
                else:
                    output = {"forgotten": await self._control.forget(ticket)}
                result = dispatch.result(responses.success(output), final=True, effects=True)
                await self._patience.insist(lambda: self._ledger.leave(ticket, result))
        except TimeoutError:
            return dispatch.refusal("timeout", f"{operation} didn't finish in time.", retryable=True)
        dispatch.outcome = "ok"
        return Reply(result.body)

    def _report(self, dispatch: Dispatch, outcome: Outcome) -> None:
        request, metrics = dispatch.request, self._metrics
        more: dict[str, Any] = {}
        if not isinstance(outcome, Reply):
            dispatch.outcome = "put_back" if isinstance(outcome, PutBack) else "abandoned"
        else:
            if outcome.replayed:
                metrics.replays.add()
            if outcome.letter:
                metrics.dead_letters.add(outcome.letter.reason)
                more["dead_letter"] = outcome.letter.reason
        metrics.dispatches.add(dispatch.outcome)
        if request.operation.startswith("aw.") and not request.fault:
            more["operation"] = request.operation
        if dispatch.detail:
            more["detail"] = dispatch.detail
        self._log.info(
            "dispatch",
            outcome=dispatch.outcome,
            correlation_id=request.correlation_id,
            tenant=request.tenant,
            env=request.env,
            agent=dispatch.agent or request.target[:128],
            run_id=dispatch.run_id,
            digest=dispatch.digest,
            delivery=dispatch.delivery.count,
            ms=round((self._clock() - dispatch.arrived) * 1000),
            **more,
        )
