"""Puts attachments' bytes into a request, for as long as a model call lasts. Records hold only their names."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from typing import Protocol

from aw_runtime.core.attachments import shown_to
from aw_runtime.core.media import TEXT_TYPES
from aw_runtime.core.messages import Attachment, Message, ModelRequest
from aw_runtime.core.state import State
from aw_runtime.engine.parts import Redactor

EARLIER_BYTES = 20 * 2**20
"""Earlier messages' files are sent, newest first, while a request has no more than this."""
EARLIER_FILES = 20


class Files(Protocol):
    """Where a session's attachments are."""

    def room_for(self, size: int) -> AbstractAsyncContextManager[object]:
        """Wait until this many bytes may be held in memory."""

    async def read(self, attachment: Attachment) -> bytes | None:
        """The file's bytes. None if the file is gone, or is no longer what was sent."""

    async def keep(self, attachment: Attachment) -> Attachment:
        """Store a file of the turn's own message, once it has been redacted. Returns it as records name it."""


@asynccontextmanager
async def with_files(
    request: ModelRequest, files: Files | None, state: State, redactor: Redactor | None
) -> AsyncIterator[ModelRequest]:
    """The request, with the files that the agent at work takes. With no `files`, messages hold their bytes."""
    if not any(message.attachments for message in request.messages):
        yield request
        return
    shown = shown_to(state)
    # A sub-agent may redact more than was redacted when the files came.
    redactor = redactor if state.callers else None
    request = replace(
        request, messages=[await _with_shown_files(shown, m, redactor) for m in request.messages]
    )
    wanted = [file for file in _files_to_send(request.messages) if not file.url]
    async with files.room_for(sum(file.size for file in wanted)) if files else nullcontext():
        loaded = {id(f): await files.read(f) if files and f.data is None else f.data for f in wanted}
        messages = [_with_data(message, loaded) for message in request.messages]
        if redactor:
            await _redact_texts(messages, redactor)
        yield replace(request, messages=messages)


async def _with_shown_files(shown: list[str], message: Message, redactor: Redactor | None) -> Message:
    """Keep only the files of the `shown` types. The rest are named, so that the model can pass the message on."""
    if not message.attachments:
        return message
    files = [replace(f, name=await redactor.redact(f.name)) if redactor else f for f in message.attachments]
    others = [file for file in files if (file.read_from or file.media_type) not in shown]
    notes = [f"[The attachment {file.name or file.media_type} is not shown to you.]" for file in others]
    return replace(
        message,
        content="\n".join(filter(None, (message.content, *notes))),
        attachments=tuple(file for file in files if file not in others) or None,
    )


async def _redact_texts(messages: list[Message], redactor: Redactor) -> None:
    for file in (file for message in messages for file in message.attachments or ()):
        if file.data and file.media_type in TEXT_TYPES:
            file.data = (await redactor.redact(file.data.decode())).encode()


def _files_to_send(messages: list[Message]) -> list[Attachment]:
    """The files to send: the latest message's whatever their size, and earlier files within the limits."""
    wanted: list[Attachment] = []
    for message in reversed(messages):
        more = [*wanted, *(message.attachments or ())]
        if wanted and (len(more) > EARLIER_FILES or sum(file.size for file in more) > EARLIER_BYTES):
            break
        wanted = more
    return wanted


def _with_data(message: Message, loaded: dict[int, bytes | None]) -> Message:
    if not message.attachments:
        return message
    files = [replace(file, data=loaded.get(id(file))) for file in message.attachments]
    notes = [left_out(file) for file in files if file.data is None and not file.url]
    return replace(
        message,
        content="\n".join(filter(None, (message.content, *notes))),
        attachments=tuple(file for file in files if file.data is not None or file.url) or None,
    )


def left_out(file: Attachment) -> str:
    return f"[The attachment {file.name or file.media_type} is no longer available.]"
