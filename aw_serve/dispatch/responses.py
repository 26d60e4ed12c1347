"""A run's outcome as a response body."""

from typing import Any

from pydantic_core import from_json

from aw_bridge.protocol import responses
from aw_ledger.ledger import LedgerDamaged
from aw_runtime.core.result import result_of
from aw_runtime.core.state import State

_CODE_AND_TERMINATION = {
    "end_turn": ("ok", "final_reply"),
    "max_turn_requests": ("max_iterations", "max_iterations"),
    "invalid_output": ("invalid_output", "error"),
    "error": ("invoke_failed", "error"),
    "refused": ("refused", "refused"),
    "context_too_long": ("context_too_long", "error"),
    "timeout": ("timeout", "timeout"),
    "cancelled": ("cancelled", "cancelled"),
    "token_budget_exceeded": ("token_budget_exceeded", "token_budget_exceeded"),
}


def response_of(state: State) -> tuple[str, bytes]:
    """`ok` or the error's code, and the body."""
    result = result_of(state)
    code, terminated_by = _CODE_AND_TERMINATION.get(result.stop_reason) or (result.stop_reason, "parked")
    usage: dict[str, Any] = {
        "tokens_in": result.tokens_in,
        "tokens_out": result.tokens_out,
        "iterations": result.iterations,
        "tool_calls": result.tool_calls_count,
    }
    if result.cost_usd is not None:
        usage["cost_usd"] = result.cost_usd
    if result.tokens_cached:
        usage["tokens_cached"] = result.tokens_cached
    if result.estimated:
        usage["estimated"] = True
    output: dict[str, Any] = {
        "reply": result.response,
        "terminated_by": terminated_by,
        "run_id": result.run_id,
        "usage": usage,
        "trail": result.trail,
    }
    if code == "ok":
        if result.reply_truncated:
            output["reply_truncated"] = True
        if state.start.spec.output_schema is not None:
            output["data"] = result.data
        return code, responses.success(output)
    if result.parked:
        output["parked"] = result.parked
    retryable = bool(state.ending and state.ending.transient and not state.final)
    return code, responses.failure(code, result.error or result.response, retryable=retryable, output=output)


def run_id_in(body: bytes) -> str:
    try:
        run_id: str = (from_json(body)["output"] or {}).get("run_id") or ""
    except (ValueError, LookupError, TypeError, AttributeError):
        raise LedgerDamaged("the stored result is not a response") from None
    return run_id
