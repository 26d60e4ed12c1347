"""Reads a stream that trickles in batches, since waking for each token is most of a streamed turn's CPU."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import aiohttp

JOIN_SECONDS = 0.048
_AT_ONCE_SECONDS = 0.002
"""A read that is this quick found its data waiting."""


class Pacer:
    def __init__(self) -> None:
        self.may_hold = False
        """Set once the answer's first text has been passed on, since that is never held."""
        self._asked_at, self._trickles, self._received = time.monotonic(), False, 0

    def note_read(self, response: aiohttp.ClientResponse | None) -> None:
        self._trickles |= self.may_hold and time.monotonic() > self._asked_at + _AT_ONCE_SECONDS
        self._received = response.content.total_bytes if response else 0

    async def before_read(self, response: aiohttp.ClientResponse | None) -> None:
        """Leave the socket alone for a while, if the response is still coming on it and none of it is waiting."""
        is_all_read = response and response.content.total_bytes == self._received
        transport = response and response.connection and response.connection.transport
        if self._trickles and is_all_read and transport and transport.is_reading():
            transport.pause_reading()
            try:
                await asyncio.sleep(
                    JOIN_SECONDS - time.monotonic() % JOIN_SECONDS
                )  # All turns wake together.
            finally:
                if not transport.is_closing():
                    transport.resume_reading()
        self._asked_at = time.monotonic()


PACER = ContextVar[Pacer | None]("pacer", default=None)
"""For an SDK's response hook, which can be given no argument."""


@contextmanager
def pacing() -> Iterator[Pacer]:
    token = PACER.set(pacer := Pacer())
    try:
        yield pacer
    finally:
        PACER.reset(token)
