"""`aw-serve usage`."""

from typing import get_args

import click

from aw_ledger.usage import USAGE_DAYS
from aw_serve.cli import access
from aw_serve.cli.terminal import json_option, print_json, print_table, run
from aw_serve.queries.usage import By, UsageSum, add_up, read_usage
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
            return add_up(await read_usage(store.ledger, days, [tenant] if tenant else ()), by)

    sums = run(read())
    if as_json:
        print_json([used.fields(by) for used in sums])
    elif sums:
        rows = [(name, *map("{:,}".format, counts), cost.words("{:,.4f}")) for name, *counts, cost in sums]
        print_table((by.upper(), "TURNS", "TOKENS IN", "TOKENS OUT", "COST (USD)"), rows)
    else:
        click.echo("No usage today." if days == 1 else f"No usage in the last {days} days.")
