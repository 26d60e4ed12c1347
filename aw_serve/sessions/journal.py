"""A run's journal in the ledger, written under a lease."""

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from aw_ledger.errors import JournalGap, LeaseLost, LedgerDamaged, LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_ledger.records import CommitOptions, Committed, Entries, Result, Run
from aw_runtime.core.codec import (
    Unreadable,
    decode_run,
    encode_event,
    encode_turn,
    shared_parts,
)
from aw_runtime.core.events import Event
from aw_runtime.core.state import State
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.names import named_dispatch
from aw_serve.sessions.retry import LedgerRetry
from aw_serve.sessions.timers import RunTimer, timers_of

T = TypeVar("T")


class SlotHolder(Protocol):
    """A dispatch that has a slot, and can do without it while only its own part of the ledger is away."""

    def vacate(self, error: LedgerUnavailable) -> None: ...

    async def regain(self) -> None: ...


class UnstoredJournal(list[Event]):
    """A journal for events that the ledger is never to have."""

    async def flush(self, state: State) -> bool:
        return False


class RunJournal:
    """A `side` turn has a run of its own, while the lease's run stays parked."""

    def __init__(
        self,
        ledger: Ledger,
        retry: LedgerRetry,
        lease: Lease,
        holder: SlotHolder | None = None,
        *,
        side: bool = False,
    ) -> None:
        self.on_stored: Callable[[], None] = lambda: None
        """Called whenever the ledger has all the events so far."""
        self.lease, self.side, ticket = lease, side, lease.ticket
        self.run = Run(f"{ticket.run_id}s", ticket.dispatch, ticket.position) if side else lease.claim.run
        self.parks_at_load = 0
        """How many times the run had parked when it was loaded."""
        self.timers_at_load: set[RunTimer] = set()
        self._ledger, self._retry, self._holder = ledger, retry, holder
        self._bytes, self._events = bytearray(), list[Event]()
        self._stored_bytes = self._stored_writes = 0

    async def load(self) -> State | None:
        """The run so far. None if it has no journal yet, or is parked and its journal has expired."""
        if not self.run.progress and not self.side:
            return None
        stored = await self._read()
        self._bytes, self._stored_bytes = bytearray(stored), len(stored)
        if not stored and (self.run.park or self.side):
            return None
        self._events[:], state = decode_run(stored)
        if not self.side and state.progress != self.run.progress:
            # After a stall, what was read may be a later holder's work. Then this raises LeaseLost.
            self.lease.hear(await self._retry.call(partial(self._ledger.renew, self.lease.ticket)))
        self._stored_writes = _finished_writes(state)
        self.parks_at_load, self.timers_at_load = state.parks, timers_of(state)
        return state

    async def _read(self) -> bytes:
        session = self.lease.ticket.session
        try:
            stored = await self._retry.call(partial(self._ledger.journal, session, self.run.id))
        except LedgerDamaged as error:
            raise Unreadable(str(error)) from None
        if not stored and not self.side:
            known = (await self._retry.call(partial(self._ledger.status, session))).run
            if not (known and known.id == self.run.id and known.progress):
                raise LeaseLost  # The claim came from a master that has since been replaced.
        return stored

    def take_over(self, dispatch: str, position: str) -> None:
        """Make a parked run the resuming dispatch's."""
        self.run = replace(self.run, dispatch=dispatch, position=position, origin=self.run.requested)

    def events(self) -> list[Event]:
        """The journal's own list, which grows as the run does."""
        return self._events

    def append(self, event: Event) -> None:
        self._bytes += encode_event(event)
        self._events.append(event)

    async def flush(self, state: State) -> bool:
        """Returns False if the ledger is away and the policy is to proceed."""
        if self._stored_bytes < len(self._bytes):
            try:
                await self.insist(partial(self._flush, state), state)
            except LedgerUnavailable:
                if self._retry.waits:
                    raise
                return False
        return True

    def insist(
        self, write: Callable[[], Awaitable[T]], state: State | None, *, always: bool = False
    ) -> Awaitable[T]:
        """Retry a call. A replica that is cut off gives up after a lease, unless only it knows a write's result."""
        unstored_result = _finished_writes(state) > self._stored_writes
        patience = math.inf if unstored_result else self._ledger.lifetimes.lease
        vacate = self._holder.vacate if self._holder else None
        return self._retry.call(write, always=always, patience=patience, on_error=vacate)

    async def _flush(self, state: State) -> None:
        await self._list_again()
        intends = any(pending.under_way for pending in state.batch)
        ticket, entries, sent = self.lease.ticket, self._entries(state, intends), time.monotonic()
        try:
            signals = await self._ledger.flush(ticket, entries)
        except JournalGap:
            self._stored_bytes = 0
            return await self._flush(state)
        self._stored_writes = _finished_writes(state)
        if self._holder:
            await self._holder.regain()
        # An answer that took this long may be out of date: the run may have been taken over, or cancelled.
        while intends and time.monotonic() > sent + self._ledger.lifetimes.lease:
            sent = time.monotonic()
            signals = await self._ledger.renew(ticket)
        self._stored_bytes = entries.offset + len(entries.data)
        self.on_stored()
        return self.lease.hear(signals)

    async def commit(self, state: State | None, result: Result | None, options: CommitOptions) -> Committed:
        """Make one attempt, which is safe to repeat. With no state, the run is closed as it stands."""
        await self._list_again()
        turn = turn_of(state) if state else b""
        options = replace(options, lasting=lasting_dispatch(state)) if state else options
        entries = self._entries(state, replicate=not (result and result.plain))
        try:
            committed = await self._ledger.commit(self.lease.ticket, entries, result, turn, options)
        except JournalGap:
            self._stored_bytes = 0
            return await self.commit(state, result, options)
        if state and not committed.erased:
            self.on_stored()
        return committed

    async def _list_again(self) -> None:
        """A failover may have taken the session from its user's list, so that a forget since then has missed it."""
        ticket, users = self.lease.ticket, self._ledger.users
        list_session = partial(users.list_session, ticket.user, ticket.session, sure=False)
        if self._ledger.replicates and ticket.user and (await list_session()).added:
            await users.note(ticket.session, [ticket.user], ticket.position)
            if ticket.position < (await list_session()).forgotten:
                raise LeaseLost

    def _entries(self, state: State | None, replicate: bool) -> Entries:
        park, progress = state.park.id if state and state.park else "", (state or self.run).progress
        run, offset = replace(self.run, park=park, progress=progress), self._stored_bytes
        if state and state.phase == "ended":
            shared = {part for event in self._events for part in shared_parts(event)}
            return Entries(run, 0, bytes(self._bytes), replicate, self.side, shared)
        return Entries(run, offset, bytes(self._bytes[offset:]), replicate, self.side)


def turn_of(state: State) -> bytes:
    """What the run adds to its session's history."""
    return encode_turn(state.transcript) if state.final and not state.park and state.messages else b""


def lasting_dispatch(state: State) -> str:
    """The run's first dispatch, if it may have had effects and its sender gave it an id.

    A request that is known only by its key or text may be sent again next month, and mean a new order.
    """
    start = state.start
    given = start.requester and start.requester.dispatch_id
    is_named = given and (start.dispatch or "").endswith(dispatch := named_dispatch(given))
    return dispatch if is_named and (state.effects or state.parks) else ""


def _finished_writes(state: State | None) -> int:
    return state.writes - bool(state.in_doubt) if state else 0
