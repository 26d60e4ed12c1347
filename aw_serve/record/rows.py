"""Makes a run's row from its journal."""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import pairwise
from typing import Any, Literal

from pydantic_core import to_json

from aw_runtime.core.codec import shared_parts
from aw_runtime.core.events import Answered, Event, Parked, ToolEnded, ToolLost
from aw_runtime.core.keys import user_id_of, user_in
from aw_runtime.core.result import outcome_of
from aw_runtime.core.state import State
from aw_runtime.core.values import clean
from aw_serve.record.values import RunRow
from aw_serve.record.words import words_of

_TITLE_LETTERS = 120


def key_of(text: str) -> str:
    """Stands for a user's text in an indexed column, where PostgreSQL takes neither a NUL nor a long value."""
    return blake2b(clean(text).encode(), digest_size=16).hexdigest()


def label_of(kind: Literal["agent", "version"], name: str) -> str:
    return key_of(f"{kind} {name}")


def row_of(session: str, position: str, journal: bytes, events: list[Event], state: State) -> RunRow:
    """For a run that has ended or parked."""
    start, user_id = state.start, user_id_of(state.start.input)
    about = {
        "session_id": start.session_id,
        "user_id": user_id,
        "agent": state.top.spec.agent_id,
        "title": start.text[:_TITLE_LETTERS],
    }
    columns = {
        "id": start.run_id,
        "session": session,
        "tenant": start.tenant,
        "env": start.env,
        "session_key": key_of(start.session_id),
        "user_key": user_id and key_of(user_id),
        "user_digest": user_in(start),
        "position": position,
        "started": round(start.at, 3),
        "last_at": state.last_at,
        "progress": state.progress,
        "ended": not state.park,
        "outcome": outcome_of(state)[0],
        "tool_failed": has_tool_failure(events),
        "waited": _seconds_parked(events) if state.parks else None,
        "model_calls": state.iterations,
        "tokens_in": min(state.tokens_in, 10**12),
        "tokens_out": min(state.tokens_out, 10**12),
        "cost_usd": state.cost_usd,
        "unpriced": state.unpriced,
        "about": to_json(about),
    }
    specs = [*start.route, *(spec for event in events if (spec := getattr(event, "spec", None)))]
    labels = {label_of("agent", spec.agent_id) for spec in specs} | {
        label_of("version", v) for v in state.versions
    }
    shared = {part for event in events for part in shared_parts(event)}
    return RunRow(columns, journal, shared, labels, words_of(" ".join(_texts(events, state))))


def has_tool_failure(events: list[Event]) -> bool:
    return any(isinstance(e, ToolLost) or (isinstance(e, ToolEnded) and e.status == "error") for e in events)


def _seconds_parked(events: list[Event]) -> float:
    """In the parks that are over."""
    return sum(max(0, after.at - event.at) for event, after in pairwise(events) if isinstance(event, Parked))


def _texts(events: list[Event], state: State) -> Iterator[str]:
    """The message, the replies and the tools' arguments."""
    yield from (state.start.text, state.ending.reply if state.ending else "")
    for event in events:
        if isinstance(event, Answered):
            yield event.text
            yield from _values([checked.call.args for checked in event.calls])


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _values(each)
    elif value is not None:
        yield str(value)
