"""Reads a folder of documents as passages, and names each file that it leaves out."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from aw_runtime.core.events import Passage
from aw_runtime.core.media import document_type
from aw_runtime.core.values import clean
from aw_runtime.documents.parts import Omission, UnreadableFile
from aw_runtime.documents.reading import Limits, read_document
from aw_runtime.retrieval.passages import passages_of

MAX_FILE_BYTES = 100 * 2**20
LIMITS = Limits(unpacked_mib=64, characters=MAX_FILE_BYTES, tags=4_000_000)
FORMATS = "Markdown, text, HTML, PDF, DOCX, PPTX, XLSX, CSV or TSV"
_NOT_DOCUMENTS = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".ico", ".db", ".ini")


@dataclass(slots=True)
class Documents:
    passages: list[Passage] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_documents(folder: Path) -> Documents:
    found = Documents()
    for path in files_in(folder, found.warnings):
        try:
            passages, problems = _read(path, clean(path.relative_to(folder).as_posix()))
        except OSError as error:
            passages, problems = [], [f"not read: {error.strerror}"]
        except UnreadableFile as error:
            passages, problems = [], [f"not read: {error}"]
        found.passages += passages
        found.warnings += [f"{path}: {problem}" for problem in problems]
    return found


def _read(path: Path, source: str) -> tuple[list[Passage], list[str]]:
    if not (media_type := document_type(path.name)):
        raise UnreadableFile(f"save it as {FORMATS}")
    if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
        raise UnreadableFile("it is not a file of at most 100 MiB; split it")
    parts = read_document(data := path.read_bytes(), media_type, LIMITS)
    passages, problems = [*passages_of(source, parts)], [p.text for p in parts if isinstance(p, Omission)]
    # A file with only a byte order mark counts as empty.
    if not (passages or problems) and len(data.strip()) > 4:
        raise UnreadableFile("it has no text")
    return passages, problems


def files_in(folder: Path, warnings: list[str]) -> Iterator[Path]:
    """Yield the folder's files. Symbolic links are followed, but no folder is visited twice."""
    seen: set[str] = set()

    def warn(error: OSError) -> None:
        warnings.append(f"{error.filename}: not read: {error.strerror}")

    for parent, folders, names in os.walk(folder, followlinks=True, onerror=warn):
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(
            name
            for name in folders
            if _is_included(name) and os.path.realpath(Path(parent, name)) not in seen
        )
        yield from (Path(parent, name) for name in sorted(names) if _is_included(name))


def _is_included(name: str) -> bool:
    return not name.startswith((".", "~$", "__MACOSX")) and not name.lower().endswith(_NOT_DOCUMENTS)
