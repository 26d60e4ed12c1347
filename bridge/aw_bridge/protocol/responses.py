"""Response bodies: how a worker writes them, and the types in which a client reads them."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from aw_bridge.protocol.codes import ERROR_CODES
from aw_digits import dumps, loads


def success(output: dict[str, Any]) -> bytes:
    return dumps({"ok": True, "events": [], "output": output})


def failure(
    code: str,
    message: str,
    *,
    retryable: bool = False,
    output: dict[str, Any] | None = None,
    cause: str | None = None,
) -> bytes:
    error = {"code": code, "message": message, "retryable": retryable} | ({"cause": cause} if cause else {})
    return dumps({"ok": False, "events": [], "output": output, "error": error})


def fit(body: bytes, room: int) -> bytes:
    """Return the response if it fits in `room`. Otherwise drop its trail, or else give `response_too_large`."""
    if len(body) <= room:
        return body
    response = loads(body)
    output = response["output"] or {}
    if "trail" in output:
        output.update(trail=[], trail_truncated=True)
        if len(shorter := dumps(response)) <= room:
            return shorter
    return failure(
        "response_too_large", f"The reply is too large to send. Its run id is {output.get('run_id')}."
    )


def without_summary(body: bytes) -> bytes:
    """The response without its trail's summary, which may tell of other users' turns."""
    if b'"compaction"' not in body:
        return body
    output = (response := loads(body))["output"] or {}
    if "trail" in output:
        output["trail"] = [entry for entry in output["trail"] if entry["kind"] != "compaction"]
    return dumps(response)


class _Wire(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class Usage(_Wire):
    tokens_in: int = 0
    tokens_out: int = 0
    iterations: int = 0
    tool_calls: int = 0
    cost_usd: float | None = None
    cost_partial: bool = False
    tokens_cached: int = 0
    estimated: bool = False


class ApprovalRule(_Wire):
    groups: list[str] = []
    count: int = 1
    by: str = "staff"


class Call(_Wire):
    call_id: str
    name: str
    args: dict[str, Any]
    warning: str | None = None
    approval: ApprovalRule | None = None
    approved_by: list[str] = []


class Park(_Wire):
    """What a parked run waits for.

    An approval has `calls` and `also`. A reconciliation or a wait has `call`. A budget has `budget`, `limit` and
    `observed`.
    """

    id: str
    session_id: str
    calls: list[Call] = []
    also: list[Call] = []
    approved_by: list[str] = []
    call: Call | None = None
    check: str | None = None
    budget: str | None = None
    limit: int | float | None = None
    observed: int | float | None = None
    expires_at: str | None = None
    agent: str | None = None


class Source(_Wire):
    """The source of a passage that the model was shown."""

    source: str
    heading: str | None = None
    page: int | None = None


class Denial(_Wire):
    cap_id: str
    direction: str


class Output(_Wire):
    reply: str = ""
    reply_truncated: bool = False
    terminated_by: str = ""
    run_id: str | None = None
    usage: Usage | None = None
    trail: list[dict[str, Any]] = []
    trail_truncated: bool = False
    data: Any = None
    parked: Park | None = None
    sources: list[Source] = []
    guardrail: Denial | None = None
    cancelled_run: str | None = None
    version: str | None = None
    versions: list[str] = []
    by: str | None = None
    agent: str | None = None


class Error(_Wire):
    code: str = Field(
        description="\n".join(f"- `{code}`: {meaning}" for code, meaning in ERROR_CODES.items())
    )
    message: str
    retryable: bool = False
    cause: str | None = None


class Response(_Wire):
    """A response's body. `replayed` says that it came from the ledger."""

    ok: bool
    output: Output | None = None
    error: Error | None = None
    replayed: bool = False

    @property
    def reply(self) -> str:
        return self.output.reply if self.output else ""

    @property
    def parked(self) -> Park | None:
        return self.output.parked if self.output else None


class SessionStatus(_Wire):
    state: str
    run_id: str | None = None
    parked: Park | None = None
    with_human: bool = False


class RunResult(_Wire):
    """A run's state, with its latest outcome in `response`."""

    state: str
    response: Response | None = None


class Erasure(_Wire):
    """What a forget did. `not_erased` says, for each place that still has something, why it does."""

    forgotten: bool
    erased: dict[str, int] = {}
    not_erased: dict[str, str] = {}


class HistoryTurn(_Wire):
    number: int
    run_id: str | None
    user: str
    reply: str
    by: str | None = None
    """Set if a member of staff gave the reply."""


class LiveEvent(_Wire):
    """An event of a running turn.

    `model.delta` has `text`. A tool's events have `name` and `call_id`, and `args` or `result`.
    In a team's run every event has `agent`. A sub-agent's events have `parent_call_id`, the call that asked it.
    """

    type: str
    run_id: str
    seq: int
    text: str = ""
    name: str = ""
    call_id: str = ""
    args: dict[str, Any] | None = None
    result: Any = None
    agent: str = ""
    parent_call_id: str = ""
