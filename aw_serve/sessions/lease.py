"""A session's lease, held: the runtime's `Journal` over the ledger."""

import time

from aw_bridge.protocol import responses
from aw_ledger.ledger import Entries, JournalGap, Ledger, LedgerUnavailable, Result, Run, Ticket
from aw_runtime.core.codec import Unreadable, decode_journal, encode_event, encode_turn
from aw_runtime.core.events import Event
from aw_runtime.core.fold import fold
from aw_runtime.core.state import State
from aw_runtime.engine.turn import Turn, cancelled
from aw_serve.dispatch.responses import response_of
from aw_serve.sessions.retry import RETRY_SECONDS, Patience

NO_LEDGER = "blocked: the ledger is away, so only tools that read may run"
UNREADABLE = "This conversation's record can't be read."
ASKED = "asked by aw.cancel"


def state_from(journal: bytes) -> State:
    events = decode_journal(journal)
    try:
        return fold(events)
    except LookupError as error:
        raise Unreadable(f"its events don't fit together ({error})") from None


class Holding:
    __slots__ = ("_journal", "_ledger", "_patience", "_stored", "_turn", "lost", "run", "state", "ticket")

    def __init__(self, ledger: Ledger, patience: Patience, ticket: Ticket, run: Run) -> None:
        self.ticket, self.run = ticket, run
        self.state: State | None = None
        self.lost = False
        self._ledger, self._patience = ledger, patience
        self._turn: Turn | None = None
        self._journal = bytearray()
        self._stored = 0

    async def load(self) -> State | None:
        """The run so far. None if it is parked and its journal has expired."""
        journal = await self._patience.insist(lambda: self._ledger.journal(self.ticket.session, self.run.id))
        self._journal, self._stored = bytearray(journal), len(journal)
        return state_from(journal) if journal or not self.run.park else None

    def adopt(self, turn: Turn) -> None:
        self._turn, self.state = turn, turn.state
        if self.run.cancel:
            self.cancel()
        if self.lost:
            self.lose()

    def cancel(self) -> None:
        self.run.cancel = True
        if self._turn:
            self._turn.interrupt(cancelled(ASKED))

    def lose(self) -> None:
        self.lost = True
        if self._turn:
            self._turn.interrupt()

    def append(self, event: Event) -> None:
        self._journal += encode_event(event)

    async def flush(self) -> None:
        if self._stored < len(self._journal):
            try:
                await self._patience.insist(self._flush)
            except LedgerUnavailable:
                assert self._turn
                if self._patience.waits:
                    self._turn.interrupt()  # Only a replica that is closing gives up.
                self._turn.forbid(("idempotent", "write"), NO_LEDGER)

    async def _flush(self) -> None:
        began = time.monotonic()
        try:
            asked_to_cancel = await self._ledger.flush(self.ticket, entries := self._entries())
        except JournalGap:
            self._stored = 0
            return await self._flush()
        except LedgerUnavailable:
            if self._turn:  # An outage isn't the agent's time.
                self._turn.allow(time.monotonic() - began + RETRY_SECONDS)
            raise
        self._stored = entries.offset + len(entries.data)
        return self.cancel() if asked_to_cancel else None

    async def commit(self, result: Result | None) -> None:
        """One attempt, safe to repeat. With no turn adopted, the run is closed as it stands."""
        state, self._turn = self.state, None  # The turn refers to us, and only the collector frees a cycle.
        self.run.park = state.park.id if state and state.park else ""
        kept = state and state.final and not state.park and state.messages
        try:
            await self._ledger.commit(
                self.ticket, self._entries(), result, encode_turn(kept) if kept else b""
            )
        except JournalGap:
            self._stored = 0
            await self.commit(result)

    async def release(self, *, keep_place: bool) -> None:
        await self._patience.insist(lambda: self._ledger.release(self.ticket, keep_place))

    def end_for_another(self, why: str) -> Result | None:
        """End a run that nobody is running, or park it if a write is in doubt. Returns what to commit."""
        run, turn = self.run, self._turn
        if turn:
            turn.stop(cancelled(why))
            body, final, effects = response_of(turn.state)[1], turn.state.final, turn.state.effects > 0
        else:
            body, final, effects = responses.failure("invoke_failed", UNREADABLE), True, True
        # A parked run's dispatch has had its answer.
        return None if run.park else Result(run.dispatch, run.position, 0, body, final, effects)

    def _entries(self) -> Entries:
        if self.state:
            self.run.progress = self.state.progress
        return Entries(self.run, self._stored, bytes(self._journal[self._stored :]))
