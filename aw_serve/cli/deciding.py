"""What a person gives when they decide on a parked run."""

import getpass
import json
from typing import Any

import click


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "an operator"


by_option = click.option(
    "--by", default=_login, metavar="NAME", help="Who decides. Default: your login name."
)


def read_value(text: str, was: Any) -> Any:
    """An argument that was text stays text, so that an order number of digits needs no quotes."""
    if isinstance(was, str):
        return text
    try:
        return json.loads(text)
    except ValueError:
        return text


def read_edits(given: tuple[str, ...], calls: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """`calls` has the arguments of each that is approved."""
    edits: dict[str, dict[str, Any]] = {}
    for edit in given:
        name, equals, text = edit.partition("=")
        call_id, dot, argument = name.partition(".")
        if not (dot and call_id in calls):
            call_id, argument = next(iter(calls)) if len(calls) == 1 else "", name
        if not (equals and call_id):
            raise click.UsageError(
                f"--edit takes ARGUMENT=VALUE, or CALL_ID.ARGUMENT=VALUE for one of: {', '.join(calls)}"
            )
        edits.setdefault(call_id, {})[argument] = read_value(text, calls[call_id].get(argument))
    return edits
