"""The ledger in one process's memory. It follows the scripts in `lua/`, under the same tests."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Literal

from aw_ledger.errors import LeaseLost
from aw_ledger.memory_queue import MemoryQueue
from aw_ledger.memory_records import Forget, Session
from aw_ledger.records import (
    MAX_PASSED_SECONDS,
    MAX_WAITING,
    OWED,
    RETRY_SECONDS,
    Claim,
    Entries,
    Hold,
    Notice,
    Result,
    Route,
    Run,
    Sequel,
    Status,
    Stored,
    Ticket,
)

_NO_SEQUEL = Sequel()


class MemoryLedger(MemoryQueue):
    durable = replicates = False

    async def flush(self, ticket: Ticket, entries: Entries) -> bool:
        session = self._holding(ticket)
        if not session.expires:
            raise LeaseLost
        cancel, session.expires = session.is_cancelled(ticket), self._now() + self._lease
        self._write(ticket.session, session, entries)
        if not entries.side:
            session.run = replace(
                entries.run,
                dispatch=ticket.dispatch,
                park="",
                cancel=cancel,
                why_cancelled=ticket.why_cancelled,
            )
        return cancel

    def _write(self, name: str, session: Session, entries: Entries) -> None:
        key = f"{name}:{entries.run.id}"
        journal = bytearray(self._journals.get(key) or b"") if entries.side else session.journal
        journal[entries.offset : entries.offset + len(entries.data)] = entries.data
        if entries.side:
            self._journals.put(key, bytes(journal), len(journal), self.lifetimes.results)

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
        life = self.lifetimes.sessions + sequel.park_seconds
        if result:
            self._store(ticket, result, life if run.park else self.lifetimes.results, hold, route)
        if turn:
            session.add_turn(turn)
        if notice.id:
            session.outbox[notice.id] = notice
        dispatch = result.dispatch if result else ""
        if entries.side:
            session.queue.pop(dispatch, None)
            session.heeded = None
        elif run.park:
            why = session.run.why_cancelled if session.run else ""
            self._park(
                name,
                session,
                replace(run, dispatch=dispatch, cancel=ticket.cancelled, why_cancelled=why),
                life,
            )
            if hold == "held":
                session.requester = dispatch
                session.routes = {route: sequel.route.data} if sequel.route and sequel.route.data else {}
        else:
            self._tell(name, session, run.id, result.body if result else notice.outcome)
            session.close_run(dispatch)
            journal, session.journal = bytes(session.journal), bytearray()
            if not erased:
                self._journals.put(f"{name}:{run.id}", journal, len(journal), self.lifetimes.results)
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
            session.outbox[OWED + run_id] = Notice(OWED + run_id, routes, body)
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

    async def tell(self, session: str, run_id: str, body: bytes, heard: str = "", *, token: str = "") -> None:
        found = self._session(session)
        if token and found.holder.token != token:
            raise LeaseLost
        if found.run and found.run.id == run_id:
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

    async def release(self, ticket: Ticket, keep_place: bool, *, sure: bool = False) -> None:
        session = self._holding(ticket)
        held, session.expires = session.expires, 0
        if held and keep_place and ticket.dispatch in session.queue:
            session.queue[ticket.dispatch].expires = self._now() + self._lease
        elif held:
            session.leave(ticket.dispatch)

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
                self._store(ticket, result, self.lifetimes.results)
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
        if position > (self._forgotten.get(ticket.session) or ""):
            self._forgotten.put(ticket.session, position, 0, RETRY_SECONDS)
        return None if forget.erasing else forget.erased

    def _erase_records(self, name: str, session: Session) -> bool:
        prefix, position = f"{name}:", session.forget.position
        for kept in (results := self._results.prefixed(prefix)).values():
            if kept.result.position < position:
                kept.result = replace(kept.result, body=session.forget.tombstone, final=kept.result.effects)
                kept.through = position
        for key in self._why_cancelled.prefixed(prefix):
            if key not in results:
                self._why_cancelled.pop(key)
        erased = len(session.history) + sum(map(self._journals.pop, self._journals.prefixed(prefix)))
        for key, (attached, _) in self._attachments.prefixed(prefix).items():
            erased += attached < position and self._attachments.pop(key)
        erased += len(session.notes) + self._facts.pop(name)
        session.history.clear()
        session.notes.clear()
        session.size = session.trimmed = 0
        session.outbox = {
            id_: replace(n, outcome=session.forget.tombstone) for id_, n in session.outbox.items()
        }
        return erased > 0

    def stale_seconds(self) -> float:
        return 0

    async def result(self, session: str, dispatch: str) -> Stored | None:
        kept = self._results.get(f"{session}:{dispatch}")
        return Stored(kept.result.body, kept.result.position) if kept and kept.result.final else None

    async def watch(self, session: str, dispatch: str) -> None:
        key, stored = f"{session}:{dispatch}", await self.result(session, dispatch)
        self._watched.put(key, stored.position if stored else self._watched.get(key) or "", 0, RETRY_SECONDS)

    async def ended_at(self, session: str, dispatch: str) -> str | None:
        return self._watched.get(f"{session}:{dispatch}")

    async def reopen(self, session: str, dispatch: str, position: str) -> None:
        if (kept := self._results.get(f"{session}:{dispatch}")) and kept.result.position == position:
            kept.result = replace(kept.result, final=False)

    async def first_copy(self, ticket: Ticket) -> str | None:
        if await self.result(ticket.session, ticket.dispatch):
            return None
        if not (first := self._first_copies.get(key := f"{ticket.session}:{ticket.dispatch}")):
            self._first_copies.put(key, first := ticket.position, 0, self.lifetimes.results)
        return first

    async def status(self, session: str, *, sure: bool = False) -> Status:
        found = self._session(session)
        forgotten = max(found.forget.position, self._forgotten.get(session) or "")
        return Status(found.run and replace(found.run), found.expires > self._now(), forgotten, found.scope)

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

    async def bind(self, name: str, value: str, seconds: float) -> str:
        if (first := self._first_copies.get(name) or value) == value:
            self._first_copies.put(name, value, 0, seconds)
        return first

    async def add_tokens(self, counts: Mapping[str, int]) -> None:
        for counter, tokens in counts.items():
            self._tokens.put(counter, (self._tokens.get(counter) or 0) + tokens, 0, 2 * 86_400)

    async def tokens(self, counter: str) -> int:
        return self._tokens.get(counter) or 0

    async def ping(self) -> None:
        """It is always there."""

    async def check(self) -> None:
        """It always takes writes."""

    async def warnings(self) -> list[str]:
        return ["GREENTIC_AW_REDIS_URL is not set: the ledger is in memory, and goes when this replica does"]

    async def aclose(self) -> None:
        """There is nothing to close."""
