"""Adds up what tenants have used."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict
from datetime import date, timedelta
from typing import Any, Literal

from aw_ledger.ledger import Ledger
from aw_ledger.usage import Account, Amounts
from aw_serve.sessions.usage import today

By = Literal["tenant", "agent", "model", "day"]
_DAYS_AT_ONCE = 20


def last_days(days: int) -> range:
    return range(today() - days + 1, today() + 1)


def date_of(day: int) -> date:
    return date(1970, 1, 1) + timedelta(day)


async def read_usage(ledger: Ledger, days: int, tenants: Collection[str]) -> dict[Account, Amounts]:
    """With no tenants, it is everyone's."""
    found: dict[Account, Amounts] = {}
    for first in range(0, days, _DAYS_AT_ONCE):
        for day in await asyncio.gather(*map(ledger.usage.read, last_days(days)[first:][:_DAYS_AT_ONCE])):
            found |= {
                account: used for account, used in day.items() if not tenants or account.tenant in tenants
            }
    return found


def add_up(usage: Mapping[Account, Amounts], by: By) -> list[dict[str, Any]]:
    """Dearest first, or by day in order."""
    sums = defaultdict[str, Amounts](Amounts)
    for account, amounts in usage.items():
        sums[str(date_of(account.day)) if by == "day" else getattr(account, by)].add(amounts)
    names = sorted(sums)
    if by != "day":
        names.sort(key=lambda name: (-sums[name].cost_usd, -sums[name].tokens_in))
    return [{by: name, **asdict(sums[name]), "cost_usd": round(sums[name].cost_usd, 9)} for name in names]
