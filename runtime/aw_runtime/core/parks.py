"""The rules for a parked run: when its time is up, and what a new message does to it.

The service and the library's `Session` both follow them. Times are in seconds since the epoch.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime

from aw_runtime.core.events import Beside, Completed, Stopped
from aw_runtime.core.side_turn import beside
from aw_runtime.core.state import State
from aw_runtime.core.stops import superseded, timed_out

REQUESTER_LEFT = "its requester's deadline came"


@dataclass(frozen=True, slots=True)
class AnswerWithPark:
    """A write is in doubt, and only a person may end that run. The message gets the park as its answer."""


def on_message(
    parked: State, dispatch: str, *, cancelling: bool = False, with_human: bool = False
) -> Beside | AnswerWithPark | Stopped:
    """What a new message does to a run that `overdue` hasn't ended: a side turn, no turn, or the run's end.

    `dispatch` is the message's id. With `cancelling`, someone has already asked to cancel the parked run.
    What is said `with_human` is for no agent, so it ends nothing.
    """
    if with_human or (parked.takes_side_turns and not cancelling):
        return beside(parked)
    return AnswerWithPark() if parked.in_doubt else superseded(dispatch)


def overdue(parked: State, now: float, sent_at: float) -> Stopped | None:
    """The event that ends a run whose time is up. Ask this first, for any message, resume or timer.

    A request that was sent before the park's expiry is in time, however late it is handled.
    """
    if is_overdue(parked, now):
        return timed_out(REQUESTER_LEFT)
    event = at_expiry(parked) if sent_at >= expiry_of(parked) else None
    return event if isinstance(event, Stopped) else None


def at_expiry(parked: State) -> Completed | Stopped:
    """A wait times out, and the run goes on. Any other park ends the run."""
    assert parked.park
    if parked.park.reason == "waiting":
        return Completed(call_id=parked.park.details["call"]["call_id"], timed_out=True)
    return Stopped(reason="park_expired", message="Nobody answered this request in time.")


def expires_at(state: State, now: float, default_seconds: float | None) -> str | None:
    """The expiry to give the park that is about to be recorded."""
    if state.park_to_repeat:
        return state.park_to_repeat.expires_at
    if state.waiting and not state.in_doubt:
        return iso(math.ceil((state.waiting[0].waits_until or now) * 1000) / 1000)
    seconds = state.start.spec.park_timeout or default_seconds
    return iso(now + seconds) if seconds else None


def expiry_of(state: State) -> float:
    """When the run's park expires. Infinite if the run isn't parked, or its park has no expiry."""
    at = state.park and state.park.expires_at
    return datetime.fromisoformat(at).timestamp() if at else math.inf


def deadline_of(state: State) -> float:
    """When the run must end for a requester that waits. A run that was resumed after that time has no deadline."""
    deadline = state.start.requester and state.start.requester.deadline
    return deadline if deadline and state.resumed_at < deadline else math.inf


def is_overdue(parked: State, now: float) -> bool:
    """Whether the requester's deadline ends the park. A write in doubt outlasts the deadline."""
    return not parked.in_doubt and now >= deadline_of(parked)


def iso(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
