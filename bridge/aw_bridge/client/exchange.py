"""Sends a request, and publishes it again whenever the request or its response may have been lost."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import DENIED, Socket
from aw_bridge.jetstream.api import ApiError
from aw_bridge.protocol.frames import Frame, head_of
from aw_bridge.protocol.requests import DISPATCH_ID, REPLY_TO

_NO_RESPONDER_SECONDS = 5
_RECEIPT_SECONDS = 2
_TICK = 0.25


class RequestChannel:
    """The connection and subject on which requests are published.

    Once a stream has been seen to capture the subject, a missing receipt means that the request was lost.
    """

    def __init__(self, link: Link, subject: bytes) -> None:
        self.link, self.subject = link, subject
        self.has_stream = False


class Exchange:
    """A request and its response.

    `body` builds the request's body from the seconds that are left. With `until_stored`, the exchange ends as soon as
    the stream has stored the request.
    """

    def __init__(
        self,
        channel: RequestChannel,
        headers: list[tuple[bytes, bytes]],
        body: Callable[[float], bytes],
        timeout: float,
        *,
        until_stored: bool = False,
    ) -> None:
        self.stored, self._until_stored = False, until_stored
        self._channel, self._headers, self._body, self._timeout = channel, headers, body, timeout
        self._clock = asyncio.get_running_loop().time
        self._began = self._clock()
        self._refusal = f"nothing takes requests on {channel.subject.decode()}: is aw-serve running?"
        self._maybe_taken = 0
        """The number of publishes that were not refused, and so may run."""

    async def frames(self) -> AsyncGenerator[Frame]:
        """Yield the live events, and then the response. The caller must stop at the response."""
        channel = self._channel
        while (left := self._left()) > 0:
            try:
                socket = await asyncio.wait_for(channel.link.connected(), left)
            except TimeoutError:
                break
            async with aclosing(self._attempt(socket)) as frames:
                async for frame in frames:
                    yield frame
            if self.stored and self._until_stored:
                return
            if (
                not self._maybe_taken
                and not channel.has_stream
                and self._clock() > self._began + _NO_RESPONDER_SECONDS
            ):
                break
        if self._maybe_taken:
            dispatch = dict(self._headers).get(DISPATCH_ID)
            named = f", as the dispatch {dispatch.decode()}" if dispatch else ""
            raise TimeoutError(f"no response in {self._timeout:g} s; it may yet run{named}")
        raise Unavailable(self._refusal if channel.link.socket else channel.link.fault)

    def _left(self) -> float:
        return self._began + self._timeout - self._clock()

    async def _attempt(self, socket: Socket) -> AsyncGenerator[Frame]:
        """Publish once, and yield what a replica sends to `inbox`. The stream's answer comes on `receipt`."""
        channel, arrivals = self._channel, asyncio.Queue[Frame | None]()
        await socket.drain()
        inbox = socket.listen(arrivals.put_nowait)
        receipt = socket.listen(arrivals.put_nowait, channel.subject)
        try:
            head = head_of([*self._headers, (REPLY_TO, inbox)])
            if not socket.send(channel.subject, self._body(max(0, self._left())), head, receipt):
                raise ValueError(
                    f"the request is over the server's max_payload of {socket.max_payload} bytes"
                )
            self._maybe_taken += 1
            receipt_due: float | None = self._clock() + _RECEIPT_SECONDS
            while not arrivals.empty() or (not socket.closed.is_set() and self._left() > -_TICK):
                tick = asyncio.get_running_loop().call_later(_TICK, arrivals.put_nowait, None)
                frame = await arrivals.get()
                tick.cancel()
                if frame is None:
                    if channel.has_stream and receipt_due and self._clock() > receipt_due:
                        return
                elif frame.subject == inbox:
                    receipt_due = None
                    yield frame
                elif frame.body and "error" not in json.loads(frame.body):
                    receipt_due, channel.has_stream, self.stored = None, True, True
                    if self._until_stored:
                        return
                else:
                    self._on_refusal(frame)
                    await asyncio.sleep(0.1)
                    return
        finally:
            socket.stop_listening(inbox)
            socket.stop_listening(receipt)

    def _on_refusal(self, receipt: Frame) -> None:
        """Record a refused publish. Raise if the refusal is permanent and no earlier publish may have been accepted."""
        self._maybe_taken -= 1
        error = ApiError(json.loads(receipt.body)["error"]) if receipt.body else None
        if error:
            self._refusal = str(error)
        elif receipt.status == DENIED:
            self._refusal = f"NATS denies publishing to {self._channel.subject.decode()}"
        if not self._maybe_taken and (receipt.status == DENIED or (error and not error.passing)):
            raise (ValueError if error and error.too_large else Unavailable)(self._refusal)
