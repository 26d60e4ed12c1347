"""Cuts a document into passages: at its headings and pages, and then to a size."""

import re
from collections.abc import Iterator

from aw_runtime.core.events import Passage
from aw_runtime.documents.parts import Heading, Page, Part, Row

SIZE, OVERLAP = 1500, 200
_LONGEST_HEADING = 200
_BREAKS = [*map(re.compile, (r"\n\s*\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\s"))]


def passages_of(source: str, parts: list[Part]) -> Iterator[Passage]:
    """Each has the headings that it is under. A heading with nothing under it is a passage itself."""
    trail: dict[int, str] = {}
    page: int | None = None
    section: list[str | Row] = []
    for part in [*parts, Page(0)]:
        if isinstance(part, str | Row):
            section.append(part)
        if not isinstance(part, Heading | Page) or (isinstance(part, Heading) and not part.text):
            continue
        level, deepest = part.level if isinstance(part, Heading) else 0, max(trail, default=0)
        texts = [*_packed(section)] or ([trail[deepest]] if trail and 0 < deepest >= level else [])
        heading = " > ".join(dict.fromkeys(trail.values())) or None
        yield from (Passage(source, text, heading, page) for text in texts)
        trail, section = {above: title for above, title in trail.items() if above < level}, []
        if isinstance(part, Page):
            page = part.number
        else:
            trail[level] = part.text[:_LONGEST_HEADING]
            section = [part.text] if len(part.text) > _LONGEST_HEADING else []


def _packed(section: list[str | Row]) -> Iterator[str]:
    """Whole rows and paragraphs share a passage while they fit."""
    passage = ""
    for part in section:
        text, lead = (part.text, part.lead) if isinstance(part, Row) else (part.strip(), "")
        if not text:
            continue
        if passage and len(passage) + len(text) < SIZE:
            passage += "\n" + text
            continue
        if passage and not lead and len(passage) < OVERLAP:  # Too little to stand alone.
            text = f"{passage}\n{text}"
        elif passage:
            yield passage
        *whole, passage = (
            f"{lead}\n{piece}".lstrip("\n") for piece in _pieces(text, SIZE - len(lead) - bool(lead))
        )
        yield from whole
    if passage:
        yield passage


def _pieces(text: str, size: int) -> Iterator[str]:
    """Each ends with a paragraph or a sentence if it can, and overlaps the next."""
    start = 0
    while len(text) - start > size:
        end = (_breaks(text, start + size // 2, start + size) or [start + size])[-1]
        yield text[start:end].strip()
        start = (_breaks(text, end - OVERLAP, end - 20) or [end - OVERLAP])[0]
    yield text[start:].strip()


def _breaks(text: str, start: int, end: int) -> list[int]:
    """The places of the best kind of break that there is."""
    found = ([match.end() for match in kind.finditer(text, start, end)] for kind in _BREAKS)
    return next(filter(None, found), [])
