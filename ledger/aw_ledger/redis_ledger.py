"""The ledger in Redis. Each script in `lua/` is behind one method.

Those that every turn calls take their small arguments as one JSON array, which is far cheaper to send.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from pydantic_core import to_json

from aw_ledger.backlog import Backlog, Hint, Rank
from aw_ledger.errors import JournalGap, LaterFormat, LeaseLost, LedgerRefused, LedgerUnavailable
from aw_ledger.notes import Notebook
from aw_ledger.records import (
    Aside,
    Asked,
    Begun,
    Cancelled,
    Claim,
    Entries,
    Held,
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
from aw_ledger.redis_backlog import RedisBacklog
from aw_ledger.redis_notes import RedisNotebook
from aw_ledger.redis_run_lists import RedisRunLists
from aw_ledger.redis_timers import RedisTimers
from aw_ledger.redis_usage import RedisUsage
from aw_ledger.run_lists import RunLists
from aw_ledger.scripts import Argument, Scripts
from aw_ledger.timers import Timers
from aw_ledger.transport.access import RedisAccess
from aw_ledger.transport.node import Traffic
from aw_ledger.usage import UsageBook

_NO_RESULT = Result("", "", 0, b"", False)
_TOKENS_LIFE_MS = 2 * 86_400_000
_HISTORY_GUESS = 2**18
_RISKS = {
    b"maxmemory_policy:noeviction": "Redis may evict leases and journals: set maxmemory-policy noeviction",
    b"aof_enabled:1": "Redis forgets recent writes when it restarts: set appendonly yes",
}


class RedisLedger:
    durable = True

    def __init__(
        self, access: RedisAccess, lifetimes: Lifetimes, prefix: str = "aw", queue: str = ""
    ) -> None:
        """Replicas that take requests from the same `queue` share a backlog."""
        self._prefix, self.lifetimes = prefix, lifetimes
        scripts = Scripts(access, lifetimes)
        self._link, self._script, self._command = scripts.link, scripts.run, scripts.command
        self._traffic, self._calm_ms = scripts.traffic, scripts.calm_ms
        self._scripts = scripts
        self.backlog: Backlog = RedisBacklog(scripts, self._key(f"backlog.{queue}"))
        self.usage: UsageBook = RedisUsage(scripts, self._key("usage"))
        self.timers: Timers = RedisTimers(scripts, self._key(f"timers.{queue}"))
        self.notebook: Notebook = RedisNotebook(scripts, self._key)
        self.lists: RunLists = RedisRunLists(scripts, prefix, lifetimes)

    @property
    def replicates(self) -> bool:
        return self._scripts.replicates

    @property
    def _safe(self) -> Traffic:
        return self._traffic(0, replicate=True)

    def _key(self, session: str) -> str:
        """The session's own key. Its others add to it, so that all have one hash tag."""
        return f"{self._prefix}:{{{session}}}"

    async def begin(self, ticket: Ticket, mode: Mode, turns: int, ack_wait: float, behind: float) -> Begun:
        key = self._key(ticket.session)
        keys = (key, f"{key}:result:{ticket.dispatch}", f"{key}:history")
        args = (
            *(ticket.dispatch, ticket.position, ticket.delivery, ticket.token, ticket.run_id, ticket.since),
            *(turns, int(ack_wait * 1000), int(behind * 1000), self._calm_ms(key)),
            *(ticket.scope, ticket.route_key, ticket.role, *_mode(mode)),
        )
        recalled, ticket.recalled, ticket.followed = ticket.recalled, False, None
        # It may have a run. If a failover lost that it is set aside, that would be closed as an orphan.
        traffic = self._safe if ticket.delivery > 1 and isinstance(mode, Aside) else "small"
        reply = await self._script("begin", keys, to_json((recalled, *args)), traffic=traffic)
        if self.replicates and reply[0] == b"stored" and not reply[3]:
            reply = await self._script("begin", keys, to_json((False, *args)), traffic="replicated")
        match reply:
            case [b"claim", run, crashes, history, interrupted]:
                ticket.interrupted = bool(interrupted)
                return Claim(_run(run), crashes, history)
            case [b"stored", body, position, _, hold, at, route_key]:
                return Stored(body, _text(position), hold.decode(), int(at) / 1e6, _text(route_key))
            case [b"wait", ready, ahead, since, joined, behind_aside, recovers, interrupted]:
                ticket.since = since
                return Wait(
                    bool(ready), ahead, bool(joined), bool(behind_aside), bool(recovers), _text(interrupted)
                )
            case [b"aside", *hints]:
                return SetAside([_hint(ticket.session, hint) for hint in hints])
            case [b"held", microseconds]:
                return Held(microseconds / 1e6)
        refusal: Begun = _checked(reply[0]).decode()
        return refusal

    async def flush(self, ticket: Ticket, entries: Entries) -> bool:
        key, run = self._key(ticket.session), entries.run
        reply = await self._script(
            "flush",
            (key, f"{key}:journal:{run.id}", f"{key}:records"),
            *(ticket.token, ticket.dispatch, ticket.position, ticket.delivery),
            *(run.id, run.progress, entries.offset, entries.data, int(entries.side), run.position),
            traffic=self._traffic(len(entries.data), entries.replicate),
        )
        return _is_cancelled(ticket, reply)

    async def commit(
        self,
        ticket: Ticket,
        entries: Entries,
        result: Result | None,
        turn: bytes,
        sequel: Sequel | None = None,
    ) -> bool:
        key, run, result = self._key(ticket.session), entries.run, result or _NO_RESULT
        keys = (key, f"{key}:journal:{run.id}", f"{key}:result:{result.dispatch}", f"{key}:history")
        small = (ticket.token, run.id, run.position, run.park, run.progress, entries.offset)
        reply = await self._script(
            "commit",
            (*keys, f"{key}:records"),
            to_json(small + _fields(result)),
            entries.data,
            turn,
            result.body,
            *(_sequel(entries.side, sequel or Sequel()) if sequel or entries.side else ()),
            traffic=self._traffic(len(entries.data) + len(turn) + len(result.body), entries.replicate),
        )
        erased, ticket.followed, ticket.cancelled, ticket.taken_over = map(bool, _checked(reply))
        return not erased

    async def await_end(self, ticket: Ticket, route: Route) -> bytes:
        keys = (key := self._key(ticket.session), f"{key}:result:{ticket.dispatch}")
        body: bytes = await self._script(
            "await_end", keys, ticket.dispatch, route.key, route.data, traffic=self._safe
        )
        return body

    async def tell(self, session: str, run_id: str, body: bytes, heard: str = "", *, token: str = "") -> None:
        keys = [self._key(session)]
        _checked(await self._script("tell", keys, run_id, body, heard, token, traffic=self._safe))

    async def notices(self, session: str, token: str) -> list[Notice]:
        key = self._key(session)
        found = await self._script("outbox", [key], token, self._calm_ms(key), traffic=self._safe)
        return sorted(
            (Notice(_text(id_), data, body, bool(ours)) for id_, data, body, ours in found),
            key=lambda n: n.id,
        )

    async def clear_notices(self, session: str, ids: Sequence[str]) -> None:
        await self._script("outbox", [self._key(session)], "", 0, *ids, traffic=self._safe)

    async def next_aside(self, session: str, gone: str = "") -> Hint | None:
        found = await self._script("next_aside", [self._key(session)], gone)
        return _hint(session, found) if found else None

    async def renew(self, ticket: Ticket, heeded: bool = False) -> bool:
        keys = [self._key(ticket.session)]
        return _is_cancelled(
            ticket, await self._script("renew", keys, ticket.token, int(heeded), traffic="leases")
        )

    async def release(self, ticket: Ticket, keep_place: bool, *, sure: bool = False) -> None:
        keys, args = [self._key(ticket.session)], (ticket.token, ticket.dispatch, int(keep_place))
        _checked(await self._script("release", keys, *args, traffic=self._traffic(0, sure)))

    async def leave(self, ticket: Ticket, result: Result) -> bool:
        key = self._key(ticket.session)
        keys = (key, f"{key}:result:{result.dispatch}", f"{key}:records")
        traffic = self._traffic(len(result.body), not result.plain)
        return bool(
            await self._script("leave", keys, ticket.token, *_fields(result), result.body, traffic=traffic)
        )

    async def cancel(
        self, ticket: Ticket, only: str = "", held: Ticket | None = None, why: str = ""
    ) -> Cancelled:
        key = self._key(ticket.session)
        keys = (key, f"{key}:result:{ticket.dispatch}", f"{key}:records")
        args = (ticket.position, only, *((held.dispatch, held.position) if held else ("", "")), why)
        match reply := await self._script("cancel", keys, *args, traffic=self._safe):
            case [b"asked", run, leased, heeded, first_park]:
                return Asked(_run(run), bool(leased), bool(heeded), _text(first_park))
        return "ended" if _checked(reply[0]) == b"ended" else "nothing"

    async def seize(self, ticket: Ticket, run_id: str, patient: bool) -> Claim | None:
        key = self._key(ticket.session)
        run = await self._script("seize", [key], ticket.token, run_id, int(patient), self._calm_ms(key))
        return Claim(_run(run), 0, []) if run else None

    async def erase(
        self, ticket: Ticket, tombstone: bytes, notice: Notice | None = None
    ) -> bool | Literal["changed"] | None:
        key = self._key(ticket.session)
        keys = (key, f"{key}:history", f"{key}:records")
        erase = partial(
            self._script,
            "erase",
            keys,
            ticket.token,
            ticket.position,
            tombstone,
            *((notice.id, notice.data) if notice else ("", "")),
            traffic=self._safe,
        )
        if (reply := await erase(0)) == b"scan":
            reply = await erase(1, *await self._scan_records(key))
        if reply == b"changed":
            return "changed"
        return None if reply == b"at work" else bool(_checked(reply))

    async def _scan_records(self, key: str) -> set[bytes]:
        """The names of a session's journals, results and attachments."""
        cursor, found = b"", set[bytes]()
        while cursor != b"0":
            command = ("SCAN", cursor or 0, "MATCH", f"{key}:*:*", "COUNT", 5000)
            cursor, names = await self._link.call(key, command, "large", 0)
            found.update(name for name in names if b"}:passed:" not in name)
        return found

    def stale_seconds(self) -> float:
        return self._link.stale_seconds()

    async def result(self, session: str, dispatch: str) -> Stored | None:
        key = f"{self._key(session)}:result:{dispatch}"
        body, position, final = await self._command("HMGET", key, "body", "position", "final")
        return Stored(body, _text(position)) if final == b"1" else None

    async def watch(self, session: str, dispatch: str) -> None:
        await self._script("letter", self._letter_keys(session, dispatch), "watch")

    async def ended_at(self, session: str, dispatch: str) -> str | None:
        position = await self._command("GET", self._letter_keys(session, dispatch)[1])
        return None if position is None else _text(position)

    async def reopen(self, session: str, dispatch: str, position: str) -> None:
        await self._script("letter", self._letter_keys(session, dispatch), "reopen", position)

    def _letter_keys(self, session: str, dispatch: str) -> tuple[str, str]:
        key = self._key(session)
        return f"{key}:result:{dispatch}", f"{key}:letter:{dispatch}"

    async def first_copy(self, ticket: Ticket) -> str | None:
        key = f"{self._key(ticket.session)}:result:{ticket.dispatch}"
        return _text(await self._script("first_copy", [key], ticket.position)) or None

    async def status(self, session: str, *, sure: bool = False) -> Status:
        reply = await self._script("status", [self._key(session)], traffic=self._traffic(0, sure))
        run, leased, forgotten, scope = _checked(reply)
        return Status(_run(run) if run else None, bool(leased), _text(forgotten), _text(scope))

    async def journal(self, session: str, run_id: str) -> bytes:
        key = f"{self._key(session)}:journal:{run_id}"
        return await self._command("GET", key, reply_bytes=await self._command("STRLEN", key)) or b""

    async def history(self, session: str, turns: int, size: int = 0) -> list[bytes]:
        key = f"{self._key(session)}:history"
        stored: list[bytes] = await self._command(
            "LRANGE", key, -turns, -1, reply_bytes=size or _HISTORY_GUESS
        )
        return stored

    async def history_page(self, session: str, before: int, count: int) -> tuple[int, list[bytes]]:
        keys = (key := self._key(session), f"{key}:history")
        first, turns = await self._script(
            "page", keys, before, count, traffic="large", reply_bytes=_HISTORY_GUESS
        )
        return first, turns

    async def attach(self, ticket: Ticket, digest: str, data: bytes) -> None:
        keys = self._attachment_keys(ticket.session, digest)
        await self._script("attach", keys, ticket.position, data, traffic=self._traffic(len(data)))

    async def attachment(self, session: str, digest: str, size: int) -> bytes | None:
        keys = self._attachment_keys(session, digest)
        data: bytes | None = await self._script(
            "attachment", keys, traffic=self._traffic(size), reply_bytes=size
        )
        return data

    def _attachment_keys(self, session: str, digest: str) -> tuple[str, str, str]:
        key = self._key(session)
        return key, f"{key}:attachment:{digest}", f"{key}:records"

    async def pass_on(self, ticket: Ticket) -> float:
        microseconds: int = await self._script(
            "pass_on", [f"{self._key(ticket.session)}:passed:{ticket.position}"]
        )
        return microseconds / 1e6

    async def bind(self, name: str, value: str, seconds: float) -> str:
        return _text(await self._script("bind", [self._key(name)], value, int(seconds * 1000)))

    async def add_tokens(self, counts: Mapping[str, int]) -> None:
        calls = []
        for counter, tokens in counts.items():
            key = f"{self._prefix}:tokens:{counter}"
            calls += [self._command("INCRBY", key, tokens), self._command("PEXPIRE", key, _TOKENS_LIFE_MS)]
        await _all(calls)

    async def tokens(self, counter: str) -> int:
        stored = await self._command("GET", f"{self._prefix}:tokens:{counter}")
        return int(stored) if stored and stored.isdigit() else 0

    async def ping(self) -> None:
        await self._on_each_master(lambda key: self._script("status", [key], traffic="leases"))
        await self._scripts.look_for_replicas()

    async def check(self) -> None:
        await self._on_each_master(lambda key: self._script("probe", [f"{key}:probe"], traffic=self._safe))

    async def warnings(self) -> list[str]:
        try:
            infos = await self._on_each_master(lambda key: self._link.call(key, ("INFO",), "small", 0))
        except LedgerUnavailable:
            infos = []  # Some managed servers refuse the command.
        risks = [warning for safe, warning in _RISKS.items() if any(safe not in info for info in infos)]
        return risks + await self._scripts.wait_warnings()

    async def aclose(self) -> None:
        await self._link.aclose()

    async def _on_each_master(self, call: Callable[[str], Awaitable[Any]]) -> list[Any]:
        calls = [call(self._key(tag)) for tag in await self._link.hash_tags()]
        replies = await asyncio.gather(*calls, return_exceptions=True)
        errors = [reply for reply in replies if isinstance(reply, BaseException)]
        if not errors:
            return replies
        if isinstance(errors[0], LedgerRefused):
            raise errors[0]
        where = f" ({len(errors)} of {len(replies)} shards)" if len(replies) > 1 else ""
        raise LedgerUnavailable(f"{errors[0]}{where}", partial=len(errors) < len(replies))


async def _all(calls: list[Awaitable[Any]]) -> None:
    for reply in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(reply, BaseException):
            raise reply


def _fields(result: Result) -> tuple[Argument, ...]:
    final, effects, plain = int(result.final), int(result.effects), int(result.plain)
    return result.dispatch, result.position, result.delivery, final, effects, plain


def _sequel(side: bool, sequel: Sequel) -> tuple[Argument, ...]:
    route, notice = sequel.route or Route("", b""), sequel.notice or Notice("", b"")
    park_ms = int(sequel.park_seconds * 1000)
    return int(side), park_ms, sequel.hold, route.key, route.data, notice.id, notice.data, notice.outcome


def _is_cancelled(ticket: Ticket, news: Any) -> bool:
    ticket.interrupted = _checked(news) == 2
    cancel = news if isinstance(news, bytes) else b""
    ticket.why_cancelled = _text(cancel[1:])
    return bool(cancel)


def _mode(mode: Mode) -> tuple[Argument, ...]:
    if not isinstance(mode, Aside):
        return (mode,)
    delay, latest = (int(min(seconds, 10**8) * 1000) for seconds in (mode.seconds, mode.latest))
    return "aside", mode.reference, delay, latest, mode.kind


def _hint(session: str, fields: list[Any]) -> Hint:
    position, reference, due, rank, delay = fields
    return Hint(session, _text(position), _text(reference), due, Rank(rank), delay / 1000)


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _run(fields: list[Any]) -> Run:
    run_id, dispatch, position, park, progress, cancel = fields
    return Run(
        _text(run_id),
        _text(dispatch),
        _text(position),
        _text(park),
        progress,
        bool(cancel),
        _text(cancel[1:]),
    )


def _checked(reply: Any) -> Any:
    if reply == b"lost":
        raise LeaseLost
    if reply == b"gap":
        raise JournalGap
    if reply == b"newer":
        raise LaterFormat("a later release has written this session")
    return reply
