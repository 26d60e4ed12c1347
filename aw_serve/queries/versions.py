"""Compares agents' versions, and reads what people have said of runs."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from aw_ledger.limits import DAY
from aw_ledger.records import time_of
from aw_serve.queries.costs import Cost
from aw_serve.queries.kept import need_record
from aw_serve.queries.text import when
from aw_serve.queries.usage import last_days
from aw_serve.record.values import RecordUnavailable, Search, VersionSums
from aw_serve.sessions.stores import Stores


async def read_versions(stores: Stores, days: int, tenants: Collection[str]) -> list[VersionSums]:
    """By agent, and each agent's latest first."""
    search = Search(tenants=tenants, since=last_days(days)[0] * DAY)
    found = await need_record(stores, "Usage by version").sums_by_version(search)
    return sorted(found, key=lambda sums: (sums.agent, -sums.last_at))


def cost_in(sums: VersionSums) -> Cost:
    return Cost(sums.cost_usd and round(sums.cost_usd, 9), bool(sums.unpriced))


def version_fields(sums: VersionSums) -> dict[str, Any]:
    counts = (
        "version",
        "agent",
        "turns",
        "failed",
        "tool_failed",
        "tokens_in",
        "tokens_out",
        "scores",
        "mean_score",
    )
    return {name: getattr(sums, name) for name in counts} | {
        "approvals": sums.asked,
        "overruled": sums.overruled,
        "transfers": sums.transferred,
        "mean_seconds": round(sums.seconds / sums.turns, 3),
        "first_at": when(sums.first_at),
        "last_at": when(sums.last_at),
        **cost_in(sums).fields(),
    }


async def read_feedback(stores: Stores, run_ids: Collection[str]) -> dict[str, list[dict[str, Any]]]:
    """By run, oldest first."""
    found: dict[str, list[dict[str, Any]]] = {}
    for each in await stores.record.feedback_on(run_ids) if stores.record and run_ids else ():
        shown = {
            "score": each.score,
            "comment": each.comment,
            "by": each.by,
            "at": when(time_of(each.position)),
        }
        found.setdefault(each.run_id, []).append(shown)
    return found


async def feedback_if_at_hand(stores: Stores, run_ids: Collection[str]) -> dict[str, list[dict[str, Any]]]:
    """For a page that has to be served while the database is slow or away."""
    with suppress(RecordUnavailable, TimeoutError):
        async with asyncio.timeout(1):
            return await read_feedback(stores, run_ids)
    return {}
