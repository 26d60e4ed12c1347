"""`asyncio.timeout_at`, extended by the time for which other turns' code blocks the event loop.

Without the extension, a write that finished during such a block would be cancelled before its result was read.
"""

import asyncio
import math
import time
import weakref
from collections import deque
from typing import Any, Self

BLOCK_SECONDS = 0.05
"""Code that keeps the event loop for longer than this has blocked it."""
MAX_CREDIT_SECONDS = 30
_CATCH_UP_SECONDS = 1

Caller = weakref.ref[asyncio.Task[Any]] | None
_blocks: deque[tuple[float, float, Caller]] = deque(maxlen=1024)
"""The latest blocks: when each ended, its length, and the task that called the blocking code."""


def note_block(seconds: float, caller: Caller) -> None:
    _blocks.append((time.monotonic(), seconds, caller))


def blocked_since(moment: float, task: asyncio.Task[Any] | None) -> float:
    """The seconds since `moment` for which code that other tasks called has kept `task` from running."""
    others = (seconds for ended, seconds, by in [*_blocks] if ended > moment and not (by and by() is task))
    return min(sum(others), MAX_CREDIT_SECONDS)


class Timeout:
    """Cancels an `async with` block at `when`, or later after a block, but never after `latest`.

    Both are in loop time, and may be infinite.
    """

    def __init__(self, when: float, latest: float = math.inf) -> None:
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        self._due, self._latest = when, latest
        self._timeout = asyncio.timeout(None)
        self._next_check: asyncio.Handle | None = None
        self._exited = False

    @classmethod
    def after(cls, seconds: float) -> Self:
        return cls(asyncio.get_running_loop().time() + seconds)

    @property
    def expired(self) -> bool:
        return self._timeout.expired()

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self.reschedule(self._due)
        return self

    async def __aexit__(self, *raised: Any) -> None:
        self.reschedule(math.inf)
        self._exited = True
        await self._timeout.__aexit__(*raised)

    def reschedule(self, when: float) -> None:
        """Move the timeout, unless it has expired or its block has ended."""
        if self.expired or self._exited:
            return
        if self._next_check:
            self._next_check.cancel()
        self._due, self._set_at, self._caught_up = when, self._loop.time(), False
        self._timeout.reschedule(when if when <= self._set_at else None)
        if self._set_at < when < math.inf:
            self._next_check = self._loop.call_at(when, self._check, when)

    def _check(self, planned_for: float) -> None:
        now = self._loop.time()
        until = self._due + blocked_since(self._set_at, self._task)
        if (late := now - planned_for) > BLOCK_SECONDS and not self._caught_up:
            # After any block, even the task's own, a result that has arrived gets one chance to be read.
            self._caught_up, until = True, max(until, now + min(late, _CATCH_UP_SECONDS))
        if (until := min(until, self._latest)) > now + 0.001:
            self._next_check = self._loop.call_at(until, self._check, until)
        else:
            self._timeout.reschedule(now)
