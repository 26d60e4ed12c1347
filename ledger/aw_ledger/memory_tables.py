"""Where the ledger in memory keeps things, and for how long."""

import time
from collections.abc import Callable

from aw_ledger.backlog import Backlog
from aw_ledger.errors import LeaseLost
from aw_ledger.memory_backlog import MemoryBacklog
from aw_ledger.memory_notes import MemoryNotebook
from aw_ledger.memory_records import Kept, Session
from aw_ledger.memory_store import BoundedStore
from aw_ledger.memory_timers import MemoryTimers
from aw_ledger.memory_usage import MemoryUsage
from aw_ledger.notes import Notebook
from aw_ledger.records import RETRY_SECONDS, Hold, Lifetimes, Result, Ticket
from aw_ledger.run_lists import NoLists, RunLists
from aw_ledger.timers import Timers
from aw_ledger.usage import UsageBook

MAX_RECORDS = 10_000
MAX_BYTES = 64 * 2**20


def _microseconds() -> int:
    return time.monotonic_ns() // 1000


class MemoryTables:
    """Keeps the most recent sessions, results, journals and attachments, up to MAX_RECORDS and MAX_BYTES of each."""

    def __init__(self, lifetimes: Lifetimes, now: Callable[[], int] = _microseconds) -> None:
        self.lifetimes, self._now = lifetimes, now
        self._lease = int(lifetimes.lease * 1e6)
        self._sessions = BoundedStore[Session](
            MAX_RECORDS, MAX_BYTES, lambda s: bool(s.progress or s.queue or s.outbox)
        )
        self._results = BoundedStore[Kept](MAX_RECORDS, MAX_BYTES, lambda kept: kept.hold == "held")
        self._journals = BoundedStore[bytes](MAX_RECORDS, MAX_BYTES)
        self._attachments = BoundedStore[tuple[str, bytes]](MAX_RECORDS, MAX_BYTES)
        self._first_copies = BoundedStore[str](MAX_RECORDS, MAX_BYTES)
        self._cancels = BoundedStore[tuple[str, str]](MAX_RECORDS, MAX_BYTES)
        self._cancelled = BoundedStore[str](MAX_RECORDS, MAX_BYTES)
        self._why_cancelled = BoundedStore[str](MAX_RECORDS, MAX_BYTES)
        self._forgotten = BoundedStore[str](MAX_RECORDS, MAX_BYTES)
        self._watched = BoundedStore[str](MAX_RECORDS, MAX_BYTES)
        self._overflow = BoundedStore[bool](MAX_RECORDS, MAX_BYTES)
        self._passed = BoundedStore[int](MAX_RECORDS, MAX_BYTES)
        self._tokens = BoundedStore[int](MAX_RECORDS, MAX_BYTES)
        self.lists: RunLists = NoLists()
        self._with_aside: dict[str, Session] = {}
        """Kept apart, so that a long backlog doesn't push out other sessions' histories."""
        self.backlog: Backlog = MemoryBacklog(lifetimes.lease, now)
        self.usage: UsageBook = MemoryUsage()
        self.timers: Timers = MemoryTimers(lifetimes.lease, now)
        self._facts = BoundedStore[dict[str, str]](MAX_RECORDS, MAX_BYTES)
        self.notebook: Notebook = MemoryNotebook(
            self._session, self._facts, BoundedStore(MAX_RECORDS, MAX_BYTES)
        )

    def _session(self, name: str) -> Session:
        return self._with_aside.get(name) or self._sessions.get(name) or Session()

    def _keep(self, name: str, session: Session) -> None:
        if session.aside:
            self._with_aside[name] = session
            self._sessions.pop(name)
        else:
            self._with_aside.pop(name, None)
            self._sessions.put(name, session, session.size, self._life(session))

    def _life(self, session: Session) -> float:
        return max(self.lifetimes.sessions, (session.keep - self._now()) / 1e6)

    def _holding(self, ticket: Ticket) -> Session:
        session = self._session(ticket.session)
        if session.holder.token != ticket.token:
            raise LeaseLost
        return session

    def _store(
        self, ticket: Ticket, result: Result, lifetime: float, hold: Hold = "", route_key: str = ""
    ) -> None:
        key = f"{ticket.session}:{result.dispatch}"
        kept = Kept(
            result,
            ticket.token,
            self._now(),
            max(result.position, self._cancelled.get(key) or ""),
            hold,
            route_key,
        )
        self._cancelled.pop(key)
        self._why_cancelled.pop(key)
        self._overflow.pop(key)
        if result.final and self._watched.get(key) is not None:
            self._watched.put(key, result.position, 0, RETRY_SECONDS)
        self._results.put(key, kept, len(result.body), lifetime)
