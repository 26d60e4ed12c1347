"""What a person gives when they decide on a parked run."""

import getpass
from typing import Any

import click

from aw_runtime.core.events import CheckedCall
from aw_runtime.core.values import parse_json


def login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "an operator"


by_option = click.option("--by", default=login, metavar="NAME", help="Who decides. Default: your login name.")


def read_value(text: str, was: Any) -> Any:
    """An argument that was text stays text, so that an order number of digits needs no quotes."""
    if isinstance(was, str):
        return text
    try:
        return parse_json(text)
    except ValueError:
        return text


def read_edits(given: tuple[str, ...], calls: dict[str, CheckedCall]) -> dict[str, dict[str, Any]]:
    """`calls` are those that are approved."""
    edits: dict[str, dict[str, Any]] = {}
    for edit in given:
        name, equals, text = edit.partition("=")
        call_id, dot, argument = name.partition(".")
        if not (dot and call_id in calls):
            call_id, argument = next(iter(calls)) if len(calls) == 1 else "", name
        if not (equals and call_id) or (dot and argument == name):
            raise click.UsageError(
                f"--edit takes ARGUMENT=VALUE, or CALL_ID.ARGUMENT=VALUE for one of: {', '.join(calls)}"
            )
        checked = calls[call_id]
        kind = (checked.schema or {}).get("properties", {}).get(argument, {}).get("type")
        edits.setdefault(call_id, {})[argument] = (
            text if kind == "string" else read_value(text, (checked.args or checked.call.args).get(argument))
        )
    return edits
