"""`loop.call_at` and `asyncio.timeout_at`, for the path that every turn takes.

A turn sets four timers, and more for each tool. Made at once, they are a tenth of a short turn's CPU. So one
that isn't due soon is given to the event loop only at the next tick, and most have been cancelled by then.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Self

TICK = 0.05


class _Tick:
    latest: "_Tick | None" = None

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.over = loop, False
        self.timers: set[Timer] = set()
        loop.call_later(TICK, self._arm_all)

    def _arm_all(self) -> None:
        self.over = True
        while self.timers:
            self.timers.pop().arm()


class Timer:
    """Calls back at `when`, in loop time, which may be infinite."""

    __slots__ = ("_callback", "_handle", "_loop", "_tick", "_when")

    def __init__(self, loop: asyncio.AbstractEventLoop, when: float, callback: Callable[[], None]) -> None:
        self._loop, self._callback = loop, callback
        self._handle: asyncio.Handle | None = None
        self._tick: _Tick | None = None
        self.reschedule(when)

    def reschedule(self, when: float) -> None:
        self.cancel()
        self._when, loop = when, self._loop
        if when < loop.time() + 2 * TICK:
            self.arm()
        elif when < math.inf:
            if not (tick := _Tick.latest) or tick.over or tick.loop is not loop:
                tick = _Tick.latest = _Tick(loop)
            tick.timers.add(self)
            self._tick = tick

    def arm(self) -> None:
        self._handle = self._loop.call_at(self._when, self._callback)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
        elif self._tick:
            self._tick.timers.discard(self)
        self._handle = self._tick = None


class Timeout:
    """In a `with` block: cancels the task at `when`, and raises TimeoutError."""

    __slots__ = ("_cancels", "_task", "_timer", "expired")

    def __init__(self, loop: asyncio.AbstractEventLoop, when: float) -> None:
        task = asyncio.current_task(loop)
        assert task
        self._task, self._cancels, self.expired = task, task.cancelling(), False
        self._timer: Timer | None = Timer(loop, when, self._expire)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None  # It refers back to us.
        if self.expired and self._task.uncancel() <= self._cancels and kind is asyncio.CancelledError:
            raise TimeoutError from error

    def reschedule(self, when: float) -> None:
        if self._timer and not self.expired:
            self._timer.reschedule(when)

    def _expire(self) -> None:
        self.expired = True
        self._task.cancel()
