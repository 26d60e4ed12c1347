"""Options for deciding on a parked run."""

import getpass
from typing import Any

import click

from aw_runtime.core.arguments import all_types, forms_at, merged
from aw_runtime.core.events import CheckedCall
from aw_serve.queries.typed import read_typed


def login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "an operator"


by_option = click.option("--by", default=login, metavar="NAME", help="Who decides. Default: your login name.")


def read_edits(given: tuple[str, ...], calls: dict[str, CheckedCall]) -> dict[str, dict[str, Any]]:
    """Parse `--edit` options into {call_id: {argument: value}}. `calls` are the approved calls, by id."""
    edits: dict[str, dict[str, Any]] = {}
    for edit in given:
        name, equals, text = edit.partition("=")
        call_id, *path = name.split(".")
        if not (path and call_id in calls):
            call_id, path = next(iter(calls)) if len(calls) == 1 else "", [call_id, *path]
        if not (equals and call_id) or (
            path[1:] and not isinstance(calls[call_id].shown_args.get(path[0]), dict)
        ):
            raise click.UsageError(
                f"--edit takes ARGUMENT=VALUE, or CALL_ID.ARGUMENT=VALUE for one of: {', '.join(calls)}."
                " Name an object's field as ARGUMENT.FIELD"
            )
        checked = calls[call_id]
        was: Any = checked.shown_args
        for key in path:
            was = was.get(key) if isinstance(was, dict) else None
        change = read_typed(text, all_types(forms_at(path, checked.schema or {})), was)
        for key in reversed(path):
            change = {key: change}
        edits[call_id] = merged(edits.get(call_id), change)
    return edits
