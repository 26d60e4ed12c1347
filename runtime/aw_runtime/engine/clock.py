"""A turn's time, and the slot that it gives up while it waits for a provider."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager

from aw_runtime.core.messages import Cause
from aw_runtime.engine.timeouts import Timeout, blocked_since


class Seat:
    """A turn's slot among the turns that run at once. The library has no slots, so this base class does nothing."""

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
    """Stops a turn at `ends`, which is never past the caller's `deadline`. Both are in loop time."""

    def __init__(self) -> None:
        self.now = asyncio.get_running_loop().time
        self._began, self.ends, self.deadline = self.now(), math.inf, math.inf
        self.timer: Timeout | None = None
        self.interrupted = False
        self.waiting_for: Cause | None = None
        """Why the turn is waiting for its provider, while it is."""

    @property
    def is_up(self) -> bool:
        # The clock is read as well as the timer, which is late after a stall and which user code can swallow.
        expired = self.timer is not None and self.timer.expired
        return self.interrupted or expired or self.now() >= self._limit()

    def _limit(self) -> float:
        """`ends`, plus the time for which other turns' code has blocked the event loop."""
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
        """Stop the agent's clock for a block, apart from its first `after` seconds. The deadline still applies."""
        began = self.now()
        if not self.interrupted:
            self.stop_at(self.deadline)
        try:
            yield
        finally:
            self.give_back(self.now() - began - after)
