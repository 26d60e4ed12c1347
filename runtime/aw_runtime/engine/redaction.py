"""Says which parts of a turn are redacted, and which are left alone."""

from base64 import b64decode, b64encode
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any

from aw_runtime.core.events import Given, Stopped
from aw_runtime.core.media import OFFICE_TYPES, PDF, TEXT_TYPES
from aw_runtime.core.messages import Attachment, ModelAnswer
from aw_runtime.core.state import State
from aw_runtime.core.stops import Stop
from aw_runtime.core.values import as_text, clean, jsonable, loggable, parse_reply, salvage
from aw_runtime.documents.attachments import text_of_document, type_of
from aw_runtime.documents.parts import UnreadableFile, decode
from aw_runtime.engine.attachments import Files
from aw_runtime.engine.hooks import hook_failed
from aw_runtime.engine.parts import Redactor
from aw_runtime.engine.usercode import in_thread

_IDS = ("session_id", "park_id", "token", "by")
_SIGNATURES = ("signature", "data", "thought_signature", "encrypted_content")


async def redact_start(state: State, redactor: Redactor | None, files: Files | None) -> None:
    """Give a new run its redacted text, input and attachments. Raises Stop."""
    assert state.unredacted
    start, sent = state.start, state.unredacted
    text, given, attachments = sent.text, sent.input, [*sent.attachments]
    try:
        if redactor:
            text = await redactor.redact(text)
            given = await redact_input(given, redactor, start.user, ("attachments",) if attachments else ())
            attachments = [await _redact_file(file, redactor, files) for file in attachments]
    except Stop:
        raise
    except Exception as error:
        raise hook_failed(error) from None
    if files:
        attachments = [await files.keep(file) for file in attachments]
    start.text, start.input, start.attachments = text, given, tuple(attachments)


async def _redact_file(file: Attachment, redactor: Redactor, files: Files | None) -> Attachment:
    """Redact a file's name and text. A text that changes becomes a new file, with its bytes as `data`."""
    file = replace(file, name=await redactor.redact(file.name))
    if file.media_type not in TEXT_TYPES:
        return file
    async with files.room_for(file.size) if files else nullcontext():
        sent = await files.read(file) if files else file.data
        data = sent and (await redactor.redact(sent.decode())).encode()
    if data is None or data == sent:
        return file
    return replace(file, object=None, digest=sha256(data).hexdigest(), size=len(data), data=data)


async def _redact_entry(entry: Any, redactor: Redactor, as_sent: tuple[str, ...]) -> Any:
    """Redact an entry of `input.attachments`, whose base64 may hide a text. The fields `as_sent` are left alone."""
    if not isinstance(entry, dict):
        return await redactor.redact(entry)
    kept = {name: entry[name] for name in as_sent if name in entry}
    if "data" in entry and (text := await in_thread(partial(_text_in, entry))):
        masked = await redactor.redact(text)
        kept["data"] = entry["data"] if masked == text else b64encode(masked.encode()).decode()
    rest: dict[str, Any] = await redactor.redact({k: v for k, v in entry.items() if k not in kept})
    return rest | kept


def _text_in(entry: dict[str, Any]) -> str | None:
    """The text in an entry's `data`. Anything but a picture or a PDF may have text, whatever its label."""
    try:
        data = b64decode(entry["data"])
    except (ValueError, TypeError):
        return None
    kind = type_of(data, str(entry.get("media_type")).strip().lower(), str(entry.get("name")))
    with suppress(UnreadableFile):
        if kind.startswith(("image/", PDF)):
            return None
        return text_of_document(data, kind) if kind in OFFICE_TYPES else decode(data)
    return data.decode(errors="replace")


async def redact_input(given: Any, redactor: Redactor, user: str | None, left_alone: tuple[str, ...]) -> Any:
    """Redact a request's input. A `user_id` that has a match becomes the digest `user`, so that users stay apart.

    With `attachments` among the fields `left_alone`, only their names and texts are redacted.
    """
    if not isinstance(given := salvage(given), dict):
        return await redactor.redact(given)
    kept = {name: given[name] for name in (*_IDS, *left_alone) if name in given}
    if isinstance(entries := given.get("attachments"), list):
        as_sent = ("url", "object", "data") if "attachments" in left_alone else ()
        kept["attachments"] = [await _redact_entry(entry, redactor, as_sent) for entry in entries]
    rest: dict[str, Any] = await redactor.redact({k: v for k, v in given.items() if k not in kept})
    if user and rest.get("user_id") != given["user_id"]:
        kept["user_id"] = user
    return rest | kept


async def redact_answer(answer: ModelAnswer, redactor: Redactor, is_data: bool) -> None:
    """Redact an answer in place. An answer that `is_data` is redacted value by value, so that it stays JSON."""
    text = clean(answer.text)
    try:
        data = parse_reply(text) if is_data else text
    except ValueError:
        data = text
    redacted = await redactor.redact(data)
    # Data is always written anew, since its text may have more: a key that is there twice.
    answer.text = redacted if data is text else as_text([redacted])[1:-1]
    if answer.follow_up:
        answer.follow_up = await redactor.redact(clean(answer.follow_up))
    if answer.reasoning:
        answer.reasoning = tuple(
            [await _redact_thought(block, redactor) for block in jsonable(answer.reasoning)]
        )


async def _redact_thought(block: Any, redactor: Redactor) -> Any:
    """Redact a block of reasoning, unless it is signed: a provider refuses a signed block that has changed."""
    if isinstance(block, list):
        return [await _redact_thought(item, redactor) for item in block]
    if not isinstance(block, dict):
        return await redactor.redact(block)
    if any(map(block.get, _SIGNATURES)) or "call_id" in block:
        return block
    return {
        name: item if name == "id" else await _redact_thought(item, redactor) for name, item in block.items()
    }


async def redact_given(given: Given, redactor: Redactor) -> None:
    """Redact the record of what hooks added to a request. The model gets that as the hooks wrote it."""
    given.system_prompt = given.system_prompt and await redactor.redact(given.system_prompt)
    for part in given.messages:
        if isinstance(part, dict):
            part["content"] = await redactor.redact(part.get("content"))


async def redact_detail(detail: str, redactor: Redactor) -> str:
    """Redact a failure's details. If the redaction fails too, keep only the part that quotes nothing."""
    with suppress(Exception):
        return str(await redactor.redact(detail))
    return loggable(detail)


async def redact_stop(event: Stopped, redactor: Redactor) -> None:
    event.detail = event.detail and await redact_detail(event.detail, redactor)
    try:
        event.message, event.reply = await redactor.redact([event.message, event.reply])
    except Exception as error:
        event.message, event.reply = f"The agent failed ({type(error).__name__}).", ""
