"""One log line for each delivery, and its counts."""

from dataclasses import dataclass
from typing import Any, Self

import structlog

from aw_bridge.worker.delivery import Delivery, Outcome, Reply
from aw_runtime.core.state import State
from aw_runtime.engine.faults import loggable
from aw_serve.telemetry.metrics import Metrics


@dataclass(slots=True)
class Report:
    """What became of a delivery. It quotes no user."""

    outcome: str
    agent: str = ""
    """Empty unless a turn ran."""
    run_id: str = ""
    digest: str = ""
    detail: str = ""

    @classmethod
    def of(cls, outcome: str, state: State) -> Self:
        start = state.start
        return cls(
            outcome, start.spec.agent_id, start.run_id, start.digest or "", loggable(state.detail or "")
        )


class Reporter:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._log = metrics, structlog.get_logger().bind()

    def report(self, delivery: Delivery, outcome: Outcome, report: Report, seconds: float) -> None:
        request, metrics = delivery.request, self._metrics
        more: dict[str, Any] = {}
        if isinstance(outcome, Reply):
            if outcome.replayed:
                metrics.replays.inc()
            if outcome.letter:
                more["dead_letter"] = outcome.letter.reason
        metrics.count_dispatch(request.tenant, report.outcome)
        if request.operation.startswith("aw.") and not request.fault:
            more["operation"] = request.operation
        if report.detail:
            more["detail"] = report.detail
        (self._log.debug if report.outcome in ("set_aside", "timer") else self._log.info)(
            "dispatch",
            outcome=report.outcome,
            correlation_id=request.correlation_id,
            tenant=request.tenant,
            env=request.env,
            agent=report.agent or request.target[:128],
            run_id=report.run_id,
            digest=report.digest,
            delivery=delivery.count,
            ms=round(seconds * 1000),
            **more,
        )
