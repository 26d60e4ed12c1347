"""`aw-serve usage`."""

from typing import get_args

import click

from aw_ledger.usage import USAGE_DAYS
from aw_serve.cli import access
from aw_serve.cli.terminal import json_option, print_json, print_table, run
from aw_serve.queries.usage import By, UsageSum, sum_usage
from aw_serve.settings import Settings


@click.command()
@click.option("--by", type=click.Choice(get_args(By)), default="tenant", show_default=True)
@click.option(
    "--days", type=click.IntRange(1, USAGE_DAYS), default=30, show_default=True, help="In UTC. 1 is today."
)
@click.option("--tenant", help="Count only this one.")
@json_option
def usage(by: By, days: int, tenant: str | None, as_json: bool) -> None:
    """Show turns, tokens and cost, most expensive first."""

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
        click.echo("No usage today." if days == 1 else f"No usage in the last {days} days.")


def _row(used: UsageSum) -> list[str]:
    counts = map("{:,}".format, (used.turns, used.tokens_in, used.tokens_out))
    return [used.name or "(none)", *filter(None, [used.tenant]), *counts, used.cost.words("{:,.4f}")]
