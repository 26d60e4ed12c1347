"""The overview page: health, backlog, usage and dead letters."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Path, Query, Request, Response

from aw_bridge.connection.errors import Unavailable
from aw_bridge.jetstream.dead_letters import DeadLetter
from aw_ledger.errors import LedgerUnavailable
from aw_ledger.usage import USAGE_DAYS
from aw_serve.console import actions
from aw_serve.console.auth import Operator, Viewer, visit_of
from aw_serve.console.backend import Backend, Connections
from aw_serve.console.pages.render import money, render
from aw_serve.console.users import User
from aw_serve.queries.costs import Cost, total
from aw_serve.queries.letters import list_letters
from aw_serve.queries.usage import UsageSum, add_up, date_of, last_days, read_usage

router = APIRouter()
_LETTERS = 20


class Bar(NamedTuple):
    height: float
    words: str


@dataclass(slots=True)
class Chart:
    title: str
    total: str
    days: dict[str, Bar]

    @property
    def highest(self) -> Bar:
        """The tallest bar. If none has any height, "unknown" wins over "$0.00"."""
        return max(self.days.values())


def _count_chart(title: str, days: dict[str, int]) -> Chart:
    return Chart(title, f"{sum(days.values()):,}", {date: Bar(n, f"{n:,}") for date, n in days.items()})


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
    usage, status, letters = await asyncio.gather(
        _usage(backend, user, days),
        backend.status_for(user) if wanted else asyncio.sleep(0),
        _letters(backend, user) if wanted else asyncio.sleep(0),
    )
    return render(request, "overview.html", days=days, usage=usage, status=status, letters=letters)


@router.post("/dead-letters/{number}/retry")
async def retry(
    request: Request, user: Operator, backend: Connections, number: Annotated[int, Path(ge=1, lt=2**53)]
) -> Response:
    outcome = await actions.retry(backend, user, number, force="force" in (visit_of(request).form or {}))
    return render(request, "retried.html", number=number, outcome=outcome)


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


async def _letters(backend: Backend, user: User) -> list[DeadLetter] | None:
    """Return the latest dead letters, or None while NATS is down."""
    try:
        return (
            await list_letters(await backend.letters(), _LETTERS, user.tenants)
            if backend.settings.jetstream
            else []
        )
    except Unavailable:
        return None
