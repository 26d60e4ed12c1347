"""The requests that wait in this replica for a slot, and which of them gets the next."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable
from weakref import WeakValueDictionary

import anyio

from aw_bridge.worker.slots import Slot, Slots
from aw_serve.sharing.stride import StrideScheduler
from aw_serve.tenants.tenants import Tenants

_LOOK_SECONDS = 0.1
"""Nothing tells a waiting turn when free slots stop being kept, so it looks this often."""


class SlotLine:
    """If `fair`, each tenant has a line, and they share by weight. Otherwise all are in one line, in stream order."""

    def __init__(self, slots: Slots, tenants: Tenants, fair: bool) -> None:
        self._slots, self._tenants, self._fair = slots, tenants, fair
        self._scheduler, self._numbers = StrideScheduler(), itertools.count()
        self._lines: dict[str, list[tuple[bool, str]]] = {}
        self._wanting: dict[str, tuple[Slot, Callable[[], None]]] = {}
        self._returning: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def __contains__(self, position: str) -> bool:
        return position in self._wanting

    def join(self, position: str, slot: Slot, granted: Callable[[], None], *, urgent: bool) -> None:
        """Have `granted` called once the slot is held. A request that has become urgent joins again to move up."""
        if slot.take():
            granted()
        elif urgent or position not in self._wanting:
            self._enqueue(position, slot, granted, urgent)

    def leave(self, position: str) -> None:
        self._wanting.pop(position, None)

    async def take_again(self, slot: Slot) -> None:
        """Wait for a slot, for a turn that gave up its own. Thousands may want one when their provider comes back.

        So each tenant has one such turn in line at a time, at the back. It takes no slot that is kept for requests
        which were set aside.
        """
        async with self._returning.setdefault(slot.tenant, asyncio.Lock()):
            if slot.try_take():
                return
            position, granted = f"{time.time_ns():019}-{next(self._numbers)}", asyncio.Event()
            self._enqueue(position, slot, granted.set, urgent=False)
            try:
                while not slot.try_take():
                    with anyio.move_on_after(_LOOK_SECONDS):
                        await granted.wait()
            finally:
                self.leave(position)

    def serve(self) -> None:
        """Give out the free slots."""
        while self._slots.free and (weights := self._waiting_tenants()):
            tenant = self._scheduler.choose(weights, self._slots.count, self._slots.by_tenant)
            slot, granted = self._wanting.pop(heapq.heappop(self._lines[tenant])[1])
            slot.take()
            granted()

    def _enqueue(self, position: str, slot: Slot, granted: Callable[[], None], urgent: bool) -> None:
        self._wanting[position] = slot, granted
        line = self._lines.setdefault(slot.tenant if self._fair else "", [])
        heapq.heappush(line, (not (urgent and self._fair), position))

    def _waiting_tenants(self) -> dict[str, float]:
        """With their weights. Requests that have left are dropped from the front of each line."""
        for line in self._lines.values():
            while line and line[0][1] not in self._wanting:
                heapq.heappop(line)
        self._lines = {tenant: line for tenant, line in self._lines.items() if line}
        return {tenant: self._tenants.table[tenant].weight for tenant in self._lines}
