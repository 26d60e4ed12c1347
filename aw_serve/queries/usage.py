"""Adds up what tenants have used."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import date, timedelta
from typing import Any, Literal, NamedTuple

from aw_ledger.ledger import Ledger
from aw_ledger.limits import DAY
from aw_ledger.usage import Account, Amounts
from aw_serve.queries.costs import Cost, total
from aw_serve.queries.kept import need_record
from aw_serve.record.values import Search
from aw_serve.sessions.stores import Stores
from aw_serve.sessions.usage import today

By = Literal["tenant", "agent", "model", "day", "user", "version"]
_DAYS_AT_ONCE = 20


class UsageSum(NamedTuple):
    name: str
    """The tenant, agent, model, day or user. Empty for the requests that named no user."""
    turns: int
    tokens_in: int
    tokens_out: int
    cost: Cost
    tenant: str = ""
    """A user's tenant."""

    def fields(self, by: By) -> dict[str, Any]:
        counts = {"turns": self.turns, "tokens_in": self.tokens_in, "tokens_out": self.tokens_out}
        names: dict[str, Any] = (
            {"user": self.name or None, "tenant": self.tenant} if by == "user" else {by: self.name}
        )
        return {**names, **counts, **self.cost.fields()}


def last_days(days: int) -> range:
    return range(today() - days + 1, today() + 1)


def date_of(day: int) -> date:
    return date(1970, 1, 1) + timedelta(day)


async def sum_usage(stores: Stores, by: By, days: int, tenants: Collection[str]) -> list[UsageSum]:
    if by != "user":
        return add_up(await read_usage(stores.ledger, days, tenants), by)
    search = Search(tenants=tenants, since=last_days(days)[0] * DAY)
    sums = [
        UsageSum(
            u.user_id or "", u.turns, u.tokens_in, u.tokens_out, Cost(u.cost_usd, u.lacks_a_cost), u.tenant
        )
        for u in await need_record(stores, "Usage by user").usage_by_user(search)
    ]
    return sorted(sums, key=_most_expensive)


def _most_expensive(used: UsageSum) -> tuple[float, int]:
    return -(used.cost.usd or 0), -used.tokens_in


async def read_usage(ledger: Ledger, days: int, tenants: Collection[str]) -> dict[Account, Amounts]:
    """Return the usage of the last `days` days, for `tenants`, or for everyone if that is empty."""
    found: dict[Account, Amounts] = {}
    for first in range(0, days, _DAYS_AT_ONCE):
        for day in await asyncio.gather(*map(ledger.usage.read, last_days(days)[first:][:_DAYS_AT_ONCE])):
            found |= {
                account: used for account, used in day.items() if not tenants or account.tenant in tenants
            }
    return found


def add_up(usage: Mapping[Account, Amounts], by: By) -> list[UsageSum]:
    """Group and sum the usage. Days are in date order, and other groups are most expensive first."""
    groups = defaultdict[str, list[Amounts]](list)
    for account, amounts in usage.items():
        groups[str(date_of(account.day)) if by == "day" else getattr(account, by)].append(amounts)
    sums = [
        UsageSum(
            name,
            sum(each.turns for each in group),
            sum(each.tokens_in for each in group),
            sum(each.tokens_out for each in group),
            total(map(_cost_of, group)),
        )
        for name, group in sorted(groups.items())
    ]
    return sums if by == "day" else sorted(sums, key=_most_expensive)


def _cost_of(amounts: Amounts) -> Cost:
    """Return the cost. Release 0.1.0 stored no call counts, so its tokens with no cost count as unpriced."""
    if amounts.priced_calls or amounts.cost_usd:
        return Cost(amounts.cost_usd, bool(amounts.unpriced_calls))
    return Cost(None, bool(amounts.tokens_in or amounts.tokens_out))
