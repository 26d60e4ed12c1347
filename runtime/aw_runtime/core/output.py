"""Checks data against a JSON Schema. Imported only for an `output_schema`, an MCP tool or an edit."""

from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from aw_runtime.core.values import parse_reply


def check_schema(schema: dict[str, Any]) -> None:
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"correct the JSON Schema at {error.json_path}: {error.message}") from None


def read_output(text: str, schema: dict[str, Any]) -> tuple[Any, str | None]:
    """The reply's data, or else what to tell the model is wrong with it."""
    try:
        data = parse_reply(text)
    except ValueError as error:
        return None, f"it is not JSON ({error})"
    fault = misfit(data, schema)
    return (None, fault) if fault else (data, None)


def misfit(data: Any, schema: dict[str, Any]) -> str | None:
    # With an empty registry, a $ref is never fetched from the network.
    validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    fault = best_match(validator.iter_errors(data))
    return f"at {fault.json_path}, {fault.message[:500]}" if fault else None
