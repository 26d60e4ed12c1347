"""Derives a run's live events from its journal, so that whoever has the journal numbers them alike."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from aw_digits import loads
from aw_runtime.core import events as e
from aw_runtime.core.fold import apply, start
from aw_runtime.core.keys import user_in
from aw_runtime.core.plan import CallAgent, RunTools, plan
from aw_runtime.core.progress import Progress
from aw_runtime.core.state import PendingCall, State
from aw_runtime.engine.live import Live
from aw_serve.dispatch.rules.responses import response_of

MODEL_STARTED, MODEL_TEXT = 0, 1
"""The parts of a step that an answer has before it is in the journal. Every other event has a later part."""


class Told(NamedTuple):
    step: int
    """Counts the journal's events that have had live events. So a crash, which adds an event, moves no step."""
    part: int
    event: dict[str, Any]


class Narrator:
    """An answer's text is one `model.delta`. Each end or park is followed by a `response`, which has its `body`."""

    def __init__(self, events: Iterable[e.Event] = ()) -> None:
        self.told: list[Told] = []
        self.count = self.steps = 0
        """How many of the journal's events have been added, and how many of those were steps."""
        self.about: dict[str, Any] = {}
        """Whose the run is, and when it began."""
        self.shown: list[str] = []
        """The calls whose arguments and results the customer may see."""
        self._new: list[dict[str, Any]] = []
        self._live, self._begun = Live(self._new.append), set[str]()
        for event in events:
            self.add(event)

    def add(self, event: e.Event) -> None:
        if isinstance(event, e.Started):
            self._open(event)
        elif not isinstance(event, e.Upgraded):
            self._follow(event, self._state)
        self.count += 1
        if self._new:
            self.steps += 1
            first = MODEL_STARTED if isinstance(event, e.Answered) else MODEL_TEXT + 1
            self.told += [Told(self.steps, part, new) for part, new in enumerate(self._new, first)]
            self._new.clear()

    @property
    def who(self) -> dict[str, str]:
        """The fields that name the agent whose answer comes next."""
        return self._state.who

    def _open(self, event: e.Started) -> None:
        self._state, message_id = start(event), event.requester and event.requester.dispatch_id
        self.about = {
            "tenant": event.tenant,
            "env": event.env,
            "user": user_in(event),
            "message_id": message_id,
            "agent": event.spec.agent_id,
            "at": event.at,
        }
        self._live.open(self._state)
        files = [{"name": f.name, "media_type": f.media_type, "size": f.size} for f in event.attachments]
        self._new[0] |= {"text": event.text} | ({"attachments": files} if files else {})

    def _follow(self, event: e.Event, state: State) -> None:
        if state.park:
            self._live.open(state)
            del self._new[0]  # No message has come.
        if isinstance(event, e.Answered):
            self._live.watch(Progress("model.started"), state)
            self._live.watch(
                Progress("model.delta", "" if state.callers or event.misfit else event.text), state
            )
            self.shown += [name for checked in event.calls for name in checked.for_customer]
        elif isinstance(event, e.Intended | e.ToolEnded | e.Completed | e.HandedOff):
            self._begin(state.pending(event.call_id))
        elif isinstance(event, e.Resumed):
            self._decide(event, state)
        self._live.watch(event, state)
        apply(state, event)
        if state.at_rest:
            self._live.close(state)
            self._new.append({"type": "response", "body": loads(response_of(state)[1])})
        elif isinstance(action := plan(state), CallAgent):
            self._begin(action.pending)
        elif isinstance(action, RunTools):  # A call with an effect begins only with its intent.
            for pending in (pending for pending in action.calls if pending.checked.effect == "read"):
                self._begin(pending)

    def _decide(self, event: e.Resumed, state: State) -> None:
        """A denial, or a person's word on a write in doubt, ends a call with no event of its own."""
        ends = [
            e.ToolEnded(call_id=p.checked.call.id, status="blocked", result="denied")
            for p in state.unapproved
        ]
        ends = [end for end in ends if event.approve.get(end.call_id) is False]
        if state.in_doubt and not event.retry:
            ends.append(e.ToolEnded(call_id=state.in_doubt.checked.call.id, result=event.result))
        for end in ends:
            self._begin(state.pending(end.call_id))
            self._live.watch(end, state)
            self._new[-1] |= {"denied": True} if end.status == "blocked" else {}

    def _begin(self, pending: PendingCall) -> None:
        if (call := pending.checked.call).id not in self._begun:
            self._begun.add(call.id)
            self._live.watch(Progress("tool.started", call=call), self._state)
