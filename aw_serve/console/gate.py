"""Middleware for authentication, body limits, security headers and the access log.

A body is read only after its sender has been authenticated, unless the path is public.
"""

import asyncio
import time
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from urllib.parse import parse_qsl

import structlog
from fastapi import Request, Response
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aw_bridge.protocol.values import FEW_VALUES, MAX_VALUES, TOO_MANY, count_values
from aw_runtime.engine.faults import locate
from aw_serve.console.auth import Authenticator, Visit, is_api
from aw_serve.console.drain import Drain
from aw_serve.console.problems import Problem, problem_of

log = structlog.get_logger()
MAX_BODY = 2**20
_LIMITS = dict.fromkeys(("/v1/turns", "/v1/ai-sdk/", "/v1/ag-ui/", "/v1/chat/"), 32 * 2**20) | {
    "/sign-in": 4096
}
"""By how the path begins."""
_BODY_SECONDS = 60
_MAX_VALUES_HELD = 10 * MAX_VALUES
_OPEN_PATHS = ("/sign-in", "/sign-out", "/healthz", "/openapi.json")
_OPEN_FOLDERS = ("/static/", "/sign-in/", "/v1/waits/")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}


class Gate:
    def __init__(
        self, app: ASGIApp, auth: Authenticator, drain: Drain, explain: Callable[[Request, Problem], Response]
    ) -> None:
        self._app, self._auth, self._explain = app, auth, explain
        self._drain = drain
        self._values_held, self._freed = Counter[str](), asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, began, status = Request(scope, receive), time.monotonic(), 0
        visit = scope["visit"] = Visit()

        async def send_guarded(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, headers = message["status"], MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["Cache-Control"] = "no-cache" if scope["path"].startswith("/static/") else "no-store"
            await send(message)

        try:
            # A streamed turn has already sent its status, so it ends itself with a final event.
            async with self._drain.limit(unless=lambda: bool(status)):
                body = await self._admit(request, visit)
                async with self._reserve_values(body, visit.user.name if visit.user else ""):
                    await self._app(scope, _replaying(_as_json(request, body), receive), send_guarded)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not (problem := problem_of(error)):
                log.error("unexpected error", error=locate(error))
                problem = Problem(500, "The console failed. Its log says where.")
            if not status:
                await self._explain(request, problem)(scope, receive, send_guarded)
        # Log the route's pattern, since the path and query may hold a token or a user's text.
        (log.debug if request.method == "GET" and status < 400 else log.info)(
            "http",
            method=request.method[:16],
            route=getattr(scope.get("route"), "path", ""),
            status=status,
            user=visit.user.name if visit.user else "",
            ms=round((time.monotonic() - began) * 1000),
        )

    async def _admit(self, request: Request, visit: Visit) -> bytes:
        path = request.scope["path"]
        if not (path in _OPEN_PATHS or path.startswith(_OPEN_FOLDERS)):
            await self._auth.identify(request, visit)
            if not visit.user:
                is_from_a_page = (
                    not is_api(request) or "x-csrf-token" in request.headers or "cookie" in request.headers
                )
                raise Problem(
                    401, "You are signed out." if is_from_a_page else "Send `Authorization: Bearer TOKEN`."
                )
        if request.method in ("GET", "HEAD"):
            return b""
        if not is_api(request) and request.headers.get("sec-fetch-site") not in (None, "same-origin", "none"):
            raise Problem(403, "Another site can't send the console's forms.")
        body = await _read_body(
            request, next((most for start, most in _LIMITS.items() if path.startswith(start)), MAX_BODY)
        )
        if is_api(request):
            visit.check_csrf(request)
            return body
        visit.form = {}
        with suppress(ValueError):
            visit.form = dict(parse_qsl(body.decode(), keep_blank_values=True, max_num_fields=5000))
        visit.check_csrf(request)
        return b""

    @asynccontextmanager
    async def _reserve_values(self, body: bytes, user: str) -> AsyncIterator[None]:
        """Limit the JSON values that open requests hold in memory. A body with few values never waits.

        A user may hold only as many as remain free, so that one user's long turns leave room for other users.
        """
        if (values := count_values(body)) > MAX_VALUES:
            raise Problem(413, TOO_MANY)
        values = values if values > FEW_VALUES else 0
        while values and self._values_held.total() + self._values_held[user] + values > _MAX_VALUES_HELD:
            self._freed.clear()
            await self._freed.wait()
        self._values_held[user] += values
        try:
            yield
        finally:
            self._values_held -= Counter({user: values})
            self._freed.set()


async def _read_body(request: Request, limit: int) -> bytes:
    size = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit} bytes"
    too_large, body = Problem(413, f"The body is over {size}."), bytearray()
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise Problem(408, f"The body didn't arrive in {_BODY_SECONDS} s.") from None
    return bytes(body)


def _as_json(request: Request, body: bytes) -> bytes:
    """Validate the body as JSON, whatever its Content-Type. Python's parser would accept NaN and lone surrogates."""
    try:
        if body := body.removeprefix(BOM_UTF8):
            from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise Problem(400, f"The body is not JSON in UTF-8: {error}.") from None
    MutableHeaders(scope=request.scope)["content-type"] = "application/json"
    return body


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
