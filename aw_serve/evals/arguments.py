"""Puts a call's arguments in a form in which two ways to write the same call are equal."""

from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from aw_digits import loads
from aw_runtime import ToolError
from aw_runtime.engine.tools import Tool


def comparable(tool: Tool | None, args: dict[str, Any]) -> dict[str, Any]:
    """With the tool's defaults, and with each `Decimal` as a number, so that "19.90" is 19.9."""
    with suppress(ToolError):
        if tool:
            return dict(_with_numbers(tool.arguments(args), tool.parse(args)))
    return dict(args)


def as_number(text: str) -> Any:
    """The text itself, if it is no number."""
    with suppress(InvalidOperation):
        if (number := Decimal(text)).is_finite():
            return loads(str(number).encode())
    return text


def _with_numbers(value: Any, typed: Any) -> Any:
    """`value` is in JSON, and `typed` is what the tool gets for it."""
    if isinstance(value, str) and isinstance(typed, Decimal):
        return as_number(value)
    if isinstance(value, dict):
        parts = typed if isinstance(typed, dict) else {key: getattr(typed, key, None) for key in value}
        return {key: _with_numbers(each, parts.get(key)) for key, each in value.items()}
    if isinstance(value, list) and isinstance(typed, list | tuple) and len(value) == len(typed):
        return [*map(_with_numbers, value, typed)]
    return value
