"""Which timers a run needs, and arming them. Each is armed before the commit that needs it."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal, NamedTuple, Self, cast

from aw_ledger.ledger import Ledger
from aw_ledger.timers import Alarm, Changes
from aw_runtime.core.events import Started
from aw_runtime.core.parks import expiry_of
from aw_runtime.core.state import State
from aw_serve.sessions.retry import LedgerRetry

MAX_AGAIN_SECONDS = 60
"""The longest that a timer which couldn't be dealt with waits to fire again."""

Kind = Literal["wait", "expiry", "deadline", "cancelled", "tell"]
"""A wait times out; a park expires; a requester's time is up; a parked run is to be closed; notices may be unsent."""


class RunTimer(NamedTuple):
    kind: Kind
    tenant: str
    env: str
    run_id: str
    park: int
    due: int
    """In milliseconds since the epoch."""

    @classmethod
    def of(cls, kind: Kind, start: Started, at: float, park: int = 0) -> Self:
        return cls(kind, start.tenant, start.env, start.run_id, park, math.ceil(at * 1000))

    @classmethod
    def named(cls, name: str) -> Self:
        kind, tenant, env, run_id, park, due = name.split(" ")
        return cls(cast(Kind, kind), tenant, env, run_id, int(park), int(due))

    @property
    def alarm(self) -> Alarm:
        return Alarm("turn" if self.kind == "wait" else "chore", " ".join(map(str, self)), self.due)


def deadline_of(state: State) -> float:
    """When the run is to end for a requester that waits. A write in doubt may outlast that, and then frees it."""
    requester, began = state.start.requester, state.resumed_at
    return requester.deadline if requester and requester.deadline and began < requester.deadline else math.inf


def is_overdue(parked: State, now: float) -> bool:
    """Whether a park is to end for its requester's deadline. `now` is in seconds since the epoch."""
    return not parked.in_doubt and now >= deadline_of(parked)


def timers_of(state: State | None) -> set[RunTimer]:
    if not (state and state.park):
        return set()
    times: tuple[tuple[Kind, float, int], ...] = (
        ("wait" if state.park.reason == "waiting" else "expiry", expiry_of(state), state.parks),
        ("deadline", deadline_of(state), 0),
    )
    return {RunTimer.of(kind, state.start, at, park) for kind, at, park in times if at < math.inf}


class TimerBook:
    def __init__(self, ledger: Ledger, retry: LedgerRetry) -> None:
        self._timers, self._retry = ledger.timers, retry
        self._stale: list[Alarm] = []
        self.on_armed: Callable[[RunTimer], None] = lambda _: None

    async def arm(self, timers: Iterable[RunTimer]) -> None:
        await self._timers.exchange(Changes(arm=[timer.alarm for timer in timers]))
        for timer in timers:
            self.on_armed(timer)

    async def try_to_arm(self, timers: Iterable[RunTimer]) -> None:
        """The timers may be on another shard than the session. If that is away, they are armed later."""
        changes = Changes(arm=[timer.alarm for timer in timers])
        if await self._retry.try_once(self._timers.exchange(changes)) is None:
            self._retry.in_background(partial(self.arm, timers))

    def disarm(self, timers: Iterable[RunTimer]) -> None:
        """Later, and perhaps never: one that is left only fires for nothing."""
        self._stale += [timer.alarm for timer in timers]

    async def write(self) -> None:
        stale, self._stale = self._stale, []
        if stale:
            await self._retry.try_once(self._timers.exchange(Changes(disarm=stale)))
