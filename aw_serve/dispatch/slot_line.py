"""The requests that wait in this replica for a slot, and which of them gets the next."""

import heapq
from collections.abc import Callable

from aw_bridge.worker.slots import Slot, Slots
from aw_ledger.rota import Rota
from aw_serve.tenants.tenants import Tenants


class SlotLine:
    """If `fair`, tenants share by weight. Otherwise it is stream order."""

    def __init__(self, slots: Slots, tenants: Tenants, fair: bool) -> None:
        self._slots, self._tenants, self._fair = slots, tenants, fair
        self._rota = Rota()
        self._lines: dict[str, list[tuple[bool, str]]] = {}
        self._wanting: dict[str, tuple[Slot, Callable[[], None]]] = {}

    def __contains__(self, position: str) -> bool:
        return position in self._wanting

    def join(self, position: str, slot: Slot, granted: Callable[[], None], *, urgent: bool) -> None:
        """Have `granted` called once the slot is held. To join again is to move up, if it is now urgent."""
        if slot.take():
            return granted()
        if urgent or position not in self._wanting:
            tenant = slot.tenant if self._fair else ""
            self._wanting[position] = slot, granted
            heapq.heappush(self._lines.setdefault(tenant, []), (not (urgent and self._fair), position))
            self._rota.join(tenant, self._weight(tenant))
        return None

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
