"""The one way in to sharing: it gives each request a place, and gives out the slots that come free."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from aw_bridge.worker.bridge import Bridge
from aw_bridge.worker.slots import Slot
from aw_ledger.records import Ticket
from aw_serve.sessions.store import SessionStore
from aw_serve.sharing.fleet import Fleet
from aw_serve.sharing.line import SessionLines, Spot
from aw_serve.sharing.place import Commons, Place
from aw_serve.sharing.rooms import SlowOperations
from aw_serve.sharing.slot_line import SlotLine
from aw_serve.tenants.tenants import Tenants


class Sharing:
    """If `fair`, tenants share by weight. Otherwise they are all in one line."""

    def __init__(self, store: SessionStore, bridge: Bridge, tenants: Tenants, fair: bool) -> None:
        self.fleet = Fleet(store, tenants, bridge.slots, bridge.aside, bridge.announcements, fair)
        self.slow_operations = SlowOperations()
        self._slot_line, self._lines = SlotLine(bridge.slots, tenants, fair), SessionLines()
        self._commons = Commons(self.fleet, bridge.aside, self._slot_line)
        self._line_is_next = True
        bridge.slots.on_spare = self._on_spare

    @contextmanager
    def place(self, ticket: Ticket, slot: Slot, *, needs_slot: bool) -> Iterator[Place]:
        if not needs_slot:
            slot.give_back()
            slot.wait_long()
        spot = Spot(ticket, urgent=ticket.role == "resumes", holds_slot=lambda: slot.held)
        with self._lines.standing(spot):
            for earlier in spot.ahead if spot.urgent else ():  # A resume has to wait for these.
                earlier.urgent = True
                if earlier.ticket.position in self._slot_line:
                    earlier.woken.set()
            place = Place(self._commons, spot, slot, needs_slot)
            try:
                yield place
            finally:
                place.close()

    def barrier(self, ticket: Ticket) -> AbstractContextManager[Spot]:
        """Holds the session's later requests in this replica, so that none overtakes a cancel or a forget."""
        return self._lines.standing(Spot(ticket, "barrier"))

    def wake_all(self) -> None:
        self._lines.wake_all()

    def _on_spare(self) -> None:
        """Requests that wait in this replica, timers included, take turns with those that are set aside."""
        self._line_is_next = not self._line_is_next or not self.fleet.contended
        if self._line_is_next:
            self._slot_line.serve()
        self.fleet.on_spare()
