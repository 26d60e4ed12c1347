"""What a reader makes of a file: its parts, in reading order."""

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
    """A page or a slide begins."""

    number: int


@dataclass(frozen=True, slots=True)
class Row:
    """A table's row. `lead` goes above it in a passage that lacks the top of the table."""

    text: str
    lead: str = ""


@dataclass(frozen=True, slots=True)
class Flaw:
    """Says what was left out of a file that could be read otherwise."""

    text: str


Part = str | Heading | Page | Row | Flaw
"""A string is prose."""


class UnreadableFile(ValueError):
    """The message gives the cause, and what to do about it."""


def decode(data: bytes, unmarked: str = "utf-8") -> str:
    """Text in UTF-8, UTF-16 or UTF-32, or in the encoding that the file itself declares."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(unmarked if encoding == "utf-8" else encoding)
    except UnicodeError:
        raise UnreadableFile("it is not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        raise UnreadableFile("it has NUL bytes, so it isn't text; save it as UTF-8")
    return text


def decode_lines(data: bytes) -> str:
    return decode(data).replace("\r\n", "\n").replace("\r", "\n")


def without_inline_data(markdown: str) -> str:
    """A picture in base64 would crowd out the text. Its description stays."""
    return _INLINE_DATA.sub("", markdown)
