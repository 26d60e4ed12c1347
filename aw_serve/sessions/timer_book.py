"""Arms and disarms runs' timers. Each is armed before the commit that needs it."""

from collections.abc import Callable, Collection
from functools import partial

from aw_ledger.ledger import Ledger
from aw_ledger.timers import Alarm, TimerChanges
from aw_serve.sessions.retry import LedgerRetry
from aw_serve.sessions.timers import RunTimer


def alarm_of(timer: RunTimer) -> Alarm:
    return Alarm("turn" if timer.runs_a_turn else "chore", timer.name, timer.due)


class TimerBook:
    def __init__(self, ledger: Ledger, retry: LedgerRetry) -> None:
        self.on_armed: Callable[[RunTimer], None] = lambda _: None
        self._timers, self._retry = ledger.timers, retry
        self._stale: list[Alarm] = []

    async def arm(self, timers: Collection[RunTimer]) -> bool:
        await self._timers.exchange(TimerChanges(arm=[*map(alarm_of, timers)]))
        for timer in timers:
            self.on_armed(timer)
        return True

    async def try_to_arm(self, timers: Collection[RunTimer]) -> None:
        """The timers may be on another shard than the session. If that shard is away, they are armed later."""
        if not await self._retry.try_once(self.arm(timers)):
            self._retry.in_background(partial(self.arm, timers))

    def disarm(self, timers: Collection[RunTimer]) -> None:
        """This is done later, and perhaps never. A timer that is left armed only fires for nothing."""
        self._stale += map(alarm_of, timers)

    async def write(self) -> None:
        stale, self._stale = self._stale, []
        if stale:
            await self._retry.try_once(self._timers.exchange(TimerChanges(disarm=stale)))
