"""Bounds the bytes of attachments that a replica's model calls hold at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

MAX_BYTES = 64 * 2**20
_SMALL = 2**20
"""A call with no more than this never waits behind large ones."""


class Room:
    def __init__(self) -> None:
        self._used = 0
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def hold(self, size: int) -> AsyncIterator[None]:
        """One that is larger than all the room gets it alone."""
        size = min(size, MAX_BYTES) if size > _SMALL else 0
        if size:
            async with self._turn:
                while self._used + size > MAX_BYTES:
                    self._freed.clear()
                    await self._freed.wait()
                self._used += size
        try:
            yield
        finally:
            self._used -= size
            self._freed.set()
