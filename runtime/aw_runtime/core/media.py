"""The media types that an agent can be given, and the extensions of their files."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

PDF = "application/pdf"
DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
PPTX = "application/vnd.openxmlformats-officedocument.presentationml.presentation"
XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"

_MODEL_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", PDF)
"""The types that a model reads itself. Any other attachment is given to it as text."""
TEXT_TYPES = ("text/plain", "text/markdown", "text/csv", "text/tab-separated-values", "text/html")
OFFICE_TYPES = (DOCX, PPTX, XLSX)
MEDIA_TYPES = _MODEL_TYPES + TEXT_TYPES + OFFICE_TYPES

_BY_EXTENSION = {
    **dict.fromkeys((".txt", ".text", ".rst"), "text/plain"),
    **dict.fromkeys((".md", ".markdown", ".mdx"), "text/markdown"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "text/html"),
    ".csv": "text/csv",
    ".tsv": "text/tab-separated-values",
    ".pdf": PDF,
    ".docx": DOCX,
    ".pptx": PPTX,
    **dict.fromkeys((".xlsx", ".xlsm"), XLSX),
}


def document_type(name: str) -> str | None:
    return _BY_EXTENSION.get(PurePosixPath(name).suffix.lower())


def matching(patterns: Sequence[str] | bool | None) -> list[str]:
    """The media types that a value of the setting `attachments` stands for."""
    if isinstance(patterns, bool | None):
        return [*MEDIA_TYPES] if patterns else []
    return [kind for kind in MEDIA_TYPES if any(fnmatchcase(kind, each.lower()) for each in patterns)]
