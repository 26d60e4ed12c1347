"""Makes a schema valid in draft 2020-12, as Anthropic and OpenAI require. MCP servers give older or invalid ones."""

import re
from collections.abc import Callable
from itertools import count
from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

Schema = dict[str, Any]
DEFS = "#/$defs/"

_MAPS = ("properties", "patternProperties", "dependentSchemas")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SINGLES = ("items", "contains", "propertyNames", "not", "if", "then", "else")
_SCHEMAS_OR_BOOLEANS = ("additionalProperties", "unevaluatedProperties", "unevaluatedItems")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]
_KEYWORD_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_MAPS, (dict,)),
    **dict.fromkeys((*_LISTS, "enum", "required", "examples"), (list,)),
    **dict.fromkeys((*_SINGLES, *_SCHEMAS_OR_BOOLEANS), (dict, bool)),
    **dict.fromkeys(("title", "description", "format", "pattern", "$ref", "$comment"), (str,)),
    **dict.fromkeys(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), (int, float)
    ),
    **dict.fromkeys(_COUNTS, (int,)),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), (bool,)),
    **dict.fromkeys(
        ("$schema", "$id", "$anchor", "$defs", "definitions", "dependencies", "additionalItems"), ()
    ),
}
"""The types that each keyword's value may have. A keyword with none is never sent."""


def repaired(schema: Schema) -> Schema:
    """A copy with no invalid keywords, with `items` in every array, and with every `$ref` pointing into `$defs`."""
    names: dict[str, str] = {}
    targets: list[tuple[str, Any]] = []

    def repair(given: Any) -> Schema:
        node = map_subschemas(_without_invalid(given), repair)
        if (ref := node.pop("$ref", None)) and (target := _resolve(ref, schema)) is not None:
            if ref not in names:
                stem = re.sub(r"[^A-Za-z0-9_.-]", "_", ref.rpartition("/")[2])
                names[ref] = next(name for n in count() if (name := f"{stem}{n or ''}") not in names.values())
                targets.append((names[ref], target))
            node["$ref"] = DEFS + names[ref]
        return node

    root = repair(schema)
    definitions = {name: repair(target) for name, target in targets}  # The list grows as it is read.
    return root | {"$defs": definitions} if definitions else root


def map_subschemas(node: Schema, change: Callable[[Any], Schema]) -> Schema:
    """A copy of the node, with `change` applied to each of its direct subschemas."""
    copy = dict(node)
    for key, value in node.items():
        if key in _MAPS:
            copy[key] = {name: change(inner) for name, inner in value.items()}
        elif key in _LISTS:
            copy[key] = [*map(change, value)]
        elif key in _SINGLES or (key in _SCHEMAS_OR_BOOLEANS and isinstance(value, dict)):
            copy[key] = change(value)
    return copy


def nodes(schema: Schema) -> list[Schema]:
    """The schema and all its subschemas."""
    found = [schema, *schema.get("$defs", {}).values()]

    def note(inner: Schema) -> Schema:
        found.append(inner)
        return inner

    for node in found:  # The list grows as it is read.
        map_subschemas(node, note)
    return found


def types_in(node: Schema) -> list[Any]:
    kind = node.get("type", [])
    return kind if isinstance(kind, list) else [kind]


def joined(*parts: Schema) -> Schema:
    """Merge schemas into one with all their properties. Where they disagree, the later one wins."""
    whole = {key: value for part in parts for key, value in part.items()}
    if "properties" in whole:
        fields = whole["properties"] = {}
        for name, field in (each for part in parts for each in part.get("properties", {}).items()):
            fields[name] = joined(fields.get(name, {}), field)
    if "required" in whole:
        whole["required"] = [*dict.fromkeys(name for part in parts for name in part.get("required", ()))]
    return whole


def with_note(node: Schema, note: str) -> Schema:
    return node | {"description": f"{node.get('description', '')} {note}".lstrip()}


def _without_invalid(given: Any) -> Schema:
    if not isinstance(given, dict):
        return {"not": {}} if given is False else {}
    if isinstance(given.get("items"), list):  # A tuple, before draft 2020-12.
        given = given | {"prefixItems": given["items"]}
    node = {
        key: value for key, value in given.items() if key not in _KEYWORD_TYPES or _is_valid_value(key, value)
    }
    kinds = [kind for kind in dict.fromkeys(str(kind).lower() for kind in types_in(node)) if kind in _TYPES]
    if kinds:
        node["type"] = kinds if len(kinds) > 1 else kinds[0]
    else:
        node.pop("type", None)
    if "array" in kinds and not isinstance(node.get("items"), dict):
        node["items"] = {"anyOf": node["prefixItems"]} if "prefixItems" in node else {}
    if "required" in node:
        node["required"] = [*dict.fromkeys(map(str, node["required"]))]
    if not all(map(_compiles, node.get("patternProperties", ()))):
        del node["patternProperties"]
        node.pop("additionalProperties", None)
    if not _compiles(node.get("pattern", "")):
        pattern = node.pop("pattern")
        return with_note(node, f"It must match {pattern}")
    return node


def _is_valid_value(key: str, value: Any) -> bool:
    if isinstance(value, bool):
        return bool in _KEYWORD_TYPES[key]
    if isinstance(value, int | float) and (
        value < 0 if key in _COUNTS else key == "multipleOf" and value <= 0
    ):
        return False
    return isinstance(value, _KEYWORD_TYPES[key]) and (value != [] or key == "required")


def _compiles(pattern: str) -> bool:
    r"""Whether Python can compile the pattern. OpenAI uses Python, which lacks JavaScript's `\p{L}`."""
    try:
        re.compile(pattern)
    except re.error:
        return False
    return True


def _resolve(ref: str, root: Any) -> Any:
    """What a reference within the schema points to, or None."""
    try:
        return Registry().with_resource("", Resource.opaque(root)).resolver().lookup(ref).contents
    except (Unresolvable, TypeError, ValueError):  # The last two are for a pointer into a list or a scalar.
        return None
