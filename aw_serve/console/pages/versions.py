"""The page that compares an agent's versions, as during a rollout."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from aw_ledger.usage import USAGE_DAYS
from aw_serve.console.agents import read_directory
from aw_serve.console.auth import Viewer
from aw_serve.console.backend import Connections
from aw_serve.console.pages.render import render
from aw_serve.console.query import check_query
from aw_serve.evals.figures import Rate
from aw_serve.queries.usage import date_of, last_days
from aw_serve.queries.versions import cost_in, read_versions
from aw_serve.record.values import VersionSums

router = APIRouter(dependencies=[Depends(check_query)])


@router.get("/versions")
async def versions(
    request: Request, user: Viewer, backend: Connections, days: Annotated[int, Query(ge=1, le=USAGE_DAYS)] = 7
) -> Response:
    """An agent and the agent that it rolls out to share a table."""
    has_record, directory = bool(backend.stores.record), await read_directory(backend.settings)
    listings = (listing for tenant in user.tenants or [""] for _, listing in directory.agents_of(tenant))
    rollouts = {each.agent_id: each.file.rollout for each in listings if each.file and each.file.rollout}
    firsts, tables = {rollout.to: name for name, rollout in rollouts.items()}, dict[str, list[VersionSums]]()
    for sums in await read_versions(backend.stores, days, user.tenants) if has_record else ():
        tables.setdefault(firsts.get(sums.agent, sums.agent), []).append(sums)
    ordered = sorted(tables.items(), key=lambda pair: (pair[0] not in rollouts, len(pair[1]) == 1, pair[0]))
    helpers = {"rate": Rate, "cost_in": cost_in, "since": date_of(min(last_days(days)))}
    return render(
        request,
        "versions.html",
        tables=ordered,
        rollouts=rollouts,
        days=days,
        has_record=has_record,
        **helpers,
    )
