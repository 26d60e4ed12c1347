"""The ledger in one process's memory. It follows the scripts in `lua/`, under the same tests."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Literal

from aw_ledger.backlog import Backlog, Hint, Rank
from aw_ledger.ledger import (
    MAX_ASIDE_SECONDS,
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
    Hold,
    Index,
    LeaseLost,
    Lifetimes,
    Mode,
    Notice,
    Result,
    Route,
    Run,
    Sequel,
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
from aw_ledger.memory_timers import MemoryTimers
from aw_ledger.memory_usage import MemoryUsage
from aw_ledger.timers import Timers
from aw_ledger.usage import UsageBook

MAX_RECORDS = 10_000
MAX_BYTES = 64 * 2**20
_NO_SEQUEL = Sequel()


def _microseconds() -> int:
    return time.monotonic_ns() // 1000


def _claim(session: Session, ticket: Ticket, mine: Entry, turns: int) -> Claim:
    assert session.run
    ticket.interrupted = ticket.position < session.interrupt != session.spared
    history = session.last_turns(turns)
    size = sum(map(len, history))
    return Claim(replace(session.run), mine.crashes, size if size > MAX_INLINE else history)


class MemoryLedger:
    """Keeps the most recent sessions, results, journals and attachments, up to MAX_RECORDS and MAX_BYTES of each."""

    durable = replicates = False

    def __init__(self, lifetimes: Lifetimes, now: Callable[[], int] = _microseconds) -> None:
        self._lifetimes, self._now = lifetimes, now
        self._lease = int(lifetimes.lease * 1e6)
        self._sessions = BoundedStore[Session](
            MAX_RECORDS, MAX_BYTES, lambda s: bool(s.progress or s.queue or s.outbox)
        )
        self._results = BoundedStore[Kept](MAX_RECORDS, MAX_BYTES, lambda kept: kept.hold == "held")
        self._journals = BoundedStore[bytes](MAX_RECORDS, MAX_BYTES)
        self._attachments = BoundedStore[tuple[str, bytes]](MAX_RECORDS, MAX_BYTES)
        self._cancels = BoundedStore[tuple[str, str]](MAX_RECORDS, MAX_BYTES)
        self._cancelled = BoundedStore[str](MAX_RECORDS, MAX_BYTES)
        self._overflow = BoundedStore[bool](MAX_RECORDS, MAX_BYTES)
        self._passed = BoundedStore[int](MAX_RECORDS, MAX_BYTES)
        self._tokens = BoundedStore[int](MAX_RECORDS, MAX_BYTES)
        self._indexes: dict[Index, dict[str, float]] = {"runs": {}, "parked": {}}
        self._with_aside: dict[str, Session] = {}
        """Kept apart, so that a long backlog doesn't push out other sessions' histories."""
        self.backlog: Backlog = MemoryBacklog(lifetimes.lease, now)
        self.usage: UsageBook = MemoryUsage()
        self.timers: Timers = MemoryTimers(lifetimes.lease, now)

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
        return max(self._lifetimes.sessions, (session.keep - self._now()) / 1e6)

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
        self._overflow.pop(key)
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
                return (
                    "stale"
                    if stale
                    else Stored(result.body, result.position, kept.hold, kept.wall_at, kept.route_key)
                )

        holder, leased, mine = session.holder, session.expires > now, session.queue.get(dispatch)
        if holder.token == ticket.token and leased and mine and session.run:
            return _claim(session, ticket, mine, turns)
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

        queued = mine is not None
        key = f"{ticket.session}:{dispatch}"
        joined, overflow = not (mine or was_aside or resuming or self._overflow.get(key)), False
        if not mine:
            waiting = len(session.queue) - (leased and holder.dispatch in session.queue)
            overflow = waiting >= MAX_WAITING and not resuming
            first = session.aside.first("", 0, now // 1000) if overflow else None
            if overflow and joined and not isinstance(mode, Aside) and not first:
                return "full"
            mine = Entry(ticket.position)
            if not (overflow and (isinstance(mode, Aside) or (first and first.position < ticket.position))):
                session.queue[dispatch] = mine
        if ticket.position < mine.position or mine.position < forgotten:
            mine.position = ticket.position
        mine.expires = max(now + self._lease, mine.expires if mine.position != ticket.position else 0)
        self._keep(ticket.session, session)
        session.routes.pop(ticket.route_key, None)
        interrupted, others = "", len(session.queue) > (dispatch in session.queue and not queued)
        fresh = mine.position == ticket.position > session.interrupt and not resuming
        if ticket.role == "interrupts" and fresh and others:
            session.interrupter = ticket.route_key
            session.interrupt, interrupted = ticket.position, session.run.id if leased and session.run else ""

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
        cancelled = self._cancelled.get(key) or ""
        if ready and ticket.position <= cancelled and not session.progress and not mine.crashes:
            mode = "take"
        if isinstance(mode, Aside):
            if overflow:
                self._overflow.put(key, True, 0, 2 * MAX_ASIDE_SECONDS)
            if cancelled:
                self._cancelled.put(key, cancelled, 0, max(self._lifetimes.results, 2 * MAX_ASIDE_SECONDS))
            delay = mode.seconds if ready or behind_aside else min(mode.seconds, ack_wait)
            due, latest = (now // 1000 + int(min(seconds, 10**8) * 1000) for seconds in (delay, mode.latest))
            kind = "exempt" if recovers and mode.kind == "turn" else mode.kind
            session.aside.remove(was_aside)
            item = Item(ticket.position, dispatch, due, latest, since or now, kind, overflow, mode.reference)
            return self._set_aside(ticket.session, session, item, ready)
        if not ready or mode == "queue":
            ticket.since = since or now
            return Wait(ready, max(ahead, int(behind_aside)), joined, behind_aside, recovers, interrupted)

        if session.progress != mine.progress:
            mine.crashes = 0
        mine.crashes += bool(session.expires and holder.dispatch == dispatch and holder.token != ticket.token)
        mine.progress = session.progress
        if not resuming:
            session.spared = session.interrupt if ticket.role == "resumes" else ""
        run = session.run
        if not run or not run.progress:
            cancel = ticket.position <= cancelled or bool(run and run.cancel and run.dispatch == dispatch)
            session.run = Run(ticket.run_id, dispatch, ticket.position, cancel=cancel)
        session.holder, session.expires, session.scope = replace(ticket), mine.expires, ticket.scope
        return _claim(session, ticket, mine, turns)

    def _set_aside(self, name: str, session: Session, item: Item, ready: bool) -> SetAside:
        ms, hints = self._now() // 1000, []
        owner = session.run.dispatch if session.run and session.unfinished_by(session.run.dispatch) else ""
        for moved in session.aside.add(item, ms, owner):
            if entry := session.queue.get(moved.dispatch):
                entry.expires = max(entry.expires, moved.due * 1000 + self._lease)
            rank = (
                Rank(self._rank(name, session, item) % Rank.OVER) if ready and moved is item else Rank.BLOCKED
            )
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
        cancelled = not session.progress and item.position <= (self._cancelled.get(key) or "")
        if answered or cancelled or item.position < session.forget.position:
            return Rank.OVER
        if item.kind != "turn":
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
        cancel, session.expires = session.is_cancelled(ticket), self._now() + self._lease
        self._write(ticket.session, session, entries)
        if not entries.side:
            session.run = Run(
                entries.run.id, ticket.dispatch, entries.run.position, "", entries.run.progress, cancel
            )
        return cancel

    def _write(self, name: str, session: Session, entries: Entries) -> None:
        key = f"{name}:{entries.run.id}"
        journal = bytearray(self._journals.get(key) or b"") if entries.side else session.journal
        journal[entries.offset : entries.offset + len(entries.data)] = entries.data
        if entries.side:
            self._journals.put(key, bytes(journal), len(journal), self._lifetimes.results)

    async def commit(
        self,
        ticket: Ticket,
        entries: Entries,
        result: Result | None,
        turn: bytes,
        sequel: Sequel | None = None,
    ) -> bool:
        name, session, run, sequel = (
            ticket.session,
            self._session(ticket.session),
            entries.run,
            sequel or _NO_SEQUEL,
        )
        kept = result and self._results.get(f"{name}:{result.dispatch}")
        repeated = session.holder.token != ticket.token and kept and kept.token == ticket.token
        done = repeated or not self._holding(ticket).expires
        ticket.followed = bool(session.aside)
        ticket.cancelled = not repeated and bool(session.run and session.run.cancel)
        route = sequel.route.key if sequel.route and sequel.hold else ""
        ticket.taken_over = sequel.hold == "interrupted" and bool(route) and route == session.interrupter
        if done:
            return run.position >= session.forget.position
        notice = sequel.notice or Notice("", b"")
        hold: Hold = "told" if ticket.taken_over else "once" if sequel.hold == "interrupted" else sequel.hold
        if erased := run.position < session.forget.position:
            tombstone = session.forget.tombstone
            result = result and replace(result, body=tombstone, final=result.effects)
            run, turn, session.forget.erasing = replace(run, park=""), b"", False
            notice = replace(notice, outcome=tombstone if notice.outcome or session.requester else b"")
            hold = "once" if hold == "held" else hold
            self._journals.pop(f"{name}:{run.id}")
        else:
            self._write(name, session, entries)
        life = self._lifetimes.sessions + sequel.park_seconds
        if result:
            self._store(ticket, result, life if run.park else self._lifetimes.results, hold, route)
        if turn:
            session.add_turn(turn)
        if notice.id:
            session.outbox[notice.id] = notice
        dispatch = result.dispatch if result else ""
        if entries.side:
            session.queue.pop(dispatch, None)
            session.heeded = None
        elif run.park:
            self._park(name, session, replace(run, dispatch=dispatch, cancel=ticket.cancelled), life)
            if hold == "held":
                session.requester = dispatch
                session.routes = {route: sequel.route.data} if sequel.route and sequel.route.data else {}
        else:
            self._tell(name, session, run.id, result.body if result else notice.outcome)
            session.close_run(dispatch)
            journal, session.journal = bytes(session.journal), bytearray()
            if not erased:
                self._journals.put(f"{name}:{run.id}", journal, len(journal), self._lifetimes.results)
        session.expires = 0
        self._keep(name, session)
        return not erased

    def _park(self, name: str, session: Session, run: Run, life: float) -> None:
        session.close_run(run.dispatch)
        session.run, session.keep = run, self._now() + int(life * 1e6)
        for key, kept in self._attachments.prefixed(f"{name}:").items():
            self._attachments.put(key, kept, len(kept[1]), life)
        if held := self._results.get(key := f"{name}:{session.requester}"):
            self._results.put(key, held, len(held.result.body), life)

    def _tell(self, name: str, session: Session, run_id: str, body: bytes, ends: bool = True) -> None:
        if session.routes:
            routes = b"\n".join(sorted(session.routes.values()))
            session.outbox[f"owed {run_id}"] = Notice(f"owed {run_id}", routes, body)
        if session.requester and (kept := self._results.get(f"{name}:{session.requester}")):
            kept.result, kept.hold, kept.at, kept.wall_at = (
                replace(kept.result, body=body),
                "told",
                self._now(),
                time.time(),
            )
        session.requester, session.routes = "" if ends else session.requester, {}

    async def await_end(self, ticket: Ticket, route: Route) -> bytes:
        session = self._session(ticket.session)
        if not (kept := self._results.get(f"{ticket.session}:{ticket.dispatch}")):
            return b""
        if session.requester != ticket.dispatch or kept.hold != "held" or len(session.routes) >= MAX_WAITING:
            return kept.result.body
        session.routes[route.key], kept.route_key = route.data, kept.route_key or route.key
        return b""

    async def tell(self, session: str, run_id: str, body: bytes, heard: str = "") -> None:
        if (found := self._session(session)).run and found.run.id == run_id:
            found.routes.pop(heard, None)
            self._tell(session, found, run_id, body, ends=False)

    async def notices(self, session: str, token: str) -> list[Notice]:
        found, now, notices = self._session(session), self._now(), []
        for id_, notice in sorted(found.outbox.items()):
            holder, lapses = found.claims.get(id_, (token, 0))
            if ours := holder == token or lapses <= now:
                found.claims[id_] = token, now + self._lease
            notices.append(replace(notice, ours=ours))
        return notices

    async def clear_notices(self, session: str, ids: Sequence[str]) -> None:
        found = self._session(session)
        for id_ in ids:
            found.outbox.pop(id_, None)
            found.claims.pop(id_, None)

    async def renew(self, ticket: Ticket, heeded: bool = False) -> bool:
        session = self._holding(ticket)
        if session.expires:
            session.expires = self._now() + self._lease
            session.heeded = ticket.token if heeded else session.heeded
        return session.is_cancelled(ticket)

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
        wanted = not only and (not run or run.position >= ticket.position or (run.cancel and not run.park))
        if found := self._cancels.get(own):
            if not run or run.id != found[0]:
                return "ended"
        elif wanted and (dispatch := self._next_in_line(session, ticket, held)):
            self._cancels.put(own, ("none", ""), 0, self._lifetimes.results)
            self._mark(ticket.session, dispatch, ticket.position)
            return "ended"
        elif run and (run.id == only if only else run.position < ticket.position):
            self._cancels.put(own, found := (run.id, run.park), 0, self._lifetimes.results)
            holder = session.holder
            if not run.park:
                self._mark(ticket.session, run.dispatch, max(ticket.position, run.position))
            elif session.expires and holder.dispatch in session.queue and holder.position < ticket.position:
                self._mark(ticket.session, holder.dispatch, ticket.position)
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
        line += [
            (item.position, item.dispatch) for item in islice(session.aside, 2 * MAX_WAITING) if item.overflow
        ]
        for position, dispatch in sorted([*line, (held.position, held.dispatch)] if held else line):
            kept = self._results.get(key := f"{ticket.session}:{dispatch}")
            ended = (kept and kept.answers(position)) or position <= (self._cancelled.get(key) or "")
            if session.forget.position <= position < ticket.position and not ended:
                return dispatch
        return None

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

    async def erase(
        self, ticket: Ticket, tombstone: bytes, notice: Notice | None = None
    ) -> bool | Literal["changed"] | None:
        session = self._session(ticket.session)
        position = max(ticket.position, session.forget.position)
        run, leased = session.run, session.expires > self._now()
        earlier = run is not None and run.position < position
        closes = f"{run.id} {run.progress}" if run and earlier and run.progress and not leased else ""
        if closes and notice and notice.id != closes:
            return "changed"
        if session.forget.position != position:
            session.forget = Forget(position, tombstone, erasing=True)
        forget = session.forget
        if run and earlier and leased:
            run.cancel = True
        elif run and earlier:
            if session.unfinished_by(run.dispatch):
                result = Result(run.dispatch, run.position, 0, tombstone, True, True)
                self._store(ticket, result, self._lifetimes.results)
            if closes and notice and notice.data:
                session.outbox[closes] = Notice(closes, notice.data, tombstone)
            self._tell(ticket.session, session, run.id, tombstone)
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
        session.size = session.trimmed = 0
        session.outbox = {
            id_: replace(n, outcome=session.forget.tombstone) for id_, n in session.outbox.items()
        }
        return erased > 0

    async def result(self, session: str, dispatch: str) -> Stored | None:
        kept = self._results.get(f"{session}:{dispatch}")
        return Stored(kept.result.body, kept.result.position) if kept and kept.result.final else None

    async def status(self, session: str) -> Status:
        found = self._session(session)
        return Status(
            found.run and replace(found.run), found.expires > self._now(), found.forget.position, found.scope
        )

    async def journal(self, session: str, run_id: str) -> bytes:
        found = self._session(session)
        if found.run and found.run.id == run_id:
            return bytes(found.journal)
        return self._journals.get(f"{session}:{run_id}") or b""

    async def history(self, session: str, turns: int, size: int = 0) -> list[bytes]:
        return self._session(session).last_turns(turns)

    async def history_page(self, session: str, before: int, count: int) -> tuple[int, list[bytes]]:
        found = self._session(session)
        last = max(0, min(before - found.trimmed - 1, len(found.history)))
        first = max(0, last - count)
        return found.trimmed + first + 1, [*islice(found.history, first, last)]

    async def attach(self, ticket: Ticket, digest: str, data: bytes) -> None:
        key = f"{ticket.session}:{digest}"
        if ticket.position >= self._session(ticket.session).forget.position:
            latest = max(ticket.position, (self._attachments.get(key) or [""])[0])
            self._attachments.put(key, (latest, data), len(data), self._life(self._session(ticket.session)))

    async def attachment(self, session: str, digest: str, size: int) -> bytes | None:
        if kept := self._attachments.get(key := f"{session}:{digest}"):
            self._attachments.put(key, kept, len(kept[1]), self._life(self._session(session)))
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
