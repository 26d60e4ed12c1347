"""The stored forms: a journal is JSON lines, and a turn of the history is one JSON object.

A record from a later release is refused here, with LaterRecord. Fields that this release doesn't know are ignored.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from aw_digits import loads, write
from aw_runtime.core.events import FORMAT, Answered, Delegated, Event, HandedOff, Sparse, Started, Stopped
from aw_runtime.core.fold import fold
from aw_runtime.core.history import Fitted, StaffAct, Summary, Transcript
from aw_runtime.core.messages import Message, ToolSchema
from aw_runtime.core.state import State
from aw_runtime.core.upgrade import Record, upgrade_events, upgrade_record


class Unreadable(Exception):
    """A stored record is damaged, or was written in a later format."""


class LaterRecord(Unreadable):
    """A later release wrote the record, and can read it."""


@dataclass(kw_only=True)
class _StoredTurn:
    """A Transcript's messages, and its attributes under the same names."""

    format: int
    messages: Annotated[list[Message], Field(min_length=1)]
    summary: Summary | None = None
    fitted: Fitted | None = None
    refused: Sparse[bool] = False
    run_id: str | None = None
    side: Sparse[bool] = False
    own_reply: Annotated[str | None, Field(alias="reply")] = None
    handed: Sparse[dict[str, str]] = field(default_factory=dict)
    acts: Sparse[list[str]] = field(default_factory=list)
    unsettled: Sparse[dict[str, str]] = field(default_factory=dict)
    superseded_by: str | None = None
    user: str | None = None
    agent: str | None = None
    parked: Sparse[bool] = False
    with_human: Sparse[bool] = False
    act: StaffAct | None = None


_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])
_TURN = TypeAdapter(_StoredTurn)
_TOOLS = TypeAdapter(tuple[ToolSchema, ...])


def encode_event(event: Event) -> bytes:
    return write(event, _EVENT.dump_json, exclude_none=True)[0] + b"\n"


def decode_journal(journal: bytes) -> list[Event]:
    records, events = [], []
    for number, line in enumerate(journal.splitlines(), 1):
        records.append(record := _parse(line, f"event {number}"))
        events.append(_validate(_EVENT, upgrade_record(record), f"event {number}"))
    if not events or not isinstance(events[0], Started):
        raise Unreadable("the journal has no first event")
    with _events_must_fit():
        return upgrade_events(events, records)


def decode_run(journal: bytes) -> tuple[list[Event], State]:
    events = decode_journal(journal)
    with _events_must_fit():
        return events, fold(events)


def decode_state(journal: bytes) -> State:
    return decode_run(journal)[1]


def shared_parts(event: Event) -> list[bytes]:
    """The parts of an encoded event that many runs have in common: agents' settings, and their tools' schemas."""
    match event:
        case Started():
            specs = [event.spec, *event.route]
        case HandedOff() | Delegated():
            specs = [event.spec]
        case Answered() | Stopped() if event.given and event.given.offered:
            return [_TOOLS.dump_json(event.given.offered, exclude_none=True)]
        case _:
            return []
    return [spec.model_dump_json(exclude_none=True).encode() for spec in specs]


def encode_turn(messages: list[Message]) -> bytes:
    turn = messages if isinstance(messages, Transcript) else Transcript(messages)
    stored = _StoredTurn(format=FORMAT, messages=turn, **vars(turn))
    return write(stored, _TURN.dump_json, exclude_none=True, by_alias=True)[0]


def decode_turn(stored: bytes) -> Transcript:
    what = "a turn of the history"
    fields = vars(_validate(_TURN, _parse(stored, what), what))
    del fields["format"]
    return Transcript(**fields)


def _parse(stored: bytes, what: str) -> Record:
    try:
        record = loads(stored)
    except (ValueError, RecursionError):
        raise Unreadable(f"{what} can't be read (json_invalid)") from None
    if not isinstance(record, dict):
        raise Unreadable(f"{what} can't be read (dict_type)")
    if isinstance(version := record.get("format"), int) and version > FORMAT:
        raise LaterRecord(f"it has format {version}, and this release reads up to {FORMAT}")
    return record


def _validate(adapter: TypeAdapter[Any], record: Record, what: str) -> Any:
    """Damage spoils the JSON or loses fields. An event or a value that we don't know is a later release's."""
    try:
        return adapter.validate_python(record, extra="ignore")
    except ValidationError as error:
        kinds = [fault["type"] for fault in error.errors()]
    if "union_tag_invalid" in kinds or "literal_error" in kinds:
        raise LaterRecord(f"{what} is of a kind that this release doesn't know")
    raise Unreadable(f"{what} can't be read ({kinds[0]})")


@contextmanager
def _events_must_fit() -> Iterator[None]:
    try:
        yield
    except LookupError as error:
        raise Unreadable(f"its events don't fit together ({error})") from None
