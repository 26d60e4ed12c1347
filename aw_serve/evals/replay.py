"""Puts a recorded turn to today's agent. This is the ordinary engine, with the journal in the tools' place."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from aw_digits import dumps
from aw_runtime.core import events as e
from aw_runtime.core.fold import fold
from aw_runtime.core.history import needs_summary
from aw_runtime.core.messages import ToolCall
from aw_runtime.core.progress import Progress
from aw_runtime.core.prompts import model_calls
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import State
from aw_runtime.core.team import follow_handoffs
from aw_runtime.engine.parts import Fact, Query
from aw_runtime.engine.recorder import open_run
from aw_runtime.engine.resources import Resources, Toolkit
from aw_runtime.engine.team import equip_team
from aw_runtime.engine.tool_types import ToolContext
from aw_runtime.engine.tools import Tool
from aw_runtime.engine.turn import Turn
from aw_runtime.session import InMemory, Journal
from aw_serve.evals.arguments import comparable
from aw_serve.evals.recording import NoReplay, RecordedCall, Recording
from aw_serve.evals.sealed import SealedPacks, impatient, is_sealed
from aw_serve.queries.text import counted


class _NoRecord(Exception):
    """The turn ends here, since nobody can tell what the call would have given."""


class Replay:
    """With `as_recorded`, agents have their old settings.

    `agent` stands in for `in_place_of`, or else for the agent that the turn began with. It goes by that agent's id,
    since the record has searches and handoffs under that id.
    """

    def __init__(
        self,
        packs: SealedPacks,
        recording: Recording,
        *,
        live_reads: bool = False,
        agent: str = "",
        in_place_of: str = "",
        as_recorded: bool = False,
    ) -> None:
        self._packs, self._recording, self._live_reads = packs, recording, live_reads
        start = recording.state.start
        first, self._as_recorded = start.spec.agent_id, as_recorded
        self._replaced = in_place_of if in_place_of in recording.specs else first
        self._today = packs.finder(start.tenant, agent if agent and self._replaced == first else first)
        self._substitute = self._today(agent) if agent else None
        if agent and not self._substitute:
            raise NoReplay(f"there is no agent {agent} for it")
        self._spec = self._need(first)
        self._history = [*recording.first_history]
        for file in recording.attachments():
            if file.digest not in recording.files:
                raise NoReplay("an attachment is no longer kept")
        self.events = Journal()
        self.unrecorded_read: ToolCall | None = None
        self._tools: dict[str, Tool] = {}
        self._arguments: dict[tuple[str, bytes], dict[str, Any]] = {}
        self._matched: dict[str, RecordedCall] = {}
        """By the id of the replay's own call."""
        self._decisions_used, self._searches_used = Counter[RecordedCall](), Counter[str]()
        self._extensions = [*recording.extensions]

    async def run(self, step: int = 1) -> State:
        """Model calls before `step` are as they were recorded. Raises NoReplay and PackFault."""
        state, first = self._begin() if step == 1 else self._begin_at(step)
        with suppress(_NoRecord):
            while True:
                turn = Turn(state, self.events, [self._watch])
                for event in first:
                    turn.record(event)
                equip = partial(equip_team, state, self._find, partial(self._equip, state))
                await turn.run(self._history, equip, files=self._recording)
                if not (state.park and (decision := self._decision(state, state.park))):
                    break
                first = [decision]
        if state.waiting:  # A live read has returned `Wait`.
            self.unrecorded_read = state.waiting[0].checked.call
        return state

    def arguments(self, call: ToolCall) -> dict[str, Any]:
        """Remembered, since a default may be made anew each time, as an id is."""
        if (key := (call.name, dumps(call.args))) not in self._arguments:
            self._arguments[key] = comparable(self._tools.get(call.name), call.args)
        return self._arguments[key]

    def _find(self, agent_id: str) -> AgentSpec | None:
        if self._substitute and agent_id == self._replaced:
            return self._substitute.model_copy(update={"agent_id": agent_id})
        spec, old = self._today(agent_id), self._recording.specs.get(agent_id)
        return impatient(old) if spec and old and self._as_recorded else spec

    def _need(self, agent_id: str) -> AgentSpec:
        if not (spec := self._find(agent_id)):
            raise NoReplay(f"its agent, {agent_id}, is gone")
        return spec

    def _begin(self) -> tuple[State, list[e.Event]]:
        """A summary that the turn made is part of its history, so it isn't written again."""
        recorded, limits = self._recording.state.start, self._spec.limits
        compact = not (recorded.beside or recorded.compact) and needs_summary(self._history, limits)
        started = replace(
            recorded, format=e.FORMAT, spec=self._spec, route=(), handed={}, requester=None, compact=compact
        )
        follow_handoffs(started, self._history, self._find)
        summaries = (event for event in self._recording.run.events if isinstance(event, e.Compacted))
        first: list[e.Event] = [replace(each, more=False) for each in summaries if limits.compact_at_tokens]
        return open_run(started, self.events, self._history), first

    def _begin_at(self, step: int) -> tuple[State, list[e.Event]]:
        events = self._recording.run.events
        if step > len(calls := [*model_calls(events)]):
            raise NoReplay(f"it made only {counted(len(calls), 'model call')}")
        for event in events[: calls[step - 1][0]]:
            if isinstance(event, e.Started):
                route = tuple(self._need(spec.agent_id) for spec in event.route)
                event = replace(event, spec=self._spec, route=route, requester=None)
            elif isinstance(event, e.HandedOff | e.Delegated):
                event = replace(event, spec=self._need(event.spec.agent_id))
            elif isinstance(event, e.Answered):
                self._matched |= {
                    id_: call
                    for id_, call in self._recording.calls.items()
                    if any(each.call.id == id_ for each in event.calls)
                }
            elif isinstance(event, e.Resumed) and event.extend:
                self._extensions.remove(event)
            self.events.append(event)
        state = fold(self.events)
        for call in self._matched.values():
            self._catch_up(call if call.outcome and not state.callers else None)
        if state.at_rest or state.ending:
            raise NoReplay("with today's limits, it ends before that model call")
        return state, [e.Recovered(cause="handover")]

    async def _equip(self, state: State, spec: AgentSpec) -> Resources:
        own = self._substitute if self._substitute and spec.agent_id == self._replaced else spec
        resources = await self._packs.equip(state.start.tenant, own, self._stand_in, self._may_run)
        toolkit, searches = resources.toolkit, self._recording.searches[spec.agent_id]
        self._tools |= toolkit.tools
        found = _RecordedSearch(searches, partial(self._searches_used.__getitem__, spec.agent_id))
        toolkit = replace(toolkit, best_facts=toolkit.best_facts and found.facts)
        if toolkit.knowledge and toolkit.knowledge.by_tool and spec.knowledge:
            old = self._recording.specs.get(spec.agent_id) or self._recording.state.start.spec
            has_record = searches or not self._recording.prompts  # A guardrail may have stopped it sooner.
            if has_record and old.knowledge and old.knowledge.tool == spec.knowledge.tool:
                toolkit = replace(toolkit, knowledge=found)
            elif not self._live_reads and spec.knowledge.top_k and spec.agent_id == state.spec.agent_id:
                self.unrecorded_read = ToolCall("", spec.knowledge.tool or "", {})
                raise _NoRecord
        return replace(resources, toolkit=toolkit, memory=InMemory({}, {}))

    def _may_run(self, toolkit: Toolkit, tool: Tool) -> bool:
        return self._live_reads and tool.schema.name not in toolkit.memory_tools

    def _watch(self, event: e.Event | Progress, state: State) -> None:
        if isinstance(event, e.Retrieved):
            self._searches_used[state.spec.agent_id] += 1
        for checked in event.calls if isinstance(event, e.Answered) else ():
            if not checked.error and (recorded := self._match(checked)):
                self._matched[checked.call.id] = recorded

    def _match(self, checked: e.CheckedCall) -> RecordedCall | None:
        """A call with an effect answers only one call. A read may be asked again."""
        name, args = checked.call.name, self.arguments(checked.call)
        same = [
            each
            for each in self._recording.calls.values()
            if each.call.name == name and self.arguments(each.call) == args
        ]
        unused = [each for each in same if each not in self._matched.values()]
        return unused[0] if unused else same[-1] if same and checked.effect == "read" else None

    async def _stand_in(self, checked: e.CheckedCall, _: State, resources: Resources) -> e.ToolEnded | None:
        """A recorded result has passed the `after_tool` hooks already."""
        call, toolkit = checked.call, resources.toolkit
        if (recorded := self._matched.get(call.id)) and (outcome := recorded.outcome):
            self._catch_up(recorded)
            result = await toolkit.redactor.redact(outcome.result) if toolkit.redactor else outcome.result
            return replace(outcome, call_id=call.id, result=result)
        if not is_sealed(toolkit.tools[call.name]):
            return None
        if checked.effect == "read" and not recorded:
            self.unrecorded_read = call
        raise _NoRecord

    def _catch_up(self, call: RecordedCall | None) -> None:
        if call and self._recording.state.parks and (call.next_prompt or not any(self._recording.prompts)):
            self._history += self._recording.history_at(call.next_prompt)[len(self._history) :]

    def _decision(self, state: State, park: e.Parked) -> e.Resumed | None:
        """The next decision that was made on the calls that wait, under their new ids."""
        if park.reason == "budget_exceeded":
            extension = next(
                (each for each in self._extensions if park.details["budget"] in each.extend), None
            )
            self._extensions = [each for each in self._extensions if each is not extension]
            return extension and replace(extension, park_id=park.id)
        waiting = [pending.checked.call.id for pending in state.unapproved]
        ids = [*waiting, *(pending.checked.call.id for pending in state.other_effects)]
        calls = {id_: self._matched[id_] for id_ in ids if id_ in self._matched}
        due = {
            id_: call.decisions[self._decisions_used[call]]
            for id_, call in calls.items()
            if call.decisions[self._decisions_used[call] :]
        }
        if park.reason != "approval_required" or not (calls.keys() >= {*waiting} and due.keys() & waiting):
            return None
        decision = min((due[id_] for id_ in waiting if id_ in due), key=lambda each: each.at)
        new_ids = {calls[id_].call.id: id_ for id_, each in due.items() if each is decision}
        for id_ in new_ids.values():
            self._decisions_used[calls[id_]] += 1
            self._catch_up(calls[id_])
        names = ("approve", "edit", "written", "args") if isinstance(decision, e.Edited) else ("approve",)
        by_new_id: dict[str, Any] = {
            name: {new_ids[old]: value for old, value in getattr(decision, name).items() if old in new_ids}
            for name in names
        }
        return replace(decision, park_id=park.id, **by_new_id)


class _RecordedSearch:
    """Stands in for a user's facts, and for a tool that searches. `used` counts the agent's searches so far."""

    by_tool = True

    def __init__(self, searches: list[e.Retrieved], used: Callable[[], int]) -> None:
        self._searches, self._used = searches or [e.Retrieved()], used

    @property
    def _next(self) -> e.Retrieved:
        return self._searches[min(self._used(), len(self._searches) - 1)]

    async def facts(self, *_: object) -> list[Fact]:
        return [
            Fact(text, "".join(self._next.saved[place : place + 1]))
            for place, text in enumerate(self._next.facts)
        ]

    async def search(
        self, query: Query, count: int, context: ToolContext
    ) -> tuple[list[e.Passage], str | None]:
        return [*self._next.passages[:count]], self._next.detail

    async def warm(self) -> None:
        """There is nothing to prepare."""

    async def aclose(self) -> None:
        """There is nothing to close."""
