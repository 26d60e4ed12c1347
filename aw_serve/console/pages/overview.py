"""The overview page: health, backlog, usage and dead letters."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Query, Request, Response

from aw_bridge.connection.errors import Unavailable
from aw_bridge.jetstream.dead_letters import DeadLetter
from aw_ledger.errors import LedgerUnavailable
from aw_ledger.limits import DAY
from aw_ledger.usage import USAGE_DAYS
from aw_serve.console.auth import Viewer
from aw_serve.console.backend import Backend, Connections
from aw_serve.console.pages.letters import request_in
from aw_serve.console.pages.render import money, render
from aw_serve.console.users import User
from aw_serve.queries.costs import Cost, total
from aw_serve.queries.kept import need_record
from aw_serve.queries.letters import list_letters
from aw_serve.queries.usage import UsageSum, add_up, date_of, last_days, read_usage
from aw_serve.record.values import NeedsDatabase, RecordUnavailable, Search

router = APIRouter()
_LETTERS = 3


class Bar(NamedTuple):
    height: float
    words: str


@dataclass(slots=True)
class Chart:
    title: str
    total: str
    days: dict[str, Bar]
    outcome: str = ""
    """The filter that lists its runs."""

    @property
    def highest(self) -> Bar:
        """The tallest bar. If none has any height, "unknown" wins over "$0.00"."""
        return max(self.days.values())


def _count_chart(title: str, days: dict[str, int], outcome: str = "") -> Chart:
    return Chart(
        title, f"{sum(days.values()):,}", {date: Bar(n, f"{n:,}") for date, n in days.items()}, outcome
    )


@router.get("/overview")
async def overview(
    request: Request,
    user: Viewer,
    backend: Connections,
    days: Annotated[int, Query(ge=1, le=USAGE_DAYS)] = 30,
    health: bool = False,
) -> Response:
    """Render the overview. Asking the replicas takes most of a second, so the page's script fetches health later."""
    wanted = user.may("operate") and (health or "aw-script" in request.headers)
    usage, troubles, status, letters = await asyncio.gather(
        _usage(backend, user, days),
        _troubles(backend, user, days),
        backend.status_for(user) if wanted else asyncio.sleep(0),
        _letters(backend, user) if wanted else asyncio.sleep(0),
    )
    found = {"usage": usage, "troubles": troubles, "status": status, "letters": letters}
    period = {"days": days, "since": date_of(min(last_days(days))), "today": date_of(max(last_days(days)))}
    return render(request, "overview.html", has_record=bool(backend.stores.record), **period, **found)


async def _usage(backend: Backend, user: User, days: int) -> dict[str, Any] | None:
    """Return the usage charts and tables, or None while Redis is down."""
    try:
        usage = await read_usage(backend.ledger, days, user.tenants)
    except LedgerUnavailable:
        return None
    dates = (str(date_of(day)) for day in last_days(days))
    by_day = {date: UsageSum(date, 0, 0, 0, Cost(0)) for date in dates} | {
        used.name: used for used in add_up(usage, "day")
    }
    return {
        "charts": [
            _count_chart("Turns", {date: used.turns for date, used in by_day.items()}),
            _count_chart("Tokens", {date: used.tokens_in + used.tokens_out for date, used in by_day.items()}),
            Chart(
                "Cost",
                money(total(used.cost for used in add_up(usage, "tenant"))),
                {date: Bar(used.cost.usd or 0, money(used.cost)) for date, used in by_day.items()},
            ),
        ],
        "tables": {by: add_up(usage, by) for by in ("tenant", "agent", "model")},
    }


async def _troubles(backend: Backend, user: User, days: int) -> dict[str, Any] | None:
    """The failures and the waits, from the record. None if that is away."""
    numbers = last_days(days)
    try:
        found = await need_record(backend.stores, "").troubles(
            Search(tenants=user.tenants, since=min(numbers) * DAY)
        )
    except (RecordUnavailable, NeedsDatabase):
        return None
    failures, waits, causes = Counter[int](), Counter[int](), Counter[str]()
    for each in found:
        if each.outcome == "waited":
            waits[each.day] += each.runs
            continue
        causes[each.outcome] += each.runs
        failures[each.day] += (
            0 if each.outcome == "tool_failed" else each.runs
        )  # Such a run may have completed.
    seconds = sum(each.seconds for each in found if each.outcome == "waited")
    charts = [
        _count_chart(title, {str(date_of(day)): counts[day] for day in numbers}, outcome)
        for title, counts, outcome in (("Failures", failures, "failed"), ("Waits", waits, "waited"))
    ]
    return {
        "charts": charts,
        "causes": causes.most_common(),
        "today": failures[max(numbers)],
        "mean_wait": seconds / (waits.total() or 1),
    }


async def _letters(backend: Backend, user: User) -> list[tuple[DeadLetter, dict[str, Any]]] | None:
    """Return the latest dead letters, or None while NATS is down."""
    try:
        found = (
            await list_letters(await backend.letters(), _LETTERS, user.tenants)
            if backend.settings.jetstream
            else []
        )
    except Unavailable:
        return None
    return [(dead, request_in(dead)) for dead in found]
