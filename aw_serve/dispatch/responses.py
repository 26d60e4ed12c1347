"""A run's outcome as a response body."""

from typing import Any

from pydantic_core import from_json

from aw_bridge.protocol import responses
from aw_ledger.errors import LedgerDamaged
from aw_runtime.core.result import outcome_of, result_of, usage_of
from aw_runtime.core.state import State


def response_of(state: State) -> tuple[str, bytes]:
    """`ok` or the error's code, and the body."""
    result = result_of(state)
    code, terminated_by = outcome_of(state)
    output: dict[str, Any] = {
        "reply": result.response,
        "terminated_by": terminated_by,
        "run_id": result.run_id,
        "usage": usage_of(state),
        "trail": result.trail,
    }
    if state.start.spec.colleagues:
        output["agent"] = result.agent
    if result.sources is not None:
        output["sources"] = result.sources
    if code == "ok":
        if result.reply_truncated:
            output["reply_truncated"] = True
        if state.spec.output_schema is not None:
            output["data"] = result.data
        return code, responses.success(output)
    if result.parked:
        output["parked"] = result.parked
    if result.guardrail:
        output["guardrail"] = result.guardrail
    retryable = bool(state.ending and state.ending.transient and not state.final)
    return code, responses.failure(code, result.error or result.response, retryable=retryable, output=output)


def run_id_in(body: bytes) -> str:
    try:
        run_id: str = (from_json(body)["output"] or {}).get("run_id") or ""
    except (ValueError, LookupError, TypeError, AttributeError):
        raise LedgerDamaged("the stored result is not a response") from None
    return run_id
