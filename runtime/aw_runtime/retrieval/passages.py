"""Cuts a document into passages: at its headings and pages, and then to a size."""

import re
from collections.abc import Iterator

from aw_runtime.core.events import Passage
from aw_runtime.documents.parts import Heading, Page, Part, Row

SIZE, OVERLAP = 1500, 200
_MAX_HEADING = 200
_BREAKS = [*map(re.compile, (r"\n\s*\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\s"))]


def passages_of(source: str, parts: list[Part]) -> Iterator[Passage]:
    """Yield passages, each with the headings above it. A heading with nothing under it becomes a passage itself."""
    headings: dict[int, str] = {}
    page: int | None = None
    section: list[str | Row] = []
    for part in [*parts, Page(0)]:
        if isinstance(part, str | Row):
            section.append(part)
        if not isinstance(part, Heading | Page) or (isinstance(part, Heading) and not part.text):
            continue
        level, deepest = part.level if isinstance(part, Heading) else 0, max(headings, default=0)
        texts = [*_packed(section)] or ([headings[deepest]] if headings and 0 < deepest >= level else [])
        heading = " > ".join(dict.fromkeys(headings.values())) or None
        yield from (Passage(source, text, heading, page) for text in texts)
        headings, section = {above: title for above, title in headings.items() if above < level}, []
        if isinstance(part, Page):
            page = part.number
        else:
            headings[level] = part.text[:_MAX_HEADING]
            section = [part.text] if len(part.text) > _MAX_HEADING else []


def _packed(section: list[str | Row]) -> Iterator[str]:
    """Pack whole rows and paragraphs into passages of at most SIZE characters."""
    passage = ""
    for part in section:
        text, context = (part.text, part.context) if isinstance(part, Row) else (part.strip(), "")
        if not text:
            continue
        if passage and len(passage) + len(text) < SIZE:
            passage += "\n" + text
            continue
        if passage and not context and len(passage) < OVERLAP:  # Too little to stand alone.
            text = f"{passage}\n{text}"
        elif passage:
            yield passage
        *whole, passage = (
            f"{context}\n{piece}".lstrip("\n") for piece in _pieces(text, SIZE - len(context) - bool(context))
        )
        yield from whole
    if passage:
        yield passage


def _pieces(text: str, size: int) -> Iterator[str]:
    """Cut a long text into overlapping pieces, at the end of a paragraph or a sentence where possible."""
    start = 0
    while len(text) - start > size:
        end = (_breaks(text, start + size // 2, start + size) or [start + size])[-1]
        yield text[start:end].strip()
        start = (_breaks(text, end - OVERLAP, end - 20) or [end - OVERLAP])[0]
    yield text[start:].strip()


def _breaks(text: str, start: int, end: int) -> list[int]:
    """The positions of paragraph breaks in a range, or else of sentence breaks, or else of spaces."""
    found = ([match.end() for match in kind.finditer(text, start, end)] for kind in _BREAKS)
    return next(filter(None, found), [])
