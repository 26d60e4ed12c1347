"""`aw-serve usage`."""

import asyncio
from collections import defaultdict
from dataclasses import asdict

import click

from aw_ledger.usage import USAGE_DAYS, Amounts
from aw_serve.cli import access
from aw_serve.cli.terminal import json_option, print_json, print_table, run
from aw_serve.sessions.usage import today
from aw_serve.settings import Settings

_DAYS_AT_ONCE = 20


@click.command()
@click.option("--by", type=click.Choice(["tenant", "agent", "model"]), default="tenant", show_default=True)
@click.option(
    "--days", type=click.IntRange(1, USAGE_DAYS), default=30, show_default=True, help="In UTC. 1 is today."
)
@click.option("--tenant", help="Count only this one.")
@json_option
def usage(by: str, days: int, tenant: str | None, as_json: bool) -> None:
    """Show turns, tokens and cost, dearest first."""
    settings, sums = Settings(), defaultdict[str, Amounts](Amounts)

    async def add_up() -> None:
        wanted = range(today() - days + 1, today() + 1)
        async with access.redis(settings) as store:
            for first in range(0, days, _DAYS_AT_ONCE):
                for day in await asyncio.gather(
                    *map(store.ledger.usage.read, wanted[first:][:_DAYS_AT_ONCE])
                ):
                    for account, amounts in day.items():
                        if tenant in (None, account.tenant):
                            sums[getattr(account, by)].add(amounts)

    run(add_up())
    ranked = sorted(sums.items(), key=lambda item: (-item[1].cost_usd, -item[1].tokens_in, item[0]))
    if as_json:
        print_json([{by: name, **asdict(used), "cost_usd": round(used.cost_usd, 9)} for name, used in ranked])
    elif ranked:
        rows = [
            (name, f"{used.turns:,}", f"{used.tokens_in:,}", f"{used.tokens_out:,}", f"{used.cost_usd:,.4f}")
            for name, used in ranked
        ]
        print_table((by.upper(), "TURNS", "TOKENS IN", "TOKENS OUT", "COST (USD)"), rows)
    else:
        click.echo("No usage today." if days == 1 else f"No usage in the last {days} days.")
