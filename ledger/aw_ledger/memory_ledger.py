"""The ledger in one process's memory. It follows the scripts in `lua/`, under the same tests."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from aw_ledger.backlog import Backlog, Hint, Rank
from aw_ledger.ledger import (
    MAX_HISTORY,
    MAX_INLINE,
    MAX_PASSED_SECONDS,
    MAX_WAITING,
    Aside,
    Asked,
    Begun,
    Cancelled,
    Claim,
    Entries,
    Held,
    Index,
    LeaseLost,
    Lifetimes,
    Mode,
    Result,
    Run,
    SetAside,
    Status,
    Stored,
    Ticket,
    Wait,
)
from aw_ledger.memory_aside import Item
from aw_ledger.memory_backlog import MemoryBacklog
from aw_ledger.memory_records import Entry, Forget, Kept, Session
from aw_ledger.memory_store import BoundedStore
from aw_ledger.memory_usage import MemoryUsage
from aw_ledger.usage import UsageBook

MAX_RECORDS = 10_000
MAX_BYTES = 64 * 2**20


def _microseconds() -> int:
    return time.monotonic_ns() // 1000


def _claim(session: Session, mine: Entry, turns: int) -> Claim:
    assert session.run
    history = session.last_turns(turns)
    size = sum(map(len, history))
    return Claim(replace(session.run), mine.crashes, size if size > MAX_INLINE else history)


class MemoryLedger:
    """Keeps the most recent sessions, results, journals and attachments, up to MAX_RECORDS and MAX_BYTES of each."""

    durable = replicates = False

    def __init__(self, lifetimes: Lifetimes, now: Callable[[], int] = _microseconds) -> None:
        self._lifetimes, self._now = lifetimes, now
        self._lease = int(lifetimes.lease * 1e6)
        self._sessions = BoundedStore[Session](MAX_RECORDS, MAX_BYTES, lambda s: bool(s.progress or s.queue))
        self._results = BoundedStore[Kept](MAX_RECORDS, MAX_BYTES)
        self._journals = BoundedStore[bytes](MAX_RECORDS, MAX_BYTES)
        self._attachments = BoundedStore[tuple[str, bytes]](MAX_RECORDS, MAX_BYTES)
        self._cancels = BoundedStore[tuple[str, str]](MAX_RECORDS, MAX_BYTES)
        self._cancelled = BoundedStore[str](MAX_RECORDS, MAX_BYTES)
        self._passed = BoundedStore[int](MAX_RECORDS, MAX_BYTES)
        self._tokens = BoundedStore[int](MAX_RECORDS, MAX_BYTES)
        self._indexes: dict[Index, dict[str, float]] = {"runs": {}, "parked": {}}
        self._with_aside: dict[str, Session] = {}
        """Kept apart, so that a long backlog doesn't push out other sessions' histories."""
        self.backlog: Backlog = MemoryBacklog(lifetimes.lease, now)
        self.usage: UsageBook = MemoryUsage()

    def _session(self, name: str) -> Session:
        return self._with_aside.get(name) or self._sessions.get(name) or Session()

    def _keep(self, name: str, session: Session) -> None:
        if session.aside:
            self._with_aside[name] = session
            self._sessions.pop(name)
        else:
            self._with_aside.pop(name, None)
            self._sessions.put(name, session, session.size, self._lifetimes.sessions)

    def _holding(self, ticket: Ticket) -> Session:
        session = self._session(ticket.session)
        if session.holder.token != ticket.token:
            raise LeaseLost
        return session

    def _store(self, ticket: Ticket, result: Result, lifetime: float) -> None:
        key = f"{ticket.session}:{result.dispatch}"
        kept = Kept(result, ticket.token, self._now(), max(result.position, self._cancelled.get(key) or ""))
        self._cancelled.pop(key)
        self._results.put(key, kept, len(result.body), lifetime)

    async def begin(self, ticket: Ticket, mode: Mode, turns: int, ack_wait: float, behind: float) -> Begun:
        session = self._session(ticket.session)
        was_aside = session.aside.find(ticket.position) if session.aside else None
        recalled, ticket.recalled, ticket.followed = ticket.recalled, False, None
        if recalled and not was_aside:
            return "stale"
        expected = recalled or ticket.delivery > 1
        since = was_aside.since if was_aside and expected else ticket.since
        begun = self._begin(session, ticket, mode, turns, ack_wait, behind, since, was_aside)
        stays = (
            begun == "stale" or isinstance(begun, SetAside) or (isinstance(begun, Stored) and not expected)
        )
        if was_aside and not stays:
            session.aside.remove(was_aside)
            self._keep(ticket.session, session)
        return begun

    def _begin(
        self,
        session: Session,
        ticket: Ticket,
        mode: Mode,
        turns: int,
        ack_wait: float,
        behind: float,
        since: int,
        was_aside: Item | None,
    ) -> Begun:
        now, dispatch = self._now(), ticket.dispatch
        if kept := self._results.get(f"{ticket.session}:{dispatch}"):
            result = kept.result
            if kept.answers(ticket.position) or 0 < since <= kept.at:
                stale = ticket.position == result.position and ticket.delivery < result.delivery
                return "stale" if stale else Stored(result.body, result.position)

        holder, leased, mine = session.holder, session.expires > now, session.queue.get(dispatch)
        if holder.token == ticket.token and leased and mine and session.run:
            return _claim(session, mine, turns)
        if holder.position == ticket.position and holder.token != ticket.token:
            if ticket.delivery < holder.delivery:
                return "stale"
            if leased:
                return Held((session.expires - now) / 1e6)
        resuming, forgotten = session.unfinished_by(dispatch), session.forget.position
        if ticket.position < forgotten and not resuming:
            if mine and mine.position < forgotten and not (leased and holder.dispatch == dispatch):
                session.leave(dispatch)
            return "forgotten"

        taken = leased
        if (
            not taken
            and session.expires
            and holder.token != ticket.token
            and holder.position != ticket.position
        ):
            taken = not session.is_gone(session.expires, now, self._lease)
        if mode == "own_run_only" and (taken or not resuming):
            return "nothing"

        joined, overflow = not (mine or was_aside or resuming), False
        if not mine:
            waiting = len(session.queue) - (leased and holder.dispatch in session.queue)
            overflow = waiting >= MAX_WAITING and not resuming
            if overflow and joined and not isinstance(mode, Aside):
                return "full"
            mine = Entry(ticket.position)
            if not (overflow and isinstance(mode, Aside)):
                session.queue[dispatch] = mine
        if ticket.position < mine.position or mine.position < forgotten:
            mine.position = ticket.position
        mine.expires = max(now + self._lease, mine.expires if mine.position != ticket.position else 0)
        self._keep(ticket.session, session)

        ahead = (
            0 if resuming else self._count_ahead(session, mine, now, int(ack_wait * 1e6), int(behind * 1e6))
        )
        behind_aside = False
        if session.aside and not resuming:
            horizon = now // 1000 - int(behind * 1000) - int(ack_wait * 1000) - self._lease // 500
            first = session.aside.first(ticket.position, horizon, now // 1000)
            behind_aside = first is not None and first.position <= mine.position
        ready = not ahead and not behind_aside and not taken
        recovers = resuming or (holder.dispatch, holder.position) == (dispatch, ticket.position)
        if isinstance(mode, Aside):
            delay = mode.seconds if ready or behind_aside else min(mode.seconds, ack_wait)
            due, latest = (now // 1000 + int(min(seconds, 10**8) * 1000) for seconds in (delay, mode.latest))
            kind = "exempt" if recovers and mode.kind == "turn" else mode.kind
            session.aside.remove(was_aside)
            item = Item(ticket.position, dispatch, due, latest, since or now, kind, overflow, mode.reference)
            return self._set_aside(ticket.session, session, item, ready)
        if not ready or mode == "queue":
            ticket.since = since or now
            return Wait(ready, max(ahead, int(behind_aside)), joined, behind_aside, recovers)

        if session.progress != mine.progress:
            mine.crashes = 0
        mine.crashes += bool(session.expires and holder.dispatch == dispatch and holder.token != ticket.token)
        mine.progress = session.progress
        run = session.run
        if not run or not run.progress:
            cancelled = self._cancelled.get(f"{ticket.session}:{dispatch}") or ""
            cancel = ticket.position <= cancelled or bool(run and run.cancel and run.dispatch == dispatch)
            session.run = Run(ticket.run_id, dispatch, ticket.position, cancel=cancel)
        session.holder, session.expires = replace(ticket), mine.expires
        return _claim(session, mine, turns)

    def _set_aside(self, name: str, session: Session, item: Item, ready: bool) -> SetAside:
        ms, hints = self._now() // 1000, []
        owner = session.run.dispatch if session.run and session.unfinished_by(session.run.dispatch) else ""
        for moved in session.aside.add(item, ms, owner):
            if entry := session.queue.get(moved.dispatch):
                entry.expires = max(entry.expires, moved.due * 1000 + self._lease)
            rank = self._rank(name, session, item) if ready and moved is item else Rank.BLOCKED
            hints.append(
                Hint(name, moved.position, moved.reference, moved.due, rank, (moved.due - ms) / 1000)
            )
        if item.kind == "resume" and item.position > session.aside.hurry:
            session.aside.hurry = item.position
            if not ready and (first := self._next_aside(name, session)):
                hints.append(first)
        self._keep(name, session)
        return SetAside(hints)

    def _rank(self, name: str, session: Session, item: Item) -> Rank:
        key = f"{name}:{item.dispatch}"
        kept = self._results.get(key)
        answered = kept and (kept.answers(item.position) or item.since <= kept.at)
        ended = item.position < session.forget.position or item.position <= (self._cancelled.get(key) or "")
        if item.kind != "turn" or answered or ended:
            return Rank.EXEMPT
        return Rank.HURRIED if item.position < session.aside.hurry else Rank.ORDINARY

    async def next_aside(self, session: str, gone: str = "") -> Hint | None:
        if not (found := self._with_aside.get(session)):
            return None
        if dropped := found.aside.find(gone):
            found.aside.remove(dropped)
            entry = found.queue.get(dropped.dispatch)
            at_work = found.expires > self._now() and found.holder.dispatch == dropped.dispatch
            if entry and entry.position == gone and not at_work:
                found.leave(dropped.dispatch)
        hint = self._next_aside(session, found)
        self._keep(session, found)
        return hint

    def _next_aside(self, name: str, session: Session) -> Hint | None:
        now, run = self._now(), session.run
        if not (first := session.aside.first("", 0, now // 1000)):
            return None
        rank = self._rank(name, session, first)
        if run and session.unfinished_by(first.dispatch) and run.position == first.position:
            rank = Rank.EXEMPT
        elif session.expires > now or any(
            entry.position < first.position or session.unfinished_by(other)
            for other, entry in session.queue.items()
        ):
            return None
        return Hint(name, first.position, first.reference, first.due, rank)

    def _count_ahead(self, session: Session, mine: Entry, now: int, ack_wait: int, behind: int) -> int:
        lapses = {
            other: max(entry.expires, session.expires if other == session.holder.dispatch else 0)
            for other, entry in session.queue.items()
            if entry is not mine and (entry.position < mine.position or session.unfinished_by(other))
        }
        latest = max((lapsed for lapsed in lapses.values() if lapsed + ack_wait <= now), default=0)
        if not latest or not session.is_gone(latest, now, self._lease):
            return len(lapses)
        orphans = [
            other for other, lapsed in lapses.items() if now - behind >= lapsed + ack_wait + self._lease
        ]
        for other in orphans:
            del session.queue[other]
        return len(lapses) - len(orphans)

    async def flush(self, ticket: Ticket, entries: Entries) -> bool:
        session = self._holding(ticket)
        if not session.expires:
            raise LeaseLost
        session.journal[entries.offset : entries.offset + len(entries.data)] = entries.data
        cancel = bool(session.run and session.run.cancel)
        session.run = Run(entries.run.id, ticket.dispatch, ticket.position, "", entries.run.progress, cancel)
        session.expires = self._now() + self._lease
        return cancel

    async def commit(self, ticket: Ticket, entries: Entries, result: Result | None, turn: bytes) -> bool:
        session, run = self._session(ticket.session), entries.run
        kept = result and self._results.get(f"{ticket.session}:{result.dispatch}")
        repeated = session.holder.token != ticket.token and kept and kept.token == ticket.token
        done = repeated or not self._holding(ticket).expires
        ticket.followed = bool(session.aside)
        if done:
            return run.position >= session.forget.position
        if erased := run.position < session.forget.position:
            result = result and replace(result, body=session.forget.tombstone, final=result.effects)
            run, turn, session.forget.erasing = replace(run, park=""), b"", False
        session.journal[entries.offset : entries.offset + len(entries.data)] = entries.data
        if result:
            self._store(ticket, result, self._lifetimes.sessions if run.park else self._lifetimes.results)
        if turn:
            session.history.append(turn)
            session.size += len(turn)
            if len(session.history) > MAX_HISTORY:
                session.size -= len(session.history.popleft())
        cancel = bool(session.run and session.run.cancel)
        session.close_run(dispatch := result.dispatch if result else "")
        if run.park:
            session.run = replace(run, dispatch=dispatch, cancel=cancel)
        else:
            journal, session.journal = bytes(session.journal), bytearray()
            if not erased:
                self._journals.put(
                    f"{ticket.session}:{run.id}", journal, len(journal), self._lifetimes.results
                )
        session.expires = 0
        self._keep(ticket.session, session)
        return not erased

    async def renew(self, ticket: Ticket, heeded: bool = False) -> bool:
        session = self._holding(ticket)
        if session.expires:
            session.expires = self._now() + self._lease
            session.heeded = ticket.token if heeded else session.heeded
        return bool(session.run and session.run.cancel)

    async def release(self, ticket: Ticket, keep_place: bool) -> None:
        session = self._holding(ticket)
        if session.expires and keep_place and ticket.dispatch in session.queue:
            session.queue[ticket.dispatch].expires = self._now() + self._lease
        elif session.expires:
            session.leave(ticket.dispatch)
        session.expires = 0

    async def leave(self, ticket: Ticket, result: Result) -> bool:
        dispatch, session = result.dispatch, self._session(ticket.session)
        kept, entry = self._results.get(f"{ticket.session}:{dispatch}"), session.queue.get(dispatch)
        if kept and kept.token == ticket.token:
            return True
        holds = session.expires > self._now() and session.holder.dispatch == dispatch
        answered = kept and kept.answers(result.position)
        if (
            holds
            or session.unfinished_by(dispatch)
            or answered
            or (entry and entry.position != result.position)
        ):
            return False
        if result.position < session.forget.position and not result.final:
            result = replace(result, body=session.forget.tombstone)
        self._store(ticket, result, self._lifetimes.results)
        session.leave(dispatch)
        return True

    async def cancel(self, ticket: Ticket, only: str = "", held: Ticket | None = None) -> Cancelled:
        session, own = self._session(ticket.session), f"{ticket.session}:{ticket.dispatch}"
        run = (
            session.run
            if session.run and (session.progress or session.run.dispatch in session.queue)
            else None
        )
        if found := self._cancels.get(own):
            if not run or run.id != found[0]:
                return "ended"
        elif run and (run.id == only if only else run.position < ticket.position):
            self._cancels.put(own, found := (run.id, run.park), 0, self._lifetimes.results)
            if not run.park:
                self._mark(ticket.session, run.dispatch, max(ticket.position, run.position))
        elif not only and (dispatch := self._next_in_line(session, ticket, held)):
            self._cancels.put(own, ("none", ""), 0, self._lifetimes.results)
            self._mark(ticket.session, dispatch, ticket.position)
            return "ended"
        else:
            return "nothing"
        run.cancel = True
        return Asked(
            replace(run), session.expires > self._now(), session.heeded == session.holder.token, found[1]
        )

    def _mark(self, session: str, dispatch: str, position: str) -> None:
        self._cancelled.put(f"{session}:{dispatch}", position, 0, self._lifetimes.results)

    def _next_in_line(self, session: Session, ticket: Ticket, held: Ticket | None) -> str | None:
        line = [(entry.position, dispatch) for dispatch, entry in session.queue.items()]
        first = session.aside.first("", 0, self._now() // 1000)
        if first and first.overflow and first.position >= session.forget.position:
            line.append((first.position, first.dispatch))
        if held:
            kept = self._results.get(f"{ticket.session}:{held.dispatch}")
            line += [] if kept and kept.answers(held.position) else [(held.position, held.dispatch)]
        return min(line)[1] if line and min(line)[0] < ticket.position else None

    async def seize(self, ticket: Ticket, run_id: str, patient: bool) -> Claim | None:
        session, now = self._session(ticket.session), self._now()
        if not session.run or session.run.id != run_id or not session.progress:
            return None
        anothers = session.expires and session.holder.token != ticket.token
        if anothers and (
            session.expires > now or (patient and not session.is_gone(session.expires, now, self._lease))
        ):
            return None
        session.holder = replace(session.holder, dispatch="", position="", token=ticket.token)
        session.expires = now + self._lease
        return Claim(replace(session.run), 0, [])

    async def erase(self, ticket: Ticket, tombstone: bytes) -> bool | None:
        session = self._session(ticket.session)
        position = max(ticket.position, session.forget.position)
        if session.forget.position != position:
            session.forget = Forget(position, tombstone, erasing=True)
        forget, run, leased = session.forget, session.run, session.expires > self._now()
        earlier = run is not None and run.position < position
        if run and earlier and leased:
            run.cancel = True
        elif run and earlier:
            if session.unfinished_by(run.dispatch):
                result = Result(run.dispatch, run.position, 0, tombstone, True, True)
                self._store(ticket, result, self._lifetimes.results)
            session.close_run(run.dispatch)
            session.holder, session.expires = replace(session.holder, token=ticket.token), 0
            session.journal = bytearray()
        for dispatch, entry in [*session.queue.items()]:
            if entry.position < position and not (leased and dispatch == session.holder.dispatch):
                forget.erased = True
                del session.queue[dispatch]
        if forget.erasing:
            forget.erased |= self._erase_records(ticket.session, session)
        forget.erased, forget.erasing = forget.erased or earlier, earlier and leased
        self._keep(ticket.session, session)
        return None if forget.erasing else forget.erased

    def _erase_records(self, name: str, session: Session) -> bool:
        prefix, position = f"{name}:", session.forget.position
        for kept in self._results.prefixed(prefix).values():
            if kept.result.position < position:
                kept.result = replace(kept.result, body=session.forget.tombstone, final=kept.result.effects)
                kept.through = position
        erased = len(session.history) + sum(map(self._journals.pop, self._journals.prefixed(prefix)))
        for key, (attached, _) in self._attachments.prefixed(prefix).items():
            erased += attached < position and self._attachments.pop(key)
        session.history.clear()
        session.size = 0
        return erased > 0

    async def result(self, session: str, dispatch: str) -> Stored | None:
        kept = self._results.get(f"{session}:{dispatch}")
        return Stored(kept.result.body, kept.result.position) if kept and kept.result.final else None

    async def status(self, session: str) -> Status:
        found = self._session(session)
        return Status(found.run and replace(found.run), found.expires > self._now(), found.forget.position)

    async def journal(self, session: str, run_id: str) -> bytes:
        found = self._session(session)
        if found.run and found.run.id == run_id:
            return bytes(found.journal)
        return self._journals.get(f"{session}:{run_id}") or b""

    async def history(self, session: str, turns: int, size: int = 0) -> list[bytes]:
        return self._session(session).last_turns(turns)

    async def attach(self, ticket: Ticket, digest: str, data: bytes) -> None:
        key = f"{ticket.session}:{digest}"
        if ticket.position >= self._session(ticket.session).forget.position:
            latest = max(ticket.position, (self._attachments.get(key) or [""])[0])
            self._attachments.put(key, (latest, data), len(data), self._lifetimes.sessions)

    async def attachment(self, session: str, digest: str, size: int) -> bytes | None:
        if kept := self._attachments.get(key := f"{session}:{digest}"):
            self._attachments.put(key, kept, len(kept[1]), self._lifetimes.sessions)
        return kept[1] if kept else None

    async def pass_on(self, ticket: Ticket) -> float:
        key, now = f"{ticket.session}:{ticket.position}", self._now()
        self._passed.put(key, first := self._passed.get(key) or now, 0, 2 * MAX_PASSED_SECONDS)
        return (now - first) / 1e6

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

    async def check(self) -> None:
        """It always takes writes."""

    async def warnings(self) -> list[str]:
        return ["GREENTIC_AW_REDIS_URL is not set: the ledger is in memory, and goes when this replica does"]

    async def aclose(self) -> None:
        """There is nothing to close."""
