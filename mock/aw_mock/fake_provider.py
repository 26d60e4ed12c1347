"""A provider over HTTP, on loopback, that speaks Chat Completions, Responses and Anthropic's Messages."""

import asyncio
import json
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, Self, get_args

from aiohttp import web

from aw_mock.dialects.anthropic import Anthropic
from aw_mock.dialects.chat import Chat
from aw_mock.dialects.common import Dialect, Invalid, Quirk, history_fault
from aw_mock.dialects.responses import Responses
from aw_mock.dialects.schemas import check_schemas
from aw_mock.scripted import Script, ScriptedModel
from aw_runtime import Model, ModelRequest
from aw_runtime.core.history import tokens

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_TRICKLE_BYTES = 37
_LONGEST_SCRIPT = 100
_AZURE_PREFIXES = ("/openai", "/openai/v1", "/openai/deployments/{name}")


class FakeProvider:
    """Serves a script, or any model, from a thread for the length of a `with` block.

    The server answers 400 to requests that real providers refuse, and to those of more than `context_tokens`. It
    answers 429 to requests beyond `per_second`. `quirks` imitate particular servers.

    `url` is the base URL for Anthropic's client; add `/v1` for OpenAI's. `calls` counts the requests, `requests`
    holds the last 1,000 bodies, and `headers` holds their headers.
    """

    def __init__(
        self,
        answers: Script | Model,
        *,
        quirks: Iterable[Quirk] = (),
        context_tokens: int | None = None,
        per_second: int | None = None,
    ) -> None:
        self._model: Any = answers if hasattr(answers, "complete") else ScriptedModel(answers)
        self._quirks, self._context_tokens = frozenset(quirks), context_tokens
        if unknown := self._quirks - set(get_args(Quirk)):
            raise ValueError(f"there is no quirk {min(unknown)!r}; choose from {', '.join(get_args(Quirk))}")
        self._faults: deque[web.Response | Literal["cut", "stall"]] = deque()
        self.requests: deque[dict[str, Any]] = deque(maxlen=1000)
        self.headers: deque[Mapping[str, str]] = deque(maxlen=1000)
        self.url, self.calls = "", 0
        self._outage: int | None = None
        self._taken_at: deque[float] = deque(maxlen=per_second or 0)

    def fail(
        self,
        status: int,
        *,
        retry_after: float | None = None,
        message: str = "fake failure",
        code: str | None = None,
    ) -> None:
        """Answer the next request with this status.

        Calls to `fail`, `cut` and `stall` queue up, one for each request.
        """
        self._faults.append(response := _error(status, message, code))
        if retry_after:
            response.headers["Retry-After"] = f"{retry_after:g}"

    @contextmanager
    def outage(self, status: int = 500) -> Iterator[None]:
        """Answer every request with this status, for the length of a `with` block."""
        self._outage = status
        try:
            yield
        finally:
            self._outage = None

    def cut(self) -> None:
        """Close the connection halfway through the next answer."""
        self._faults.append("cut")

    def stall(self) -> None:
        """Stop sending halfway through the next answer, and keep the connection open."""
        self._faults.append("stall")

    def __enter__(self) -> Self:
        ready: Future[str] = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(ready)), daemon=True)
        self._thread.start()
        self.url = ready.result(30)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._thread.join()

    async def _serve(self, ready: Future[str]) -> None:
        app = web.Application(client_max_size=2**26)
        for dialect in (Chat(self._quirks), Responses(self._quirks), Anthropic(self._quirks)):
            for prefix in ("/v1", *_AZURE_PREFIXES):
                app.router.add_post(f"{prefix}/{dialect.path}", partial(self._answer, dialect))
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        stopped = asyncio.Event()
        self._stop = partial(asyncio.get_running_loop().call_soon_threadsafe, stopped.set)
        ready.set_result(f"http://127.0.0.1:{runner.addresses[0][1]}")
        await stopped.wait()
        await runner.cleanup()

    async def _answer(self, dialect: Dialect, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        self.requests.append(body)
        self.headers.append(request.headers)
        self.calls += 1
        fault = self._faults.popleft() if self._faults else self._refusal()
        if isinstance(fault, web.Response):
            return fault
        try:
            asked = self._read(dialect, body)
        except Invalid as error:
            return _error(400, str(error))
        answer = await self._model.complete(asked, None)
        if "cuts_prompt" in self._quirks:
            answer.tokens_in = min(_size(asked), self._context_tokens or _size(asked))
        if "format_blocks_calls" in self._quirks and (body.get("response_format") or body.get("text")):
            while answer.tool_calls and asked.step < _LONGEST_SCRIPT:  # The model skips to its reply.
                asked.step += 1
                answer = await self._model.complete(asked, None)
        if body.get("stream"):
            events = list(dialect.stream(answer, body))
            data = "".join(events[: len(events) // 2] if fault else events).encode()
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        else:
            data = json.dumps(dialect.whole(answer)).encode()
            response = web.StreamResponse(
                headers={"Content-Type": "application/json", "Content-Length": str(len(data))}
            )
            data = data[: len(data) // 2] if fault else data
        with suppress(ConnectionResetError):  # The client has given up.
            await response.prepare(request)
            await self._write(response, data)
        if fault == "stall":
            await asyncio.Event().wait()
        if fault:
            response.force_close()
        return response

    def _refusal(self) -> web.Response | None:
        if self._outage:
            return _error(self._outage, "fake outage")
        taken_at, now = self._taken_at, time.monotonic()
        if taken_at and len(taken_at) == taken_at.maxlen and now < taken_at[0] + 1:
            limited = _error(429, "Rate limit reached for requests", "rate_limit_exceeded")
            limited.headers["Retry-After"] = "1"
            return limited
        taken_at.append(now)
        return None

    def _read(self, dialect: Dialect, body: dict[str, Any]) -> ModelRequest:
        asked = dialect.read(body)
        messages = asked.messages
        if fault := history_fault(messages):
            raise Invalid(fault)
        check_schemas(asked, body.get("model", ""), isinstance(dialect, Anthropic))
        if "needs_tools" in self._quirks and not asked.tools and any(m.tool_calls for m in messages):
            raise Invalid(
                "The toolConfig field must be defined when using toolUse and toolResult content blocks."
            )
        limit = "cuts_prompt" not in self._quirks and self._context_tokens
        if limit and (size := _size(asked)) > limit:
            raise Invalid(dialect.too_long(size, limit))
        last_asked = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
        asked.step = sum(message.role == "assistant" for message in messages[last_asked:])
        return asked

    async def _write(self, response: web.StreamResponse, data: bytes) -> None:
        if "trickle" not in self._quirks:
            return await response.write(data)
        for at in range(0, len(data), _TRICKLE_BYTES):
            await response.write(data[at : at + _TRICKLE_BYTES])
            await asyncio.sleep(0.001)
        return None


def _size(asked: ModelRequest) -> int:
    return tokens([asked.system_prompt, asked.tools, [(m.content, m.tool_calls) for m in asked.messages]])


def _error(status: int, message: str, code: str | None = None) -> web.Response:
    """An error response that both OpenAI's and Anthropic's clients can read."""
    error = {"type": _TYPES.get(status, "api_error"), "message": message, "code": code}
    return web.json_response({"type": "error", "error": error}, status=status)
