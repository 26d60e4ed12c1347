"""Detects an attachment's real type, and converts the formats that a model can't read to text."""

import re
import threading
import zipfile
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from io import BytesIO

from aw_runtime.core.attachments import check_type
from aw_runtime.core.media import DOCX, OFFICE_TYPES, PDF, PPTX, TEXT_TYPES, XLSX, document_type
from aw_runtime.core.messages import Attachment
from aw_runtime.documents.parts import UnreadableFile, decode, without_inline_data
from aw_runtime.documents.reading import Limits, as_one_text, read_document

READ_TYPES = (*OFFICE_TYPES, "text/html")
"""The types that are converted by a reader. Other text files reach the model as they were written."""
LIMITS = Limits(unpacked_mib=16, characters=2_000_000, tags=200_000)
_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/heic": rb"....ftyp(hei[cmsx]|hev[cx]|m[is]f1)",
    "image/avif": rb"....ftypavi[fs]",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/bmp": rb"BM....\0\0\0\0",
    PDF: rb"(\xef\xbb\xbf)?\s*%PDF-",
}
"""How binary formats start.

A library that knows more formats takes a CSV file that starts with "BMW" for a bitmap.
"""
_OFFICE_FOLDERS = {"word": DOCX, "ppt": PPTX, "xl": XLSX}
_reading = threading.Semaphore(2)
"""Limits the documents being read at once, since reading may take far more memory than a file's size.

The thread holds it, not the task, because a thread goes on after its turn is cancelled.
"""


def type_of(data: bytes, label: str, name: str | None) -> str:
    """A file's media type, judged by its bytes, then by its name, and then by the sender's label.

    A label of a text type wins over the name. Other labels don't, since Windows labels a CSV file as Excel's.
    """
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, data[:1024], re.DOTALL):
            return media_type
    if data.startswith(b"PK\3\4"):
        # A damaged archive is reported later, by its reader.
        with suppress(Exception), zipfile.ZipFile(BytesIO(data)) as archive:
            folders = {member.partition("/")[0] for member in archive.namelist()}
            return next((kind for f, kind in _OFFICE_FOLDERS.items() if f in folders), "application/zip")
    if label not in TEXT_TYPES and re.match(rb"\s*<(!doctype )?html", data[:1024], re.IGNORECASE):
        return "text/html"  # Such as an error page that was saved in place of a download.
    named = document_type(name or "")
    if label not in TEXT_TYPES and named in TEXT_TYPES + OFFICE_TYPES:
        return named
    if label in ("", "application/octet-stream") or (label.startswith("text/") and label not in TEXT_TYPES):
        with suppress(UnreadableFile):
            return "text/plain" if decode(data) else label
    return label


def open_attachment(file: Attachment, data: bytes, accepted: list[str]) -> Attachment:
    """The attachment with its real type. If it had to be converted or decoded, the result holds the new text.

    `accepted` lists the media types that the agent takes. Blocks, and raises ValueError.
    """
    return open_as(type_of(data, file.media_type, file.name), file, data, accepted)


def open_as(media_type: str, file: Attachment, data: bytes, accepted: list[str]) -> Attachment:
    """Like `open_attachment`, for a caller that already has the result of `type_of`."""
    check_type(media_type, accepted)
    if media_type not in TEXT_TYPES and not data:
        raise UnreadableFile("it is empty")
    if media_type in READ_TYPES:
        if not (text := text_of_document(data, media_type)):
            raise UnreadableFile("it has no text")
        return _with_text(Attachment("text/plain", file.name, read_from=media_type), text)
    if media_type in TEXT_TYPES:
        text = without_inline_data(decode(data)) if media_type == "text/markdown" else decode(data)
        if text.encode() != data:
            return _with_text(Attachment(media_type, file.name), text)
    return replace(file, media_type=media_type)


def text_of_document(data: bytes, media_type: str) -> str:
    with _reading:
        return as_one_text(read_document(data, media_type, LIMITS))


def _with_text(file: Attachment, text: str) -> Attachment:
    data = text.encode()
    return replace(file, data=data, size=len(data), digest=sha256(data).hexdigest())
