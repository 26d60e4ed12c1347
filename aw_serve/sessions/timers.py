"""Which timers a parked run needs."""

import math
from typing import Literal, NamedTuple, Self, cast

from aw_runtime.core.events import Started
from aw_runtime.core.parks import deadline_of, expiry_of
from aw_runtime.core.state import State

MAX_RETRY_SECONDS = 60
"""The longest that a timer which couldn't be dealt with waits to fire again."""

Kind = Literal["wait", "expiry", "deadline", "cancelled", "tell"]
"""A wait times out; a park expires; a requester's time is up; a parked run is to be closed; notices may be unsent."""


class RunTimer(NamedTuple):
    kind: Kind
    tenant: str
    env: str
    run_id: str
    park: int
    """The number of the park that the timer is for, or 0 if it is for the whole run."""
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
    def name(self) -> str:
        return " ".join(map(str, self))

    @property
    def runs_a_turn(self) -> bool:
        return self.kind == "wait"


def timers_of(state: State) -> set[RunTimer]:
    if not state.park:
        return set()
    times: tuple[tuple[Kind, float, int], ...] = (
        ("wait" if state.park.reason == "waiting" else "expiry", expiry_of(state), state.parks),
        ("deadline", deadline_of(state), 0),
    )
    return {RunTimer.of(kind, state.start, at, park) for kind, at, park in times if at < math.inf}
