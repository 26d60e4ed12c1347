"""Brings events of formats 1 to 7 up to date as they are read. No other module knows what those formats meant.

What is stored never changes. A run that an older release began gets an `Upgraded` event before its first new one,
and only the events before that are upgraded. Turns of the history need nothing: they have only gained fields.
"""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import takewhile
from typing import Any

from pydantic_core import to_json

from aw_runtime.core import events as e
from aw_runtime.core.arguments import Arguments, merged, with_defaults
from aw_runtime.core.fold import apply, start
from aw_runtime.core.state import State

Record = dict[str, Any]


def upgrade_record(record: Record) -> Record:
    """Give a stored event today's names and values, so that it can be validated."""
    match record:
        case {"type": "started"}:
            return {"format": 1} | record
        case {"type": "stopped", "code": str(code)}:  # The finer stop reasons had a field of their own.
            return record | {"reason": code}
        case {"type": "edited"}:
            return record | {"type": "merged"}
    return record


def upgrade_events(events: list[e.Event], records: list[Record]) -> list[e.Event]:
    """Fill in what older formats left unsaid. Raises LookupError if the events don't fit together."""
    old = [
        *takewhile(lambda event: not isinstance(event, e.Started | e.Upgraded) or event.format < 7, events)
    ]
    return [*_upgraded(old, records), *events[len(old) :]] if old else events


def as_recorded(planned: e.Parked, recorded: e.Parked, started: e.Started) -> e.Parked:
    """The planner's park as the run's own release would have made it. Before format 6, a park had no `also`."""
    if started.format < 6 and "also" not in recorded.details:
        planned.details.pop("also", None)
    return planned


def _upgraded(events: list[e.Event], records: list[Record]) -> Iterator[e.Event]:
    started = events[0]
    assert isinstance(started, e.Started)
    _restore_effects(events)
    state = start(started)
    yield started
    for event, record in zip(events[1:], records[1:], strict=False):
        _fill_in(event, record, state)
        apply(state, event)
        yield event
        if (
            started.format < 6
            and state.pending_reply
            and not any(h.spec.guardrails for h in state.holders.values())
        ):
            # A result that ended the turn was the reply at once, with no check against the output schema.
            apply(state, passed := e.Guarded(at=event.at))
            yield passed


def _fill_in(event: e.Event, record: Record, state: State) -> None:
    match event:
        case e.Answered():
            for checked in event.calls:
                if checked.schema and checked.args is None:
                    # Before format 6, only the schema had the defaults.
                    checked.args, checked.defaults_hidden = _with_defaults(checked.call.args, checked), True
        case e.Edited() if record["type"] == "edited":  # Before format 6, an edit replaced whole objects.
            event.defaults_hidden = True
            for call_id, changes in event.edit.items():
                checked = state.pending(call_id).checked
                event.written[call_id] = checked.call.args | changes
                if checked.schema:
                    event.args[call_id] = _with_defaults(event.written[call_id], checked)
        case e.Edited():
            for call_id, changes in event.edit.items():
                event.written[call_id] = merged(state.pending(call_id).checked.call.args, changes)
        case e.Intended(key=""):  # Keys used to be made from the run's id, and weren't stored.
            call = state.pending(event.call_id).checked.call
            event.key = f"{state.start.run_id}-{blake2b(to_json(call), digest_size=8).hexdigest()}"
        case e.Recovered() if state.start.format < 6 and _has_a_time_budget(state):
            event.at = state.last_at  # The time with no replica counted, so let the next event count it.
        case e.Ended() if state.ending and event.reason in ("error", "timeout"):
            event.reason = state.ending.reason


def _with_defaults(args: Arguments, checked: e.CheckedCall) -> Arguments:
    return dict(with_defaults(args, checked.schema, checked.schema or {}))


def _has_a_time_budget(state: State) -> bool:
    return any(holder.spec.budgets and holder.spec.budgets.max_wall_time_seconds for holder in state.everyone)


def _restore_effects(events: list[e.Event]) -> None:
    """Before format 6, an idempotent call in flight was stored as a write. A call that parked as a write stays so."""
    idempotent = {event.call_id for event in events if isinstance(event, e.Intended) and event.idempotent}
    parks = [event for event in events if isinstance(event, e.Parked)]
    idempotent -= {park.details.get("call", {}).get("call_id") for park in parks}
    for checked in (checked for event in events if isinstance(event, e.Answered) for checked in event.calls):
        if checked.call.id in idempotent:
            checked.effect = "idempotent"
