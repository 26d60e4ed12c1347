"""Reads a folder of Markdown, text and PDF files as passages."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from aw_runtime.core.events import Passage
from aw_runtime.core.values import clean
from aw_runtime.engine.faults import text_of

SIZE, OVERLAP = 1500, 200
MAX_FILE_BYTES = 100 * 2**20
_MARKDOWN, _PLAIN, _PDF = (".md", ".markdown", ".mdx"), (".txt", ".text", ".rst"), ".pdf"
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".ico", ".db", ".ini")
_HEADING = re.compile(r"(#{1,6})[ \t]+(.+)")
_FRONT_MATTER = re.compile(r"---[ \t]*\n(?:(?:[\w-]+:|[ \t-]).*\n)+?---[ \t]*\n")
_UNDERLINE = re.compile(r"(?:=+|--+)[ \t]*")
_HYPHENATED = re.compile(r"(?<=[^\W\d_]{2})[-\u00ad] ?\n(?=[a-zß-öø-ÿа-я]{2})")
_TITLE = re.compile(r"^title:[ \t]*(.+)", re.MULTILINE)
_BREAKS = [*map(re.compile, (r"\n\s*\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\s"))]


@dataclass(slots=True)
class Documents:
    passages: list[Passage] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_documents(folder: Path) -> Documents:
    found, skipped = Documents(), list[str]()
    for path in _files(folder, found.faults):
        suffix, source = path.suffix.lower(), clean(path.relative_to(folder).as_posix())
        if suffix not in (*_MARKDOWN, *_PLAIN, _PDF):
            skipped += [str(path)] * (suffix not in _PICTURES)
            continue
        try:
            if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
                raise ValueError("it is not a file of at most 100 MiB; split it")
            found.passages += (
                _from_pdf(path, source, found.warnings) if suffix == _PDF else _from_text(path, source)
            )
        except OSError as error:
            found.faults.append(f"{path}: {error.strerror}")
        except ValueError as error:
            found.faults.append(f"{path}: {error}")
    if skipped:
        more = f" and {len(skipped) - 5} more" * (len(skipped) > 5)
        found.warnings.append(f"only Markdown, text and PDF are read, so not {', '.join(skipped[:5])}{more}")
    return found


def _files(folder: Path, faults: list[str]) -> Iterator[Path]:
    """Links are followed, but to each folder only once."""
    seen: set[str] = set()
    for parent, folders, names in os.walk(
        folder, followlinks=True, onerror=lambda error: faults.append(f"{error.filename}: {error.strerror}")
    ):
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(
            name for name in folders if _is_shown(name) and os.path.realpath(Path(parent, name)) not in seen
        )
        yield from (Path(parent, name) for name in sorted(names) if _is_shown(name))


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "~$", "__MACOSX"))


def _from_text(path: Path, source: str) -> Iterator[Passage]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError:
        raise ValueError("it is not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it has NUL bytes; remove them, or if it is UTF-16, save it as UTF-8")
    for heading, section in _sections(text) if path.suffix.lower() in _MARKDOWN else [("", text)]:
        yield from (Passage(source, piece, heading or None) for piece in pieces(section))


def _sections(text: str) -> Iterator[tuple[str, str]]:
    """Each with the headings that it is under. One with nothing but its heading is kept if none is under it."""
    trail: dict[int, str] = {}
    if front := _FRONT_MATTER.match(text):
        title, text = _TITLE.search(front[0]), text[front.end() :]
        trail = {0: title[1].strip(" \"'")} if title else {}
    lines: list[str] = []
    in_code = False
    for line in [*text.split("\n"), None]:
        in_code ^= bool(line and line.lstrip().startswith(("```", "~~~")))
        if line and not in_code and _UNDERLINE.fullmatch(line) and _ends_with_a_title(lines):
            line = f"{'#' if line[0] == '=' else '##'} {lines.pop().strip()}"
        heading = _HEADING.match(line) if line and not in_code else None
        if line is not None and not heading:
            lines.append(line)
            continue
        level, last = len(heading[1]) if heading else 0, max(trail, default=0)
        body = "\n".join(lines).strip() or (trail.get(last, "") if level <= last else "")
        yield " > ".join(dict.fromkeys(trail.values())), body
        if heading:
            trail = {above: title for above, title in trail.items() if above < level}
            trail[level], lines = heading[2].strip(" #")[:200], [heading[2]] * (len(heading[2]) > 200)


def _ends_with_a_title(lines: list[str]) -> bool:
    """A paragraph of one line, which is no list, quotation or table."""
    return bool(lines) and lines[-1][:1].isalnum() and not "".join(lines[-2:-1]).strip()


def _from_pdf(path: Path, source: str, warnings: list[str]) -> Iterator[Passage]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # It tells of each flaw that it can read past.
    try:
        pages = [clean(page.extract_text()).replace("\0", "") for page in pypdf.PdfReader(path).pages]
    except OSError:
        raise
    except pypdf.errors.FileNotDecryptedError:
        raise ValueError("it needs a password; save it without one") from None
    except Exception as error:
        raise ValueError(f"it can't be read as a PDF ({text_of(error)[:200]})") from None
    if not any(map(str.strip, pages)):
        raise ValueError("it has no text; if it is a scan, run OCR on it")
    if 2 * (blank := sum(not text.strip() for text in pages)) > len(pages):
        warnings.append(
            f"{path}: {blank} of its {len(pages)} pages have no text; if they are scans, run OCR on it"
        )
    for number, text in enumerate(pages, 1):
        yield from (Passage(source, piece, page=number) for piece in pieces(_HYPHENATED.sub("", text)))


def pieces(text: str) -> Iterator[str]:
    """Of at most SIZE characters. Each ends with a paragraph or a sentence if it can, and overlaps the next."""
    text, start = text.strip(), 0
    while len(text) - start > SIZE:
        end = (_breaks(text, start + SIZE // 2, start + SIZE) or [start + SIZE])[-1]
        yield text[start:end].strip()
        start = (_breaks(text, end - OVERLAP, end - 20) or [end - OVERLAP])[0]
    yield from filter(None, [text[start:].strip()])


def _breaks(text: str, start: int, end: int) -> list[int]:
    """Of the best kind that there is."""
    found = ([match.end() for match in kind.finditer(text, start, end)] for kind in _BREAKS)
    return next(filter(None, found), [])
