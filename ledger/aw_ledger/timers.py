"""The times at which parked runs need looking at. A timer that fires twice, or for nothing, must do no harm."""

from dataclasses import dataclass, field
from typing import Literal

from aw_ledger.scripts import Scripts

TimerLane = Literal["turn", "chore"]
"""Timers that run a turn wait for slots, so they are kept apart from the rest."""


@dataclass(frozen=True, slots=True)
class Alarm:
    lane: TimerLane
    name: str
    due: int = 0
    """In milliseconds since the epoch."""


@dataclass(frozen=True, slots=True)
class Wanted:
    lane: TimerLane
    most: int
    due_by: int


@dataclass
class TimerChanges:
    """The changes are made in this order. A timer that is given out is given again after a lease, unless `held`."""

    disarm: list[Alarm] = field(default_factory=list)
    done: list[Alarm] = field(default_factory=list)
    arm: list[Alarm] = field(default_factory=list)
    held: list[Alarm] = field(default_factory=list)
    returned: list[Alarm] = field(default_factory=list)
    """To be given to another replica at once."""
    wanted: list[Wanted] = field(default_factory=list)


class Timers:
    def __init__(self, scripts: Scripts, queue: str) -> None:
        self._scripts, self._keys = scripts, {"timers": scripts.key(f"timers.{queue}")}

    async def exchange(self, changes: TimerChanges) -> list[list[str]]:
        """Returns the names of the timers that are given out, for each of `wanted`."""
        traffic = self._scripts.traffic(replicate=bool(changes.arm) and not changes.wanted)
        answer = await self._scripts.run("timers", self._keys, traffic, **vars(changes))
        return [[name.decode() for name in names] for names in answer["given"]]
