"""`loop.call_at` and `asyncio.timeout_at`, for the path that every turn takes.

A turn sets four timers, and more for each tool. Made at once, they are a tenth of a short turn's CPU. So one
that isn't due soon is given to the event loop only at the next tick, and most have been cancelled by then.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Self

TICK = 0.5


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
    """In a `with` block: cancels the task at `when`, and raises TimeoutError."""

    __slots__ = ("_cancels", "_task", "expired")

    def __init__(self, loop: asyncio.AbstractEventLoop, when: float) -> None:
        task = asyncio.current_task(loop)
        assert task
        self._task, self._cancels, self.expired = task, task.cancelling(), False
        self._set(loop, when)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self.cancel()
        if self.expired and self._task.uncancel() <= self._cancels and kind is asyncio.CancelledError:
            raise TimeoutError from error

    def _ring(self) -> None:
        self.expired = self._over = True
        self._task.cancel()
