"""The stored forms: a journal is JSON lines, and a turn of history is one JSON object."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from aw_digits import loads, write
from aw_runtime.core.events import FORMAT, Answered, Event, Intended, Parked, Retrieved, Started
from aw_runtime.core.fold import fold
from aw_runtime.core.history import Fitted, Summary, Transcript
from aw_runtime.core.messages import Attachment, Message, ToolCall
from aw_runtime.core.state import State


class Unreadable(Exception):
    """A stored record is damaged, or was written in a later format."""


class LaterRecord(Unreadable):
    """A later release wrote it, and can read it."""


@dataclass(slots=True)
class _StoredTurn:
    format: int
    messages: list[Message]
    summary: Summary | None
    fitted: Fitted | None
    refused: bool | None
    run_id: str | None
    side: bool | None
    reply: str | None
    handed: dict[str, str] | None
    acts: list[str] | None
    unsettled: dict[str, str] | None
    superseded_by: str | None


_AnyEvent: Any = Annotated[Event, Field(discriminator="type")]


_RETRIEVED = re.compile(rb'^\{"at":[^,]*,"type":"retrieved".*', re.MULTILINE)
_SPEC = {"spec"}
_DIGITS = b',"digits":true}'
"""Ends a record that holds a Number. Others are read by the faster parser, which rounds."""


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    """Built on first use, so that a replica starts with only those it needs."""
    return TypeAdapter(kind)


@cache
def _encoder(kind: type) -> Callable[..., bytes]:
    return partial(_adapter(kind).serializer.to_json, exclude_none=True)


def prepare_to_read() -> None:
    """The first reading takes tens of milliseconds, which a turn at its deadline doesn't have."""
    _adapter(_AnyEvent)


def encode_event(event: Event) -> bytes:
    kind: type = type(event)
    if isinstance(event, Started):  # An agent's settings are most of it, and the same each time.
        return b'%b,"spec":%b}\n' % (_encoder(kind)(event, exclude=_SPEC)[:-1], event.spec.encoded)
    return _encode(event) + b"\n"


def _encode(record: Any) -> bytes:
    kind: type = type(record)
    encoded, has_digits = write(record, _encoder(kind))
    return encoded[:-1] + _DIGITS if has_digits else encoded


def _decode_event(line: bytes) -> Event:
    event: Event = _adapter(_AnyEvent).validate_json(line, extra="ignore")
    return (
        _adapter(_AnyEvent).validate_python(loads(line), extra="ignore") if line.endswith(_DIGITS) else event
    )


def decode_journal(journal: bytes) -> list[Event]:
    events: list[Event] = []
    for number, line in enumerate(journal.splitlines(), 1):
        try:
            events.append(event := _decode_event(line))
        except ValidationError as error:
            raise _why_unreadable(number, line, error) from None
        if isinstance(event, Started):
            _check_format(event.format)
    if not events or not isinstance(events[0], Started):
        raise Unreadable("the journal has no first event")
    _restore_effects(events)
    return events


def _why_unreadable(number: int, line: bytes, error: ValidationError) -> Unreadable:
    """Damage spoils the JSON or loses fields. An event or a value that we don't know is a later release's."""
    kinds = [fault["type"] for fault in error.errors()]
    fields = {} if "json_invalid" in kinds else from_json(line)
    if isinstance(fields, dict) and isinstance(version := fields.get("format"), int):
        _check_format(version)
    if "union_tag_invalid" in kinds or "literal_error" in kinds:
        return LaterRecord(f"event {number} is of a kind that this release doesn't know")
    return Unreadable(f"event {number} can't be read ({kinds[0]})")


def blank_facts(journal: bytearray) -> int:
    """Empty the facts that a run was shown, so that erasing a user's leaves no copy in each of their sessions.

    Returns the first offset changed. The change keeps the journal's length.
    """
    changed = len(journal)
    for found in _RETRIEVED.finditer(bytes(journal)):
        event = _adapter(Retrieved).validate_json(found[0], extra="ignore")
        blank = encode_event(replace(event, facts=("",) * len(event.facts), saved=None)).rstrip()
        if any(event.facts) and len(blank) <= len(found[0]):
            journal[found.start() : found.end()] = blank.ljust(len(found[0]))
            changed = min(changed, found.start())
    return changed


def _restore_effects(events: list[Event]) -> None:
    """Before format 6, an idempotent call in flight was stored as a write. One that was parked as such stays so."""
    idempotent = {event.call_id for event in events if isinstance(event, Intended) and event.idempotent}
    idempotent -= {
        event.details.get("call", {}).get("call_id") for event in events if isinstance(event, Parked)
    }
    for checked in (checked for event in events if isinstance(event, Answered) for checked in event.calls):
        if checked.call.id in idempotent:
            checked.effect = "idempotent"


def decode_state(journal: bytes) -> State:
    return decode_run(journal)[1]


def decode_run(journal: bytes) -> tuple[list[Event], State]:
    events = decode_journal(journal)
    try:
        return events, fold(events)
    except LookupError as error:
        raise Unreadable(f"its events don't fit together ({error})") from None


def encode_turn(turn: list[Message]) -> bytes:
    """A release that knows nothing of summaries loses nothing by them: the history stays whole."""
    t = turn if isinstance(turn, Transcript) else Transcript(turn)
    version = FORMAT if t.unsettled else 2 if t and t[0].attachments else 1
    stored = _StoredTurn(
        version,
        t,
        t.summary,
        t.fitted,
        t.refused,
        t.run_id,
        t.side,
        t.own_reply,
        t.handed,
        t.acts,
        t.unsettled,
        t.superseded_by,
    )
    return _encode(stored)


def decode_turn(stored: bytes) -> Transcript:
    """By hand, since each turn reads twenty of these and a validator takes three times as long."""
    try:
        fields = loads(stored) if stored.endswith(_DIGITS) else from_json(stored, cache_strings="keys")
        _check_format(fields["format"])
        turn = Transcript(
            [Message(m["role"], m["content"]) if len(m) == 2 else _message(m) for m in fields["messages"]]
        )
        if not turn:
            raise ValueError
        turn.run_id = fields.get("run_id")
        if len(fields) > (3 if turn.run_id else 2):
            if summary := fields.get("summary"):
                turn.summary = Summary(summary["text"], summary["keeps"])
            if fitted := fields.get("fitted"):
                turn.fitted = Fitted(fitted["origin"], fitted["turns"], fitted.get("result_chars"))
            turn.refused, turn.side, turn.own_reply = map(fields.get, ("refused", "side", "reply"))
            turn.handed, turn.acts = fields.get("handed"), fields.get("acts")
            turn.unsettled, turn.superseded_by = fields.get("unsettled"), fields.get("superseded_by")
        return turn
    except (ValueError, LookupError, TypeError) as error:
        raise Unreadable(f"a turn of the history can't be read ({type(error).__name__})") from None


def _message(stored: dict[str, Any]) -> Message:
    calls, reasoning = stored.get("tool_calls"), stored.get("reasoning")
    parts, files = stored.get("parts"), stored.get("attachments")
    return Message(
        stored["role"],
        stored["content"],
        tuple([ToolCall(call["id"], call["name"], call["args"]) for call in calls]) if calls else None,
        tuple(reasoning) if reasoning else None,
        stored.get("call_id"),
        stored.get("name"),
        stored.get("is_error"),
        stored.get("origin"),
        tuple(parts) if parts else None,
        _adapter(tuple[Attachment, ...]).validate_python(files) if files else None,
    )


def _check_format(version: int) -> None:
    if version > FORMAT:
        raise LaterRecord(f"it has format {version}, and this release reads up to {FORMAT}")
