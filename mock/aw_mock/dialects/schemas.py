"""Refuses the schemas that real providers refuse, with their error messages."""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache

from aw_mock.dialects.common import Invalid, Json
from aw_runtime import ModelRequest

_GEMINI_FIELDS = re.compile(
    "type|format|title|description|nullable|enum|properties|required|pattern|example|anyOf|default|items"
    "|(min|max)(imum|Items|Length|Properties)"
)
Faults = Callable[[Json, bool], Iterator[str]]


def check_schemas(request: ModelRequest, model: str, anthropic: bool) -> None:
    """Raise Invalid for a schema that would be refused. The model's name counts too, as gateways pass refusals on."""
    gemini = "gemini" in model
    faults = _gemini if gemini else _anthropic if anthropic or "claude" in model else _openai
    for tool in request.tools:
        if fault := _first_fault(json.dumps(tool.parameters), faults, False):
            raise Invalid(f"Invalid schema for function '{tool.name}': {fault}")
    if request.output_schema is None:
        return
    if fault := _first_fault(json.dumps(request.output_schema), faults, True):
        raise Invalid(f"Invalid schema for response_format: {fault}")
    if gemini and request.tools:
        raise Invalid("Function calling with a response mime type: 'application/json' is unsupported")


@lru_cache(maxsize=1024)
def _first_fault(text: str, faults: Faults, is_output: bool) -> str | None:
    from jsonschema import Draft202012Validator, SchemaError

    schema = json.loads(text)
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        return f"it must match JSON Schema draft 2020-12: {error.message}"
    if schema.get("type") != "object" or schema.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}:
        return "it must have type 'object' and not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the top level"
    return next(faults(schema, is_output), None)


def _nodes(schema: Json) -> Iterator[Json]:
    yield schema
    inner = [schema.get(key) for key in ("items", "additionalProperties", "not", "if", "then", "else")]
    for key in ("properties", "patternProperties", "$defs", "definitions"):
        inner += schema.get(key, {}).values()
    for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
        inner += schema.get(key, ())
    for node in inner:
        if isinstance(node, dict):
            yield from _nodes(node)


def _openai(schema: Json, is_output: bool) -> Iterator[str]:
    if "properties" not in schema:
        yield "object schema missing properties"
    defined = {"#", *(f"#/{key}/{name}" for key in ("$defs", "definitions") for name in schema.get(key, ()))}
    for node in _nodes(schema):
        if "array" in node.get("type", ()) and not isinstance(node.get("items"), dict):
            yield "array schema missing items"
        if node.get("$ref", "#") not in defined:
            yield "reference can only point to definitions defined at the top level of the schema"


def _anthropic(schema: Json, is_output: bool) -> Iterator[str]:
    if not is_output:
        if not all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in schema.get("properties", ())):
            yield "Property keys should match pattern '^[a-zA-Z0-9_.-]{1,64}$'"
        return
    for node in _nodes(schema):
        if not node.keys() & {"type", "anyOf", "allOf", "$ref", "enum", "const"}:
            yield "Empty schema that accepts any JSON value is not supported"
    for name, definition in schema.get("$defs", {}).items():
        if any(node.get("$ref") == f"#/$defs/{name}" for node in _nodes(definition)):
            yield "Circular reference detected in schema definitions"


def _gemini(schema: Json, is_output: bool) -> Iterator[str]:
    for node in _nodes(schema):
        kind = node.get("type")
        yield from (
            f'Unknown name "{key}": Cannot find field' for key in node if not _GEMINI_FIELDS.fullmatch(key)
        )
        if "anyOf" in node and len(node) > 1:
            yield "when using any_of, it must be the only field set"
        if "anyOf" not in node and not isinstance(kind, str):
            yield "the schema didn't specify one schema type"
        if kind == "array" and not node.get("items"):
            yield "items: missing field"
        if "enum" in node and not (kind == "string" and all(isinstance(v, str) and v for v in node["enum"])):
            yield "enum: only allowed for STRING type, and cannot be empty"
        if kind == "string" and node.get("format", "enum") not in ("enum", "date-time"):
            yield "format: only 'enum' and 'date-time' are supported for STRING type"
        if kind != "object" and node.keys() & {"properties", "required"}:
            yield "properties: only allowed for OBJECT type"
        if set(node.get("required", ())) - set(node.get("properties", ())):
            yield "required: property is not defined"
