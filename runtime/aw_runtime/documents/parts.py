"""The parts that a reader yields for a file, in reading order, and the decoding that readers share."""

import json
import re
from dataclasses import dataclass

_INLINE_DATA = re.compile(r"data:[\w.+/-]+(?:;[\w=-]+)*;base64,[\w+/=%-]*(?:\s+[\w+/=]{40,})*")


@dataclass(frozen=True, slots=True)
class Heading:
    """Level 0 is the document's title."""

    level: int
    text: str


@dataclass(frozen=True, slots=True)
class Page:
    """The start of a page or a slide."""

    number: int


@dataclass(frozen=True, slots=True)
class Row:
    """A table's row. `context`, such as the header, goes above it in a passage that lacks the top of the table."""

    text: str
    context: str = ""


@dataclass(frozen=True, slots=True)
class Omission:
    """A warning that something was left out of a file that was otherwise readable."""

    text: str


Part = str | Heading | Page | Row | Omission
"""A string is prose."""


class UnreadableFile(ValueError):
    """A file can't be read. The message gives the cause, and what to do about it."""


def decode(data: bytes, default: str = "utf-8") -> str:
    """Decode text, and drop any byte order mark. Bytes that show no Unicode encoding are decoded as `default`."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(default if encoding == "utf-8" else encoding)
    except UnicodeError:
        raise UnreadableFile("it is not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        raise UnreadableFile("it has NUL bytes, so it isn't text; save it as UTF-8")
    return text


def decode_lines(data: bytes) -> str:
    return decode(data).replace("\r\n", "\n").replace("\r", "\n")


def without_inline_data(markdown: str) -> str:
    """Remove base64 pictures, which would crowd out the text. Their descriptions stay."""
    return _INLINE_DATA.sub("", markdown)
