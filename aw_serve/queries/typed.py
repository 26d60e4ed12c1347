"""Reads a value that a person typed for a call's argument or result."""

import re
from collections.abc import Collection
from typing import Any

from aw_runtime.core.values import parse_json


def read_typed(text: str, types: Collection[str | None] = (None,), was: Any = None) -> Any:
    """Parse typed text as JSON, falling back to the text itself.

    `types` are the types that the schema allows, with None for any, and `was` is the previous value. Where a string
    is allowed, a reference such as 4412e12 stays a string without needing quotes.
    """
    only_text = "string" in types and {*types} <= {"string", "null"}
    if isinstance(was, str) or (only_text and not (text == "null" and "null" in types)):
        return text
    if {"string", None} & {*types} and re.fullmatch(r"\s*-?[\d.]+[eE][-+]?\d+\s*", text):
        return text
    try:
        return parse_json(text)
    except ValueError:
        return text
