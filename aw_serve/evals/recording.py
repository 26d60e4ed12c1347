"""A recorded turn, and what its journal can answer: calls' results, decisions and searches."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property

from aw_runtime.core import events as e
from aw_runtime.core.history import History
from aw_runtime.core.messages import Attachment, ToolCall
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import State
from aw_serve.evals.batch import outage_in
from aw_serve.queries.runs import Run
from aw_serve.queries.steps import steps_of


class NoReplay(Exception):
    """The turn can't be replayed. The message says why."""


@dataclass(slots=True, eq=False)
class RecordedCall:
    call: ToolCall
    """As the model wrote it, before any edit."""
    outcome: e.ToolEnded | None = None
    """The call's final result, even if a wait or a person gave it. None if the call wasn't made, or never ended."""
    decisions: list[e.Resumed] = field(default_factory=list)
    next_prompt: e.Given | None = None
    """What the user's agent was given next. That has any turns which were answered while this call was parked."""


@dataclass
class Recording:
    run: Run
    history: History
    """The session's turns, as far as they are kept. It may go on past this run."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Attachments, by their digests."""

    def __post_init__(self) -> None:
        self.calls: dict[str, RecordedCall] = {}
        self.extensions: list[e.Resumed] = []
        self.searches = defaultdict[str, list[e.Retrieved]](list)
        """By agent."""
        self.prompts: list[e.Given | None] = []
        """What each model call was given, apart from sub-agents' calls."""
        park: e.Parked | None = None
        for step in steps_of(self.run.events) if self.run.state else ():
            if step.usage and not step.depth and isinstance(step.event, e.Answered | e.Stopped):
                self.prompts.append(step.event.given)
                for earlier in self.calls.values():
                    earlier.next_prompt = earlier.next_prompt or step.event.given
            park = step.event if isinstance(step.event, e.Parked) else park
            self._note(step.event, step.agent, park)

    def _note(self, event: e.Event, agent: str, park: e.Parked | None) -> None:
        match event:
            case e.Answered():
                self.calls |= {
                    each.call.id: RecordedCall(each.call) for each in event.calls if not each.error
                }
            case e.Retrieved():
                self.searches[agent].append(event)
            case e.ToolEnded() if event.status != "blocked" and event.call_id in self.calls:
                self.calls[event.call_id].outcome = event
            case e.Completed(error=None):
                result = {"timed_out": True} if event.timed_out else event.result
                self.calls[event.call_id].outcome = e.ToolEnded(call_id=event.call_id, result=result)
            case e.Completed():
                self.calls[event.call_id].outcome = e.ToolEnded(
                    call_id=event.call_id, status="error", result=event.error
                )
            case e.Resumed() if event.extend:
                self.extensions.append(event)
            case e.Resumed() if event.approve:
                for call_id in event.approve.keys() & self.calls.keys():
                    self.calls[call_id].decisions.append(event)
            case e.Resumed(retry=False) if park:
                call_id = park.shown_calls[0]["call_id"]
                self.calls[call_id].outcome = e.ToolEnded(call_id=call_id, result=event.result)

    @cached_property
    def state(self) -> State:
        """Raises NoReplay, unless the run shows what an agent did."""
        if not (state := self.run.state) or not state.at_rest:
            raise NoReplay(
                f"it can't be read: {self.run.fault}"
                if self.run.fault
                else "it is still running, or is no longer kept"
            )
        if not is_an_agents(self.run):
            raise NoReplay("a person had the conversation")
        if outage_in(self.run.events):
            raise NoReplay("its provider failed at the time")
        ending = state.ending
        if (
            ending
            and (ending.refusal or ending.reason == "token_budget_exceeded" or ending.interrupted)
            and not self.ended_in_a_park
        ):
            raise NoReplay("it was stopped before its agent had finished")
        if ending and ending.reason == "cancelled" and not self.ended_in_a_park:
            raise NoReplay("it was cancelled before its agent had finished")
        return state

    @cached_property
    def specs(self) -> dict[str, AgentSpec]:
        """The settings that its agents had."""
        in_events = (spec for event in self.run.events if (spec := getattr(event, "spec", None)))
        return {spec.agent_id: spec for spec in (*self.state.start.route, *in_events)}

    @property
    def ended_in_a_park(self) -> bool:
        last = [event for event in self.run.events if not isinstance(event, e.Upgraded)][-3:]
        return [*map(type, last)] == [e.Parked, e.Stopped, e.Ended]

    def history_at(self, given: e.Given | None) -> History:
        """The turns that the session had at that model call. Raises NoReplay."""
        ids = [turn.run_id for turn in self.history]
        ids = ids[: ids.index(self.run.id)] if self.run.id in ids else ids
        if not given:  # An earlier release made the call, or there was none.
            if len(ids) == len(self.history) and not (self.state.park or self.state.start.first):
                raise NoReplay("it isn't known which turns came before it")
            return self.history[: len(ids)] if self.state.final else []
        count = max((place for place, id_ in enumerate(ids, 1) if id_ == given.last_turn), default=0)
        if count < given.turns:
            raise NoReplay("some of the turns before it are no longer kept")
        return self.history[: count if given.turns else 0]

    @cached_property
    def first_history(self) -> History:
        given = next(iter(self.prompts), None)
        history = [*self.history_at(given)]
        while not given and self.state.parks and history and history[-1].side:
            history.pop()
        return history

    def attachments(self) -> Sequence[Attachment]:
        """The files whose bytes the model may have been sent."""
        start, turns = self.state.start, self.history_at(self.prompts[-1] if self.prompts else None)
        recent = turns[max(0, len(turns) - start.spec.limits.max_history_turns) :]
        earlier = (file for turn in recent if turn for file in turn[0].attachments or ())
        return [file for file in (*start.attachments, *earlier) if not file.url]

    # The engine's `Files`

    def room_for(self, size: int) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    async def read(self, attachment: Attachment) -> bytes | None:
        return self.files.get(attachment.digest or "")

    async def keep(self, attachment: Attachment) -> Attachment:
        return attachment


def is_an_agents(run: Run) -> bool:
    """False for what a person said, and for a message to a person."""
    return not (run.state and (run.state.start.act or run.state.start.with_human))
