"""Turns files into `input.attachments`: in the message if they fit, and else in the object store."""

import asyncio
import mimetypes
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from aw_bridge.connection.errors import Denied, Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.jetstream.api import ApiError
from aw_bridge.jetstream.objects import Objects

MAX_FILES, MAX_BYTES = 10, 20 * 2**20

File = str | PathLike[str] | Mapping[str, Any]
"""A path, or an entry of `input.attachments` whose `data` may be bytes."""


class OverLimit(Exception):
    """The attachments exceed the service's limits, so nothing is sent."""


async def read_files(files: Iterable[File]) -> list[dict[str, Any]]:
    files = [files] if isinstance(files, str | PathLike | Mapping) else list(files)
    if len(files) > MAX_FILES:
        raise OverLimit(f"input.attachments: there may be at most {MAX_FILES}.")
    entries = [dict(f) if isinstance(f, Mapping) else await asyncio.to_thread(_read, Path(f)) for f in files]
    for number, entry in enumerate(entries):
        if isinstance(entry.get("data"), bytes) and len(entry["data"]) > MAX_BYTES:
            raise OverLimit(f"input.attachments[{number}]: it is over 20 MiB.")
    return entries


def _read(path: Path) -> dict[str, Any]:
    """Read a file. The media type is only a guess, which the service corrects from the bytes and the name."""
    kind = mimetypes.types_map.get(path.suffix.lower(), "application/octet-stream")
    with path.open("rb") as file:
        return {
            "media_type": kind,
            "name": path.name.encode(errors="replace").decode(),
            "data": file.read(MAX_BYTES + 1),
        }


async def place_files(
    entries: list[dict[str, Any]], room: int, store: Callable[[bytes], Awaitable[str]]
) -> None:
    """Put the smallest files in the message, up to `room` bytes, and the rest in the object store."""
    with_bytes = [entry for entry in entries if isinstance(entry.get("data"), bytes)]
    for entry in sorted(with_bytes, key=lambda entry: len(entry["data"])):
        data = entry.pop("data")
        if (room := room - (len(data) + 2) // 3 * 4) >= 0 or not data:
            entry["data"] = b64encode(data).decode()
        else:
            entry["object"] = await store(data)


async def upload(link: Link, root: str, tenant: str, session: str, data: bytes) -> str:
    """Store a file and return its object's name. The upload restarts after a lost connection."""
    while True:
        socket = await link.connected()
        try:
            return await Objects(socket).put(root, tenant, session, data)
        except Unavailable as error:
            passing = error.passing if isinstance(error, ApiError) else socket.closed.is_set()
            if isinstance(error, Denied) or not passing:
                raise Unavailable(
                    f"an attachment is too large for a message, and can't be stored: {error}"
                ) from None
        await asyncio.sleep(0.1)
