"""The stored forms: a journal is JSON lines, and a turn of history is one JSON object."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from aw_runtime.core.events import FORMAT, Event, Started
from aw_runtime.core.fold import fold
from aw_runtime.core.messages import Message, ToolCall
from aw_runtime.core.state import State


class Unreadable(Exception):
    """A stored record is damaged, or was written in a later format."""


@dataclass(slots=True)
class _StoredTurn:
    format: int
    messages: list[Message]


_AnyEvent: Any = Annotated[Event, Field(discriminator="type")]


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    """Built on first use, so that a replica starts with only those it needs."""
    return TypeAdapter(kind)


def encode_event(event: Event) -> bytes:
    kind: type = type(event)
    return _adapter(kind).serializer.to_json(event, exclude_none=True) + b"\n"


def decode_journal(journal: bytes) -> list[Event]:
    events: list[Event] = []
    for number, line in enumerate(journal.splitlines(), 1):
        try:
            events.append(_adapter(_AnyEvent).validate_json(line, extra="ignore"))
        except ValidationError as error:
            raise Unreadable(f"event {number} can't be read ({error.errors()[0]['type']})") from None
    if not events or not isinstance(events[0], Started):
        raise Unreadable("the journal has no first event")
    _check_format(events[0].format)
    return events


def decode_state(journal: bytes) -> State:
    events = decode_journal(journal)
    try:
        return fold(events)
    except LookupError as error:
        raise Unreadable(f"its events don't fit together ({error})") from None


def encode_turn(messages: list[Message]) -> bytes:
    return _adapter(_StoredTurn).serializer.to_json(_StoredTurn(FORMAT, messages), exclude_none=True)


def decode_turn(stored: bytes) -> list[Message]:
    """By hand, since each turn reads twenty of these and a validator takes three times as long."""
    try:
        turn = from_json(stored)
        _check_format(turn["format"])
        return [Message(m["role"], m["content"]) if len(m) == 2 else _message(m) for m in turn["messages"]]
    except (ValueError, LookupError, TypeError) as error:
        raise Unreadable(f"a turn of the history can't be read ({type(error).__name__})") from None


def _message(stored: dict[str, Any]) -> Message:
    calls, reasoning = stored.get("tool_calls"), stored.get("reasoning")
    return Message(
        stored["role"],
        stored["content"],
        tuple(ToolCall(call["id"], call["name"], call["args"]) for call in calls) if calls else None,
        tuple(reasoning) if reasoning else None,
        stored.get("call_id"),
        stored.get("name"),
        stored.get("is_error"),
    )


def _check_format(version: int) -> None:
    if version > FORMAT:
        raise Unreadable(f"it has format {version}, and this release reads up to {FORMAT}")
