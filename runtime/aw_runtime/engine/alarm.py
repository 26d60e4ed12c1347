"""`asyncio.timeout_at` for the path that every message takes.

A loop timer costs more than most of the steps that it would guard. So an alarm that isn't due soon gets
its timer only at the next tick, and most have ended by then.
"""

import asyncio
import math
from types import TracebackType
from typing import Self

_TICK = 0.05
_unarmed: dict[asyncio.AbstractEventLoop, set["Alarm"]] = {}


def _arm_all(loop: asyncio.AbstractEventLoop) -> None:
    for alarm in _unarmed.pop(loop):
        alarm._arm()


class Alarm:
    """In a `with` block: cancels the task at `when`, in loop time, and raises TimeoutError."""

    __slots__ = ("_cancels", "_handle", "_loop", "_task", "_when", "rang")

    def __init__(self, loop: asyncio.AbstractEventLoop, when: float) -> None:
        self._loop, self._when = loop, when
        self._handle: asyncio.Handle | None = None
        self.rang = False

    def __enter__(self) -> Self:
        task = asyncio.current_task(loop := self._loop)
        assert task
        self._task, self._cancels = task, task.cancelling()
        if self._when < loop.time() + 2 * _TICK:
            self._arm()
        elif loop in _unarmed:
            _unarmed[loop].add(self)
        elif self._when < math.inf:
            _unarmed[loop] = {self}
            loop.call_later(_TICK, _arm_all, loop)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._disarm()
        if self.rang and self._task.uncancel() <= self._cancels and kind is asyncio.CancelledError:
            raise TimeoutError from error

    def ring_soon(self) -> None:
        if not self.rang:
            self._disarm()
            self._handle = self._loop.call_soon(self._ring)

    def postpone(self, when: float) -> None:
        if not self.rang:
            self._disarm()
            self._when = when
            self._arm()

    def _arm(self) -> None:
        if self._when < math.inf:
            self._handle = self._loop.call_at(self._when, self._ring)

    def _disarm(self) -> None:
        if self._handle:
            self._handle.cancel()
        elif waiting := _unarmed.get(self._loop):
            waiting.discard(self)

    def _ring(self) -> None:
        self.rang = True
        self._task.cancel()
