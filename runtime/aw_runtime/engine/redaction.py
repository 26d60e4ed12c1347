"""Says which parts of a turn are redacted, and which are left alone."""

from contextlib import suppress
from typing import Any

from aw_runtime.core.events import Stopped
from aw_runtime.core.messages import ModelAnswer
from aw_runtime.core.state import State
from aw_runtime.core.values import as_text, clean, jsonable, parse_reply, salvage
from aw_runtime.engine.faults import loggable
from aw_runtime.engine.hooks import hook_failed
from aw_runtime.engine.parts import Redactor

_IDS = ("session_id", "park_id", "token", "by")
_SIGNATURES = ("signature", "data", "thought_signature", "encrypted_content")


async def redact_start(state: State, redactor: Redactor | None) -> None:
    """Give a new run its text and input. Raises Stop."""
    assert state.unredacted
    start, (text, given) = state.start, state.unredacted
    try:
        if redactor:
            left_alone = ("attachments",) if start.attachments else ()
            text, given = (
                await redactor.redact(text),
                await redact_input(given, redactor, start.user, left_alone),
            )
    except Exception as error:
        raise hook_failed(error) from None
    start.text, start.input = text, given


async def redact_input(given: Any, redactor: Redactor, user: str | None, left_alone: tuple[str, ...]) -> Any:
    """`user` takes the place of `user_id`."""
    if not isinstance(given := salvage(given), dict):
        return await redactor.redact(given)
    kept = {name: given[name] for name in (*_IDS, *left_alone) if name in given}
    kept |= {"user_id": user} if user else {}
    rest: dict[str, Any] = await redactor.redact({k: v for k, v in given.items() if k not in kept})
    return rest | kept


async def redact_answer(answer: ModelAnswer, redactor: Redactor, is_data: bool) -> None:
    """An answer that `is_data` is redacted value by value, so that it stays JSON."""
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
    """A provider refuses a signed one that has been changed."""
    if isinstance(block, list):
        return [await _redact_thought(item, redactor) for item in block]
    if not isinstance(block, dict):
        return await redactor.redact(block)
    if any(map(block.get, _SIGNATURES)) or "call_id" in block:
        return block
    return {
        name: item if name == "id" else await _redact_thought(item, redactor) for name, item in block.items()
    }


async def redact_detail(detail: str, redactor: Redactor) -> str:
    """It may quote an exception's text. If the redaction fails too, only the part that quotes nothing is kept."""
    with suppress(Exception):
        return str(await redactor.redact(detail))
    return loggable(detail)


async def redact_stop(event: Stopped, redactor: Redactor) -> None:
    event.detail = event.detail and await redact_detail(event.detail, redactor)
    try:
        event.message, event.reply = await redactor.redact([event.message, event.reply])
    except Exception as error:
        event.message, event.reply = f"The agent failed ({type(error).__name__}).", None
