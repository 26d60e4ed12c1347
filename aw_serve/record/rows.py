"""Makes a run's row from its journal."""

import math
from collections.abc import Iterator
from hashlib import blake2b
from itertools import pairwise
from typing import Any, Literal

from pydantic_core import to_json

from aw_runtime.core.codec import shared_parts
from aw_runtime.core.events import Answered, Edited, Event, Parked, Resumed, ToolEnded, ToolLost
from aw_runtime.core.keys import user_id_of, user_in, user_of
from aw_runtime.core.result import outcome_of
from aw_runtime.core.state import State
from aw_runtime.core.values import clean
from aw_serve.record.values import RunRow, Search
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
        "agent": start.spec.agent_id.replace("\0", "")[:256],
        "version": None if start.with_human else start.version,
        "seconds": state.elapsed,
        "asked": any(isinstance(event, Parked) and event.reason == "approval_required" for event in events),
        "overruled": any(map(_overrules, events)),
        "transferred": state.is_with_human,
    }
    specs = [*start.route, *(spec for event in events if (spec := getattr(event, "spec", None)))]
    labels = {label_of("agent", spec.agent_id) for spec in specs} | {
        label_of("version", v) for v in state.versions
    }
    shared = {part for event in events for part in shared_parts(event)}
    return RunRow(columns, journal, shared, labels, words_of(" ".join(_texts(events, state))))


def has_tool_failure(events: list[Event]) -> bool:
    return any(isinstance(e, ToolLost) or (isinstance(e, ToolEnded) and e.status == "error") for e in events)


def _overrules(event: Event) -> bool:
    return isinstance(event, Edited) or (isinstance(event, Resumed) and not all(event.approve.values()))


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


def is_found_by(search: Search, events: list[Event], state: State) -> bool:
    """As `filters.py` has it, for a run that is in no database."""
    if not state.at_rest:
        return False
    row = row_of("", "", b"", events, state)
    run = row.columns
    outcomes = {
        "failed": run["ended"] and run["outcome"] != "ok",
        "tool_failed": run["tool_failed"],
        "waited": state.parks,
    }
    labels = {
        search.agent and label_of("agent", search.agent),
        search.version and label_of("version", search.version),
    }
    is_users = run["user_digest"] == user_of(run["tenant"], run["env"], {"user_id": search.user_id})
    return bool(
        run["tenant"] in (search.tenants or [run["tenant"]])
        and search.env in ("", run["env"])
        and search.session_id in ("", state.start.session_id)
        and (not search.user_id or is_users)
        and search.ended in (None, run["ended"])
        and (search.since or 0) <= run["started"] < (search.until or math.inf)
        and outcomes.get(search.outcome, search.outcome in ("", run["outcome"]))
        and labels - {""} <= row.labels
        and {*words_of(search.words)} <= {*row.words}
    )
