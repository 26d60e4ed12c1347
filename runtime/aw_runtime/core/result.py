"""A run's outcome, as its caller sees it."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from aw_runtime.core.batch import batch_trail
from aw_runtime.core.events import ParkReason, Passage, StopReason
from aw_runtime.core.messages import Cause
from aw_runtime.core.state import Ending, State

CODE_AND_TERMINATION = {
    "end_turn": ("ok", "final_reply"),
    "max_turn_requests": ("max_iterations", "max_iterations"),
    "invalid_output": ("invalid_output", "error"),
    "error": ("invoke_failed", "error"),
    "conversation_ended": ("ok", "conversation_ended"),
    "guardrail_denied": ("guardrail_denied", "guardrail_denied"),
    "refused": ("refused", "refused"),
    "context_too_long": ("context_too_long", "error"),
    "timeout": ("timeout", "timeout"),
    "park_expired": ("park_expired", "timeout"),
    "cancelled": ("cancelled", "cancelled"),
    "token_budget_exceeded": ("token_budget_exceeded", "token_budget_exceeded"),
}
CODES = (*dict.fromkeys(code for code, _ in CODE_AND_TERMINATION.values()), *get_args(ParkReason))
"""`ok`, and each error's code that a run can have."""
_Reason = StopReason | ParkReason | Literal["conversation_ended", "with_human"]
_PARK_MESSAGES = {
    "budget_exceeded": "This request has used up its budget, and is waiting for more.",
    "approval_required": "This request is waiting for approval.",
    "needs_reconciliation": "An action may or may not have happened, and is waiting to be checked.",
    "waiting": "This request is waiting for something to finish.",
}


@dataclass(slots=True)
class TurnResult:
    """The outcome of a turn.

    `iterations` counts model calls, and `tool_calls_count` the calls that were acted on. `error` is for the end
    user. `detail` is for you: the latest failure of a tool, hook or provider. A parked run has the park's reason as
    its `stop_reason`, and the details in `parked`. `agent` is the agent that has the conversation, which changes
    with a handoff.
    """

    success: bool
    response: str
    stop_reason: _Reason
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
    sources: list[dict[str, Any]] | None = None
    guardrail: dict[str, str] | None = None
    agent: str = ""
    cost_partial: bool = False
    cause: Cause | None = None
    cancelled_run: str | None = None


def result_of(state: State) -> TurnResult:
    ending = state.ending
    return TurnResult(
        success=state.completed,
        response=ending.reply if ending else "",
        stop_reason=_stop_reason(state),
        error=error_of(state),
        detail=state.detail,
        iterations=state.iterations,
        tool_calls_count=state.tool_calls,
        tokens_in=state.tokens_in,
        tokens_out=state.tokens_out,
        cost_usd=state.cost_usd,
        trail=trail_of(state),
        data=ending.data if ending else None,
        parked=park_of(state),
        run_id=state.start.run_id,
        reply_truncated=bool(ending and ending.truncated),
        tokens_cached=state.tokens_cached,
        estimated=state.estimated,
        sources=sources_of(state),
        guardrail=guardrail_of(state),
        agent=state.top.spec.agent_id,
        cost_partial=state.cost_partial,
        cause=ending.cause if ending else None,
        cancelled_run=state.cancelled_run,
    )


def code_of(reason: _Reason) -> str:
    """The response's code for a `stop_reason`."""
    return "ok" if reason == "with_human" else CODE_AND_TERMINATION.get(reason, [reason])[0]


def reason_of(ending: Ending) -> _Reason:
    return "conversation_ended" if ending.ends_conversation else ending.reason


def _stop_reason(state: State) -> _Reason:
    if state.park:
        return state.park.reason
    assert state.ending
    return "with_human" if state.is_with_human and state.completed else reason_of(state.ending)


def error_of(state: State) -> str | None:
    if state.park:
        return _PARK_MESSAGES[state.park.reason]
    return state.ending.message if state.ending and not state.completed else None


def trail_of(state: State) -> list[dict[str, Any]]:
    return state.trail + batch_trail(state)


def guardrail_of(state: State) -> dict[str, str] | None:
    denial = state.ending.denial if state.ending else None
    return {"cap_id": denial.cap_id, "direction": denial.direction} if denial else None


def sources_of(state: State) -> list[dict[str, Any]] | None:
    return None if state.sources is None else [*map(_source, state.sources)]


def _source(passage: Passage) -> dict[str, Any]:
    named = {"source": passage.source, "heading": passage.heading, "page": passage.page}
    return {name: value for name, value in named.items() if value is not None}


def outcome_of(state: State) -> tuple[str, str]:
    """A response's code (`ok` or the error's), and its `terminated_by`."""
    if state.park:
        return state.park.reason, "parked"
    assert state.ending
    if state.ending.refusal:
        return state.ending.refusal, "error"
    code, terminated_by = CODE_AND_TERMINATION[reason_of(state.ending)]
    if state.start.act and state.start.act.kind == "hand_back":
        return code, "handed_back"
    return code, "with_human" if state.is_with_human and code == "ok" else terminated_by


def usage_of(state: State) -> dict[str, Any]:
    usage: dict[str, Any] = {
        "tokens_in": state.tokens_in,
        "tokens_out": state.tokens_out,
        "iterations": state.iterations,
        "tool_calls": state.tool_calls,
    }
    if state.cost_usd is not None:
        usage["cost_usd"] = state.cost_usd
    if state.cost_partial:
        usage["cost_partial"] = True
    if state.tokens_cached:
        usage["tokens_cached"] = state.tokens_cached
    if state.estimated:
        usage["estimated"] = True
    return usage


def versions_of(state: State) -> dict[str, Any]:
    """The agent's latest `version`, and its `versions` if the run has had several."""
    found: dict[str, Any] = {"version": state.versions[-1]} if state.versions else {}
    return found | {"versions": state.versions} if len(state.versions) > 1 else found


def park_of(state: State) -> dict[str, Any] | None:
    if not (park := state.park):
        return None
    shown = {"id": park.id, "session_id": state.start.session_id, **park.details}
    return shown | {"expires_at": park.expires_at} if park.expires_at else shown
