"""`loop.call_at` and `asyncio.timeout_at`, for the path that every turn takes.

A turn sets four timers, and more for each tool. Made at once, they are a tenth of a short turn's CPU. So one
that isn't due soon is given to the event loop only at the next tick, and most have been cancelled by then.
"""

import asyncio
import math
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Self

TICK = 0.5
BLOCK_SECONDS = 0.05
"""Code that keeps the event loop for longer than this has blocked it."""
MAX_CREDIT_SECONDS = 30
_CATCH_UP_SECONDS = 1
_blocks: deque[tuple[float, float, weakref.ref[asyncio.Task[Any]] | None]] = deque(maxlen=1024)
"""When each of the latest blocks ended, how long it was, and the task that called the code."""


def note_block(seconds: float, caller: weakref.ref[asyncio.Task[Any]] | None) -> None:
    _blocks.append((time.monotonic(), seconds, caller))


def held_up_since(moment: float, task: asyncio.Task[Any] | None = None) -> float:
    """The seconds for which code that other tasks called has kept this task, or the current one, from running."""
    if not _blocks or _blocks[-1][0] <= moment:
        return 0
    task = task or asyncio.current_task()
    others = (seconds for ended, seconds, by in [*_blocks] if ended > moment and not (by and by() is task))
    return min(sum(others), MAX_CREDIT_SECONDS)


class _Tick:
    latest: "_Tick | None" = None

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.horizon = loop, loop.time() + 2 * TICK
        self.alarms: set[_Alarm] = set()
        loop.call_later(TICK, self._arm_all)

    def _arm_all(self) -> None:
        _Tick.latest = None
        while self.alarms:
            self.alarms.pop().arm()


class _Alarm:
    """`when` is in loop time, and may be infinite."""

    __slots__ = ("_handle", "_over", "_tick", "_when")
    _handle: asyncio.Handle | None
    _tick: _Tick

    def _set(self, loop: asyncio.AbstractEventLoop, when: float) -> None:
        if not (tick := _Tick.latest) or tick.loop is not loop:
            tick = _Tick.latest = _Tick(loop)
        self._tick, self._when, self._handle, self._over = tick, when, None, False
        if when < tick.horizon:
            self.arm()
        else:
            tick.alarms.add(self)

    def reschedule(self, when: float) -> None:
        """Unless it has rung, or been cancelled."""
        if self in self._tick.alarms and when >= self._tick.horizon:
            self._when = when
        elif not self._over:
            self.cancel()
            self._set(self._tick.loop, when)

    def arm(self) -> None:
        if self._when < math.inf:
            self._handle = self._tick.loop.call_at(self._when, self._ring)

    def cancel(self) -> None:
        self._over = True
        if self._handle:
            self._handle.cancel()
            self._handle = None  # It refers back to us.
        else:
            self._tick.alarms.discard(self)

    def _ring(self) -> None:
        raise NotImplementedError


class Timer(_Alarm):
    """Calls back at `when`."""

    __slots__ = ("_callback",)

    def __init__(self, loop: asyncio.AbstractEventLoop, when: float, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._set(loop, when)

    def _ring(self) -> None:
        self._over = True
        self._callback()


class Timeout(_Alarm):
    """In a `with` block: cancels the task at `when`, and raises TimeoutError.

    Time for which others block the event loop is added, up to `latest`. Otherwise a write that had finished
    meanwhile would be cancelled before its result was read.
    """

    __slots__ = ("_cancels", "_caught_up", "_due", "_latest", "_set_at", "_task", "expired")

    def __init__(self, loop: asyncio.AbstractEventLoop, when: float, latest: float = math.inf) -> None:
        task = asyncio.current_task(loop)
        assert task
        self._task, self._cancels, self.expired, self._latest = task, task.cancelling(), False, latest
        self._due, self._set_at, self._caught_up = when, loop.time(), False
        self._set(loop, when)

    def reschedule(self, when: float) -> None:
        self._due, self._set_at, self._caught_up = when, self._tick.loop.time(), False
        super().reschedule(when)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self.cancel()
        if self.expired and self._task.uncancel() <= self._cancels and kind is asyncio.CancelledError:
            raise TimeoutError from error

    def _ring(self) -> None:
        now = self._tick.loop.time()
        if self._due > self._set_at and (until := min(self._extended(now), self._latest)) > now + 0.001:
            self._set(self._tick.loop, until)
        else:
            self.expired = self._over = True
            self._task.cancel()

    def _extended(self, now: float) -> float:
        """After any block, the task's own included, what has finished gets one chance to be read."""
        until, late = self._due + held_up_since(self._set_at, self._task), now - self._when
        if late > BLOCK_SECONDS and not self._caught_up:
            self._caught_up = True
            return max(until, now + min(late, _CATCH_UP_SECONDS))
        return until
