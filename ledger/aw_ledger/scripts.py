"""Runs the scripts in `lua/`, and plain commands, on whichever Redis has the key."""

import hashlib
import math
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

from aw_ledger.backlog import LAST_CALL_MS, RATE_WINDOW_SECONDS
from aw_ledger.errors import LedgerUnavailable
from aw_ledger.notes import FACTS_SECONDS, FORGET_SECONDS, MAX_FACTS, MAX_NOTES
from aw_ledger.records import (
    ASIDE_GAP_MS,
    FORMAT,
    MAX_ASIDE_SECONDS,
    MAX_HISTORY,
    MAX_INLINE,
    MAX_PASSED_SECONDS,
    MAX_WAITING,
    RETRY_SECONDS,
    Lifetimes,
)
from aw_ledger.transport.access import RedisAccess
from aw_ledger.transport.cluster import ClusterLink
from aw_ledger.transport.errors import CommandRefused
from aw_ledger.transport.link import Link, ServerLink
from aw_ledger.transport.node import Traffic
from aw_ledger.transport.replication import NO_WAIT
from aw_ledger.transport.sentinel import SentinelLink

_LOOK_SECONDS = 10
_SCRIPTS = (
    "begin flush commit renew release leave cancel seize erase status attach attachment pass_on probe first_copy"
    " next_aside exchange queued usage await_end tell outbox page timers note facts list_add list_read letter"
    " bind"
)
_HELPERS = {
    **{name: ["aside"] for name in ("begin", "cancel", "next_aside")},
    **{name: ["notices"] for name in ("commit", "erase", "await_end", "tell", "outbox")},
    "exchange": ["rota", "limits"],
}
_LONG_CALM = 86_400

Argument = str | bytes | int | float


def _source(name: str) -> str:
    parts = ("session", *_HELPERS.get(name, ()), name)
    return "".join((files("aw_ledger") / "lua" / f"{part}.lua").read_text() for part in parts)


class Scripts:
    def __init__(self, access: RedisAccess, lifetimes: Lifetimes) -> None:
        constants = (
            f"local FORMAT, MAX_WAITING, MAX_HISTORY = '{FORMAT}', {MAX_WAITING}, {MAX_HISTORY}\n"
            f"local MAX_INLINE, MAX_PASSED = {MAX_INLINE}, {MAX_PASSED_SECONDS * 1000}\n"
            f"local LEASE = {int(lifetimes.lease * 1000)}\n"
            f"local RESULT_LIFE, SESSION_LIFE = '{int(lifetimes.results * 1000)}', '{int(lifetimes.sessions * 1000)}'\n"
            f"local MAX_ASIDE, ASIDE_GAP = {MAX_ASIDE_SECONDS * 1000}, {ASIDE_GAP_MS}\n"
            f"local MAX_NOTES, MAX_FACTS, FACTS_SECONDS = {MAX_NOTES}, {MAX_FACTS}, {FACTS_SECONDS}\n"
            f"local FORGET_SECONDS, RETRY_SECONDS = {FORGET_SECONDS}, {RETRY_SECONDS}\n"
            f"local HINT_LIFE, LAST_CALL, RATE_WINDOW = 2 * MAX_ASIDE, {LAST_CALL_MS}, {RATE_WINDOW_SECONDS * 1000}\n"
        )
        sources = {name: constants + _source(name) for name in _SCRIPTS.split()}
        self._digests = {
            name: hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
            for name, source in sources.items()
        }
        route = ClusterLink if access.cluster else SentinelLink if access.sentinels else ServerLink
        self.link: Link = route(access, {self._digests[name]: source for name, source in sources.items()})
        self.replicates = route is not ServerLink if access.min_replicas is None else access.min_replicas > 0
        self._look_at = 0 if access.min_replicas is None else math.inf
        self._wants_wait = access.min_replicas != 0

    async def wait_warnings(self) -> list[str]:
        """Says what to set if Redis refuses WAIT, unless that has been set."""
        try:
            if self._wants_wait:
                await self.link.call("", ("WAIT", 0, 1), "small", 0)
        except LedgerUnavailable as error:
            return [NO_WAIT] if isinstance(error, CommandRefused) else []
        return []

    async def look_for_replicas(self) -> None:
        """Redis may fail over behind a single address too. Once it has shown a replica, writes wait for that."""
        if not self.replicates and time.monotonic() >= self._look_at:
            with suppress(LedgerUnavailable):  # Some managed servers refuse these commands.
                if b"state=online" in await self.link.call("", ("INFO", "replication"), "small", 0):
                    await self.link.call("", ("WAIT", 0, 1), "small", 0)
                    self.replicates = True
            self._look_at = time.monotonic() + _LOOK_SECONDS

    def run(
        self,
        name: str,
        keys: Sequence[str],
        *args: Argument,
        traffic: Traffic = "small",
        reply_bytes: int = 0,
    ) -> Awaitable[Any]:
        command = ("EVALSHA", self._digests[name], len(keys), *keys, *args)
        return self.link.call(keys[0], command, traffic, reply_bytes)

    def command(self, name: str, key: str, *args: Argument, reply_bytes: int = 0) -> Awaitable[Any]:
        return self.link.call(key, (name, key, *args), self.traffic(reply_bytes), reply_bytes)

    def traffic(self, size: int, replicate: bool = False) -> Traffic:
        return "replicated" if replicate and self.replicates else "large" if size > MAX_INLINE else "small"

    def calm_ms(self, key: str) -> int:
        return int(min(self.link.calm(key), _LONG_CALM) * 1000)
