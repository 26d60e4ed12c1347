"""Rewrites schemas for models that take only a subset of JSON Schema. These functions take repaired schemas."""

from itertools import count

from aw_runtime.core.values import as_text
from aw_runtime.providers.schemas.repair import (
    DEFS,
    Schema,
    joined,
    map_subschemas,
    nodes,
    types_in,
    with_note,
)

_MAX_INLINED = 1000
_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_NOT_A_LIST = ["string", "number", "boolean", "object"]
_ANYTHING: list[Schema] = [{"type": _NOT_A_LIST}, {"type": "array", "items": {"type": _NOT_A_LIST}}]
_OPENAPI = {"type", "title", "description", "default", "nullable", "pattern", "minimum", "maximum"} | {
    end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")
}


def is_closed(schema: Schema) -> bool:
    """Whether every value has a type and every object lists its fields. A strict format can't describe others."""
    for node in nodes(schema):
        values = node.get("enum", [node.get("const", {})])
        typed = node.keys() & {"type", "$ref", "anyOf", "oneOf"} or all(type(v) in _SCALARS for v in values)
        if not typed or "patternProperties" in node:
            return False
        fields = node.get("properties", {})
        has_others = node.get("additionalProperties", not fields) is not False
        if "object" in types_in(node) and (has_others or set(node.get("required", ())) - set(fields)):
            return False
    return True


def inlined(schema: Schema) -> Schema:
    """The schema with each `$ref` replaced by its target. A recursive reference is replaced by just its type."""
    definitions, made = schema.get("$defs", {}), count()

    def inline(given: Schema, within: tuple[str, ...]) -> Schema:
        node = map_subschemas(given, lambda inner: inline(inner, within))
        if not (name := node.pop("$ref", "").removeprefix(DEFS)):
            return node
        if name not in within and next(made) < _MAX_INLINED:
            return joined(inline(definitions[name], (*within, name)), node)
        kind = definitions[name].get("type")
        return ({"type": kind} if kind else {}) | ({"items": {}} if "array" in (kind or ()) else {}) | node

    return inline({key: value for key, value in schema.items() if key != "$defs"}, ())


def as_openapi(schema: Schema) -> Schema:
    """Rewrite an inlined schema in Gemini's subset of OpenAPI. Unsupported keywords move to the description."""
    every = _alternatives(schema)
    forms = [form for form in every if form["type"] != "null"] or [{"type": "string"}]
    if any(form["type"] == "null" for form in every):
        forms[0] = forms[0] | {"nullable": True}
    # Vertex takes nothing beside `anyOf`.
    return {"anyOf": [*map(_as_openapi_node, forms)]} if len(forms) > 1 else _as_openapi_node(forms[0])


def _alternatives(given: Schema) -> list[Schema]:
    """The schema's alternatives, each with one type."""
    node = dict(given)
    if parts := node.pop("allOf", None):
        return _alternatives(joined(*parts, node))
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if choices := node.pop("anyOf", None) or node.pop("oneOf", None):
        return [form for choice in choices for form in _alternatives(joined(node, choice))]
    implied = [kind for key, kind in (("properties", "object"), ("items", "array")) if key in node]
    listed = [_SCALARS[type(value)] for value in node.get("enum", ()) if type(value) in _SCALARS]
    kinds = types_in(node) or implied or listed
    return [node | {"type": kind} for kind in dict.fromkeys(kinds)] or _alternatives(
        node | {"anyOf": _ANYTHING}
    )


def _as_openapi_node(form: Schema) -> Schema:
    kept = {key: value for key, value in form.items() if key in _OPENAPI}
    rest = {key: value for key, value in form.items() if key not in _OPENAPI}
    fields, required, items = rest.pop("properties", {}), rest.pop("required", ()), rest.pop("items", {})
    values = [value for value in rest.get("enum", ()) if value is not None]
    if form["type"] == "object":
        kept["properties"] = {name: as_openapi(field) for name, field in fields.items()}
        kept |= {"required": [name for name in required if name in fields]} if required else {}
    elif form["type"] == "array":
        kept["items"] = as_openapi(items)
    elif form["type"] == "string" and values and all(isinstance(value, str) and value for value in values):
        kept["enum"] = values
        del rest["enum"]
    if isinstance(rest.get("additionalProperties"), bool):
        del rest["additionalProperties"]
    return with_note(kept, as_text(rest)) if rest else kept
