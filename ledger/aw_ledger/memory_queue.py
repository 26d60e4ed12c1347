"""A session's queue in memory: who joins it, is set aside, leaves it or is cancelled, and who gets the lease."""

from dataclasses import replace
from itertools import islice

from aw_ledger.backlog import Hint, Rank
from aw_ledger.memory_aside import Item
from aw_ledger.memory_records import Entry, Session
from aw_ledger.memory_tables import MemoryTables
from aw_ledger.records import (
    MAX_ASIDE_SECONDS,
    MAX_INLINE,
    MAX_WAITING,
    Aside,
    Asked,
    Begun,
    Cancelled,
    Claim,
    Held,
    Mode,
    Result,
    Run,
    SetAside,
    Stored,
    Ticket,
    Wait,
)


def _claim(session: Session, ticket: Ticket, mine: Entry, turns: int) -> Claim:
    assert session.run
    ticket.interrupted = ticket.position < session.interrupt != session.spared
    history = session.last_turns(turns)
    size = sum(map(len, history))
    return Claim(replace(session.run), mine.crashes, size if size > MAX_INLINE else history)


class MemoryQueue(MemoryTables):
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
                if stale:
                    return "stale"
                kept.through = kept.through if result.final else max(kept.through, ticket.position)
                return Stored(result.body, result.position, kept.hold, kept.wall_at, kept.route_key)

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
                self._cancelled.put(key, cancelled, 0, max(self.lifetimes.results, 2 * MAX_ASIDE_SECONDS))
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
            session.run = new = Run(ticket.run_id, dispatch, ticket.position)
            if ticket.position <= cancelled:
                new.cancel, new.why_cancelled = True, self._why_cancelled.get(key) or ""
            elif run and run.dispatch == dispatch:
                new.cancel, new.why_cancelled = run.cancel, run.why_cancelled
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
        self._store(ticket, result, self.lifetimes.results)
        session.leave(dispatch)
        return True

    async def cancel(
        self, ticket: Ticket, only: str = "", held: Ticket | None = None, why: str = ""
    ) -> Cancelled:
        session, own = self._session(ticket.session), f"{ticket.session}:{ticket.dispatch}"
        if (kept := self._results.get(own)) and kept.result.final:
            return "ended"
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
            self._cancels.put(own, ("none", ""), 0, self.lifetimes.results)
            self._mark(ticket.session, dispatch, ticket.position, why)
            return "ended"
        elif run and (run.id == only if only else run.position < ticket.position):
            self._cancels.put(own, found := (run.id, run.park), 0, self.lifetimes.results)
            holder = session.holder
            if not run.park:
                self._mark(ticket.session, run.dispatch, max(ticket.position, run.position), why)
            elif session.expires and holder.dispatch in session.queue and holder.position < ticket.position:
                self._mark(ticket.session, holder.dispatch, ticket.position, why)
        else:
            return "nothing"
        if not run.cancel:
            run.cancel, run.why_cancelled = True, why
        return Asked(
            replace(run), session.expires > self._now(), session.heeded == session.holder.token, found[1]
        )

    def _mark(self, session: str, dispatch: str, position: str, why: str) -> None:
        self._cancelled.put(key := f"{session}:{dispatch}", position, 0, self.lifetimes.results)
        if self._why_cancelled.get(key) is None:
            self._why_cancelled.put(key, why, len(why), self.lifetimes.results)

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
