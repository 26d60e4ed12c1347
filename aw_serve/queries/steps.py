"""A journal's events, each with what only the events before it tell."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from aw_digits import loads
from aw_runtime.core import events as e
from aw_runtime.core.codec import encode_event
from aw_runtime.core.fold import apply, start
from aw_runtime.core.messages import ToolCall
from aw_serve.queries.costs import Cost, cost_of

SHOWN_AS = {
    "refused": "error",
    "context_too_long": "error",
    "guardrail_denied": "error",
    "park_expired": "timeout",
}
"""The stop reasons that a shown event gives as its `code`, and the broader `reason` that it gives with each."""


@dataclass(frozen=True, slots=True)
class Step:
    event: e.Event
    agent: str
    depth: int
    """How many sub-agents deep the step is."""
    call: ToolCall | None
    """The call that the event is about, as the call stood then."""
    seconds: float
    """How long the step took, up to the event."""
    paused: bool
    """The run was parked, or had no replica, for those seconds."""

    @property
    def usage(self) -> e.Usage | None:
        return getattr(self.event, "usage", None)

    @property
    def cost(self) -> Cost:
        return cost_of([self.event])


def steps_of(events: list[e.Event]) -> Iterator[Step]:
    first = events[0]
    assert isinstance(first, e.Started)
    state = start(first)
    for event in events:
        whole = isinstance(event, e.Ended) or (isinstance(event, e.Stopped) and not event.local)
        frame, depth = (state.top, 0) if whole else (state, len(state.callers))
        call = state.pending(event.call_id).checked.call if hasattr(event, "call_id") else None
        if paused := bool(state.park) or isinstance(event, e.Recovered):
            seconds = event.at - (state.park.at if state.park else state.last_at)
        else:
            seconds = getattr(getattr(event, "usage", None) or event, "duration_ms", 0) / 1000
        yield Step(event, frame.spec.agent_id, depth, call, max(0, seconds), paused)
        if event is not first:
            apply(state, event)


def shown_event(event: e.Event) -> dict[str, Any]:
    """An event as `runs show --json` and the HTTP API give it, without the secret that wait tokens are made from."""
    shown: dict[str, Any] = loads(encode_event(event))
    shown.pop("secret", None)
    shown.pop("given", None)  # `prompts.py` shows it whole.
    if isinstance(event, e.Stopped | e.Ended) and event.reason in SHOWN_AS:
        shown["reason"] = SHOWN_AS[event.reason]
        if isinstance(event, e.Stopped):
            shown["code"] = event.reason
    return shown
