"""Works out whether an MCP server can have acted on a call that failed.

No JSON-RPC code proves that it didn't: a handler may raise any code, and the TypeScript SDK gives -32602 for a
result that doesn't fit its schema. Only the HTTP status can prove it. The SDK raises the same error for every
status, so this module watches the responses.
"""

import json
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2
from mcp import Client, MCPError, types

UNREACHABLE = "the tool's server can't be reached"
_REJECTIONS = (400, 401, 402, 403, 404, 405, 406, 407, 410, 411, 413, 414, 415, 421, 429, 431)
_LOST_SESSION = (400, 404)
"""The statuses for a lost session. The specification says 404, and many servers send 400."""
_NO_SESSION = re.compile(
    r"session[ -]id|session (not found|(has )?(been )?terminated)|(valid|unknown) session|not initialized",
    re.I,
)
_ABOUT_SESSION = re.compile("session|not initialized", re.I)
_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)


@dataclass(slots=True)
class Evidence:
    """What the HTTP responses to one call showed."""

    accepted: bool = False
    """A response came that isn't a rejection, so the tool may have run."""
    status: int | None = None
    """The HTTP status with which the request was rejected."""
    had_session: bool = False
    blames_session: bool = False
    """The rejection was a 404, or its body mentions the session."""
    result: dict[str, Any] | None = None
    """The latest result, before the SDK validated it."""

    @property
    def may_have_lost_session(self) -> bool:
        return not self.accepted and self.had_session and self.status in _LOST_SESSION

    def never_ran(self, error: Exception) -> str | None:
        """Why the tool certainly didn't run, or None if it may have.

        Some servers answer a handler's exception with a 400, or with a 404 inside a session, so those prove
        nothing.
        """
        if self.accepted or self.status == 400 or self.may_have_lost_session:
            return None
        if self.status:
            return f"the tool's server turned the call away (HTTP {self.status})"
        return UNREACHABLE if isinstance(error.__cause__, _NOT_SENT) else None


_current: ContextVar[Evidence | None] = ContextVar("evidence", default=None)


@contextmanager
def collect() -> Iterator[Evidence]:
    """Collect evidence from the requests that this task makes inside the block."""
    token = _current.set(evidence := Evidence())
    try:
        yield evidence
    finally:
        _current.reset(token)


async def session_is_lost(client: Client) -> bool:
    """Check with a ping. A server that has lost the session rejects that too, and a failing handler doesn't."""
    with collect() as evidence, suppress(MCPError):
        await client.session.send_ping()
    return evidence.may_have_lost_session


async def note_result(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Middleware for the client: keep a tool's result before the SDK validates it."""
    result = await send(message)
    if (evidence := _current.get()) and message.method == "tools/call":
        evidence.result = result
    return result


async def note_response(response: httpx2.Response) -> None:
    """A response hook for the HTTP client: record whether the server rejected the request."""
    if (evidence := _current.get()) and not response.is_redirect:
        if response.status_code in _REJECTIONS and not await _is_the_tools_answer(response):
            evidence.status = response.status_code
            evidence.had_session = "mcp-session-id" in response.request.headers
            evidence.blames_session = response.status_code == 404 or bool(
                _ABOUT_SESSION.search(response.text)
            )
        else:
            evidence.accepted = True


async def _is_the_tools_answer(response: httpx2.Response) -> bool:
    """Whether a 4xx carries a handler's error: it has the call's id, and isn't about the session."""
    try:
        answer = json.loads(await response.aread())
        if answer["id"] is None or answer["id"] != json.loads(response.request.content)["id"]:
            return False
    except (ValueError, LookupError, TypeError):
        return False
    match answer:
        case {"error": {"code": code, "message": str(message)}} if response.status_code in _LOST_SESSION:
            return code == types.INTERNAL_ERROR or not _NO_SESSION.search(message)
    return True
