"""Usage in Redis. Its keys share a hash tag, so that a batch is added whole or not at all."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict

from aw_ledger.scripts import Scripts
from aw_ledger.usage import USAGE_DAYS, Account, Amounts

_DAY_BYTES = 2**18


class RedisUsage:
    def __init__(self, scripts: Scripts, key: str) -> None:
        self._scripts, self._key = scripts, key

    async def add(self, writer: str, number: int, batch: Mapping[Account, Amounts]) -> None:
        rows = [
            (
                str(account.day),
                account.tenant,
                json.dumps(account[1:]),
                {name: repr(amount) for name, amount in asdict(amounts).items() if amount},
            )
            for account, amounts in batch.items()
        ]
        await self._scripts.run("usage", [self._key], writer, number, USAGE_DAYS * 86_400, json.dumps(rows))

    async def cost(self, tenant: str, day: int) -> float:
        return float(await self._scripts.command("HGET", f"{self._key}:{day}:cost", tenant) or 0)

    async def read(self, day: int) -> dict[Account, Amounts]:
        flat = await self._scripts.command("HGETALL", f"{self._key}:{day}", reply_bytes=_DAY_BYTES)
        found: defaultdict[Account, Amounts] = defaultdict(Amounts)
        for field, stored in zip(flat[::2], flat[1::2], strict=True):
            name, _, account = field.decode().partition(" ")
            amount = float(stored) if name == "cost_usd" else round(float(stored))
            setattr(found[Account(day, *json.loads(account))], name, amount)
        return dict(found)
