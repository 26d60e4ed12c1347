"""A run's journal in the ledger, written under a lease."""

import math
import time
from collections.abc import Awaitable, Callable, Set
from functools import partial
from typing import Protocol, TypeVar

from aw_ledger.errors import JournalGap, LeaseLost, LedgerDamaged, LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_ledger.records import Entries, Result, Run, Sequel
from aw_runtime.core.codec import (
    Unreadable,
    blank_facts,
    decode_journal,
    decode_state,
    encode_event,
    encode_turn,
)
from aw_runtime.core.events import Event
from aw_runtime.core.state import State
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.retry import LedgerRetry
from aw_serve.sessions.timers import RunTimer, timers_of

T = TypeVar("T")
_NONE = frozenset[RunTimer]()


class Occupant(Protocol):
    """A dispatch that has a slot, and can do without it while only its own part of the ledger is away."""

    def vacate(self, error: LedgerUnavailable) -> None: ...

    async def regain(self) -> None: ...


class UnstoredJournal(list[Event]):
    """For events that the ledger is never to have."""

    async def flush(self, state: State) -> bool:
        return False


class RunJournal:
    __slots__ = (
        "_bytes",
        "_lease_seconds",
        "_ledger",
        "_retry",
        "_seat",
        "_stored",
        "_writes_stored",
        "lease",
        "left_notice",
        "parked_before",
        "run",
        "side",
        "timers",
    )

    def __init__(
        self,
        ledger: Ledger,
        retry: LedgerRetry,
        lease: Lease,
        lease_seconds: float,
        seat: Occupant | None,
        side: bool = False,
    ) -> None:
        """A `side` turn has a run of its own, while the lease's stays parked."""
        self.lease, self._seat, self.side = lease, seat, side
        ticket = lease.ticket
        self.run = Run(f"{ticket.run_id}s", ticket.dispatch, ticket.position) if side else lease.run
        self.timers: Set[RunTimer] = _NONE
        """Those of the park in which it was found."""
        self._ledger, self._retry, self._lease_seconds = ledger, retry, lease_seconds
        self._bytes = bytearray()
        self._stored = self._writes_stored = 0
        self.parked_before = 0
        """How often it had when it was found."""
        self.left_notice = False
        """Its commit stored one."""

    async def load(self) -> State | None:
        """The run so far. None if it has no journal yet, or is parked and its journal has expired."""
        ticket, run = self.lease.ticket, self.run
        if not run.progress and not self.side:
            return None
        try:
            stored = await self._retry.call(lambda: self._ledger.journal(ticket.session, run.id))
        except LedgerDamaged as error:
            raise Unreadable(str(error)) from None
        if not stored and not self.side:
            known = (await self._retry.call(lambda: self._ledger.status(ticket.session))).run
            if not (known and known.id == run.id and known.progress):
                raise LeaseLost  # The claim was a master's that has since been replaced.
        self._bytes, self._stored = bytearray(stored), len(stored)
        state = decode_state(stored) if stored or not (run.park or self.side) else None
        if state and not self.side and state.progress != run.progress:
            # After a stall, what was read may be a later holder's work. Then this raises LeaseLost.
            self.lease.hear(await self._retry.call(lambda: self._ledger.renew(ticket)))
        self._writes_stored, self.parked_before = _finished_writes(state), state.parks if state else 0
        if self.parked_before:
            self.timers = timers_of(state)
        return state

    def events(self) -> list[Event]:
        return decode_journal(bytes(self._bytes))

    def append(self, event: Event) -> None:
        self._bytes += encode_event(event)

    async def flush(self, state: State) -> bool:
        if self._stored < len(self._bytes):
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
        """Retry it. A replica that is cut off gives the run up after a lease, unless that would lose a result."""
        patience = math.inf if _finished_writes(state) > self._writes_stored else self._lease_seconds
        vacate = self._seat.vacate if self._seat else None
        return self._retry.call(write, always=always, patience=patience, on_error=vacate)

    async def _flush(self, state: State) -> None:
        intends = any(pending.under_way for pending in state.batch)
        ticket, entries, sent = self.lease.ticket, self._entries(state, intends), time.monotonic()
        try:
            asked_to_cancel = await self._ledger.flush(ticket, entries)
        except JournalGap:
            self._stored = 0
            return await self._flush(state)
        self._writes_stored = _finished_writes(state)
        if self._seat:
            await self._seat.regain()
        # An answer that took this long may be out of date: the run may have been taken over, or cancelled.
        while intends and time.monotonic() > sent + self._lease_seconds:
            sent = time.monotonic()
            asked_to_cancel = await self._ledger.renew(ticket)
        self._stored = entries.offset + len(entries.data)
        return self.lease.hear(asked_to_cancel)

    async def commit(self, state: State | None, result: Result | None, sequel: Sequel | None = None) -> bool:
        """One attempt, safe to repeat. With no state, the run is closed as it stands. False if it is forgotten."""
        self.run.park = state.park.id if state and state.park else ""
        kept = state and state.final and not state.park and state.transcript
        entries = self._entries(state, not (result and result.plain))
        try:
            return await self._ledger.commit(
                self.lease.ticket, entries, result, encode_turn(kept) if kept else b"", sequel
            )
        except JournalGap:
            self._stored = 0
            return await self.commit(state, result, sequel)

    def _entries(self, state: State | None, replicate: bool) -> Entries:
        if state:
            self.run.progress = state.progress
            if state.searches and state.phase == "ended":
                self._stored = min(self._stored, blank_facts(self._bytes))
        return Entries(self.run, self._stored, bytes(self._bytes[self._stored :]), replicate, self.side)


def _finished_writes(state: State | None) -> int:
    return state.writes - bool(state.in_doubt) if state else 0
