"""The requests that wait in this replica for a slot, and which of them gets the next."""

import asyncio
import heapq
import time
from collections.abc import Callable
from weakref import WeakValueDictionary

import anyio

from aw_bridge.worker.slots import Slot, Slots
from aw_ledger.rota import Rota
from aw_serve.tenants.tenants import Tenants

_LOOK_SECONDS = 0.1
"""Nothing tells a waiting turn when free slots stop being kept, so it looks this often."""


class SlotLine:
    """If `fair`, tenants share by weight. Otherwise it is stream order."""

    def __init__(self, slots: Slots, tenants: Tenants, fair: bool) -> None:
        self._slots, self._tenants, self._fair = slots, tenants, fair
        self._rota = Rota()
        self._lines: dict[str, list[tuple[bool, str]]] = {}
        self._wanting: dict[str, tuple[Slot, Callable[[], None]]] = {}
        self._returning: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def __contains__(self, position: str) -> bool:
        return position in self._wanting

    def join(self, position: str, slot: Slot, granted: Callable[[], None], *, urgent: bool) -> None:
        """Have `granted` called once the slot is held. To join again is to move up, if it is now urgent."""
        if slot.take():
            return granted()
        if urgent or position not in self._wanting:
            self._enqueue(position, slot, granted, urgent)
        return None

    async def take_again(self, slot: Slot) -> None:
        """For a turn that gave up its slot. Thousands may want one at once, when their provider comes back.

        So each tenant has one of them in line at a time, at the back. It leaves the slots that are kept for
        requests that were set aside.
        """
        async with self._returning.setdefault(slot.tenant, asyncio.Lock()):
            if slot.try_take():
                return
            position, granted = f"{time.time_ns():019}-{id(slot)}", asyncio.Event()
            self._enqueue(position, slot, granted.set, urgent=False)
            try:
                while not slot.try_take():
                    with anyio.move_on_after(_LOOK_SECONDS):
                        await granted.wait()
            finally:
                self.leave(position)

    def _enqueue(self, position: str, slot: Slot, granted: Callable[[], None], urgent: bool) -> None:
        tenant = slot.tenant if self._fair else ""
        self._wanting[position] = slot, granted
        heapq.heappush(self._lines.setdefault(tenant, []), (not (urgent and self._fair), position))
        self._rota.join(tenant, self._weight(tenant))

    def leave(self, position: str) -> None:
        self._wanting.pop(position, None)

    def serve(self) -> None:
        slots = self._slots
        while self._lines and slots.free:
            tenant = self._rota.choose(slots.count, slots.by_tenant, self._weight) or ""
            line = self._lines[tenant]
            if wanting := self._wanting.pop(heapq.heappop(line)[1], None):
                self._rota.charge(tenant)
                wanting[0].take()
                wanting[1]()
            if not line:
                del self._lines[tenant]
                self._rota.leave(tenant)

    def _weight(self, tenant: str) -> float:
        return self._tenants.table[tenant].weight
