"""A run's outcome as a response body."""

from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from aw_bridge.protocol import responses
from aw_ledger.errors import LedgerDamaged
from aw_runtime.core.result import (
    error_of,
    guardrail_of,
    outcome_of,
    park_of,
    sources_of,
    trail_of,
    usage_of,
    versions_of,
)
from aw_runtime.core.state import Ending, State
from aw_serve.dispatch.rules.verdicts import UNFINISHED
from aw_serve.dispatch.rules.writes import UNTOUCHED, Writes, is_retryable


def response_of(state: State, writes: Writes = UNTOUCHED) -> tuple[str, bytes]:
    """`ok` or the error's code, and the body."""
    ending, (code, terminated_by) = state.ending, outcome_of(state)
    output: dict[str, Any] = {
        "reply": ending.reply if ending else "",
        "terminated_by": terminated_by,
        "run_id": state.start.run_id,
        "usage": usage_of(state),
        "trail": trail_of(state),
    }
    output |= versions_of(state)
    if state.start.spec.colleagues:
        output["agent"] = state.top.spec.agent_id
    if state.start.act:
        output["by"] = state.start.act.by
    if state.cancelled_run:
        output["cancelled_run"] = state.cancelled_run
    if state.sources is not None:
        output["sources"] = sources_of(state)
    if ending and code == "ok":
        if ending.truncated:
            output["reply_truncated"] = True
        if state.spec.output_schema is not None:
            output["data"] = ending.data
        return code, responses.success(output)
    if state.park:
        output["parked"] = park_of(state)
    if guardrail := guardrail_of(state):
        output["guardrail"] = guardrail
    retryable = is_retryable(bool(ending and ending.transient and not state.final), writes)
    return code, responses.failure(
        code,
        error_of(state) or output["reply"],
        retryable=retryable,
        output=output,
        cause=ending.cause if ending else None,
    )


def unfinished_response(state: State) -> bytes:
    """A `timeout` that shows how far the run has got, for a caller who can't wait for its end."""
    return response_of(replace(state, park=None, ending=Ending("timeout", message=UNFINISHED)))[1]


def error_in(body: bytes) -> dict[str, Any]:
    error: dict[str, Any] = from_json(body).get("error", {})
    return error


def run_id_in(body: bytes) -> str:
    try:
        run_id: str = (from_json(body)["output"] or {}).get("run_id") or ""
    except (ValueError, LookupError, TypeError, AttributeError):
        raise LedgerDamaged("the stored result is not a response") from None
    return run_id
