"""A run's journal in the ledger, written under a lease."""

from aw_ledger.ledger import Entries, JournalGap, Ledger, LedgerUnavailable, Result
from aw_runtime.core.codec import decode_state, encode_event, encode_turn
from aw_runtime.core.events import Event
from aw_runtime.core.state import State
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.retry import LedgerRetry


class RunJournal:
    __slots__ = ("_bytes", "_ledger", "_retry", "_stored", "lease")

    def __init__(self, ledger: Ledger, retry: LedgerRetry, lease: Lease) -> None:
        self.lease = lease
        self._ledger, self._retry = ledger, retry
        self._bytes = bytearray()
        self._stored = 0

    async def load(self) -> State | None:
        """The run so far. None if it has no journal yet, or is parked and its journal has expired."""
        ticket, run = self.lease.ticket, self.lease.run
        if not run.progress:
            return None
        stored = await self._retry.call(lambda: self._ledger.journal(ticket.session, run.id))
        self._bytes, self._stored = bytearray(stored), len(stored)
        return decode_state(stored) if stored or not run.park else None

    def append(self, event: Event) -> None:
        self._bytes += encode_event(event)

    async def flush(self, state: State) -> bool:
        if self._stored < len(self._bytes):
            try:
                await self._retry.call(lambda: self._flush(state))
            except LedgerUnavailable:
                if self._retry.waits:
                    raise
                return False
        return True

    async def _flush(self, state: State) -> None:
        try:
            asked_to_cancel = await self._ledger.flush(self.lease.ticket, entries := self._entries(state))
        except JournalGap:
            self._stored = 0
            return await self._flush(state)
        self._stored = entries.offset + len(entries.data)
        return self.lease.cancel() if asked_to_cancel else None

    async def commit(self, state: State | None, result: Result | None) -> None:
        """One attempt, safe to repeat. With no state, the run is closed as it stands."""
        self.lease.run.park = state.park.id if state and state.park else ""
        kept = state and state.final and not state.park and state.messages
        try:
            await self._ledger.commit(
                self.lease.ticket, self._entries(state), result, encode_turn(kept) if kept else b""
            )
        except JournalGap:
            self._stored = 0
            await self.commit(state, result)

    def _entries(self, state: State | None) -> Entries:
        if state:
            self.lease.run.progress = state.progress
        return Entries(self.lease.run, self._stored, bytes(self._bytes[self._stored :]))
