"""Builds a form from a call's arguments and its tool's schema, and reads the submitted form as an edit."""

import json
import math
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from aw_digits import loads
from aw_runtime.core.arguments import all_types, forms_at
from aw_runtime.core.events import CheckedCall
from aw_runtime.core.values import parse_json
from aw_serve.console.pages.render import words
from aw_serve.console.problems import Problem
from aw_serve.queries.text import json_text, safe
from aw_serve.queries.typed import read_typed

Kind = Literal["text", "number", "choice", "json"]
_ABSENT = object()


@dataclass(slots=True)
class Field:
    name: str
    """The control's name in the HTML form."""
    argument: str
    label: str
    hint: str
    kind: Kind
    text: str
    """The control's initial text. It is empty for an argument that the model left out."""
    nullable: bool
    choices: dict[str, Any] = field(default_factory=dict)
    """A choice's values, by their displayed text."""
    unset: str = ""
    """A placeholder that shows the tool's default, for an argument that the model left out."""
    types: set[str | None] = field(default_factory=set)
    """The types that the schema allows, with None for any."""


def fields_of(checked: CheckedCall, prefix: str) -> list[Field]:
    """Return a field for each argument of the call, and then for each other argument in the schema."""
    root, args = checked.schema or {}, checked.shown_args
    properties = _mapping(root.get("properties"))
    fields = [
        _field(f"{prefix}.{number}", name, args.get(name, _ABSENT), *_resolve(properties.get(name), root))
        for number, name in enumerate(dict.fromkeys([*args, *properties]))
    ]
    for each in fields:
        each.types = all_types(forms_at([each.argument], root))
    return fields


def read_edit(fields: list[Field], form: Mapping[str, str]) -> dict[str, Any]:
    """Return only the changed arguments, so that a browser can't alter the others by accident."""
    texts = ((each, _typed(each, form.get(each.name, each.text))) for each in fields)
    return {each.argument: _read(each, text) for each, text in texts if text != each.text}


def _typed(given: Field, text: str) -> str:
    """Normalise submitted text. Line breaks added at either end are dropped, since the user can't see them."""
    text = text.replace("\r\n", "\n")
    return text.strip("\n") if given.text == given.text.strip("\n") else text


def read_number(label: str, text: str, *, as_written: bool = False) -> int | float:
    """Parse a typed number. Unless `as_written` is set, 80.00 becomes the integer 80."""
    try:
        number: int | float = loads(text)
        if _is_number(number) and math.isfinite(number):
            exact = Decimal(text)
            return number if as_written or exact != int(exact) else int(exact)
    except (ValueError, ArithmeticError, RecursionError):
        pass
    raise Problem(422, f"{label} must be a number such as 12 or 0.5, with no unit or comma.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _resolve(schema: Any, root: dict[str, Any], depth: int = 0) -> tuple[dict[str, Any], bool]:
    """Return the schema with its `$ref` resolved and `null` removed, and whether it allowed `null`."""
    schema = dict(_mapping(schema))
    if isinstance(types := schema.get("type"), list):
        rest = [name for name in types if name != "null"]
        return schema | {"type": rest[0] if len(rest) == 1 else None}, "null" in types
    options = schema.get("anyOf") or schema.get("oneOf") or []
    if isinstance(reference := schema.get("$ref"), str):
        options = [_mapping(root.get("$defs") or root.get("definitions")).get(reference.rpartition("/")[2])]
    rest = (
        [each for each in options if _mapping(each).get("type") != "null"]
        if isinstance(options, list)
        else []
    )
    if len(rest) != 1 or depth > 4:
        return schema, False
    inner, nullable = _resolve(rest[0], root, depth + 1)
    return inner | {"title": None} | schema, nullable or len(options) > 1


def _field(name: str, argument: str, value: Any, schema: dict[str, Any], nullable: bool) -> Field:
    label, hint = str(schema.get("title") or words(argument)), str(schema.get("description") or "")
    made = Field(name, argument, label, hint, "json", "", nullable)
    if value is _ABSENT and schema.get("default") is not None:
        made.unset = f"(Default: {_choice(schema['default'])})"
    blank = value is _ABSENT or (value is None and nullable)
    kind = schema.get("type") or (
        "number" if _is_number(value) else {str: "string", bool: "boolean"}.get(type(value))
    )
    options = schema.get("enum") or ([True, False] if kind == "boolean" else None)
    choices = {_choice(option): option for option in options} if isinstance(options, list) else {}
    if choices and len(choices) == len(options or ()) and (blank or _choice(value) in choices):
        made.kind, made.text = "choice", "" if blank else _choice(value)
        made.choices = ({"": None} if blank or nullable else {}) | choices
    elif kind in ("number", "integer") and (blank or _is_number(value)):
        made.kind, made.text = "number", "" if blank else str(value)
    elif kind == "string" and (blank or (isinstance(value, str) and _is_plain(value))):
        made.kind, made.text = "text", "" if blank else value
    elif not blank:
        made.text = _json(value, 2)
    return made


def _is_plain(text: str) -> bool:
    """Whether a browser shows all of the text, and submits it unchanged."""
    return safe(text, lines=True) == text and not any(map(_is_invisible, set(text)))


def _is_invisible(character: str) -> bool:
    """Whether the character is invisible. The two joiners don't count, since emoji and Persian need them."""
    return unicodedata.category(character) == "Cf" and character not in "\u200c\u200d"


def _json(value: Any, indent: int | None = None) -> str:
    text = json_text(value, indent)
    return text if _is_plain(text) else json_text(value, indent, ensure_ascii=True)


def _choice(option: Any) -> str:
    if isinstance(option, bool):
        return "Yes" if option else "No"
    return (
        option
        if isinstance(option, str) and option and _is_plain(option) and option == safe(option)
        else _json(option)
    )


def _read(given: Field, text: str) -> Any:
    if given.nullable and not text:
        return None
    if given.kind == "text":
        return text
    takes_text = "string" in given.types or (None in given.types and given.text in ("", "null"))
    if takes_text and given.kind != "choice" and not text.lstrip().startswith(("{", "[", '"')):
        return read_typed(text, given.types)
    if given.kind == "number":
        return read_number(given.label, text, as_written="number" in given.types)
    try:
        value = given.choices[text] if given.kind == "choice" else parse_json(text)
    except KeyError:
        raise Problem(422, f"{given.label} must be one of its choices.") from None
    except ValueError as error:
        raise Problem(422, f"{given.label} must be JSON: {error}.") from None
    if given.kind == "json" and given.text and (lacks := next(_deleted(json.loads(given.text), value), None)):
        raise Problem(
            422, f"{given.label} lacks `{lacks}`. A key can't be removed: give it a value, or null."
        )
    return value


def _deleted(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Yield the keys that `new` lacks. An edit is merged into the call, so the tool would still get them."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from _deleted(value, new[key], f"{path}{key}.") if key in new else [path + key]
