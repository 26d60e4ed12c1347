"""Bounds on the requests that wait in this replica with no slot, since each takes memory."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from aw_bridge.worker.slots import Slot

log = structlog.get_logger()
MAX_BYTES = 64 * 2**20
MAX_WAITING = 1000
FEW_WAITING = 128
"""Each request that waits here for its session polls the ledger, so beyond this many they are set aside."""
MAX_TURNS = 2500
MAX_OPERATIONS, MAX_OPERATIONS_OF_A_TENANT = 2000, 250
_SLOW_OPERATION_SECONDS = 0.05
_LOG_SECONDS = 10


class WaitingRequests:
    """The requests that wait for their session, a limit, a slot or the ledger.

    The room counts those that have been let in, not all that have arrived, so a burst loses only its tail.
    """

    def __init__(self) -> None:
        self._slots: set[Slot] = set()
        self._bytes = 0
        self._shares: Counter[str] = Counter()
        """How many each tenant has here. A large request counts as several."""

    def __contains__(self, slot: Slot) -> bool:
        return slot in self._slots

    def is_crowded_for(self, slot: Slot) -> bool:
        return len(self._slots) >= FEW_WAITING and slot not in self._slots

    def has_room_for(self, slot: Slot) -> bool:
        """There is as much room again for tenants that have few requests here."""
        fullness = max(len(self._slots) / MAX_WAITING, self._bytes / MAX_BYTES)
        return slot in self._slots or fullness < (2 if self._shares[slot.tenant] < MAX_WAITING // 10 else 1)

    def enter(self, slot: Slot) -> None:
        if slot not in self._slots:
            self._slots.add(slot)
            self._count(slot, 1)

    def leave(self, slot: Slot) -> None:
        if slot in self._slots:
            self._slots.remove(slot)
            self._count(slot, -1)

    def _count(self, slot: Slot, sign: int) -> None:
        self._bytes += sign * slot.size
        self._shares[slot.tenant] += sign * max(1, slot.size * MAX_WAITING // MAX_BYTES)
        if not self._shares[slot.tenant]:
            del self._shares[slot.tenant]


class WaitingTurns:
    """The turns that wait for their provider. Each has a lease, and its history in memory."""

    def __init__(self) -> None:
        self._sizes: dict[Slot, int] = {}
        self._bytes, self._logged_at = 0, -math.inf

    def enter(self, slot: Slot, agent: str) -> bool:
        """Returns False if there is no room."""
        if len(self._sizes) >= MAX_TURNS or self._bytes >= MAX_BYTES:
            return False
        self._sizes[slot] = slot.size
        self._bytes += slot.size
        if len(self._sizes) > 1 and time.monotonic() > self._logged_at + _LOG_SECONDS:
            self._logged_at = time.monotonic()
            log.warning("turns are waiting for a provider", turns=len(self._sizes), agent=agent)
        return True

    def leave(self, slot: Slot) -> None:
        self._bytes -= self._sizes.pop(slot, 0)


class SlowOperations:
    """The operations that have proved slow, such as a cancel behind a write. The replica pulls past these."""

    def __init__(self) -> None:
        self._slots: defaultdict[str, set[Slot]] = defaultdict(set)

    def has_room_for(self, slot: Slot) -> bool:
        return len(self._slots.get(slot.tenant, ())) < MAX_OPERATIONS_OF_A_TENANT

    @contextmanager
    def watching(self, slot: Slot) -> Iterator[None]:
        timer = asyncio.get_running_loop().call_later(_SLOW_OPERATION_SECONDS, self._enter, slot)
        try:
            yield
        finally:
            timer.cancel()
            self._slots[slot.tenant].discard(slot)
            if not self._slots[slot.tenant]:
                del self._slots[slot.tenant]

    def _enter(self, slot: Slot) -> None:
        if sum(map(len, self._slots.values())) < MAX_OPERATIONS:
            self._slots[slot.tenant].add(slot)
            slot.wait_long()
