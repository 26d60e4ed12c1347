"""The ledger in Redis. Each script in `lua/` is behind one method."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

from aw_ledger.ledger import (
    FORMAT,
    MAX_HISTORY,
    MAX_INDEXED,
    MAX_INLINE,
    MAX_PASSED_SECONDS,
    MAX_WAITING,
    Asked,
    Begun,
    Cancelled,
    Claim,
    Entries,
    Held,
    Index,
    JournalGap,
    LaterFormat,
    LeaseLost,
    LedgerRefused,
    LedgerUnavailable,
    Lifetimes,
    Mode,
    Result,
    Run,
    Status,
    Stored,
    Ticket,
    Wait,
)
from aw_ledger.transport.access import RedisAccess
from aw_ledger.transport.cluster import ClusterLink
from aw_ledger.transport.link import Link, ServerLink
from aw_ledger.transport.node import Traffic
from aw_ledger.transport.sentinel import SentinelLink

_SCRIPTS = "begin flush commit renew release leave cancel seize erase status attach attachment pass_on probe"
_NO_RESULT = Result("", "", 0, b"", False)
_TOKENS_LIFE_MS = 2 * 86_400_000
_HISTORY_GUESS = 2**18
_LONG_CALM = 86_400
_RISKS = {
    b"maxmemory_policy:noeviction": "Redis may evict leases and journals: set maxmemory-policy noeviction",
    b"aof_enabled:1": "Redis forgets recent writes when it restarts: set appendonly yes",
}

Argument = str | bytes | int | float


def _source(name: str) -> str:
    folder = files("aw_ledger") / "lua"
    return (folder / "session.lua").read_text() + (folder / f"{name}.lua").read_text()


class RedisLedger:
    durable = True

    def __init__(self, access: RedisAccess, lifetimes: Lifetimes, prefix: str = "aw") -> None:
        self._prefix = prefix
        self._result_life, self._session_life = int(lifetimes.results * 1000), int(lifetimes.sessions * 1000)
        constants = (
            f"local FORMAT, MAX_WAITING, MAX_HISTORY = '{FORMAT}', {MAX_WAITING}, {MAX_HISTORY}\n"
            f"local MAX_INLINE, MAX_PASSED = {MAX_INLINE}, {MAX_PASSED_SECONDS * 1000}\n"
            f"local LEASE = {int(lifetimes.lease * 1000)}\n"
            f"local RESULT_LIFE, SESSION_LIFE = '{self._result_life}', '{self._session_life}'\n"
        )
        sources = {name: constants + _source(name) for name in _SCRIPTS.split()}
        self._digests = {
            name: hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
            for name, source in sources.items()
        }
        route = ClusterLink if access.cluster else SentinelLink if access.sentinels else ServerLink
        self._link: Link = route(access, {self._digests[name]: source for name, source in sources.items()})
        self.replicates = route is not ServerLink if access.min_replicas is None else access.min_replicas > 0
        self._safe: Traffic = "replicated" if self.replicates else "small"

    def _key(self, session: str) -> str:
        """The session's own key. Its others add to it, so that all have one hash tag."""
        return f"{self._prefix}:{{{session}}}"

    def _script(
        self, name: str, keys: Sequence[str], *args: Argument, traffic: Traffic = "small"
    ) -> Awaitable[Any]:
        return self._link.call(keys[0], ("EVALSHA", self._digests[name], len(keys), *keys, *args), traffic, 0)

    def _command(self, name: str, key: str, *args: Argument, reply_bytes: int = 0) -> Awaitable[Any]:
        return self._link.call(key, (name, key, *args), self._traffic(reply_bytes), reply_bytes)

    def _traffic(self, size: int, replicate: bool = False) -> Traffic:
        return "replicated" if replicate and self.replicates else "large" if size > MAX_INLINE else "small"

    def _calm_ms(self, key: str) -> int:
        return int(min(self._link.calm(key), _LONG_CALM) * 1000)

    async def begin(self, ticket: Ticket, mode: Mode, turns: int, ack_wait: float, behind: float) -> Begun:
        key = self._key(ticket.session)
        keys = (key, f"{key}:result:{ticket.dispatch}", f"{key}:history")
        args = (
            *(ticket.dispatch, ticket.position, ticket.delivery, ticket.token, ticket.run_id, ticket.since),
            *(mode, turns, int(ack_wait * 1000), int(behind * 1000), self._calm_ms(key)),
        )
        reply = await self._script("begin", keys, *args)
        if self.replicates and reply[0] == b"stored" and not reply[3]:
            reply = await self._script("begin", keys, *args, traffic="replicated")
        match reply:
            case [b"claim", run, crashes, history]:
                return Claim(_run(run), crashes, history)
            case [b"stored", body, position, _]:
                return Stored(body, _text(position))
            case [b"wait", ready, ahead, since]:
                ticket.since = since
                return Wait(bool(ready), ahead)
            case [b"held", microseconds]:
                return Held(microseconds / 1e6)
        refusal: Begun = _checked(reply[0]).decode()
        return refusal

    async def flush(self, ticket: Ticket, entries: Entries) -> bool:
        key, run = self._key(ticket.session), entries.run
        reply = await self._script(
            "flush",
            (key, f"{key}:journal:{run.id}"),
            *(ticket.token, ticket.dispatch, ticket.position, ticket.delivery),
            *(run.id, run.progress, entries.offset, entries.data),
            traffic=self._traffic(len(entries.data), entries.replicate),
        )
        return bool(_checked(reply))

    async def commit(self, ticket: Ticket, entries: Entries, result: Result | None, turn: bytes) -> bool:
        key, run, result = self._key(ticket.session), entries.run, result or _NO_RESULT
        keys = (key, f"{key}:journal:{run.id}", f"{key}:result:{result.dispatch}", f"{key}:history")
        reply = await self._script(
            "commit",
            (*keys, f"{key}:records"),
            *(ticket.token, run.id, run.position, run.park, run.progress, entries.offset, entries.data, turn),
            *_fields(result),
            traffic=self._traffic(len(entries.data) + len(turn) + len(result.body), entries.replicate),
        )
        return bool(_checked(reply) != b"forgotten")

    async def renew(self, ticket: Ticket, heeded: bool = False) -> bool:
        keys = [self._key(ticket.session)]
        return bool(_checked(await self._script("renew", keys, ticket.token, int(heeded), traffic="leases")))

    async def release(self, ticket: Ticket, keep_place: bool) -> None:
        keys = [self._key(ticket.session)]
        _checked(await self._script("release", keys, ticket.token, ticket.dispatch, int(keep_place)))

    async def leave(self, ticket: Ticket, result: Result) -> bool:
        key = self._key(ticket.session)
        keys = (key, f"{key}:result:{result.dispatch}", f"{key}:records")
        traffic = self._traffic(len(result.body), not result.plain)
        return bool(await self._script("leave", keys, ticket.token, *_fields(result), traffic=traffic))

    async def cancel(self, ticket: Ticket, only: str = "", held: Ticket | None = None) -> Cancelled:
        key = self._key(ticket.session)
        keys = (key, f"{key}:result:{ticket.dispatch}")
        args = (ticket.position, only, *((held.dispatch, held.position) if held else ("", "")))
        match reply := await self._script("cancel", keys, *args, traffic=self._safe):
            case [b"asked", run, leased, heeded, first_park]:
                return Asked(_run(run), bool(leased), bool(heeded), _text(first_park))
        return "ended" if _checked(reply[0]) == b"ended" else "nothing"

    async def seize(self, ticket: Ticket, run_id: str, patient: bool) -> Claim | None:
        key = self._key(ticket.session)
        run = await self._script("seize", [key], ticket.token, run_id, int(patient), self._calm_ms(key))
        return Claim(_run(run), 0, []) if run else None

    async def erase(self, ticket: Ticket, tombstone: bytes) -> bool | None:
        key = self._key(ticket.session)
        keys = (key, f"{key}:history", f"{key}:records")
        erase = partial(
            self._script, "erase", keys, ticket.token, ticket.position, tombstone, traffic=self._safe
        )
        if (reply := await erase(0)) == b"scan":
            reply = await erase(1, *await self._scan_records(key))
        return None if reply == b"at work" else bool(_checked(reply))

    async def _scan_records(self, key: str) -> set[bytes]:
        """The names of a session's journals, results and attachments."""
        cursor, found = b"", set[bytes]()
        while cursor != b"0":
            command = ("SCAN", cursor or 0, "MATCH", f"{key}:*:*", "COUNT", 5000)
            cursor, names = await self._link.call(key, command, "large", 0)
            found.update(name for name in names if b"}:passed:" not in name)
        return found

    async def result(self, session: str, dispatch: str) -> Stored | None:
        key = f"{self._key(session)}:result:{dispatch}"
        body, position, final = await self._command("HMGET", key, "body", "position", "final")
        return Stored(body, _text(position)) if final == b"1" else None

    async def status(self, session: str) -> Status:
        run, leased, forgotten = _checked(await self._script("status", [self._key(session)]))
        return Status(_run(run) if run else None, bool(leased), _text(forgotten))

    async def journal(self, session: str, run_id: str) -> bytes:
        key = f"{self._key(session)}:journal:{run_id}"
        return await self._command("GET", key, reply_bytes=await self._command("STRLEN", key)) or b""

    async def history(self, session: str, turns: int, size: int = 0) -> list[bytes]:
        key = f"{self._key(session)}:history"
        stored: list[bytes] = await self._command(
            "LRANGE", key, -turns, -1, reply_bytes=size or _HISTORY_GUESS
        )
        return stored

    async def attach(self, ticket: Ticket, digest: str, data: bytes) -> None:
        keys = self._attachment_keys(ticket.session, digest)
        await self._script("attach", keys, ticket.position, data, traffic=self._traffic(len(data)))

    async def attachment(self, session: str, digest: str, size: int) -> bytes | None:
        keys = self._attachment_keys(session, digest)
        command = ("EVALSHA", self._digests["attachment"], len(keys), *keys)
        data: bytes | None = await self._link.call(keys[0], command, self._traffic(size), size)
        return data

    def _attachment_keys(self, session: str, digest: str) -> tuple[str, str, str]:
        key = self._key(session)
        return key, f"{key}:attachment:{digest}", f"{key}:records"

    async def pass_on(self, ticket: Ticket) -> float:
        microseconds: int = await self._script(
            "pass_on", [f"{self._key(ticket.session)}:passed:{ticket.position}"]
        )
        return microseconds / 1e6

    async def add_tokens(self, counts: Mapping[str, int]) -> None:
        calls = []
        for counter, tokens in counts.items():
            key = f"{self._prefix}:tokens:{counter}"
            calls += [self._command("INCRBY", key, tokens), self._command("PEXPIRE", key, _TOKENS_LIFE_MS)]
        await _all(calls)

    async def tokens(self, counter: str) -> int:
        stored = await self._command("GET", f"{self._prefix}:tokens:{counter}")
        return int(stored) if stored and stored.isdigit() else 0

    async def index(self, name: Index, labels: Mapping[str, float]) -> None:
        key = f"{self._prefix}:{name}"
        life = self._result_life if name == "runs" else self._session_life
        await _all(
            [
                self._command("ZADD", key, *(part for label, at in labels.items() for part in (at, label))),
                self._command("ZREMRANGEBYSCORE", key, 0, time.time() - life / 1000),
                self._command("ZREMRANGEBYRANK", key, 0, -MAX_INDEXED - 1),
                self._command("PEXPIRE", key, life),
            ]
        )

    async def unindex(self, name: Index, labels: Sequence[str]) -> None:
        await self._command("ZREM", f"{self._prefix}:{name}", *labels)

    async def indexed(self, name: Index, skip: int, count: int) -> list[str]:
        return [
            *map(
                _text, await self._command("ZRANGE", f"{self._prefix}:{name}", skip, skip + count - 1, "REV")
            )
        ]

    async def ping(self) -> None:
        await self._on_each_master(lambda key: self._script("status", [key], traffic="leases"))

    async def check(self) -> None:
        await self._on_each_master(lambda key: self._script("probe", [f"{key}:probe"], traffic=self._safe))

    async def warnings(self) -> list[str]:
        try:
            infos = await self._on_each_master(lambda key: self._link.call(key, ("INFO",), "small", 0))
        except LedgerUnavailable:
            return []  # Some managed servers refuse the command.
        return [warning for safe, warning in _RISKS.items() if any(safe not in info for info in infos)]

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
    flags = (result.final, result.effects, result.plain)
    return (result.dispatch, result.position, result.delivery, result.body, *map(int, flags))


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _run(fields: list[Any]) -> Run:
    run_id, dispatch, position, park, progress, cancel = fields
    return Run(_text(run_id), _text(dispatch), _text(position), _text(park), progress, bool(cancel))


def _checked(reply: Any) -> Any:
    if reply == b"lost":
        raise LeaseLost
    if reply == b"gap":
        raise JournalGap
    if reply == b"newer":
        raise LaterFormat("a later release has written this session")
    return reply
