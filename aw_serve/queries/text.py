"""Formats text from users, models and tools so that it is safe to show."""

import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_jsonable_python

from aw_digits import write

_CONTROL = "\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff"
_IN_A_LINE, _IN_A_BLOCK = re.compile(f"[{_CONTROL}\t\n]"), re.compile(f"[{_CONTROL}]")


def safe(value: object, *, lines: bool = False) -> str:
    """Escape the characters that could move the cursor, change colours or reorder the surrounding text."""
    return (_IN_A_BLOCK if lines else _IN_A_LINE).sub(lambda found: ascii(found[0])[1:-1], str(value))


def json_text(value: Any, indent: int | None = None, *, ensure_ascii: bool = False) -> str:
    """Return JSON for people to read, with each number's digits as they were written."""

    def serialize(value: Any, context: Any) -> bytes:
        plain = to_jsonable_python(value, context=context, fallback=str)
        return json.dumps(plain, indent=indent, ensure_ascii=ensure_ascii).encode()

    return write(value, serialize)[0].decode()


def when(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%d %H:%M:%SZ")


def seconds_at(moment: datetime) -> float:
    """Since the epoch. A time with no zone is in UTC."""
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def who_approves(groups: Sequence[str], count: int, by: str) -> str:
    if by == "customer":
        return "the customer's confirmation"
    return counted(count, "approval") + (f" from {' or '.join(groups)}" if groups else "")
