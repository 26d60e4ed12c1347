"""Builds a form from a call's arguments and its tool's schema, and reads the submitted form as an edit."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Any, Literal

from aw_digits import loads
from aw_runtime.core.arguments import all_types, forms
from aw_runtime.core.events import CheckedCall
from aw_runtime.core.values import parse_json
from aw_serve.console.pages.render import words
from aw_serve.console.problems import Problem
from aw_serve.queries.text import json_text, safe
from aw_serve.queries.typed import read_typed

Kind = Literal["text", "number", "date", "choice", "json", "drop"]
"""A `drop` is a checkbox that takes an item out of its list, or makes an optional object null."""
Path = tuple[str | int, ...]
_DEEPEST, _MOST_ITEMS = 4, 20
_ABSENT = object()


class FieldProblem(Problem):
    def __init__(self, field_name: str, message: str) -> None:
        super().__init__(422, message)
        self.field_name = field_name


@dataclass(slots=True)
class Field:
    name: str
    """The control's name in the HTML form."""
    path: Path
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
    default: Any = None
    whole: Any = None
    """The argument that the field is a part of. An edit has to give a list whole."""

    @property
    def argument(self) -> str:
        return ".".join(map(str, self.path))


def fields_of(checked: CheckedCall, prefix: str) -> list[Field]:
    """Return a field for each value in the call, at any depth, and for each other one that the schema has."""
    root, args = checked.schema or {}, checked.shown_args
    fields = [*_fields_in(args, root, root, (), "")]
    for number, each in enumerate(fields):
        each.name, each.whole = f"{prefix}.{number}", args.get(str(each.path[0]))
    return fields


def _fields_in(
    values: dict[str, Any], schema: dict[str, Any], root: dict[str, Any], path: Path, lead: str
) -> Iterator[Field]:
    properties = _mapping(schema.get("properties"))
    for name in dict.fromkeys([*values, *properties]):
        value, (own, nullable) = values.get(name, _ABSENT), _resolve(properties.get(name), root)
        here, label = (*path, name), lead + str(own.get("title") or words(name))
        item = _resolve(own.get("items"), root)[0]
        opens = len(here) < _DEEPEST
        if opens and own.get("properties") and (isinstance(value, dict) or value is None or value is _ABSENT):
            yield from _fields_in(_mapping(value), own, root, here, f"{label} \u203a ")
            if nullable and isinstance(value, dict):
                yield Field("", here, f"Leave out {label}", "", "drop", "", True)
        elif opens and item.get("properties") and _is_list_of_objects(value):
            for number, each in enumerate(value):
                yield from _fields_in(each, item, root, (*here, number), f"{label} {number + 1} \u203a ")
                yield Field("", (*here, number), f"Remove {label} {number + 1}", "", "drop", "", False)
        else:
            yield _field(here, label, value, own, nullable, all_types(forms(properties.get(name), root)))


def _is_list_of_objects(value: Any) -> bool:
    return (
        isinstance(value, list)
        and 0 < len(value) <= _MOST_ITEMS
        and all(isinstance(each, dict) for each in value)
    )


def read_edit(fields: list[Field], form: Mapping[str, str]) -> dict[str, Any]:
    """Return only what was changed, so that a browser can't alter the rest by accident."""
    edit: dict[str, Any] = {}
    texts = ((each, _typed(each, form.get(each.name, each.text))) for each in fields)
    changed = [(each, text) for each, text in texts if text != each.text]
    # Items go last, and from the end of their list, so that the others keep their places until then.
    drops = [each for each, _ in reversed(changed) if each.kind == "drop"]
    for each, text in (pair for pair in changed if pair[0].kind != "drop"):
        try:
            _holder_in(edit, each)[each.path[-1]] = _read(each, text)
        except Problem as problem:
            raise FieldProblem(each.name, problem.message) from None
    for each in drops:
        if not any(other is not each and each.path[: len(other.path)] == other.path for other in drops):
            holder = _holder_in(edit, each)
            if each.nullable:
                holder[each.path[-1]] = None
            else:
                del holder[each.path[-1]]
    return edit


def _holder_in(edit: dict[str, Any], changed: Field) -> Any:
    """The object or list in the edit that holds the field's value. It is added if the edit lacks it."""
    holder: Any = edit
    original: Any = {changed.path[0]: changed.whole}
    for key in changed.path[:-1]:
        original = original[key] if isinstance(key, int) else _mapping(original).get(key)
        if isinstance(key, str) and holder.get(key) is None:
            holder[key] = deepcopy(original) if isinstance(original, list) else {}
        holder = holder[key]
    return holder


def _typed(given: Field, text: str) -> str:
    """Normalise submitted text. Line breaks added at either end are dropped, since the user can't see them."""
    text = text.replace("\r\n", "\n")
    return text.strip("\n") if given.text == given.text.strip("\n") else text


def read_number(label: str, text: str, *, as_written: bool = False) -> int | float:
    """Parse a typed number. Unless `as_written` is set, 80.00 becomes the integer 80."""
    text = re.sub(r"^(-?)\.(?=\d)", r"\g<1>0.", text.strip().removeprefix("+")).removesuffix(".")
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
        return schema, len(rest) > 1 and len(rest) < len(options)
    inner, nullable = _resolve(rest[0], root, depth + 1)
    return inner | {"title": None} | schema, nullable or len(options) > 1


def _field(
    path: Path, label: str, value: Any, schema: dict[str, Any], nullable: bool, types: set[str | None]
) -> Field:
    made = Field("", path, label, str(schema.get("description") or ""), "json", "", nullable, types=types)
    made.default = schema.get("default")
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
    elif schema.get("format") == "date" and (blank or _is_date(value)):
        made.kind, made.text = "date", "" if blank else value
    elif kind == "string" and (blank or (isinstance(value, str) and _is_plain(value))):
        made.kind, made.text = "text", "" if blank else value
    elif not blank:
        made.text = _json(value, 2)
    return made


def _is_date(value: Any) -> bool:
    """Whether a browser's date field would keep the value. It empties itself of any other."""
    try:
        return bool(date.fromisoformat(value).isoformat() == value)
    except (ValueError, TypeError):
        return False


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
    if not text and given.default is not None and given.kind != "text":
        return given.default
    if given.kind in ("text", "date"):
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
    except ValueError:
        raise Problem(422, f"{given.label} can't be read. Check its quotes, commas and brackets.") from None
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
