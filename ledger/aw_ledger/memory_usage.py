"""Usage in one process's memory. No command can read it there, so only two days are kept, for the daily limit."""

from collections import defaultdict
from collections.abc import Mapping

from aw_ledger.usage import Account, Amounts


class MemoryUsage:
    def __init__(self) -> None:
        self._days: dict[int, defaultdict[Account, Amounts]] = {}
        self._costs: dict[int, defaultdict[str, float]] = {}
        self._last: dict[str, int] = {}

    async def add(self, writer: str, number: int, batch: Mapping[Account, Amounts]) -> None:
        if number <= self._last.get(writer, 0):
            return
        self._last[writer] = number
        for account, amounts in batch.items():
            self._days.setdefault(account.day, defaultdict(Amounts))[account].add(amounts)
            self._costs.setdefault(account.day, defaultdict(float))[account.tenant] += amounts.cost_usd
        for day in sorted(self._days)[:-2]:
            del self._days[day], self._costs[day]

    async def cost(self, tenant: str, day: int) -> float:
        return self._costs[day].get(tenant, 0) if day in self._costs else 0

    async def read(self, day: int) -> dict[Account, Amounts]:
        return dict(self._days.get(day, {}))
