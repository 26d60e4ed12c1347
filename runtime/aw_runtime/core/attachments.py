"""Reads `input.attachments`, for an agent that takes them."""

from base64 import b64decode
from fnmatch import fnmatchcase
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit

from aw_runtime.core.messages import Attachment
from aw_runtime.core.spec import MEDIA_TYPES, TEXT_TYPES, AgentSpec

MAX_FILES, MAX_BYTES = 10, 20 * 2**20
_LONGEST = {"name": 255, "url": 8192, "object": 1024}
_SOURCES = ("data", "url", "object")


class InvalidAttachment(ValueError):
    def __init__(self, problem: str, number: int | None = None, name: Any = None) -> None:
        named = f" (in {name[:255]!r})" if isinstance(name, str) else ""
        super().__init__(f"input.attachments{'' if number is None else f'[{number}]'}: {problem}{named}.")


def read_attachments(given: Any, spec: AgentSpec) -> list[Attachment]:
    """`given` is the request's input. An `object` has yet to be found, and then to pass `check_content`."""
    entries = given.get("attachments") if spec.attachments and isinstance(given, dict) else None
    if entries is None:
        return []
    if not isinstance(entries, list):
        raise InvalidAttachment("it must be a list")
    if len(entries) > MAX_FILES:
        raise InvalidAttachment(f"there may be at most {MAX_FILES}")
    patterns = spec.attachments if isinstance(spec.attachments, list) else ["*"]
    taken = [kind for kind in MEDIA_TYPES + TEXT_TYPES if any(fnmatchcase(kind, p.lower()) for p in patterns)]
    files = []
    for number, entry in enumerate(entries):
        try:
            files.append(file := _read(entry, taken))
            if spec.redact and file.url and file.media_type in TEXT_TYPES:
                raise ValueError(
                    "this agent redacts text, which it can't do at a `url`; send the file itself"
                )
        except ValueError as error:
            raise InvalidAttachment(
                str(error), number, isinstance(entry, dict) and entry.get("name")
            ) from None
    return files


def without_data(given: dict[str, Any]) -> dict[str, Any]:
    """The input as it is recorded."""
    return given | {
        "attachments": [{k: v for k, v in e.items() if k != "data"} for e in given["attachments"]]
    }


def check_content(file: Attachment, data: bytes | None) -> None:
    """Raises ValueError. Only a text needs its `data`."""
    if file.size > MAX_BYTES:
        raise ValueError("it is over 20 MiB")
    if file.media_type not in TEXT_TYPES and not file.size:
        raise ValueError("it is empty")
    if file.media_type in TEXT_TYPES and data:
        try:
            if "\0" in data.decode():
                raise UnicodeError
        except UnicodeError:
            raise ValueError("it is not UTF-8; save it as UTF-8") from None


def _read(entry: Any, taken: list[str]) -> Attachment:
    if not isinstance(entry, dict) or not isinstance(entry.get("media_type"), str):
        raise ValueError("it must be an object with a `media_type`")
    kind = entry["media_type"].partition(";")[0].strip().lower().replace("image/jpg", "image/jpeg")
    if kind not in taken:
        raise ValueError(f"this agent doesn't take {kind[:100]!r}, only {', '.join(taken)}")
    if sum(entry.get(source) is not None for source in _SOURCES) != 1:
        raise ValueError("it must have one of `data`, `url` and `object`")
    for field, longest in _LONGEST.items():
        if (value := entry.get(field)) is not None and not (isinstance(value, str) and len(value) <= longest):
            raise ValueError(f"`{field}` must be a string of at most {longest} characters")
    file = Attachment(kind, entry.get("name") or None, entry.get("url"), entry.get("object"))
    if file.url is not None:
        parts = urlsplit(file.url)
        if parts.scheme != "https" or not parts.hostname or "@" in parts.netloc or not file.url.isprintable():
            raise ValueError("`url` must start with https://, and have no password")
    elif file.object is None:
        file.data = entry["data"] if isinstance(entry["data"], bytes) else _decoded(entry["data"])
        file.size, file.digest = len(file.data), sha256(file.data).hexdigest()
        check_content(file, file.data)
    return file


def _decoded(text: Any) -> bytes:
    try:
        return b64decode("".join(text.split()), validate=True)
    except (ValueError, AttributeError):
        raise ValueError("`data` must be base64, with no `data:` in front") from None
