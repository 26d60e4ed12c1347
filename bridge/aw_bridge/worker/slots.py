"""Counts the turns that a replica is running, and the bytes of their requests."""

from collections.abc import Callable


class Slots:
    def __init__(self, count: int) -> None:
        self.free = count
        self.bytes = 0
        self.waiting = 0
        """Requests that are held and have no slot."""
        self.on_free: Callable[[], None] = lambda: None
        self.wanted: dict[Slot, Callable[[], None]] = {}


class Slot:
    """One request's share. Those that want a slot get one in turn, and before anything new is pulled."""

    __slots__ = ("_slots", "held", "size")

    def __init__(self, slots: Slots, size: int) -> None:
        self._slots, self.size = slots, size
        self.held = False
        slots.waiting += 1
        self.try_take()

    def try_take(self) -> bool:
        if not self.held and self._slots.free:
            self._slots.free -= 1
            self._slots.bytes += self.size
            self._slots.waiting -= 1
            self.held = True
        return self.held

    def want(self, granted: Callable[[], None]) -> None:
        """Have `granted` called once the slot is held."""
        if self.try_take():
            granted()
        else:
            self._slots.wanted[self] = granted

    def give_back(self) -> None:
        slots = self._slots
        slots.wanted.pop(self, None)
        if not self.held:
            return
        self.held = False
        slots.free += 1
        slots.bytes -= self.size
        slots.waiting += 1
        if slots.wanted:
            first = next(iter(slots.wanted))
            first.want(slots.wanted.pop(first))
        else:
            slots.on_free()

    def close(self) -> None:
        self.give_back()
        self._slots.waiting -= 1
