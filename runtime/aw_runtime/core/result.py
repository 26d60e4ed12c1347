"""A run's outcome, as its caller sees it."""

from dataclasses import dataclass
from typing import Any

from aw_runtime.core.events import ErrorCode, ParkReason, StopReason
from aw_runtime.core.fold import batch_trail
from aw_runtime.core.state import State

_PARK_MESSAGES = {
    "budget_exceeded": "This request has used up its budget, and is waiting for more.",
    "approval_required": "This request is waiting for approval.",
    "needs_reconciliation": "An action may or may not have happened, and is waiting to be checked.",
}


@dataclass(slots=True)
class TurnResult:
    """`iterations` counts model calls, and `tool_calls_count` the calls that were acted on.

    `error` is for the end user. `detail` is for you: the latest failure of a tool, hook or provider.
    A parked run has the park's reason as its `stop_reason`, and the details in `parked`.
    """

    success: bool
    response: str
    stop_reason: StopReason | ErrorCode | ParkReason
    error: str | None
    detail: str | None
    iterations: int
    tool_calls_count: int
    tokens_in: int
    tokens_out: int
    cost_usd: float | None
    trail: list[dict[str, Any]]
    data: Any
    parked: dict[str, Any] | None
    run_id: str
    reply_truncated: bool = False
    tokens_cached: int = 0
    estimated: bool = False


def result_of(state: State) -> TurnResult:
    park, ending = state.park, state.ending
    reason: StopReason | ErrorCode | ParkReason
    error: str | None
    if park:
        reason, error = park.reason, _PARK_MESSAGES[park.reason]
    else:
        assert ending
        reason, error = ending.code or ending.reason, None if state.completed else ending.message
    return TurnResult(
        success=state.completed,
        response=ending.reply if ending else "",
        stop_reason=reason,
        error=error,
        detail=state.detail,
        iterations=state.iterations,
        tool_calls_count=state.tool_calls,
        tokens_in=state.tokens_in,
        tokens_out=state.tokens_out,
        cost_usd=state.cost_usd,
        trail=state.trail + batch_trail(state),
        data=ending.data if ending else None,
        parked={"id": park.id, "session_id": state.start.session_id, **park.details} if park else None,
        run_id=state.start.run_id,
        reply_truncated=bool(ending and ending.truncated),
        tokens_cached=state.tokens_cached,
        estimated=state.estimated,
    )
