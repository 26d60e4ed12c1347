"""Reads the entries of `input.attachments`, and says which agents of a team are shown which files."""

from base64 import b64decode
from collections.abc import Sequence
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit

from aw_runtime.core.media import MEDIA_TYPES, OFFICE_TYPES, TEXT_TYPES, matching
from aw_runtime.core.messages import Attachment
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import State

MAX_FILES, MAX_BYTES = 10, 20 * 2**20
_LONGEST = {"name": 255, "url": 8192, "object": 1024}
_SOURCES = ("data", "url", "object")


class InvalidAttachment(ValueError):
    def __init__(self, problem: str, number: int | None = None, name: Any = None) -> None:
        named = f" (in {name[:255]!r})" if isinstance(name, str) else ""
        super().__init__(f"input.attachments{'' if number is None else f'[{number}]'}: {problem}{named}.")


def taken_by(team: Sequence[AgentSpec]) -> list[str]:
    """The media types that any of the agents takes."""
    taken = {kind for spec in team for kind in matching(spec.attachments)}
    return [kind for kind in MEDIA_TYPES if kind in taken]


def shown_to(state: State) -> list[str]:
    """The media types that the agent at work is shown. An agent with no setting has the first agent's."""
    if state.spec.attachments is None and not state.start.spec.colleagues:
        return [*MEDIA_TYPES]  # The agent takes no files now, but its history may have some.
    settings = [holder.spec.attachments for holder in state.holders.values()]
    return matching(settings[0] if state.spec.attachments is None else state.spec.attachments)


def read_attachments(given: Any, team: Sequence[AgentSpec]) -> list[Attachment]:
    """Read the attachments in a request's input. A file with no `url` still needs `open_attachment`."""
    entries = given.get("attachments") if isinstance(given, dict) else None
    if entries in (None, "") or not (taken := taken_by(team)):  # Greentic's runner sends "" for none.
        return []
    if not isinstance(entries, list):
        raise InvalidAttachment("it must be a list")
    if len(entries) > MAX_FILES:
        raise InvalidAttachment(f"there may be at most {MAX_FILES}")
    files = []
    for number, entry in enumerate(entries):
        try:
            files.append(file := _read(entry))
            if file.url:
                _check_address(file, taken, any(spec.redact for spec in team))
        except ValueError as error:
            raise InvalidAttachment(
                str(error), number, isinstance(entry, dict) and entry.get("name")
            ) from None
    return files


def without_data(given: dict[str, Any]) -> dict[str, Any]:
    """The input without its attachments' bytes, as the journal records it."""
    return given | {
        "attachments": [{k: v for k, v in e.items() if k != "data"} for e in given["attachments"]]
    }


def check_size(file: Attachment) -> None:
    if file.size > MAX_BYTES:
        raise ValueError("it is over 20 MiB")


def check_type(media_type: str, taken: list[str]) -> None:
    if media_type not in taken:
        raise ValueError(f"this agent doesn't take {media_type[:100]!r}, only {', '.join(taken)}")


def _read(entry: Any) -> Attachment:
    if isinstance(entry, dict) and str(entry.get("url")).startswith("artifact://"):
        raise ValueError(
            "only Greentic's runner can read an artifact:// address; have the flow send `media_type`, "
            "with the file as `data` in base64 or at an https `url`"
        )
    if not isinstance(entry, dict) or not isinstance(entry.get("media_type"), str):
        instead = ", not a `mime_type`" if isinstance(entry, dict) and "mime_type" in entry else ""
        raise ValueError(f"it must be an object with a `media_type`{instead}")
    kind = entry["media_type"].partition(";")[0].strip().lower().replace("image/jpg", "image/jpeg")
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
        check_size(file)
    return file


def _check_address(file: Attachment, taken: list[str], redacts: bool) -> None:
    """Check a `url` by its declared media type, since we never fetch it."""
    check_type(file.media_type, taken)
    if file.media_type in OFFICE_TYPES:
        raise ValueError("a model can't read this type at a `url`; send the file itself")
    if redacts and file.media_type in TEXT_TYPES:
        raise ValueError("this agent redacts text, which it can't do at a `url`; send the file itself")


def _decoded(text: Any) -> bytes:
    try:
        return b64decode("".join(text.split()), validate=True)
    except (ValueError, AttributeError):
        raise ValueError("`data` must be base64, with no `data:` in front") from None
