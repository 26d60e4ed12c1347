"""Turns values from models and user code into plain JSON, so that the journal can always be read back."""

import json
import math
import re
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json

from aw_digits import dumps, loads, read_float, write

_SALVAGE_DEPTH = 32
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


def clean(text: str) -> str:
    """Join the halves of a character that came apart, and replace lone ones, which JSON can't carry."""
    if text.isascii():
        return text
    joined = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    return joined.encode(errors="replace").decode()


def jsonable(value: Any) -> Any:
    """A copy in plain JSON types. Raises ValueError if there is none."""
    # The wrapping leaves room, under the parser's depth limit, for the event or response around it.
    wrapped, has_digits = write([[[[[[value]]]]]], inf_nan_mode="null", fallback=str)
    plain = from_json(wrapped)
    return (loads(wrapped) if has_digits else plain)[0][0][0][0][0][0]


def parse_json(text: str) -> Any:
    from_json(text := clean(text), allow_inf_nan=False)  # Stricter than `loads`, and says where a fault is.
    return jsonable(json.loads(text, parse_float=_finite))


def _finite(text: str) -> float:
    if math.isinf(number := read_float(text)):
        raise ValueError(f"{text[:40]} is too large a number")
    return number


def parse_reply(text: str) -> Any:
    """Parse a model's JSON, which may be in a code fence."""
    fenced = _FENCED.fullmatch(text.strip())
    return parse_json(fenced[1] if fenced else text)


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value).decode()


def salvage(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Like `jsonable`, with a note in the place of each value that has no JSON form."""
    try:
        return jsonable(value)
    except Exception:
        return _in_parts(value, within)


def _in_parts(value: Any, within: tuple[int, ...]) -> Any:
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, bytes | bytearray):
        return f"[{len(value)} bytes left out]"
    if id(value) not in within and len(within) < _SALVAGE_DEPTH:
        within += (id(value),)
        if isinstance(value, BaseModel):
            value = dict(value)
        elif is_dataclass(value):
            value = {field.name: getattr(value, field.name, None) for field in fields(value)}
        if isinstance(value, dict):
            return {clean(str(key)): salvage(item, within) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [salvage(item, within) for item in value]
    return f"[a {type(value).__name__} that can't be written as JSON]"


def cut(result: Any, limit: int) -> Any:
    """A tool's result as it is recorded: plain JSON, or the start of its text if that is too long."""
    return shorten(salvage(result), limit)


def shorten(result: Any, limit: int) -> Any:
    text = as_text(result)
    return result if len(text) <= limit else f"{text[:limit]}\n[cut: {limit} of {len(text)} characters shown]"


def loggable(detail: str) -> str:
    """The part of a failure's description that quotes nothing."""
    return detail.partition(": ")[0]
