"""The audit records that a run's events call for. They hold tools' arguments, and no message or result."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from aw_runtime.core import events as e
from aw_runtime.core.fold import apply, start
from aw_runtime.core.keys import idempotency_key, user_in
from aw_runtime.core.parks import iso
from aw_runtime.core.result import outcome_of, usage_of
from aw_runtime.core.state import PendingCall, State

Fields = dict[str, Any]
_ACTS = {"take_over": "with_human", "say": "said", "hand_back": "handed_back"}


def audit_records(events: Sequence[e.Event], first: int) -> Iterator[tuple[str, str, Fields]]:
    """The audit records for the events from index `first` on: each record's kind, a stable id, and its fields."""
    started = events[0]
    assert isinstance(started, e.Started)
    state = start(started)
    about = {
        "tenant": started.tenant,
        "env": started.env,
        "run_id": started.run_id,
        "session_id": started.session_id,
    } | ({"user": user} if (user := user_in(started)) else {})
    for index, event in enumerate(events[1:], 1):
        about["agent"] = (state.top if isinstance(event, e.Ended) else state).spec.agent_id
        for kind, fields in _records(event, state) if index >= first else ():
            known = {name: value for name, value in fields.items() if value is not None}
            yield kind, f"{started.run_id}.{index}.{kind}", {"at": iso(event.at), **about, **known}
        for number, verdict in enumerate(event.verdicts if isinstance(event, e.Judged) else ()):
            if index >= first:
                id_ = f"{started.run_id}.{index}.guardrail.{number}"
                yield "guardrail", id_, {"at": iso(event.at), **about, **asdict(verdict)}
        apply(state, event)


def _records(event: e.Event, state: State) -> Iterator[tuple[str, Fields]]:
    match event:
        case e.ToolEnded() | e.Waiting():
            if (pending := state.pending(event.call_id)).under_way and pending.checked.effect == "write":
                outcome = (
                    "waiting" if isinstance(event, e.Waiting) else "unknown" if event.unsure else event.status
                )
                by_check = isinstance(event, e.ToolEnded) and event.by_check
                yield "write", _write(pending, state, outcome) | {"by_check": by_check or None}
        case e.Parked():
            if state.in_doubt:
                yield "write", _write(state.in_doubt, state, "unknown")
            about = {"park_id": event.id, "expires_at": event.expires_at, "usage": usage_of(state)}
            about |= {name: event.details.get(name) for name in ("approved_by", "check")}
            yield (
                "parked",
                {
                    "outcome": event.reason,
                    "calls": [p.shown for p in state.waiting] or event.shown_calls or None,
                    **about,
                },
            )
        case e.Resumed():
            resolved = "retry" if event.retry else "happened"
            yield (
                "resumed",
                {
                    "park_id": event.park_id,
                    "calls": (state.park and state.park.shown_calls) or None,
                    "by": event.by,
                    "groups": (event.decider and [*event.decider.groups]) or None,
                    "approve": event.approve or None,
                    "edit": event.edit if isinstance(event, e.Edited) else None,
                    "reason": event.reason,
                    "extend": event.extend or None,
                    "outcome": resolved if state.in_doubt else None,
                },
            )
        case e.Completed():
            how = "timed_out" if event.timed_out else "completed" if event.error is None else "error"
            calls = [state.pending(event.call_id).shown]
            yield "resumed", {"park_id": state.park and state.park.id, "calls": calls, "outcome": how}
        case e.Ended() if act := state.start.act:
            yield _ACTS[act.kind], {"by": act.by}
        case e.Ended():
            if state.is_with_human and not state.start.with_human:
                made = (entry for entry in state.trail if entry.get("name") == "transfer_to_human")
                yield (
                    "with_human",
                    {"summary": next((call["args"].get("summary") for call in made if "args" in call), None)},
                )
            open_calls = [
                pending.shown
                for frame in (*state.callers, state)
                for pending in frame.batch
                if not pending.outcome
            ]
            yield (
                "ended",
                {"outcome": outcome_of(state)[0], "calls": open_calls or None, "usage": usage_of(state)},
            )


def _write(pending: PendingCall, state: State, outcome: str) -> Fields:
    key = idempotency_key(state, pending.checked.call)
    by = pending.decided.by if pending.decided else None
    approved_by = [each.by for each in pending.counted] if pending.checked.approval else None
    return {
        "calls": [pending.shown],
        "outcome": outcome,
        "by": by,
        "approved_by": approved_by,
        "idempotency_key": key,
    }
