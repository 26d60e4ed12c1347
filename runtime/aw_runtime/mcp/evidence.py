"""Tells, of a call over HTTP that failed, whether its server can have acted on it.

The SDK makes one error of every status, so this watches the responses.
"""

import json
import re
from contextvars import ContextVar
from dataclasses import dataclass

import httpx2
from mcp import types

_TURNED_AWAY = (400, 401, 402, 403, 404, 405, 406, 407, 410, 411, 413, 414, 415, 421, 429, 431)
_NO_SESSION = re.compile(
    r"session[ -]id|session (not found|(has )?(been )?terminated)|(valid|unknown) session|not initialized",
    re.I,
)
_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)


@dataclass(slots=True)
class Evidence:
    accepted: bool = False
    """A response came that doesn't rule it out."""
    status: int | None = None
    """With which it was turned away."""
    had_session: bool = False

    @property
    def lost_session(self) -> bool:
        """The specification says 404, and many servers say 400."""
        return not self.accepted and self.had_session and self.status in (400, 404)

    def never_ran(self, error: Exception) -> str | None:
        """The reason, if that is certain."""
        if self.accepted:
            return None
        if self.status:
            return f"the tool's server turned the call away (HTTP {self.status})"
        return UNREACHABLE if isinstance(error.__cause__, _NOT_SENT) else None


UNREACHABLE = "the tool's server can't be reached"
current: ContextVar[Evidence | None] = ContextVar("evidence", default=None)


async def note_response(response: httpx2.Response) -> None:
    if (evidence := current.get()) and not response.is_redirect:
        if response.status_code in _TURNED_AWAY and not await _is_the_tools_answer(response):
            evidence.status = response.status_code
            evidence.had_session = "mcp-session-id" in response.request.headers
        else:
            evidence.accepted = True


async def _is_the_tools_answer(response: httpx2.Response) -> bool:
    """Some servers give a handler's error a 400 or 404. It then bears the call's id, and isn't about the session."""
    if response.status_code not in (400, 404):
        return False
    try:
        answer = json.loads(await response.aread())
        own = answer["id"] is not None and answer["id"] == json.loads(response.request.content)["id"]
        error = answer["error"]
        return own and (error["code"] == types.INTERNAL_ERROR or not _NO_SESSION.search(error["message"]))
    except (ValueError, LookupError, TypeError):
        return False
