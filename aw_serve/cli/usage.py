"""`aw-serve usage`."""

from collections.abc import Collection
from typing import get_args

import click

from aw_ledger.usage import USAGE_DAYS
from aw_serve.cli import access
from aw_serve.cli.terminal import json_option, print_json, print_table, run
from aw_serve.queries.usage import By, UsageSum, sum_usage
from aw_serve.queries.versions import cost_in, read_versions, version_fields
from aw_serve.record.values import VersionSums
from aw_serve.settings import Settings


@click.command()
@click.option("--by", type=click.Choice(get_args(By)), default="tenant", show_default=True)
@click.option(
    "--days", type=click.IntRange(1, USAGE_DAYS), default=30, show_default=True, help="In UTC. 1 is today."
)
@click.option("--tenant", help="Count only this one.")
@json_option
def usage(by: By, days: int, tenant: str | None, as_json: bool) -> None:
    """Show turns, tokens and cost, most expensive first. `--by version` also compares outcomes and scores."""
    if by == "version":
        return _by_version(days, [tenant] if tenant else (), as_json)

    async def read() -> list[UsageSum]:
        async with access.redis(Settings()) as store:
            return await sum_usage(store.stores, by, days, [tenant] if tenant else ())

    sums = run(read())
    if as_json:
        print_json([used.fields(by) for used in sums])
    elif sums:
        header = by.upper(), *["TENANT"] * (by == "user"), "TURNS", "TOKENS IN", "TOKENS OUT", "COST (USD)"
        print_table(header, [*map(_row, sums)])
    else:
        click.echo(_none(days))
    return None


def _none(days: int) -> str:
    return "No usage today." if days == 1 else f"No usage in the last {days} days."


def _by_version(days: int, tenants: Collection[str], as_json: bool) -> None:
    async def read() -> list[VersionSums]:
        async with access.redis(Settings()) as store:
            return await read_versions(store.stores, days, tenants)

    def row(sums: VersionSums) -> list[str]:
        shares = (
            f"{100 * count / sums.turns:.1f}%"
            for count in (sums.failed, sums.asked, sums.overruled, sums.transferred)
        )
        score = "" if sums.mean_score is None else f"{sums.mean_score:.2f} of {sums.scores:,}"
        return [
            sums.agent,
            sums.version,
            f"{sums.turns:,}",
            *shares,
            score,
            f"{sums.seconds / sums.turns:.2f}",
            cost_in(sums).words("{:,.4f}"),
        ]

    found = run(read())
    if as_json:
        print_json([*map(version_fields, found)])
    elif found:
        header = (
            "AGENT",
            "VERSION",
            "TURNS",
            "FAILED",
            "APPROVALS",
            "OVERRULED",
            "TRANSFERS",
            "SCORE",
            "SECONDS",
            "COST (USD)",
        )
        print_table(header, [*map(row, found)])
    else:
        click.echo(_none(days))


def _row(used: UsageSum) -> list[str]:
    counts = map("{:,}".format, (used.turns, used.tokens_in, used.tokens_out))
    return [used.name or "(none)", *filter(None, [used.tenant]), *counts, used.cost.words("{:,.4f}")]
