"""A provider over HTTP, on loopback, that speaks the OpenAI and Anthropic formats."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from aiohttp import web

from aw_mock.dialects import Anthropic, OpenAI, history_fault
from aw_mock.scripted import Script, ScriptedModel
from aw_runtime import Model, ModelRequest


class FakeProvider:
    """Serves a script, or any model, from a thread for the length of a `with` block.

    Like the real ones, it answers 400 to a history with an unanswered tool call. `url` is the base URL
    for Anthropic's client; add `/v1` for OpenAI's. `requests` holds the last 1,000 request bodies.
    """

    def __init__(self, answers: Script | Model) -> None:
        self._model: Any = answers if hasattr(answers, "complete") else ScriptedModel(answers)
        self._faults: deque[web.Response | None] = deque()
        self.requests: deque[dict[str, Any]] = deque(maxlen=1000)
        self.url = ""

    def fail(self, status: int, *, retry_after: float | None = None, message: str = "fake failure") -> None:
        """Answer one coming request with this status."""
        self._faults.append(
            _error(status, message, {"Retry-After": f"{retry_after:g}"} if retry_after else {})
        )

    def cut(self) -> None:
        """End one coming answer halfway."""
        self._faults.append(None)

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
        for dialect in (OpenAI(), Anthropic()):
            app.router.add_post(dialect.path, partial(self._answer, dialect))
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        stopped = asyncio.Event()
        self._stop = partial(asyncio.get_running_loop().call_soon_threadsafe, stopped.set)
        ready.set_result(f"http://127.0.0.1:{runner.addresses[0][1]}")
        await stopped.wait()
        await runner.cleanup()

    async def _answer(self, dialect: OpenAI | Anthropic, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        self.requests.append(body)
        faulty = bool(self._faults)
        if faulty and (refusal := self._faults.popleft()) is not None:
            return refusal
        messages = dialect.read(body)
        if fault := history_fault(messages):
            return _error(400, fault, {})
        last_asked = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
        step = sum(message.role == "assistant" for message in messages[last_asked:])
        answer = await self._model.complete(ModelRequest("", messages, [], step=step), None)
        if body.get("stream"):
            events = list(dialect.stream(answer))
            text = "".join(events[: len(events) // 2] if faulty else events)
            return web.Response(text=text, content_type="text/event-stream")
        if faulty and request.transport:
            request.transport.write(b'HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n{"id": ')
            request.transport.close()
        return web.json_response(dialect.whole(answer))


def _error(status: int, message: str, headers: dict[str, str]) -> web.Response:
    body = {"type": "error", "error": {"type": "api_error", "message": message}}
    return web.json_response(body, status=status, headers=headers)
