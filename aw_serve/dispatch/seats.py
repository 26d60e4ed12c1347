"""A turn that waits for its provider gives up its slot, so that agents on other endpoints go on."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

from aw_runtime.engine.clock import Seat
from aw_serve.dispatch.scheduler import Place
from aw_serve.dispatch.slot_line import SlotLine

log = structlog.get_logger()
_LOG_SECONDS = 10
MAX_TURNS, MAX_BYTES = 2500, 64 * 2**20
"""How many turns may wait in one replica, and their requests' size. Each has a lease, and a history in memory."""


class WaitingRoom:
    """The turns of this replica that have given up their slots."""

    def __init__(self, slot_line: SlotLine) -> None:
        self.slot_line = slot_line
        self._sizes: dict[Place, int] = {}
        self._bytes, self._logged_at = 0, -math.inf

    @contextmanager
    def seat(self, place: Place, when_full: Callable[[], None]) -> Iterator[Seat]:
        """For the length of a turn. If the room is full, the turn keeps its slot and `when_full` is called."""
        try:
            yield _Seat(self, place, when_full)
        finally:
            self.leave(place)

    def enter(self, place: Place) -> bool:
        if len(self._sizes) >= MAX_TURNS or self._bytes >= MAX_BYTES:
            return False
        self._sizes[place] = size = place.dispatch.delivery.slot.size
        self._bytes += size
        if len(self._sizes) > 1 and time.monotonic() > self._logged_at + _LOG_SECONDS:
            self._logged_at, agent = time.monotonic(), place.dispatch.request.target
            log.warning("turns are waiting for a provider", turns=len(self._sizes), agent=agent)
        return True

    def leave(self, place: Place) -> None:
        self._bytes -= self._sizes.pop(place, 0)


class _Seat(Seat):
    def __init__(self, room: WaitingRoom, place: Place, when_full: Callable[[], None]) -> None:
        self._room, self._place, self._when_full = room, place, when_full
        self._slot, self.unattended = place.dispatch.delivery.slot, not place.dispatch.request.awaited

    @property
    def held(self) -> bool:
        return self._slot.held

    def vacate(self) -> None:
        if not self.held:
            return
        if self._room.enter(self._place):
            self._place.give_up_slot()
            self._slot.rest()
        else:
            self._when_full()

    async def regain(self) -> None:
        await self._room.slot_line.take_again(self._slot)
        self._room.leave(self._place)
