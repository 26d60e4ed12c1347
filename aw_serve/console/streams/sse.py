"""Sends batches of events as a stream of Server-Sent Events."""

import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Self

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from aw_digits import write
from aw_serve.console.streams.following import KEEPALIVE_SECONDS, Batches
from aw_serve.console.streams.reader import Sent

Encoder = Callable[[Sent], Iterable[bytes]]
MEDIA_TYPE = "text/event-stream"
_KEEPALIVE = b": waiting\n\n"


def as_json(value: object) -> bytes:
    return write(value, inf_nan_mode="null")[0]


def data(value: object) -> bytes:
    return b"data: %b\n\n" % as_json(value)


def as_it_is(sent: Sent) -> list[bytes]:
    """A live event in our own form. A `response` event's data is the response."""
    id_, event = sent
    return [
        b"event: %b\ndata: %b\nid: %b\n\n"
        % (event["type"].encode(), as_json(event.get("body", event)), id_.encode())
    ]


class EventStream(StreamingResponse):
    def __init__(self, first: list[Sent], batches: Batches, encode: Encoder, opening: bytes = b"") -> None:
        self.first, self._encode, self._batches, self.aclose = first, encode, batches, batches.aclose
        super().__init__(self._chunks(opening, first), 200, {"X-Accel-Buffering": "no"}, MEDIA_TYPE)

    @classmethod
    async def of(cls, batches: Batches, encode: Encoder = as_it_is, opening: bytes = b"") -> Self:
        """Takes the first batch now, so that a store's fault can still be an HTTP status."""
        return cls(await anext(batches), batches, encode, opening)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._batches):
            await super().__call__(scope, receive, send)

    async def _chunks(self, opening: bytes, batch: list[Sent] | None) -> AsyncGenerator[bytes]:
        if opening:
            yield opening
        sent_at = time.monotonic()
        while batch is not None:
            chunk = b"".join(part for sent in batch for part in self._encode(sent))
            if chunk or time.monotonic() > sent_at + KEEPALIVE_SECONDS / 2:
                yield chunk or _KEEPALIVE
                sent_at = time.monotonic()
            batch = await anext(self._batches, None)
