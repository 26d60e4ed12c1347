"""A turn's time, and the slot that it gives up while it waits for a provider."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager

from aw_runtime.core.messages import Cause
from aw_runtime.engine.timeouts import Timeout, blocked_since


class Seat:
    """A turn's place among those that run at once. A library's turn has no such place, and this does nothing."""

    unattended = False
    """Nobody awaits the turn, so it can wait longer."""

    @property
    def held(self) -> bool:
        return True

    def vacate(self) -> None:
        pass

    async def regain(self) -> None:
        pass


class TurnClock:
    """The turn is stopped at `ends`, which is never past the caller's `deadline`. Both are in loop time."""

    def __init__(self) -> None:
        self.now = asyncio.get_running_loop().time
        self._began, self.ends, self.deadline = self.now(), math.inf, math.inf
        self.timer: Timeout | None = None
        self.interrupted = False
        self.waiting_for: Cause | None = None
        """Set while the turn waits for a provider."""

    @property
    def is_up(self) -> bool:
        # The clock is read as well as the timer, which is late after a stall and which user code can swallow.
        expired = self.timer is not None and self.timer.expired
        return self.interrupted or expired or self.now() >= self._limit()

    def _limit(self) -> float:
        """Time for which another turn's code blocks the event loop isn't the agent's."""
        return min(self.deadline, self.ends + blocked_since(self._began, asyncio.current_task()))

    def stop_at(self, when: float) -> None:
        if self.timer:
            self.timer.reschedule(when)

    def give_back(self, seconds: float) -> None:
        """Put the turn's end off by seconds that have passed, and weren't the agent's time."""
        self.ends = min(self.deadline, self.ends + max(0, seconds))
        self.stop_at(0 if self.interrupted else self._limit())

    @contextmanager
    def paused(self, after: float = 0) -> Iterator[None]:
        """Only the deadline bounds the block. Past its first `after` seconds, it isn't the agent's time."""
        began = self.now()
        if not self.interrupted:
            self.stop_at(self.deadline)
        try:
            yield
        finally:
            self.give_back(self.now() - began - after)
