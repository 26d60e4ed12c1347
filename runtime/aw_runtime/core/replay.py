"""Checks a journal against the planner, with no model, tool or user code."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from aw_runtime.core.events import (
    Admitted,
    Answered,
    Compacted,
    Completed,
    Delegated,
    Edited,
    Ended,
    Event,
    Guarded,
    HandedOff,
    Intended,
    Parked,
    Recovered,
    Resumed,
    Retrieved,
    Reviewed,
    Started,
    Stopped,
    ToolEnded,
    ToolLost,
    Upgraded,
    Waiting,
    Withdrawn,
)
from aw_runtime.core.fold import apply, start
from aw_runtime.core.plan import (
    Action,
    Admit,
    CallAgent,
    CallModel,
    Compact,
    GuardReply,
    Retrieve,
    RunTools,
    plan,
)
from aw_runtime.core.state import State
from aw_runtime.core.upgrade import as_recorded


@dataclass(frozen=True, slots=True)
class Divergence:
    """The first event, counted from 1, with which the planner disagrees."""

    number: int
    found: str
    expected: str

    def __str__(self) -> str:
        return f"event {self.number} is {self.found}, but the planner expected {self.expected}"


def first_divergence(events: Sequence[Event]) -> Divergence | None:
    assert isinstance(events[0], Started)
    state = start(events[0])
    for number, event in enumerate(events[1:], 2):
        action = plan(state)
        if not _follows(state, action, event):
            return Divergence(number, _name(event), _name(action))
        apply(state, event)
    return None


def _follows(state: State, action: Action | None, event: Event) -> bool:
    match event:
        case Admitted():
            return isinstance(action, Admit)
        case Retrieved():
            return isinstance(action, Retrieve)
        case Guarded():
            return isinstance(action, GuardReply)
        case Compacted():
            return isinstance(action, Compact)
        case Answered():
            return isinstance(action, CallModel)
        case HandedOff() | Delegated():
            checked = (
                action.pending.checked
                if isinstance(action, CallAgent) and not action.pending.answer
                else None
            )
            named = event.call_id, event.spec.agent_id, isinstance(event, HandedOff)
            return checked is not None and named == (checked.call.id, checked.agent, checked.hands_off)
        case ToolEnded() if isinstance(action, CallAgent):
            refused = "blocked" if action.pending.checked.blocked else "error"
            status = action.pending.answer.status if action.pending.answer else refused
            return (event.call_id, event.status) == (action.pending.checked.call.id, status)
        case Stopped(local=True):
            return bool(state.callers) and not (state.park or state.ending)
        case Reviewed():
            return bool(state.batch) and isinstance(action, RunTools | CallAgent | Parked)
        case Parked():
            planned = as_recorded(action, event, state.start) if isinstance(action, Parked) else None
            return replace(event, at=0, expires_at=None) == planned
        case Ended():
            return replace(event, at=0) == action
        case Completed():
            open_calls = (
                state.waiting if event.timed_out else [*state.waiting, *filter(None, [state.in_doubt])]
            )
            return bool(state.park) and any(p.checked.call.id == event.call_id for p in open_calls)
        case Resumed():
            if not state.park or event.park_id != state.park.id or state.park.reason == "waiting":
                return False
            if isinstance(event, Edited) and not all(map(event.approve.get, event.edit)):
                return False
            others = {pending.checked.call.id for pending in state.other_effects}
            asked = {call["call_id"] for call in state.park.details.get("calls", ())}
            decided = set(event.approve) - others
            return decided == asked or (any(state.park.rules) and bool(decided) and decided < asked)
        case Stopped() | Recovered() | Upgraded():
            return state.phase != "ended"
        case Started():
            return False
    doubted = None if state.park else state.in_doubt
    calls = [doubted] if doubted else action.calls if isinstance(action, RunTools) else []
    pending = next((p for p in calls if p.checked.call.id == event.call_id), None)
    if pending is None:
        return False
    match event:
        case Intended():
            return pending.checked.effect != "read" and not pending.intended
        case Withdrawn() | ToolLost():
            return pending.intended
        case Waiting():
            return pending.intended or pending.checked.effect == "read"
        case ToolEnded():
            return pending.intended or pending.checked.effect == "read" or event.status != "ok"


def _name(step: Event | Action | None) -> str:
    match step:
        case None:
            return "no further step"
        case Admit():
            return "the user's message"
        case Retrieve():
            return "a search"
        case GuardReply():
            return "the guardrails' verdict on the reply"
        case Compact():
            return "a summary of the history"
        case CallModel():
            return "a model call"
        case CallAgent(pending):
            call = pending.checked.call
            return f"{'the answer to' if pending.answer else 'a call to'} {call.name} ({call.id})"
        case RunTools():
            return "a call to " + ", ".join(
                f"{p.checked.call.name} ({p.checked.call.id})" for p in step.calls
            )
        case Parked():
            return f"a park for {step.reason} with {step.details}"
        case Ended():
            return f"an end by {step.reason} with the reply {step.reply!r}"
        case (
            Intended()
            | Withdrawn()
            | ToolEnded()
            | ToolLost()
            | Waiting()
            | Completed()
            | HandedOff()
            | Delegated()
        ):
            return f"`{step.type}` for call {step.call_id}"
    return f"`{step.type}`"
