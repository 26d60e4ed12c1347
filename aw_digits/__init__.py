"""Reads and writes JSON without changing a number's digits. Only the other packages use it."""

import json
import math
import re
from collections.abc import Callable
from hashlib import blake2b
from typing import Any

from pydantic_core import SchemaSerializer, core_schema, to_json

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,400})(\.[0-9]{1,400})?([eE][-+]?[0-9]{1,3})?")
"""A JSON number, within bounds that keep exact arithmetic quick."""


class Number(float):
    """A float that remembers how it was written, such as 19.90. That is its `str`, which pydantic gives a Decimal."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text

    __pydantic_serializer__ = SchemaSerializer(
        core_schema.any_schema(
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda number, info: getattr(info.context, "stand_in", float)(number),
                info_arg=True,
                when_used="json",
            )
        )
    )


class _Context(dict[str, Any]):
    """Says what pydantic writes for a Number. To users' serializers it is an empty context."""

    mark, used = "", False

    def stand_in(self, number: float) -> float | str:
        self.used = True
        return f"{self.mark}{number}" if self.mark else float(number)


def read_float(text: str) -> float:
    """Parse a float, as a Number if a plain float would be written with other digits."""
    plain = float(text)
    return Number(text) if repr(plain) != text and math.isfinite(plain) and _NUMBER.fullmatch(text) else plain


def loads(text: str | bytes) -> Any:
    return json.loads(text, parse_float=read_float)


def dumps(value: Any) -> bytes:
    return write(value)[0]


def write(value: Any, serialize: Callable[..., bytes] = to_json, **options: Any) -> tuple[bytes, bool]:
    """The JSON, and whether it holds a Number. `serialize` is pydantic's, or passes `context` on to it.

    Pydantic can't write a number from its text. So a Number is written as a marked string, and then unquoted.
    The mark is a digest of the whole document, which no string in it can contain.
    """
    plain = serialize(value, context=(context := _Context()), **options)
    if not context.used:
        return plain, False
    context.mark = blake2b(plain, digest_size=16).hexdigest()
    return unquote(serialize(value, context=context, **options), context.mark), True


def unquote(document: bytes, mark: str) -> bytes:
    """Turn each string that starts with the mark into the number that follows it."""
    first, *rest = document.split(f'"{mark}'.encode())
    return b"".join([first, *(part.replace(b'"', b"", 1) for part in rest)])
