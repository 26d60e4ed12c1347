"""The dispatches that wait in this replica: their order, their slots and how many there may be."""

import asyncio
from collections import Counter
from typing import Self

from aw_ledger.ledger import Claim, LedgerUnavailable, Ticket
from aw_serve.dispatch.identity import Dispatch

MAX_WAITING = 1000
MAX_WAITING_BYTES = 64 * 2**20


class Scheduler:
    def __init__(self, durable: bool) -> None:
        """`durable` says that the ledger outlives a replica, and so counts crashes itself."""
        self.closing = False
        self.lines: dict[str, list[Place]] = {}
        self.waiters: set[Place] = set()
        self.waiting_bytes = 0
        self.suspect: Place | None = None
        """The one request that may run here although it has crashed replicas before."""
        self._durable = durable
        self._put_back: Counter[str] = Counter()

    def schedule(self, dispatch: Dispatch, ticket: Ticket) -> "Place":
        """Only a ledger in memory can have lost earlier deliveries: it died with their replica."""
        earlier = dispatch.delivery.count - 1
        lost = 0 if self._durable or not earlier else earlier - self._put_back[ticket.position]
        return Place(self, dispatch, ticket, lost)

    def barrier(self, dispatch: Dispatch, ticket: Ticket) -> "Place":
        """For a cancel or forget. It waits for nobody, and later requests wait for it."""
        place = Place(self, dispatch, ticket, 0)
        place.barrier = True
        return place

    def note_put_back(self, dispatch: Dispatch, put_back: bool) -> None:
        if not put_back:
            self._put_back.pop(dispatch.delivery.position, None)
        elif not self._durable:
            if len(self._put_back) > 1_000_000:  # Only those that other replicas took are left to pile up.
                self._put_back.clear()
            self._put_back[dispatch.delivery.position] += 1

    def close(self) -> None:
        self.closing = True
        self.wake_all()

    def wake_all(self) -> None:
        for line in self.lines.values():
            for place in line:
                place.wake()


class Place:
    """A dispatch's place in its session's line, for the length of a `with` block. Each wakes the next."""

    __slots__ = (
        "_line",
        "_scheduler",
        "_woken",
        "barrier",
        "dispatch",
        "known",
        "lost_deliveries",
        "stalled",
        "ticket",
        "writes",
    )

    def __init__(
        self, scheduler: Scheduler, dispatch: Dispatch, ticket: Ticket, lost_deliveries: int
    ) -> None:
        self.dispatch, self.ticket, self.lost_deliveries = dispatch, ticket, lost_deliveries
        self.known = False
        """The ledger has it in the session's queue."""
        self.stalled = False
        """The ledger was away when it tried to join that queue."""
        self.barrier = False
        self.writes = 0
        """How many its run had begun when it last held the lease."""
        self._scheduler = scheduler
        self._woken: asyncio.Event | None = None

    def __enter__(self) -> Self:
        self._line = self._scheduler.lines.setdefault(self.ticket.session, [])
        self._line.append(self)
        self._line.sort(key=lambda place: place.ticket.position)
        return self

    def __exit__(self, *_: object) -> None:
        line = self._line
        line.remove(self)
        self.clear_suspect()
        self.stop_waiting()
        if not line:
            del self._scheduler.lines[self.ticket.session]
        for other in line:
            if (
                self.barrier
                or other is line[0]
                or (self.known and other.ticket.dispatch == self.ticket.dispatch)
            ):
                other.wake()

    @property
    def first(self) -> bool:
        return self._line[0] is self

    def held_up_by(self, stalled_too: bool) -> "Place | None":
        """An earlier one that it would overtake if it reached the ledger first."""
        if self.first or self.known:
            return None
        ahead = self._line[: self._line.index(self)]
        return next((other for other in ahead if other.barrier or (stalled_too and other.stalled)), None)

    def first_request_ahead(self) -> Ticket | None:
        return next(
            (other.ticket for other in self._line[: self._line.index(self)] if not other.barrier), None
        )

    def crashes(self, claim: Claim) -> int:
        return max(claim.crashes, self.lost_deliveries)

    def reached_ledger(self) -> None:
        if self.stalled:
            self.stalled = False
            for other in self._line[self._line.index(self) + 1 :][:1]:
                other.wake()

    def may_wait(self) -> bool:
        return self.dispatch.delivery.slot.held or self._join_waiters()

    def stop_waiting(self) -> None:
        if self in self._scheduler.waiters:
            self._scheduler.waiters.remove(self)
            self._scheduler.waiting_bytes -= self.dispatch.delivery.slot.size

    def _join_waiters(self) -> bool:
        """Counts those that have been let in, not all that have arrived, so a burst loses only its tail."""
        scheduler = self._scheduler
        room = len(scheduler.waiters) < MAX_WAITING and scheduler.waiting_bytes < MAX_WAITING_BYTES
        if room and self not in scheduler.waiters:
            scheduler.waiters.add(self)
            scheduler.waiting_bytes += self.dispatch.delivery.slot.size
        return self in scheduler.waiters

    def vacate(self, error: LedgerUnavailable) -> None:
        """While Redis is full, or one shard is away, other requests can use the slot."""
        if error.partial and self._join_waiters():
            self.dispatch.delivery.slot.give_back()

    async def regain(self) -> None:
        while self in self._scheduler.waiters and not self.dispatch.delivery.slot.held:
            await self.sleep(1, want_slot=True)
        self.stop_waiting()

    def become_suspect(self) -> bool:
        """False while another has the role."""
        self._scheduler.suspect = self._scheduler.suspect or self
        return self._scheduler.suspect is self

    def clear_suspect(self) -> None:
        if self._scheduler.suspect is self:
            self._scheduler.suspect = None

    def wake(self) -> None:
        if self._woken:
            self._woken.set()

    async def sleep(self, seconds: float, *, want_slot: bool = False) -> None:
        """Until it is woken, has the slot that it wants, or the time is up."""
        woken, slot = self._woken or asyncio.Event(), self.dispatch.delivery.slot
        self._woken = woken
        if want_slot:
            slot.want(woken.set)
        timer = asyncio.get_running_loop().call_later(seconds, woken.set)
        await woken.wait()
        woken.clear()
        timer.cancel()
        if self.first and self.known:
            slot.try_take()
