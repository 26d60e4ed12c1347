"""A typed client for callers."""

import asyncio
import json
import ssl
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any, Self

from pydantic_core import to_json

from aw_bridge import requests as wire
from aw_bridge.frames import Frame, head_of
from aw_bridge.link import Link, connect
from aw_bridge.responses import LiveEvent, Response, SessionStatus
from aw_bridge.socket import NatsAccess, Socket, Unavailable

_NOBODY_SECONDS = 5
_STORE_SECONDS = 2


class Client:
    """Use it in `async with`. After a lost connection it asks again under the same dispatch id.

    A failed turn is a `Response` whose `ok` is false. No response within `timeout` seconds is a
    TimeoutError, and Unavailable means that NATS is away or that nothing takes requests.
    """

    def __init__(
        self,
        url: str = "nats://127.0.0.1:4222",
        *,
        tenant: str = "default",
        env: str = "default",
        root: str = "greentic.agentic",
        timeout: float = 120,
        user: str | None = None,
        password: str | None = None,
        token: str | None = None,
        nkey_file: str | None = None,
        creds_file: str | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        for name, value in (("tenant", tenant), ("env", env)):
            if not wire.NAME.fullmatch(value.encode()):
                raise ValueError(f"{name} must be 1 to 128 letters, digits, dots, dashes or underscores")
        if not wire.ROOT.fullmatch(root):
            raise ValueError("root must be a subject with no wildcard, such as greentic.agentic")
        urls = tuple(part.strip() for part in url.split(","))
        self._access = NatsAccess(urls, user, password, token, nkey_file, creds_file, tls)
        self._headers = [(wire.TENANT, tenant.encode()), (wire.ENV, env.encode())]
        self._subject = f"{root}.request.v1".encode()
        self._timeout = timeout
        self._has_stream = False

    async def __aenter__(self) -> Self:
        self._link = Link(self._access)
        self._keeper = asyncio.create_task(self._link.run(first=await connect(self._access)))
        await self._link.connected()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._keeper.cancel()
        await asyncio.wait([self._keeper])

    async def call(
        self,
        agent: str,
        text: str,
        *,
        session: str | None = None,
        input: Mapping[str, Any] | None = None,
        dispatch_id: str | None = None,
        on_event: Callable[[LiveEvent], None] | None = None,
    ) -> Response:
        """Run one turn. `input` adds fields for tools to read. Calls with one `dispatch_id` run once."""
        return await self._ask(agent, "", _turn_input(text, session, input), dispatch_id, on_event)

    def stream(
        self,
        agent: str,
        text: str,
        *,
        session: str | None = None,
        input: Mapping[str, Any] | None = None,
        dispatch_id: str | None = None,
    ) -> AsyncGenerator[LiveEvent | Response]:
        """Like `call`, but yields the live events, and the response last."""
        return self._exchange(agent, "", _turn_input(text, session, input), dispatch_id, True)

    async def resume(
        self,
        session: str,
        park_id: str,
        *,
        approve: bool | Mapping[str, bool] | None = None,
        reason: str | None = None,
        extend: Mapping[str, float] | None = None,
        resolve: Mapping[str, Any] | None = None,
        dispatch_id: str | None = None,
        on_event: Callable[[LiveEvent], None] | None = None,
    ) -> Response:
        """Carry on a parked run, with whichever of `approve`, `extend` and `resolve` its park asks for."""
        answers = {"approve": approve, "reason": reason, "extend": extend, "resolve": resolve}
        given = {"session_id": session, "park_id": park_id} | {
            k: v for k, v in answers.items() if v is not None
        }
        return await self._ask("-", "aw.resume", given, dispatch_id, on_event)

    async def cancel(self, session: str) -> bool:
        """End the session's running or parked turn. False if there was none."""
        return bool((await self._operate("aw.cancel", session))["cancelled"])

    async def status(self, session: str) -> SessionStatus:
        return SessionStatus.model_validate(await self._operate("aw.status", session))

    async def forget(self, session: str) -> bool:
        """Cancel, then erase the session's history, journals and results. False if there were none."""
        return bool((await self._operate("aw.forget", session))["forgotten"])

    async def _operate(self, operation: str, session: str) -> dict[str, Any]:
        response = await self._ask("-", operation, {"session_id": session}, None, None)
        if response.error:
            raise (ValueError if response.error.code == "invalid_request" else Unavailable)(
                response.error.message
            )
        assert response.output
        return response.output.model_dump(exclude_unset=True)

    async def _ask(
        self,
        agent: str,
        operation: str,
        given: dict[str, Any],
        dispatch_id: str | None,
        on_event: Callable[[LiveEvent], None] | None,
    ) -> Response:
        async with aclosing(
            self._exchange(agent, operation, given, dispatch_id, on_event is not None)
        ) as items:
            async for item in items:
                if isinstance(item, Response):
                    return item
                if on_event:
                    on_event(item)
        raise AssertionError("an exchange ends with a response")

    async def _exchange(
        self, agent: str, operation: str, given: dict[str, Any], dispatch_id: str | None, stream: bool
    ) -> AsyncGenerator[LiveEvent | Response]:
        dispatch = (dispatch_id or uuid.uuid4().hex).encode()
        if b"\r" in dispatch or b"\n" in dispatch:
            raise ValueError("dispatch_id has a line break")
        # The correlation id would be the session of a call that names none, so it is unique to the dispatch.
        headers = [*self._headers, (wire.DISPATCH_ID, dispatch), (wire.CORRELATION_ID, dispatch)]
        headers += [(wire.STREAM, b"true")] * stream

        def body(seconds: float) -> bytes:
            return to_json(
                {"target": agent, "operation": operation, "input": given, "deadline_ms": int(seconds * 1000)}
            )

        async with aclosing(self._frames(self._subject, headers, body)) as frames:
            async for frame in frames:
                if wire.EVENT.lower() in frame.headers:
                    yield LiveEvent.model_validate_json(frame.body)
                else:
                    yield read_response(frame)
                    return

    async def _frames(
        self, subject: bytes, headers: list[tuple[bytes, bytes]], body: Callable[[float], bytes]
    ) -> AsyncGenerator[Frame]:
        """Publish, again whenever the request or its response may have been lost, and yield what comes back."""
        clock = asyncio.get_running_loop().time
        began = clock()
        deadline = began + self._timeout
        while True:
            try:
                socket = await asyncio.wait_for(self._link.connected(), deadline - clock())
            except TimeoutError:
                raise Unavailable(self._link.fault) from None
            with _Attempt(socket) as attempt:
                head = head_of([*headers, (wire.REPLY_TO, attempt.inbox)])
                if not socket.send(subject, body(max(0, deadline - clock())), head, attempt.receipt):
                    raise ValueError(
                        f"the request is over the server's max_payload of {socket.max_payload} bytes"
                    )
                sent, stored = clock(), False
                while not socket.closed.is_set() or attempt.frames:
                    frame = await attempt.next(0.25)
                    if frame and frame.subject == attempt.inbox:
                        stored = True
                        yield frame
                    elif frame and frame.body and "error" not in json.loads(frame.body):
                        stored = self._has_stream = True
                    elif frame:
                        if clock() > min(deadline - 0.25, began + _NOBODY_SECONDS) and not self._has_stream:
                            raise Unavailable(
                                f"nothing takes requests on {subject.decode()}: is aw-serve running?"
                            )
                        await asyncio.sleep(0.1)
                        break
                    elif self._has_stream and not stored and clock() > sent + _STORE_SECONDS:
                        break
                    if clock() > deadline + 0.5:
                        break
            if clock() > deadline:
                raise TimeoutError(f"no response in {self._timeout:g} s")


class _Attempt:
    """The subjects on which one publish is answered: by the stream on `receipt`, and by a worker on `inbox`."""

    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._arrived = asyncio.Event()
        self.frames: list[Frame] = []
        self.inbox, self.receipt = socket.listen(self._add), socket.listen(self._add)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.stop_listening(self.inbox)
        self._socket.stop_listening(self.receipt)

    def _add(self, frame: Frame) -> None:
        self.frames.append(frame)
        self._arrived.set()

    async def next(self, seconds: float) -> Frame | None:
        if not self.frames:
            self._arrived.clear()
            timer = asyncio.get_running_loop().call_later(seconds, self._arrived.set)
            await self._arrived.wait()
            timer.cancel()
        return self.frames.pop(0) if self.frames else None


def read_response(frame: Frame) -> Response:
    response = Response.model_validate(json.loads(frame.body))
    if wire.REPLAYED.lower() in frame.headers:
        response.replayed = True
    return response


def _turn_input(text: str, session: str | None, more: Mapping[str, Any] | None) -> dict[str, Any]:
    return {**(more or {}), "user_text": text} | ({"session_id": session} if session else {})


async def resend(client: Client, request: Frame, dispatch_id: str) -> Response:
    """Publish a stored request as it was, but as a new dispatch that is answered to this client."""
    replaced = (wire.DISPATCH_ID.lower(), b"aw-", b"nats-")
    headers = [(name, value) for name, value in request.headers.items() if not name.startswith(replaced)]
    headers.append((wire.DISPATCH_ID, dispatch_id.encode()))
    async with aclosing(client._frames(client._subject, headers, lambda _: request.body)) as frames:
        return read_response(await anext(frames))
