"""A request's place in this replica: its order in its session, its slot, and its tenant's permission to run."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from aw_bridge.worker.aside import AsideMessages
from aw_bridge.worker.slots import Slot
from aw_ledger.errors import LedgerUnavailable
from aw_ledger.records import Hint
from aw_runtime.engine.clock import Seat
from aw_serve.sharing.fleet import Fleet
from aw_serve.sharing.line import Spot
from aw_serve.sharing.permits import Permit
from aw_serve.sharing.rooms import WaitingRequests, WaitingTurns
from aw_serve.sharing.slot_line import SlotLine


@dataclass
class Commons:
    """What a replica's places have in common."""

    fleet: Fleet
    aside: AsideMessages
    slot_line: SlotLine
    waiting_requests: WaitingRequests = field(default_factory=WaitingRequests)
    waiting_turns: WaitingTurns = field(default_factory=WaitingTurns)
    suspect: "Place | None" = None
    """The one request that may run here although it has crashed replicas before."""


class Place:
    def __init__(self, commons: Commons, spot: Spot, slot: Slot, needs_slot: bool) -> None:
        self.spot, self._commons, self._slot, self._needs_slot = spot, commons, slot, needs_slot
        self._fleet, self._position = commons.fleet, spot.ticket.position
        self._permit: Permit | None = None
        self.check_limits()

    def check_limits(self) -> None:
        """Take a permit if the tenant has limits, which it may be given at any time."""
        if self._needs_slot and (permit := self._fleet.permit_for(self._slot, self._position)):
            self._permit, permit.wake = permit, self.spot.woken.set

    def close(self) -> None:
        self.stop_running_alone()
        self.stop_waiting()
        self._commons.slot_line.leave(self._position)

    # Running

    @property
    def has_slot(self) -> bool:
        return self._slot.held

    @property
    def permitted(self) -> bool:
        """Whether the tenant's limits let the request run."""
        return not self._permit or self._permit.may_run

    @property
    def can_run(self) -> bool:
        return (self.has_slot or not self._needs_slot) and self.permitted

    @property
    def is_bound_to_wait(self) -> bool:
        """Whether the request can't run now, and has no limit to ask about first."""
        return not self.has_slot and not self._permit

    async def try_to_run(self, *, session_ready: bool, new_turn: bool, can_set_aside: bool) -> bool:
        """Get the tenant's permission and a slot. While it lacks its session or that permission, it holds no slot."""
        permit = self._permit
        self.spot.urgent |= not new_turn
        if permit and not session_ready:
            permit.stop_running()
        elif permit and not permit.may_run and (self._slot.try_take() or not can_set_aside):
            await permit.ask_to_run(new=new_turn)
        if session_ready and self.permitted:
            return not self._needs_slot or self._slot.try_take()
        self.give_up_slot()
        return False

    def step_back(self) -> None:
        """Give up the slot and the permission to run."""
        if self._permit:
            self._permit.stop_running()
        self.give_up_slot()

    def give_up_slot(self) -> None:
        self._commons.slot_line.leave(self._position)
        self._slot.give_back()

    def run_alone(self) -> bool:
        """Become the replica's one suspect. Returns False while another request is."""
        self._commons.suspect = self._commons.suspect or self
        return self._commons.suspect is self

    def stop_running_alone(self) -> None:
        if self._commons.suspect is self:
            self._commons.suspect = None

    @property
    def could_run_alone(self) -> bool:
        return self._commons.suspect in (None, self)

    # Waiting here

    @property
    def has_room(self) -> bool:
        return self.has_slot or self._commons.waiting_requests.has_room_for(self._slot)

    @property
    def is_crowded(self) -> bool:
        return self._commons.waiting_requests.is_crowded_for(self._slot)

    async def join_tenants_queue(self, *, may_refuse: bool) -> bool:
        """Count the request against `max_queued`. Returns False if it is refused for that limit."""
        if self._permit and may_refuse and not await self._permit.ask_to_wait():
            return False
        if self._permit:
            self._permit.count_waiting()
        return True

    def wait_long(self, *, could_run: bool = False) -> None:
        """Let the replica pull past the request. While nothing can be set aside, one that `could_run` holds it back."""
        if not (could_run and self._fleet.failing):
            self._slot.wait_long()

    async def sleep(self, seconds: float, *, want_slot: bool = False) -> None:
        """Return when woken, when the wanted slot is held, or when the time is up."""
        woken = self.spot.woken
        if not self.has_slot:
            self._commons.waiting_requests.enter(self._slot)
        if want_slot:
            self._commons.slot_line.join(self._position, self._slot, woken.set, urgent=self.spot.urgent)
        timer = asyncio.get_running_loop().call_later(seconds, woken.set)
        await woken.wait()
        woken.clear()
        timer.cancel()
        if self.spot.is_first and self.spot.stage == "queued" and self.permitted and self._needs_slot:
            self._slot.try_take()

    def stop_waiting(self) -> None:
        self._commons.waiting_requests.leave(self._slot)
        if self._permit:
            self._permit.stop_waiting()

    def vacate(self, error: LedgerUnavailable) -> None:
        """Let other requests have the slot while Redis is full, or while only this session's shard is away."""
        if error.partial and self._commons.waiting_requests.has_room_for(self._slot):
            self._commons.waiting_requests.enter(self._slot)
            self.give_up_slot()
            self._slot.wait_long()

    async def regain(self) -> None:
        """Wait for a slot, if `vacate` gave it up."""
        self.spot.urgent = True
        while self._slot in self._commons.waiting_requests and not self.has_slot:
            await self.sleep(1, want_slot=True)
        self.stop_waiting()
        self._commons.slot_line.leave(self._position)

    @contextmanager
    def seat(self, agent: str, *, unattended: bool, when_full: Callable[[], None]) -> Iterator[Seat]:
        """Lets a turn give up its slot while it waits for its provider. Calls `when_full` if there is no room."""
        self._commons.slot_line.leave(self._position)  # Or the line would hand the slot straight back.
        try:
            yield _ProviderSeat(self._commons, self._slot, agent, unattended, when_full)
        finally:
            self._commons.waiting_turns.leave(self._slot)

    # Waiting in the stream

    @property
    def reference(self) -> str | None:
        """What would take the message back. None if it can't be set aside now."""
        return None if self._fleet.failing else self._commons.aside.reference_to(self._position)

    @property
    def backlog_ahead(self) -> int:
        return self._fleet.ahead_of(self._slot.tenant)

    @property
    def backlog_can_run(self) -> bool:
        return self._fleet.contended

    @property
    def counted_against_rate(self) -> bool:
        return bool(self._permit and self._permit.paid)

    def leaving(self) -> AbstractContextManager[None]:
        """Goes around the call that sets the request aside in the ledger, and `set_aside`."""
        return self._commons.aside.leaving(self._position)

    async def set_aside(self, hints: list[Hint]) -> bool:
        """Returns whether the fleet has the hints, so that this replica is done with the request."""
        self.stop_waiting()
        return await self._fleet.set_aside(self._slot.tenant, self._position, hints)


class _ProviderSeat(Seat):
    def __init__(
        self, commons: Commons, slot: Slot, agent: str, unattended: bool, when_full: Callable[[], None]
    ) -> None:
        self._commons, self._slot, self._agent = commons, slot, agent
        self.unattended, self._when_full = unattended, when_full

    @property
    def held(self) -> bool:
        return self._slot.held

    def vacate(self) -> None:
        if not self.held:
            return
        if self._commons.waiting_turns.enter(self._slot, self._agent):
            self._slot.give_back()
            self._slot.wait_long()
        else:
            self._when_full()

    async def regain(self) -> None:
        await self._commons.slot_line.take_again(self._slot)
        self._commons.waiting_turns.leave(self._slot)
