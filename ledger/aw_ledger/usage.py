"""What each tenant has used, by day."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

USAGE_DAYS = 400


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


class UsageBook(Protocol):
    async def add(self, writer: str, number: int, batch: Mapping[Account, Amounts]) -> None:
        """A writer numbers its batches upwards, and one that has been added before is ignored."""

    async def cost(self, tenant: str, day: int) -> float: ...

    async def read(self, day: int) -> dict[Account, Amounts]: ...
