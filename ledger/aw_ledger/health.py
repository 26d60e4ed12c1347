"""Whether Redis can be used, and whether it is set up to keep what it is given."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aw_ledger.errors import LedgerRefused, LedgerUnavailable
from aw_ledger.scripts import Scripts
from aw_ledger.transport.access import RedisAccess
from aw_ledger.transport.errors import CommandRefused
from aw_ledger.transport.replication import NO_WAIT

_LOOK_SECONDS = 10
_IN_MEMORY = "GREENTIC_AW_REDIS_URL is not set: the ledger is in memory, and goes when this replica does"
_RISKS = {
    b"maxmemory_policy:noeviction": "Redis may evict leases and journals: set maxmemory-policy noeviction",
    b"aof_enabled:1": "Redis forgets recent writes when it restarts: set appendonly yes",
}


class Health:
    def __init__(self, scripts: Scripts, access: RedisAccess | None) -> None:
        self._scripts, self._link, self._access = scripts, scripts.link, access
        self._look_for_replicas_at = 0 if access and access.min_replicas is None else math.inf

    async def ping(self) -> None:
        """Raises LedgerUnavailable, which is partial if some shard answers."""
        await self._on_each_master(lambda key: self._scripts.run("status", {"session": key}, "leases"))
        if not self._scripts.replicates and time.monotonic() >= self._look_for_replicas_at:
            await self._look_for_replicas()

    async def check(self) -> None:
        """Like `ping`, but also raises if a turn's writes would be refused or held."""
        traffic = self._scripts.traffic(replicate=True)
        await self._on_each_master(lambda key: self._scripts.run("probe", {"probe": f"{key}:probe"}, traffic))

    async def warnings(self) -> list[str]:
        """What about this Redis weakens the guarantees."""
        if not self._access:
            return [_IN_MEMORY]
        found = []
        with suppress(LedgerUnavailable):  # Some managed servers refuse INFO.
            infos = await self._on_each_master(lambda key: self._link.call(key, ("INFO",), "small", 0))
            found += [warning for safe, warning in _RISKS.items() if any(safe not in info for info in infos)]
        try:
            if self._access.min_replicas != 0:
                await self._try_wait()
        except LedgerUnavailable as error:
            found += [NO_WAIT] if isinstance(error, CommandRefused) else []
        return found

    async def _look_for_replicas(self) -> None:
        """Redis may fail over behind a single address too. Once it has shown a replica, writes wait for that."""
        with suppress(LedgerUnavailable):  # Some managed servers refuse these commands.
            if b"state=online" in await self._link.call("", ("INFO", "replication"), "small", 0):
                await self._try_wait()
                self._scripts.replicates = True
        self._look_for_replicas_at = time.monotonic() + _LOOK_SECONDS

    async def _try_wait(self) -> None:
        await self._link.call("", ("WAIT", 0, 1), "small", 0)

    async def _on_each_master(self, call: Callable[[str], Awaitable[Any]]) -> list[Any]:
        calls = [call(self._scripts.key(tag)) for tag in await self._link.hash_tags()]
        replies = await asyncio.gather(*calls, return_exceptions=True)
        errors = [reply for reply in replies if isinstance(reply, BaseException)]
        if not errors:
            return replies
        if isinstance(errors[0], LedgerRefused):
            raise errors[0]
        where = f" ({len(errors)} of {len(replies)} shards)" if len(replies) > 1 else ""
        raise LedgerUnavailable(f"{errors[0]}{where}", partial=len(errors) < len(replies))
