"""The ledger in Redis. Each script in `lua/` is behind one method."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from aw_ledger.ledger import (
    FORMAT,
    MAX_HISTORY,
    MAX_INDEXED,
    MAX_WAITING,
    Begun,
    Claim,
    Entries,
    Held,
    Index,
    JournalGap,
    LeaseLost,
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
from aw_ledger.redis_link import RedisAccess, RedisLink

_SCRIPTS = ("begin", "flush", "commit", "renew", "release", "leave", "cancel", "erase", "status")
_NO_RESULT = Result("", "", 0, b"", False)
_TOKENS_LIFE_MS = 2 * 86_400_000


def _source(name: str) -> str:
    folder = files("aw_ledger") / "lua"
    return (folder / "session.lua").read_text() + (folder / f"{name}.lua").read_text()


class RedisLedger:
    durable = True

    def __init__(self, access: RedisAccess, lifetimes: Lifetimes, prefix: str = "aw") -> None:
        self._link = RedisLink(access)
        self._prefix = prefix
        self._cluster = access.cluster
        self._result_life, self._session_life = int(lifetimes.results * 1000), int(lifetimes.sessions * 1000)
        constants = (
            f"local FORMAT, MAX_WAITING, MAX_HISTORY = '{FORMAT}', {MAX_WAITING}, {MAX_HISTORY}\n"
            f"local LEASE = {int(lifetimes.lease * 1000)}\n"
            f"local RESULT_LIFE, SESSION_LIFE = '{self._result_life}', '{self._session_life}'\n"
        )
        self._digests = {name: self._link.script(constants + _source(name)) for name in _SCRIPTS}

    def _key(self, session: str) -> str:
        """The session's own key. Its others add to it, so that all have one hash tag."""
        return f"{self._prefix}:{{{session}}}"

    def _script(self, name: str, keys: Sequence[str], *args: str | bytes | int) -> asyncio.Future[Any]:
        return self._link.call("EVALSHA", self._digests[name], len(keys), *keys, *args)

    async def begin(self, ticket: Ticket, mode: Mode, turns: int, grace: float, behind: float) -> Begun:
        key = self._key(ticket.session)
        reply = await self._script(
            "begin",
            (key, f"{key}:result:{ticket.dispatch}", f"{key}:history"),
            *(ticket.dispatch, ticket.position, ticket.delivery, ticket.token, ticket.run_id, ticket.since),
            *(mode, turns, int(grace * 1000), int(behind * 1000)),
        )
        match reply:
            case [b"claim", run, crashes, history]:
                return Claim(_run(run), crashes, history)
            case [b"stored", body, position]:
                return Stored(body, position.decode())
            case [b"wait", ready, ahead, since]:
                ticket.since = since
                return Wait(bool(ready), ahead)
            case [b"held", microseconds]:
                return Held(microseconds / 1e6)
        refusal: Begun = reply[0].decode()
        return refusal

    async def flush(self, ticket: Ticket, entries: Entries) -> bool:
        key, run = self._key(ticket.session), entries.run
        reply = await self._script(
            "flush",
            (key, f"{key}:journal:{run.id}"),
            *(ticket.token, ticket.dispatch, ticket.position, ticket.delivery),
            *(run.id, run.progress, entries.offset, entries.data),
        )
        return _fenced(reply)

    async def commit(self, ticket: Ticket, entries: Entries, result: Result | None, turn: bytes) -> None:
        key, run, result = self._key(ticket.session), entries.run, result or _NO_RESULT
        keys = (key, f"{key}:journal:{run.id}", f"{key}:result:{result.dispatch}", f"{key}:history")
        reply = await self._script(
            "commit",
            (*keys, f"{key}:records"),
            *(ticket.token, run.id, run.position, run.park, run.progress, entries.offset, entries.data, turn),
            *_fields(result),
        )
        _fenced(reply)

    async def renew(self, ticket: Ticket) -> bool:
        return _fenced(await self._script("renew", [self._key(ticket.session)], ticket.token))

    async def release(self, ticket: Ticket, keep_place: bool) -> None:
        keys = [self._key(ticket.session)]
        _fenced(await self._script("release", keys, ticket.token, ticket.dispatch, int(keep_place)))

    async def leave(self, ticket: Ticket, result: Result) -> bool:
        key = self._key(ticket.session)
        keys = (key, f"{key}:result:{result.dispatch}", f"{key}:records")
        return bool(await self._script("leave", keys, ticket.token, *_fields(result)))

    async def cancel(self, ticket: Ticket, only: str = "") -> Claim | Run | None:
        keys = [self._key(ticket.session)]
        match await self._script("cancel", keys, ticket.token, ticket.position, only):
            case [b"claim", run]:
                return Claim(_run(run), 0, [])
            case [b"asked", run]:
                return _run(run)
        return None

    async def erase(self, ticket: Ticket, tombstone: bytes) -> bool | None:
        key = self._key(ticket.session)
        erased: int = await self._script(
            "erase", (key, f"{key}:history", f"{key}:records"), ticket.position, tombstone
        )
        return None if erased < 0 else erased > 0

    async def result(self, session: str, dispatch: str) -> Stored | None:
        key = f"{self._key(session)}:result:{dispatch}"
        body, position, final = await self._link.call("HMGET", key, "body", "position", "final")
        return Stored(body, position.decode()) if final == b"1" else None

    async def status(self, session: str) -> Status:
        run, leased = await self._script("status", [self._key(session)])
        return Status(_run(run) if run else None, bool(leased))

    async def journal(self, session: str, run_id: str) -> bytes:
        return await self._link.call("GET", f"{self._key(session)}:journal:{run_id}") or b""

    async def history(self, session: str, turns: int) -> list[bytes]:
        stored: list[bytes] = await self._link.call("LRANGE", f"{self._key(session)}:history", -turns, -1)
        return stored

    async def add_tokens(self, counts: Mapping[str, int]) -> None:
        calls = []
        for counter, tokens in counts.items():
            key = f"{self._prefix}:tokens:{counter}"
            calls += [
                self._link.call("INCRBY", key, tokens),
                self._link.call("PEXPIRE", key, _TOKENS_LIFE_MS),
            ]
        await asyncio.gather(*calls)

    async def tokens(self, counter: str) -> int:
        return int(await self._link.call("GET", f"{self._prefix}:tokens:{counter}") or 0)

    async def index(self, name: Index, labels: Mapping[str, float]) -> None:
        key = f"{self._prefix}:{name}"
        life = self._result_life if name == "runs" else self._session_life
        await asyncio.gather(
            self._link.call("ZADD", key, *(part for label, at in labels.items() for part in (at, label))),
            self._link.call("ZREMRANGEBYSCORE", key, 0, time.time() - life / 1000),
            self._link.call("ZREMRANGEBYRANK", key, 0, -MAX_INDEXED - 1),
            self._link.call("PEXPIRE", key, life),
        )

    async def unindex(self, name: Index, labels: Sequence[str]) -> None:
        await self._link.call("ZREM", f"{self._prefix}:{name}", *labels)

    async def indexed(self, name: Index, skip: int, count: int) -> list[str]:
        labels = await self._link.call("ZRANGE", f"{self._prefix}:{name}", skip, skip + count - 1, "REV")
        return [label.decode() for label in labels]

    async def ping(self) -> None:
        await self.status("ping")

    async def warnings(self) -> list[str]:
        if self._cluster:
            return []
        try:
            info = await self._link.call("INFO")
        except LedgerUnavailable:
            return []  # Some managed servers refuse the command.
        risks = {
            b"maxmemory_policy:noeviction": "Redis may evict leases and journals: set maxmemory-policy noeviction",
            b"aof_enabled:1": "Redis forgets recent writes when it restarts: set appendonly yes",
        }
        return [warning for safe, warning in risks.items() if safe not in info]

    async def aclose(self) -> None:
        await self._link.aclose()


def _fields(result: Result) -> tuple[str | bytes | int, ...]:
    return (
        result.dispatch,
        result.position,
        result.delivery,
        result.body,
        int(result.final),
        int(result.effects),
    )


def _run(fields: list[Any]) -> Run:
    run_id, dispatch, position, park, progress, cancel = fields
    return Run(run_id.decode(), dispatch.decode(), position.decode(), park.decode(), progress, bool(cancel))


def _fenced(reply: int | bytes) -> bool:
    if reply == b"lost":
        raise LeaseLost
    if reply == b"gap":
        raise JournalGap
    return bool(reply)
