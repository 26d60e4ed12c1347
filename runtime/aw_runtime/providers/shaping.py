"""Adapts a stored history to what one model's server accepts. The stored history itself never changes."""

import re
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from aw_runtime.core.messages import Message, ToolCall
from aw_runtime.engine.attachments import left_out

NO_TEXT = "(no text)"
"""Sent in place of a blank message, which some providers refuse."""
_NO_REPLY = "(no reply)"
_NINE_CHARACTERS = re.compile(r"[A-Za-z0-9]{9}")
_LONGEST_ID = 40


def without_foreign_reasoning(messages: list[Message], origin: str, system: str) -> list[Message]:
    """Drop the reasoning that other models wrote. If a message has no origin, its blocks' provider decides."""
    return [
        _without_foreign(m, origin, system) if (m.reasoning or m.parts) and m.origin != origin else m
        for m in messages
    ]


def _without_foreign(message: Message, origin: str, system: str) -> Message:
    ours = message.origin is None and all(
        block.get("provider_name") == system for block in message.reasoning or ()
    )
    return message if ours else replace(message, reasoning=None, parts=None)


def with_accepted_ids(messages: list[Message], nine_characters: bool) -> list[Message]:
    """Give each call the id that the model gave it, or a substitute if the server would refuse that id."""
    ids: dict[str | None, str] = {}
    taken: set[str] = set()
    shaped = []
    for message in messages:
        if message.tool_calls:
            given = {part["call_id"]: part["given_id"] for part in message.parts or () if "given_id" in part}
            ids = {}
            for call in message.tool_calls:
                sent = given.get(call.id, call.id)
                unfit = not _NINE_CHARACTERS.fullmatch(sent) if nine_characters else len(sent) > _LONGEST_ID
                while sent in taken or (unfit and (nine_characters or not (given or message.origin))):
                    sent, unfit = blake2b(f"{sent}{call.id}".encode()).hexdigest()[:9], False
                taken.add(sent)
                if sent != call.id:
                    ids[call.id] = sent
            message = _with_ids(message, ids) if ids else message
        elif message.call_id in ids:
            message = replace(message, call_id=ids[message.call_id])
        shaped.append(message)
    return shaped


def _with_ids(message: Message, ids: dict[str | None, str]) -> Message:
    def renamed(blocks: tuple[dict[str, Any], ...] | None) -> tuple[dict[str, Any], ...] | None:
        return blocks and tuple(
            b | {"call_id": ids[b["call_id"]]} if b.get("call_id") in ids else b for b in blocks
        )

    calls = tuple(
        ToolCall(ids.get(call.id, call.id), call.name, call.args) for call in message.tool_calls or ()
    )
    return replace(
        message, tool_calls=calls, reasoning=renamed(message.reasoning), parts=renamed(message.parts)
    )


def alternating(messages: list[Message]) -> list[Message]:
    """Make the roles alternate, by merging user messages or by adding a placeholder reply.

    Many chat templates refuse `user` after anything but `assistant`, which happens when a turn ended with no
    reply.
    """
    shaped: list[Message] = []
    for message in messages:
        before = shaped[-1] if shaped and message.role == "user" else None
        if before and before.role == "user":
            text = "\n\n".join(filter(str.strip, (before.content, message.content)))
            shaped[-1] = Message(
                "user", text, attachments=(before.attachments or ()) + (message.attachments or ())
            )
            continue
        if before and before.role == "tool":
            shaped.append(Message("assistant", _NO_REPLY))
        shaped.append(message)
    return shaped


def without_earlier_extras(messages: list[Message]) -> list[Message] | None:
    """Drop files and reasoning from before the user's latest message. Returns None if there are none to drop.

    The files of messages that got no answer go first, since they may be why. The next call drops the rest,
    because a server may refuse what it once took: a signature may be for another key, or a new model may read no
    images.
    """
    latest = max((place for place, message in enumerate(messages) if message.role == "user"), default=0)
    with_extras = {
        place for place, m in enumerate(messages[:latest]) if m.reasoning or m.parts or m.attachments
    }
    unanswered = {
        place for place in with_extras if messages[place].role == messages[place + 1].role == "user"
    }
    chosen = unanswered or with_extras
    return (
        [_without_extras(m) if place in chosen else m for place, m in enumerate(messages)] if chosen else None
    )


def _without_extras(message: Message) -> Message:
    text = "\n".join(filter(None, (message.content, *map(left_out, message.attachments or ()))))
    return replace(message, content=text, reasoning=None, parts=None, attachments=None)
