"""Timeouts that don't count time for which the event loop was blocked, since no answer could be read then."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_STEP_SECONDS = 0.25


class Countdown:
    """A timer that counts `seconds` in short steps, so that a blocked event loop uses up only one step."""

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._loop, self._callback = asyncio.get_running_loop(), callback
        self._step(seconds)

    def cancel(self) -> None:
        self._timer.cancel()

    def _step(self, left: float) -> None:
        if left > _STEP_SECONDS:
            self._timer = self._loop.call_later(_STEP_SECONDS, self._step, left - _STEP_SECONDS)
        else:
            self._timer = self._loop.call_later(left, self._callback)


@asynccontextmanager
async def patience(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but time for which the event loop was blocked doesn't count."""
    async with asyncio.timeout(None) as timeout:
        countdown = Countdown(seconds, lambda: timeout.reschedule(0))
        try:
            yield
        finally:
            countdown.cancel()
