"""Checks data against a JSON Schema. Import it late: its libraries are slow to load, and few agents need it."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from typing import Any

import jsonschema_rs
from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend, validator_for
from referencing import Registry

from aw_runtime.core.values import parse_reply

_EXAMPLES = {
    "date": "2030-01-31",
    "date-time": "2030-01-31T09:30:00Z",
    "time": "09:30:00Z",
    "duration": "P1DT2H",
}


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
    # A $ref to a root that names its draft would go back to that draft's own validator.
    root = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    # With an empty registry, a $ref is never fetched from the network.
    validator = _exact(validator_for(schema, Draft202012Validator))(root, registry=Registry())
    fault = best_match(validator.iter_errors(data))
    return f"at {fault.json_path}, {fault.message[:500]}" if fault else None


@cache
def _exact(draft: Any) -> Any:
    return extend(draft, {"multipleOf": _multiple_of, "format": _format})  # type: ignore[no-untyped-call]


def _multiple_of(validator: Any, step: Any, value: Any, _: object) -> Iterator[ValidationError]:
    """Check `multipleOf` by the numbers as they were written. As floats, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _format(_: object, name: Any, value: Any, __: object) -> Iterator[ValidationError]:
    """Check `format` by the latest draft's rules. `jsonschema` itself needs a package for most formats."""
    if isinstance(value, str) and not jsonschema_rs.is_valid(
        {"format": str(name)}, value, validate_formats=True
    ):
        example = f", such as {_EXAMPLES[name]}" if name in _EXAMPLES else ""
        yield ValidationError(f"{value!r} is not a {name!r}{example}")
