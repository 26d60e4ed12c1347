"""Providers want an object at the root of an output schema. Any other is asked for as `{"value": ...}`."""

from contextlib import suppress
from typing import Any

from aw_runtime.core.digits import dumps
from aw_runtime.core.values import parse_json

_HOISTED = ("$schema", "$defs", "definitions")


def needs_wrapping(schema: dict[str, Any] | None) -> bool:
    return schema is not None and schema.get("type", "object" if "properties" in schema else None) != "object"


def wrapped(schema: dict[str, Any]) -> dict[str, Any]:
    inner = _repointed(schema)
    outer = {
        "type": "object",
        "properties": {"value": inner},
        "required": ["value"],
        "additionalProperties": False,
    }
    return outer | {key: inner.pop(key) for key in _HOISTED if key in inner}


def _repointed(part: Any) -> Any:
    if isinstance(part, list):
        return [*map(_repointed, part)]
    if not isinstance(part, dict):
        return part
    part = {key: _repointed(value) for key, value in part.items()}
    ref = part.get("$ref")
    if (
        isinstance(ref, str)
        and (ref == "#" or ref.startswith("#/"))
        and ref[2:].partition("/")[0] not in _HOISTED
    ):
        part["$ref"] = "#/properties/value" + ref[1:]
    return part


def unwrapped(text: str) -> str:
    """A model that answers with the bare value is right too."""
    with suppress(ValueError):
        match parse_json(text.strip().removeprefix("```json").strip("`")):
            case {"value": value, **others} if not others:
                return dumps(value).decode()
    return text
