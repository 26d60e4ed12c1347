"""Rewrites the parts of the manual that come from the code.

In a page, `<!-- generated: NAME ARGUMENT... -->` begins a part that the function NAME writes.
`<!-- end -->` ends it.
"""

import inspect
import pkgutil
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import click
from fastapi.dependencies.models import Dependant

from aw_bridge.protocol.codes import ERROR_CODES
from aw_runtime.core.events import ParkReason
from aw_runtime.core.result import CODE_AND_TERMINATION
from aw_serve.cli import command
from aw_serve.cli.schemas import descriptions
from aw_serve.console.api.runs import open_router
from aw_serve.console.app import API
from aw_serve.console.users import Role, User
from aw_serve.settings import Settings, variable_of

DOCS = Path(__file__).parent.parent / "docs"
_PART = re.compile(r"(<!-- generated: (.*?) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (
        " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) for row in (header, *rows)
    )
    first, *others = (f"| {line} |" for line in lines)
    return "\n".join([first, "|---" * len(header) + "|", *others])


def _code(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def keys(name: str) -> str:
    """The keys of a part of an agent file or a case file. `name` is its model's, as `module:Class`."""
    model, rows = pkgutil.resolve_name(name), []
    described, schema = descriptions(model), model.model_json_schema()
    for key, form in schema.get("$defs", {}).get(model.__name__, schema)["properties"].items():
        choices = [each for part in (form, *form.get("anyOf", ())) for each in part.get("enum", ())]
        default, meaning = form.get("default"), described[key]
        has_default = default not in (None, "", [], {}) and "Default:" not in meaning
        shown = (
            "Required"
            if model.model_fields[key].is_required()
            else _code([str(default).lower()] * has_default)
        )
        is_named = all(f"`{choice}`" in meaning for choice in choices)
        rows.append((f"`{key}`", shown, meaning if is_named else f"{meaning} It may be {_code(choices)}."))
    return _table(("Key", "Default", "Meaning"), rows)


def settings(first: str, last: str) -> str:
    """The settings from `first` to `last`, in the order of the class."""

    def shown(default: Any) -> list[str]:
        if isinstance(default, bool):
            return ["on" if default else "off"]
        return [",".join(default) if isinstance(default, tuple) else default] * bool(default)

    fields, described = Settings.model_fields, descriptions(Settings)
    names = [*fields]
    rows = (
        (f"`{variable_of(name)}`", f"`{name}`", _code(shown(fields[name].default)), described.get(name, ""))
        for name in names[names.index(first) : names.index(last) + 1]
    )
    return _table(("Variable", "In Python", "Default", "Meaning"), rows)


def _commands_under(context: click.Context) -> Iterator[click.Context]:
    group = context.command
    if not isinstance(group, click.Group) or group.invoke_without_command:
        yield context
    for name in group.list_commands(context) if isinstance(group, click.Group) else ():
        yield from _commands_under(click.Context(group.get_command(context, name), context, name))


def commands() -> str:
    parts = []
    for context in _commands_under(click.Context(command, info_name="aw-serve")):
        own = context.command
        usage = [word for each in own.params for word in each.get_usage_pieces(context)]
        options = [each.get_help_record(context) for each in own.params if isinstance(each, click.Option)]
        parts += f"## {context.command_path}", inspect.cleandoc(own.help)
        parts += [f"```text\n{context.command_path} {' '.join(usage)}\n```"] * bool(usage)
        rows = [(f"`{names.replace('|', '/')}`", meaning) for names, meaning in options]
        parts += [_table(("Option", "Meaning"), rows)] * bool(rows)
    return "\n\n".join(parts)


def _all_of(dependant: Dependant) -> Iterator[Dependant]:
    yield dependant
    for each in dependant.dependencies:
        yield from _all_of(each)


def routes() -> str:
    rows = []
    for route in (route for router in (*API, open_router) for route in router.routes):
        parts = [*_all_of(route.dependant)]
        closures = (
            inspect.getclosurevars(part.call).nonlocals for part in parts if inspect.isfunction(part.call)
        )
        rights = [names["right"] for names in closures if "right" in names]
        roles = [role for role in get_args(Role) if all(map(User("", role, "").may, rights))]
        query = dict.fromkeys(each.alias for part in parts for each in part.query_params)
        only = f"For the roles {_code(roles)}." if len(roles) < len(get_args(Role)) else ""
        query = [name for name in query if name not in ("tenant", "env")]
        rows.append(
            (f"`{min(route.methods)} {route.path_format}`", _code(query), f"{route.description} {only}")
        )
    return _table(("Route", "Query", "What it does"), rows)


def errors() -> str:
    ends = dict(CODE_AND_TERMINATION.values()) | dict.fromkeys(get_args(ParkReason), "parked")
    rows = (
        (f"`{code}`", f"`{ends[code]}`" if code in ends else "", meaning)
        for code, meaning in ERROR_CODES.items()
    )
    return _table(("`code`", "`terminated_by`", "Meaning"), rows)


def rewritten(page: str) -> str:
    def write(found: re.Match[str]) -> str:
        name, *arguments = found[2].split()
        writer = {each.__name__: each for each in (keys, settings, commands, routes, errors)}[name]
        return f"{found[1]}\n{writer(*arguments)}\n\n"

    return _PART.sub(write, page)


if __name__ == "__main__":
    for path in DOCS.rglob("*.md"):
        path.write_text(rewritten(path.read_text()))
