"""The options by which `runs list` and `eval replay` choose runs."""

import re
import time
from collections.abc import Callable
from datetime import datetime
from functools import reduce, wraps
from typing import Any

import click

from aw_serve.queries.text import seconds_at
from aw_serve.record.values import OUTCOMES, Search

_UNITS = {"m": 60, "h": 3600, "d": 86_400}


def _moment(text: str) -> float:
    if ago := re.fullmatch(r"([0-9]{1,6})([mhd])", text):
        return time.time() - int(ago[1]) * _UNITS[ago[2]]
    try:
        return seconds_at(datetime.fromisoformat(text))
    except ValueError:
        raise click.BadParameter(
            "give a day such as 2027-01-31, a time such as 2027-01-31T09:00+01:00, or 7d"
        ) from None


_OPTIONS = (
    click.option("--parked", is_flag=True, help="Only runs that are waiting."),
    click.option("--tenant", help="Only this tenant's runs."),
    click.option("--agent", default="", help="Only runs in which this agent took part."),
    click.option("--session", default="", help="Only this session's runs."),
    click.option("--user-id", default="", help="An input.user_id. This and the next five need a database."),
    click.option("--version", default="", help="As in a response's output.version."),
    click.option(
        "--since",
        type=_moment,
        metavar="TIME",
        help="As in 2027-01-31, 2027-01-31T09:00+01:00, or 7d, 12h or 30m ago. UTC by default.",
    ),
    click.option("--until", type=_moment, metavar="TIME", help="Written as for --since."),
    click.option(
        "--outcome",
        type=click.Choice(OUTCOMES),
        metavar="OUTCOME",
        help="ok, failed, tool_failed, waited or an error's code.",
    ),
    click.option("-q", "--q", "words", default="", help="Words in messages, replies and tools' arguments."),
)


def search_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets `search` and `parked`."""

    @wraps(command)
    def searching(tenant: str | None, session: str, outcome: str | None, **given: Any) -> None:
        same = {name: given.pop(name) for name in ("agent", "user_id", "version", "since", "until", "words")}
        command(
            search=Search(
                tenants=[tenant] if tenant else (), session_id=session, outcome=outcome or "", **same
            ),
            **given,
        )

    return reduce(lambda made, option: option(made), reversed(_OPTIONS), searching)
