"""The times at which parked runs need looking at. A timer that fires twice, or for nothing, must do no harm."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

Lane = Literal["turn", "chore"]
"""Those that run a turn wait for slots, so they are kept apart from the rest."""


class Alarm(NamedTuple):
    lane: Lane
    name: str
    due: int = 0
    """In milliseconds since the epoch."""


class Wanted(NamedTuple):
    lane: Lane
    most: int
    due_by: int


@dataclass(slots=True)
class Changes:
    """They are made in this order. A timer that is given out is given again after a lease, unless it is `held`."""

    disarm: list[Alarm] = field(default_factory=list)
    done: list[Alarm] = field(default_factory=list)
    arm: list[Alarm] = field(default_factory=list)
    held: list[Alarm] = field(default_factory=list)
    returned: list[Alarm] = field(default_factory=list)
    """For another replica, at once."""
    wanted: list[Wanted] = field(default_factory=list)


class Timers(Protocol):
    async def exchange(self, changes: Changes) -> list[list[str]]:
        """The names that are given, for each of `wanted`. Safe to repeat."""
