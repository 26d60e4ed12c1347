"""What each tenant has used, by day."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple

from aw_ledger.limits import DAY
from aw_ledger.scripts import Scripts

USAGE_DAYS = 400
_DAY_BYTES = 2**18


class Account(NamedTuple):
    day: int
    """Since the epoch, in UTC."""
    tenant: str
    agent: str
    model: str


@dataclass(slots=True)
class Amounts:
    turns: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    cost_usd: float = 0
    """The cost of the model calls whose price is known."""
    priced_calls: int = 0
    unpriced_calls: int = 0

    def add(self, other: "Amounts") -> None:
        self.turns += other.turns
        self.tokens_in += other.tokens_in
        self.tokens_out += other.tokens_out
        self.cost_usd += other.cost_usd
        self.priced_calls += other.priced_calls
        self.unpriced_calls += other.unpriced_calls


class UsageBook:
    """No command can read a ledger that isn't `durable`, so it keeps only the two days that daily limits need."""

    def __init__(self, scripts: Scripts, durable: bool) -> None:
        self._scripts, self._key, self._days = scripts, scripts.key("usage"), USAGE_DAYS if durable else 2

    async def add(self, writer: str, number: int, batch: Mapping[Account, Amounts]) -> None:
        """A writer numbers its batches upwards, and a batch that has been added before is ignored."""
        rows = [
            {
                "day": str(account.day),
                "tenant": account.tenant,
                "account": json.dumps(account[1:]),
                "amounts": {name: repr(amount) for name, amount in asdict(amounts).items() if amount},
            }
            for account, amounts in batch.items()
        ]
        await self._scripts.run(
            "usage", {"usage": self._key}, writer=writer, number=number, days=self._days, rows=rows
        )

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

    async def add_tokens(self, counter: str, tokens: int) -> None:
        """Add to a count that a daily cap goes by. Unlike the ledger's other calls, this isn't safe to repeat."""
        await self._scripts.run(
            "add_tokens", {"counter": self._tokens_key(counter)}, tokens=tokens, life_ms=2 * DAY * 1000
        )

    async def tokens(self, counter: str) -> int:
        stored = await self._scripts.command("GET", self._tokens_key(counter))
        return int(stored) if stored and stored.isdigit() else 0

    def _tokens_key(self, counter: str) -> str:
        return f"{self._scripts.prefix}:tokens:{counter}"
