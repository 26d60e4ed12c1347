"""The ledger in one process's memory. It follows the scripts in `lua/`, under the same tests."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from aw_ledger.ledger import (
    MAX_HISTORY,
    MAX_WAITING,
    Begun,
    Claim,
    Entries,
    Held,
    Index,
    LeaseLost,
    Lifetimes,
    Mode,
    Result,
    Run,
    Status,
    Stored,
    Ticket,
    Wait,
)
from aw_ledger.memory_store import BoundedStore

MAX_RECORDS = 10_000
MAX_BYTES = 64 * 2**20


def _now() -> int:
    return time.monotonic_ns() // 1000


@dataclass(slots=True)
class _Entry:
    position: str
    expires: int = 0
    crashes: int = 0
    progress: int = 0


@dataclass(slots=True)
class _Kept:
    result: Result
    token: str
    at: int
    through: str

    def answers(self, position: str) -> bool:
        return self.result.final or position <= self.through


@dataclass(slots=True)
class _Session:
    holder: Ticket = field(default_factory=lambda: Ticket("", "", "", 0, ""))
    expires: int = 0
    run: Run | None = None
    journal: bytearray = field(default_factory=bytearray)
    queue: dict[str, _Entry] = field(default_factory=dict)
    history: deque[bytes] = field(default_factory=deque)
    size: int = 0

    @property
    def leased(self) -> bool:
        return self.expires > _now()

    @property
    def progress(self) -> int:
        return self.run.progress if self.run else 0

    def unfinished_by(self, dispatch: str) -> bool:
        return bool(self.run and self.run.progress and not self.run.park and self.run.dispatch == dispatch)

    def leave(self, dispatch: str) -> None:
        self.queue.pop(dispatch, None)
        if self.run and self.run.dispatch == dispatch and not self.run.progress:
            self.run = None

    def last_turns(self, turns: int) -> list[bytes]:
        return [self.history[-i] for i in range(min(turns, len(self.history)), 0, -1)]


class MemoryLedger:
    """Keeps the most recent sessions, results and journals, up to MAX_RECORDS and MAX_BYTES of each."""

    durable = False

    def __init__(self, lifetimes: Lifetimes) -> None:
        self._lifetimes = lifetimes
        self._lease = int(lifetimes.lease * 1e6)
        self._sessions = BoundedStore[_Session](MAX_RECORDS, MAX_BYTES, lambda s: bool(s.progress or s.queue))
        self._results = BoundedStore[_Kept](MAX_RECORDS, MAX_BYTES)
        self._journals = BoundedStore[bytes](MAX_RECORDS, MAX_BYTES)
        self._tokens = BoundedStore[int](MAX_RECORDS, MAX_BYTES)
        self._indexes: dict[Index, dict[str, float]] = {"runs": {}, "parked": {}}

    def _session(self, name: str) -> _Session:
        return self._sessions.get(name) or _Session()

    def _keep(self, name: str, session: _Session) -> None:
        self._sessions.put(name, session, session.size, self._lifetimes.sessions)

    def _holding(self, ticket: Ticket) -> _Session:
        session = self._session(ticket.session)
        if session.holder.token != ticket.token:
            raise LeaseLost
        return session

    def _store(self, ticket: Ticket, result: Result, lifetime: float) -> None:
        kept = _Kept(result, ticket.token, _now(), result.position)
        self._results.put(f"{ticket.session}:{result.dispatch}", kept, len(result.body), lifetime)

    async def begin(self, ticket: Ticket, mode: Mode, turns: int, grace: float, behind: float) -> Begun:
        now, dispatch = _now(), ticket.dispatch
        if kept := self._results.get(f"{ticket.session}:{dispatch}"):
            result = kept.result
            if kept.answers(ticket.position) or 0 < ticket.since <= kept.at:
                stale = ticket.position == result.position and ticket.delivery < result.delivery
                return "stale" if stale else Stored(result.body, result.position)

        session = self._session(ticket.session)
        holder, leased, mine = session.holder, session.leased, session.queue.get(dispatch)
        if holder.token == ticket.token and leased and mine and session.run:
            return Claim(replace(session.run), mine.crashes, session.last_turns(turns))
        if holder.position == ticket.position and holder.token != ticket.token:
            if ticket.delivery < holder.delivery:
                return "stale"
            if leased:
                return Held((session.expires - now) / 1e6)
        resuming = session.unfinished_by(dispatch)
        if mode == "own_run_only" and (leased or not resuming):
            return "nothing"

        if not mine:
            waiting = len(session.queue) - (leased and holder.dispatch in session.queue)
            if waiting >= MAX_WAITING and not resuming:
                return "full"
            mine = session.queue[dispatch] = _Entry(ticket.position)
        mine.position, mine.expires = min(mine.position, ticket.position), now + self._lease
        self._keep(ticket.session, session)

        since = ticket.since or now
        ahead = 0 if resuming else self._count_ahead(session, mine, since, now - int((grace + behind) * 1e6))
        ready = not ahead and not leased
        if not ready or mode == "queue":
            ticket.since = since
            return Wait(ready, ahead)

        if session.progress != mine.progress:
            mine.crashes = 0
        mine.crashes += bool(session.expires and holder.dispatch == dispatch and holder.token != ticket.token)
        mine.progress = session.progress
        run = session.run
        if not run or not run.progress:
            cancel = bool(run and run.cancel and run.dispatch == dispatch)
            run = session.run = Run(ticket.run_id, dispatch, ticket.position, cancel=cancel)
        session.holder, session.expires = replace(ticket), mine.expires
        return Claim(replace(run), mine.crashes, session.last_turns(turns))

    @staticmethod
    def _count_ahead(session: _Session, mine: _Entry, since: int, lapsed_by: int) -> int:
        ahead = 0
        for other, entry in [*session.queue.items()]:
            if entry is not mine and (entry.position < mine.position or session.unfinished_by(other)):
                lease_end = session.expires if other == session.holder.dispatch else 0
                if max(entry.expires, since, lease_end) <= lapsed_by:
                    del session.queue[other]
                else:
                    ahead += 1
        return ahead

    async def flush(self, ticket: Ticket, entries: Entries) -> bool:
        session = self._holding(ticket)
        if not session.expires or not session.run:
            raise LeaseLost
        session.journal[entries.offset : entries.offset + len(entries.data)] = entries.data
        session.run = Run(
            entries.run.id, ticket.dispatch, ticket.position, "", entries.run.progress, session.run.cancel
        )
        session.expires = _now() + self._lease
        return session.run.cancel

    async def commit(self, ticket: Ticket, entries: Entries, result: Result | None, turn: bytes) -> None:
        kept = result and self._results.get(f"{ticket.session}:{result.dispatch}")
        if kept and kept.token == ticket.token:
            return
        session, run = self._holding(ticket), entries.run
        if not session.expires:
            return
        session.journal[entries.offset : entries.offset + len(entries.data)] = entries.data
        if result:
            self._store(ticket, result, self._lifetimes.sessions if run.park else self._lifetimes.results)
            session.queue.pop(result.dispatch, None)
        if turn:
            session.history.append(turn)
            session.size += len(turn)
            if len(session.history) > MAX_HISTORY:
                session.size -= len(session.history.popleft())
        if run.park:
            session.run = replace(run, dispatch=result.dispatch if result else "", cancel=False)
        else:
            journal = bytes(session.journal)
            self._journals.put(f"{ticket.session}:{run.id}", journal, len(journal), self._lifetimes.results)
            session.run, session.journal = None, bytearray()
        session.expires = 0
        self._keep(ticket.session, session)

    async def renew(self, ticket: Ticket) -> bool:
        session = self._holding(ticket)
        if session.expires:
            session.expires = _now() + self._lease
        return bool(session.run and session.run.cancel)

    async def release(self, ticket: Ticket, keep_place: bool) -> None:
        session = self._holding(ticket)
        if session.expires and ticket.dispatch in session.queue:
            session.queue[ticket.dispatch].expires = _now() + self._lease
            if not keep_place:
                session.leave(ticket.dispatch)
        session.expires = 0

    async def leave(self, ticket: Ticket, result: Result) -> bool:
        dispatch, session = result.dispatch, self._session(ticket.session)
        kept, entry = self._results.get(f"{ticket.session}:{dispatch}"), session.queue.get(dispatch)
        if kept and kept.token == ticket.token:
            return True
        at_work = (session.leased and session.holder.dispatch == dispatch) or session.unfinished_by(dispatch)
        if (
            at_work
            or (kept and kept.answers(result.position))
            or (entry and entry.position != result.position)
        ):
            return False
        self._store(ticket, result, self._lifetimes.results)
        session.leave(dispatch)
        return True

    async def cancel(self, ticket: Ticket, only: str = "") -> Claim | Run | None:
        session = self._session(ticket.session)
        run = session.run
        if not run or run.position >= ticket.position or only not in ("", run.id):
            return None
        if not run.progress and run.dispatch not in session.queue:
            return None
        run.cancel = True
        if not run.progress or (session.leased and session.holder.token != ticket.token):
            return replace(run)
        session.holder, session.expires = (
            Ticket(ticket.session, "", "", 0, ticket.token),
            _now() + self._lease,
        )
        return Claim(replace(run), 0, [])

    async def erase(self, ticket: Ticket, tombstone: bytes) -> bool | None:
        session = self._session(ticket.session)
        if session.run and session.run.position < ticket.position and (session.leased or session.progress):
            return None
        prefix = f"{ticket.session}:"
        for kept in self._results.prefixed(prefix).values():
            if kept.result.position < ticket.position:
                kept.result = replace(kept.result, body=tombstone, final=kept.result.effects)
                kept.through = ticket.position
        erased = len(session.history) + sum(map(self._journals.pop, self._journals.prefixed(prefix)))
        session.history.clear()
        session.size = 0
        return erased > 0

    async def result(self, session: str, dispatch: str) -> Stored | None:
        kept = self._results.get(f"{session}:{dispatch}")
        return Stored(kept.result.body, kept.result.position) if kept and kept.result.final else None

    async def status(self, session: str) -> Status:
        found = self._session(session)
        return Status(found.run and replace(found.run), found.leased)

    async def journal(self, session: str, run_id: str) -> bytes:
        found = self._session(session)
        if found.run and found.run.id == run_id:
            return bytes(found.journal)
        return self._journals.get(f"{session}:{run_id}") or b""

    async def history(self, session: str, turns: int) -> list[bytes]:
        return self._session(session).last_turns(turns)

    async def add_tokens(self, counts: Mapping[str, int]) -> None:
        for counter, tokens in counts.items():
            self._tokens.put(counter, (self._tokens.get(counter) or 0) + tokens, 0, 2 * 86_400)

    async def tokens(self, counter: str) -> int:
        return self._tokens.get(counter) or 0

    async def index(self, name: Index, labels: Mapping[str, float]) -> None:
        (listed := self._indexes[name]).update(labels)
        for oldest in [*islice(listed, max(0, len(listed) - MAX_RECORDS))]:
            del listed[oldest]

    async def unindex(self, name: Index, labels: Sequence[str]) -> None:
        for label in labels:
            self._indexes[name].pop(label, None)

    async def indexed(self, name: Index, skip: int, count: int) -> list[str]:
        labels = self._indexes[name]
        return sorted(labels, key=labels.__getitem__, reverse=True)[skip : skip + count]

    async def ping(self) -> None:
        """It is always there."""

    async def warnings(self) -> list[str]:
        return ["GREENTIC_AW_REDIS_URL is not set: the ledger is in memory, and goes when this replica does"]

    async def aclose(self) -> None:
        """There is nothing to close."""
