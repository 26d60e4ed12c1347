"""Reads a file of any known format, within limits."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from io import BytesIO

from aw_runtime.core.media import DOCX, OFFICE_TYPES, PDF, PPTX, XLSX
from aw_runtime.documents.parts import Heading, Omission, Page, Part, UnreadableFile

_READERS = {
    "text/plain": "plain",
    "text/markdown": "markdown",
    "text/html": "html",
    "text/csv": "delimited",
    "text/tab-separated-values": "delimited",
    PDF: "pdf",
    DOCX: "word",
    PPTX: "slides",
    XLSX: "workbook",
}
"""For each media type, the module whose `read` takes the file's bytes and yields its parts."""
_OLE = b"\xd0\xcf\x11\xe0"
"""The start of an Office file from before 2007, and of a later one that has a password."""


@dataclass(frozen=True, slots=True)
class Limits:
    """Limits on reading. A small file can expand hugely, through compression or by reusing one cell's text."""

    unpacked_mib: int
    """How much a zip-based file may grow when it is unpacked."""
    characters: int
    tags: int
    """The most tags of XML or HTML. A parser takes several hundred bytes of memory for each."""


def read_document(data: bytes, media_type: str, limits: Limits) -> list[Part]:
    """Read a file's parts. Blocks, and raises UnreadableFile."""
    reader = import_module(f"aw_runtime.documents.{_READERS[media_type]}")
    try:
        if media_type in OFFICE_TYPES:
            _check_archive(data, limits)
        elif media_type == "text/html":
            _check_tags(data.count(b"<"), limits)
        return [*_at_most(reader.read(data), limits.characters)]
    except UnreadableFile:
        raise
    except Exception as error:  # Each library has many errors of its own for a damaged file.
        raise UnreadableFile(
            f"it can't be read, and may be damaged ({type(error).__name__}); open it and save it again"
        ) from None


def _check_tags(count: int, limits: Limits) -> None:
    if count > limits.tags:
        raise UnreadableFile(f"its markup has over {limits.tags:,} tags; split it")


def _check_archive(data: bytes, limits: Limits) -> None:
    if data.startswith(_OLE):
        raise UnreadableFile("it needs a password, or has a format from before 2007; save it again without")
    room, tags = len(data) + (mib := limits.unpacked_mib) * 2**20, 0
    with zipfile.ZipFile(BytesIO(data)) as archive:
        for member in archive.infolist():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile  # Office uses no other method, and Python unpacks others with no limit.
            member.file_size = room + 2**21  # The size that an archive states may be false, so we count.
            with archive.open(member) as content:
                while room >= 0 and (chunk := content.read(2**20)):
                    room, tags = room - len(chunk), tags + chunk.count(b"<")
            if room < 0:
                raise UnreadableFile(f"it unpacks to over {mib} MiB more than its own size; split it")
    _check_tags(tags, limits)


def _at_most(parts: Iterator[Part], limit: int) -> Iterator[Part]:
    count = 0
    for part in parts:
        count += 0 if isinstance(part, Page) else len(part if isinstance(part, str) else part.text)
        if count > limit:
            raise UnreadableFile(f"its text is over {limit:,} characters; split it")
        yield part


def as_one_text(parts: list[Part]) -> str:
    return "\n".join(map(_as_line, parts)).strip()


def _as_line(part: Part) -> str:
    match part:
        case str():
            return part + "\n"
        case Heading():
            return f"\n{'#' * max(1, part.level)} {part.text}\n"
        case Page():
            return f"\n[Slide {part.number}]"
        case Omission():
            return f"[Left out: {part.text}]"
    return part.text
