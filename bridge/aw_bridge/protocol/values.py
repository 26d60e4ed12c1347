"""Measures JSON without parsing it. Once parsed, a small value such as `[]` takes 25 times its size or more."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from pydantic_core import from_json

MAX_VALUES = 100_000
FEW_VALUES = 1000
"""A body with no more than this takes too little memory to need counting against a budget."""
TOO_MANY = f"The body has over {MAX_VALUES:,} JSON values."
_SCALAR = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"|[-+.\w]+'
_MAX_MEMBERS = 1000


def count_values(body: bytes) -> int:
    """Count strings, numbers, literals, arrays and objects, but not keys. The count is exact up to MAX_VALUES."""
    bare = _skeleton(body)
    containers = bare.count(b"[") + bare.count(b"{")
    return 1 + bare.count(b",") + containers - bare.count(b"[]") - bare.count(b"{}")


def find_scalars(body: bytes, *names: str) -> Iterator[tuple[int, str, Any]]:
    """Yield the depth, name and value of the first scalar members with those names. The outermost depth is 1."""
    member = rb'(?<!\\)"(%b)"\s*+:\s*+(%b)' % ("|".join(names).encode(), _SCALAR)
    depth = counted_to = 0
    for found in islice(re.finditer(member, body), _MAX_MEMBERS):
        bare, counted_to = _skeleton(body[counted_to : found.start()]), found.end()
        depth += bare.count(b"[") + bare.count(b"{") - bare.count(b"]") - bare.count(b"}")
        with suppress(ValueError):
            yield depth, found[1].decode(), from_json(found[2])


def _skeleton(body: bytes) -> bytes:
    """Return the JSON without white space, and with one quotation mark in place of each string."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A value has at most two strings, its key and itself, so a body with more marks than this is over the limit.
    pieces = unescaped.split(b'"', 4 * MAX_VALUES + 4)
    return b'"'.join(pieces[::2]).translate(None, b" \t\r\n")
