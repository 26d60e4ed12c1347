"""Counts the turns that a replica is running, the requests that it holds beside them, and their bytes."""

from collections.abc import Callable

MAX_BYTES = 32 * 2**20
"""The most that running requests may add up to. Unsorted requests may add up to as much again."""


class Slots:
    def __init__(self, count: int) -> None:
        self.count = self.free = count
        self.bytes = 0
        self.by_tenant: dict[str, int] = {}
        self.kept = 0
        """How many of the free slots are kept for requests that were set aside."""
        self.awaiting = 0
        """How many slots are held for large messages that have been recalled, and are yet to be delivered."""
        self.waiting = 0
        """Requests that are held and have no slot."""
        self.unsorted = self.unsorted_bytes = 0
        """The waiting requests that may run or be set aside in a moment. These bound how far a replica looks ahead."""
        self.on_spare: Callable[[], None] = lambda: None
        """Called when a slot has come free, before anything new is pulled for it."""
        self.on_room: Callable[[], None] = lambda: None


class Slot:
    """A request's claim to a slot. It starts out `held` if the request `wants` a slot and one is free."""

    def __init__(self, slots: Slots, tenant: str, *, wants: bool = False) -> None:
        self._slots, self.tenant, self.size = slots, tenant, 0
        self.held = self._unsorted = False
        self._hold() if wants and slots.free > slots.kept else self._wait()

    def try_take(self) -> bool:
        return self.held or (self._slots.free > self._slots.kept and self.take())

    def take(self) -> bool:
        """Unlike `try_take`, this also takes a slot that is kept for requests which were set aside."""
        if not self.held and self._slots.free:
            self._stop_waiting()
            self._hold()
        return self.held

    def resize(self, size: int) -> None:
        slots, more, self.size = self._slots, size - self.size, size
        slots.bytes += more * self.held
        slots.unsorted_bytes += more * self._unsorted

    def give_back(self) -> None:
        if self.held:
            self._wait()
            self._free()

    def wait_long(self) -> None:
        """Say that the request may wait here for long, so that the replica pulls past it."""
        if self._unsorted:
            self._sort()
            self._slots.on_room()

    def close(self) -> None:
        if self.held:
            self._free()
        else:
            self._stop_waiting()
            self._slots.on_room()

    def _hold(self) -> None:
        slots, self.held = self._slots, True
        slots.free -= 1
        slots.bytes += self.size
        slots.by_tenant[self.tenant] = slots.by_tenant.get(self.tenant, 0) + 1

    def _free(self) -> None:
        slots, self.held = self._slots, False
        slots.free += 1
        slots.bytes -= self.size
        if left := slots.by_tenant.pop(self.tenant) - 1:
            slots.by_tenant[self.tenant] = left
        if slots.waiting or slots.kept:
            slots.on_spare()
        slots.on_room()

    def _wait(self) -> None:
        slots, self._unsorted = self._slots, True
        slots.waiting += 1
        slots.unsorted += 1
        slots.unsorted_bytes += self.size

    def _stop_waiting(self) -> None:
        self._slots.waiting -= 1
        if self._unsorted:
            self._sort()

    def _sort(self) -> None:
        self._unsorted = False
        self._slots.unsorted -= 1
        self._slots.unsorted_bytes -= self.size
