"""The timers in Redis."""

import json

from aw_ledger.scripts import Scripts
from aw_ledger.timers import Changes


class RedisTimers:
    def __init__(self, scripts: Scripts, key: str) -> None:
        self._scripts, self._key = scripts, key

    async def exchange(self, changes: Changes) -> list[list[str]]:
        sent = json.dumps({name: found for name in Changes.__slots__ if (found := getattr(changes, name))})
        traffic = self._scripts.traffic(0, replicate=bool(changes.arm) and not changes.wanted)
        given = await self._scripts.run("timers", [self._key], sent, traffic=traffic)
        return [[name.decode() for name in names] for names in given]
