"""The dispatches that wait in this replica: their order, their slots and how many there may be."""

import asyncio
from collections import Counter
from operator import attrgetter
from typing import Protocol, Self

from aw_bridge.worker.delivery import Delivery
from aw_ledger.errors import LedgerUnavailable
from aw_ledger.records import Claim, Ticket
from aw_serve.dispatch.identity import Dispatch
from aw_serve.dispatch.permits import Permit
from aw_serve.dispatch.slot_line import SlotLine

MAX_WAITING = 1000
MAX_WAITING_BYTES = 64 * 2**20
_FEW = MAX_WAITING // 10
_POSITION = attrgetter("ticket.position")


class Queue(Protocol):
    """What tells whether a message may yet come back, or may have gone to another replica."""

    @property
    def ack_wait(self) -> float: ...

    @property
    def behind(self) -> float: ...

    @property
    def unheard(self) -> bool: ...


class Scheduler:
    def __init__(self, durable: bool, slot_line: SlotLine, queue: Queue) -> None:
        """`durable` says that the ledger outlives a replica, and so counts crashes itself."""
        self.closing = False
        self.lines: dict[str, list[Place]] = {}
        self.waiters: set[Place] = set()
        self.waiting_bytes = 0
        self.shares: Counter[str] = Counter()
        """Each tenant's waiters. A large one counts as several."""
        self.slot_line, self.queue = slot_line, queue
        self.suspect: Place | None = None
        """The one request that may run here although it has crashed replicas before."""
        self._durable = durable
        self._put_back: dict[str, tuple[int, int]] = {}

    def schedule(self, dispatch: Dispatch, ticket: Ticket, permit: Permit | None = None) -> "Place":
        return Place(self, dispatch, ticket, self._lost(dispatch.delivery), permit)

    def _lost(self, delivery: Delivery) -> int:
        """Only a ledger in memory can have lost earlier deliveries: it died with their replica."""
        if self._durable:
            return 0
        last_seen, lost = self._put_back.get(delivery.position, (0, 0))
        return lost + max(0, delivery.count - last_seen - delivery.copies)

    def barrier(self, dispatch: Dispatch, ticket: Ticket) -> "Place":
        """For a cancel or forget. It waits for nobody, and later requests wait for it."""
        place = Place(self, dispatch, ticket, 0, None)
        place.barrier = True
        return place

    def note_put_back(self, dispatch: Dispatch, put_back: bool) -> None:
        if not put_back:
            self._put_back.pop(dispatch.delivery.position, None)
        elif not self._durable:
            if len(self._put_back) > 1_000_000:  # Only those that other replicas took are left to pile up.
                self._put_back.clear()
            self._put_back[dispatch.delivery.position] = (
                dispatch.delivery.count,
                self._lost(dispatch.delivery),
            )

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
        "offered",
        "permit",
        "stalled",
        "ticket",
        "told",
        "urgent",
        "writes",
    )

    def __init__(
        self,
        scheduler: Scheduler,
        dispatch: Dispatch,
        ticket: Ticket,
        lost_deliveries: int,
        permit: Permit | None,
    ) -> None:
        self.dispatch, self.ticket, self.lost_deliveries = dispatch, ticket, lost_deliveries
        self.adopt(permit)
        self.urgent = dispatch.resumes
        """It goes ahead of its tenant's other requests."""
        self.known = False
        """The ledger has it in the session's queue."""
        self.stalled = False
        """The ledger was away when it tried to join that queue."""
        self.offered = False
        """It has asked to be set aside. That may have been done, even if no answer came."""
        self.barrier = False
        self.told = False
        """It may have left notices to send."""
        self.writes = 0
        """How many its run had begun when it last held the lease."""
        self._scheduler = scheduler
        self._woken: asyncio.Event | None = None

    def __enter__(self) -> Self:
        self._line = self._scheduler.lines.setdefault(self.ticket.session, [])
        self._line.append(self)
        self._line.sort(key=_POSITION)
        if self.urgent:
            for earlier in self._line[: self._line.index(self)]:
                earlier.urgent = True
                if earlier.ticket.position in self._scheduler.slot_line:
                    earlier.wake()
        return self

    def __exit__(self, *_: object) -> None:
        line = self._line
        line.remove(self)
        self.clear_suspect()
        self.stop_waiting()
        self._scheduler.slot_line.leave(self.ticket.position)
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
    def may_have_run(self) -> bool:
        """It has written here, or another replica may have had this very message. Only the ledger knows more."""
        delivery = self.dispatch.delivery
        unheard = delivery.in_stream and self._scheduler.queue.unheard
        return self.writes > 0 or delivery.again or self.offered or unheard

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

    @property
    def permitted(self) -> bool:
        """Its tenant's limits let it run."""
        return not self.permit or self.permit.may_run

    def adopt(self, permit: Permit | None) -> None:
        self.permit = permit
        if permit:
            permit.wake = self.wake

    def take_slot(self) -> bool:
        """Whether it has one now, or needs none."""
        return not self.dispatch.needs_slot or self.dispatch.delivery.slot.try_take()

    def may_wait(self) -> bool:
        return self.dispatch.delivery.slot.held or self._join_waiters()

    def give_up_slot(self) -> None:
        self._scheduler.slot_line.leave(self.ticket.position)
        self.dispatch.delivery.slot.give_back()

    def stop_waiting(self) -> None:
        if self in self._scheduler.waiters:
            self._scheduler.waiters.remove(self)
            self._count_waiting(-1)
        if self.permit:
            self.permit.stop_waiting()

    def _join_waiters(self) -> bool:
        """Counts those that have been let in, not all that have arrived, so a burst loses only its tail.

        There is as much room again for tenants that have few there.
        """
        scheduler, delivery = self._scheduler, self.dispatch.delivery
        if self not in scheduler.waiters:
            full = max(len(scheduler.waiters) / MAX_WAITING, scheduler.waiting_bytes / MAX_WAITING_BYTES)
            favoured = scheduler.shares[delivery.slot.tenant] < _FEW
            if full >= (2 if favoured else 1):
                return False
            scheduler.waiters.add(self)
            self._count_waiting(1)
        return True

    def _count_waiting(self, sign: int) -> None:
        scheduler, slot = self._scheduler, self.dispatch.delivery.slot
        scheduler.waiting_bytes += sign * slot.size
        scheduler.shares[slot.tenant] += sign * max(1, slot.size * MAX_WAITING // MAX_WAITING_BYTES)
        if not scheduler.shares[slot.tenant]:
            del scheduler.shares[slot.tenant]

    def vacate(self, error: LedgerUnavailable) -> None:
        """While Redis is full, or one shard is away, other requests can use the slot."""
        if error.partial and self._join_waiters():
            self.give_up_slot()
            self.dispatch.delivery.slot.rest()

    async def regain(self) -> None:
        self.urgent = True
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
            self._scheduler.slot_line.join(self.ticket.position, slot, woken.set, urgent=self.urgent)
        timer = asyncio.get_running_loop().call_later(seconds, woken.set)
        await woken.wait()
        woken.clear()
        timer.cancel()
        if self.first and self.known and self.permitted:
            self.take_slot()
