"""Gives a schema the plain object at its root that providers require. These functions take repaired schemas."""

from contextlib import suppress

from aw_runtime.core.values import as_text, parse_json
from aw_runtime.providers.schemas.repair import DEFS, Schema, joined, with_note

_NOT_AT_THE_ROOT = ("$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const")


def as_parameters(schema: Schema) -> Schema:
    """A tool's schema as one object, with the properties of all the root's parts and alternatives."""
    return {"properties": {}} | _flatten(schema, schema.get("$defs", {})) | {"type": "object"}


def _flatten(node: Schema, definitions: Schema) -> Schema:
    name = node.get("$ref", "").removeprefix(DEFS)
    others = {key: value for key, value in definitions.items() if key != name}  # So that a cycle ends.
    parts = [_flatten(part, others) for part in (definitions.get(name), *node.get("allOf", ())) if part]
    whole = joined(*parts, {key: value for key, value in node.items() if key not in _NOT_AT_THE_ROOT})
    choices = [_flatten(choice, others) for choice in (*node.get("anyOf", ()), *node.get("oneOf", ()))]
    if not choices:
        return whole
    forms: dict[str, dict[str, Schema]] = {}
    for choice in choices:
        for field, form in choice.get("properties", {}).items():
            forms.setdefault(field, {})[as_text(form)] = form
    fields = {
        f: {"anyOf": [*each.values()]} if len(each) > 1 else each.popitem()[1] for f, each in forms.items()
    }
    needs = [choice.get("required", []) for choice in choices]
    always = [field for field in needs[0] if all(field in each for each in needs)]
    whole = joined({"properties": fields, "required": always}, whole)
    return with_note(whole, f"Give one of these sets of fields: {as_text(needs)}") if all(needs) else whole


def needs_wrapping(schema: Schema) -> bool:
    kind = schema.get("type", "object" if "properties" in schema else None)
    return kind != "object" or any(key in schema for key in _NOT_AT_THE_ROOT)


def as_output(schema: Schema) -> Schema:
    """An output schema as an object. Any root but a plain object is wrapped as `{"value": ...}`."""
    if not needs_wrapping(schema):
        return as_parameters(schema)
    inner = dict(schema)
    outer = {
        "type": "object",
        "properties": {"value": inner},
        "required": ["value"],
        "additionalProperties": False,
    }
    return outer | {"$defs": inner.pop("$defs")} if "$defs" in inner else outer


def unwrapped(text: str) -> str:
    """The value inside a reply of `{"value": ...}`.

    Any other reply is returned as it is, as it may be the bare value.
    """
    bare = text.strip().removeprefix("```json").strip("`")
    with suppress(ValueError):
        match parse_json(bare):
            case {"value": _, **others} if not others:
                return bare.partition(":")[2].rpartition("}")[0].strip()  # As text, which keeps its digits.
    return text
