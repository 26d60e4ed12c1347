"""When a park's time is up, and what happens then."""

import math
from datetime import UTC, datetime

from aw_runtime.core.events import Completed, Stopped
from aw_runtime.core.state import State


def iso(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def expires_at(state: State, now: float, default_seconds: float | None) -> str | None:
    """For the park that is about to be recorded."""
    if state.waiting and not state.in_doubt:
        return iso(math.ceil((state.waiting[0].waits_until or now) * 1000) / 1000)
    seconds = state.start.spec.park_timeout or default_seconds
    return iso(now + seconds) if seconds else None


def expiry_of(state: State) -> float:
    """In seconds since the epoch. Infinite if it isn't parked, or has no such time."""
    at = state.park and state.park.expires_at
    return datetime.fromisoformat(at).timestamp() if at else math.inf


def at_expiry(state: State) -> Completed | Stopped:
    """A wait times out, and the run goes on. Any other park ends it."""
    assert state.park
    if state.park.reason == "waiting":
        return Completed(call_id=state.park.details["call"]["call_id"], timed_out=True)
    return Stopped(reason="timeout", code="park_expired", message="Nobody answered this request in time.")
