"""Keeps a session's requests in order inside this replica, until the ledger has them in the session's queue."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from aw_ledger.records import Ticket


@dataclass(eq=False)
class Spot:
    """A request's spot in its session's line."""

    ticket: Ticket
    stage: Literal["new", "stalled", "queued", "barrier"] = "new"
    """`stalled`: the request has tried to reach the ledger, and failed. `barrier`: no later request may overtake it."""
    urgent: bool = False
    """The request goes ahead of its tenant's other requests for a slot."""
    holds_slot: Callable[[], bool] = lambda: False
    line: list["Spot"] = field(default_factory=list)
    woken: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def ahead(self) -> list["Spot"]:
        return self.line[: self.line.index(self)]

    @property
    def is_first(self) -> bool:
        return self.line[0] is self

    def first_request_ahead(self) -> Ticket | None:
        return next((spot.ticket for spot in self.ahead if spot.stage != "barrier"), None)

    def obstacle(self, *, stalled_too: bool) -> "Spot | None":
        """An earlier request that this one would overtake if it reached the ledger first."""
        stages = () if self.stage == "queued" else ("barrier", "stalled") if stalled_too else ("barrier",)
        return next((spot for spot in self.ahead if spot.stage in stages), None)

    def stall(self) -> None:
        if self.stage == "new":
            self.stage = "stalled"

    def reach_ledger(self, *, queued: bool) -> None:
        if self.stage == "stalled":
            self.stage = "new"
            if followers := self.line[len(self.ahead) + 1 :]:
                followers[0].woken.set()
        if queued:
            self.stage = "queued"


class SessionLines:
    def __init__(self) -> None:
        self._lines: dict[str, list[Spot]] = {}

    @contextmanager
    def standing(self, spot: Spot) -> Iterator[Spot]:
        """Stand in line for the length of a `with` block, and then wake whoever may have been waiting for the spot."""
        line = spot.line = self._lines.setdefault(spot.ticket.session, [])
        line.append(spot)
        line.sort(key=lambda each: each.ticket.position)
        try:
            yield spot
        finally:
            line.remove(spot)
            if not line:
                del self._lines[spot.ticket.session]
            for other in line:
                is_copy = spot.stage == "queued" and other.ticket.dispatch == spot.ticket.dispatch
                if spot.stage == "barrier" or other.is_first or is_copy:
                    other.woken.set()

    def wake_all(self) -> None:
        for line in self._lines.values():
            for spot in line:
                spot.woken.set()
