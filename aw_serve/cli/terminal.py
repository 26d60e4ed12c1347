"""Shared options and printing. Text from a user or a model must go through `safe`."""

from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

import click
import uvloop

from aw_serve.queries.text import json_text, safe

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
tenant_option = click.option("--tenant", default="default", show_default=True)
env_option = click.option("--env", default="default", show_default=True)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=120,
    show_default=True,
    help="In seconds.",
)


def run(work: Coroutine[Any, Any, T]) -> T:
    return uvloop.run(work)


def compact(value: Any, width: int | None = None) -> str:
    text = safe(json_text(value))
    return text if width is None or len(text) <= width else text[: width - 1] + "…"


def limit_rows(rows: list[T], limit: int) -> list[T]:
    """Return the first `limit` rows, and tell the user if there were more."""
    if len(rows) > limit:
        click.echo(f"These are the newest {limit}. Raise --limit for more.", err=True)
    return rows[:limit]


def print_json(value: Any, *, indent: int | None = 2) -> None:
    click.echo(json_text(value, indent, ensure_ascii=True))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[safe(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
