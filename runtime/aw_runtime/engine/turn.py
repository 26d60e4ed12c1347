"""The loop that performs the planner's actions and records what happens."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from aw_runtime.core.events import Ended, Event, Parked, Stopped
from aw_runtime.core.history import History
from aw_runtime.core.plan import Action, Admit, CallAgent, CallModel, Compact, Retrieve, RunTools, plan
from aw_runtime.core.progress import Progress
from aw_runtime.core.spec import Effect
from aw_runtime.core.state import State
from aw_runtime.core.stops import Stop, timed_out
from aw_runtime.engine.attachments import Files
from aw_runtime.engine.attempts import Attempts, CallServices
from aw_runtime.engine.clock import Seat, TurnClock
from aw_runtime.engine.compaction import compact
from aw_runtime.engine.guardrails import admit, guard_reply
from aw_runtime.engine.model_step import call_model
from aw_runtime.engine.own_tools import with_own_tools
from aw_runtime.engine.recorder import Journal, Recorder, Watcher
from aw_runtime.engine.redaction import redact_start, redact_stop
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.retrieve import retrieve
from aw_runtime.engine.review import review
from aw_runtime.engine.team import call_agent
from aw_runtime.engine.timeouts import Timeout
from aw_runtime.engine.tool_runner import ToolRunner


class Turn:
    """Carries a run on from its state, whether that is new or was folded from a journal.

    `park_seconds` is how long a park lasts if the agent doesn't say.
    """

    def __init__(
        self,
        state: State,
        journal: Journal,
        watchers: Sequence[Watcher] = (),
        park_seconds: float | None = None,
    ) -> None:
        self.state, self._clock = state, TurnClock()
        self._recorder = Recorder(state, journal, watchers, self._clock, park_seconds)
        self._tools = ToolRunner(self._recorder, self._clock)
        self._stop_with: Stopped | None = None
        self._stop_once_admitted: Stopped | None = None
        self._resources: Resources | None = None
        self._halfway = math.inf
        """When half of the turn's time will have gone. Summarising the history must end by then."""
        self._planned_before = {p.checked.call.id for frame in (*state.callers, state) for p in frame.batch}
        """The calls that were checked before a park or a crash, perhaps under other approval rules."""
        self._reviewed_at = -1
        """The recorder's count at the last review of the batch."""

    def record(self, event: Event) -> None:
        self._recorder.record(event)

    def forbid(self, effects: Sequence[Effect], reason: str) -> None:
        """From now on, block calls to tools that have these effects."""
        self._recorder.forbidden.update(dict.fromkeys(effects, reason))

    def interrupt(self, stop_with: Stopped | None = None) -> None:
        """Have `run` return as soon as no write is running. With no event, the run is left unfinished."""
        if stop_with and stop_with.interrupted and self.state.phase == "new":
            self._stop_once_admitted = stop_with  # The history is to have the user's message.
            return
        self._clock.interrupted = True
        if stop_with and (not self._stop_with or self._stop_with.interrupted):
            self._stop_with = stop_with
        if not self._tools.writing:
            self._clock.stop_at(0)

    def stop(self, event: Stopped) -> None:
        """End the run now, or park it if a write is in doubt. Needs no model, tool or user code."""
        if not self.state.ending:
            self.record(event)
        if isinstance(action := plan(self.state), Parked | Ended):
            self.record(action)

    async def run(
        self,
        history: History,
        equip: Callable[[], Awaitable[Resources]],
        *,
        deadline: float = math.inf,
        stream: Callable[[], bool] = lambda: False,
        files: Files | None = None,
        seat: Seat | None = None,
    ) -> None:
        """Work until the run ends, parks or is interrupted. The last events are left for the caller to store.

        `equip` is awaited before the first step that needs it and whenever another agent has come to work. It may raise
        Stop. `deadline` is loop time. Neither it nor the agent's timeout cuts a write short: only `tool_timeout` does.
        `stream` is asked before each model call whether anyone wants its deltas.
        """
        clock = self._clock
        clock.deadline = deadline
        clock.ends = min(deadline, clock.now() + self.state.start.spec.limits.timeout)
        services = CallServices(self._recorder.notify, clock, seat or Seat(), files)
        try:
            async with Timeout(clock.ends, latest=deadline) as clock.timer:
                await self._work(history, equip, stream, services)
        except TimeoutError:
            if not (clock.timer and clock.timer.expired):
                raise
        except Stop as stop:
            self.stop(stop.event)
        finally:
            clock.timer = None
        if not self.state.at_rest and (event := self._stop_with if clock.interrupted else self._timed_out()):
            self.stop(await self._guard_pending_reply(event))

    def _timed_out(self) -> Stopped:
        """The detail names the limit, and the step at which it ran out."""
        clock, state = self._clock, self.state
        limit = (
            "the request's deadline came"
            if clock.ends >= clock.deadline
            else f"limits.timeout ({state.start.spec.limits.timeout:g} s) ran out"
        )
        step = "while it waited for its provider" if clock.waiting_for else _at(plan(state), state)
        return replace(timed_out(f"{limit} {step}"), cause=clock.waiting_for)

    async def _guard_pending_reply(self, otherwise: Stopped) -> Stopped:
        """Make the result of a write that ends the turn its reply, however late.

        Returns what to stop with otherwise.
        """
        state, resources = self.state, self._resources
        if (
            resources
            and state.pending_reply
            and not state.callers
            and state.pending(state.pending_reply.call_id).intended
        ):
            try:
                async with Timeout.after(state.start.spec.limits.tool_timeout):
                    self.record(await guard_reply(state, resources))
            except TimeoutError:
                pass
            except Stop as stop:
                return await self._redacted(stop.event)
        return otherwise

    async def _work(
        self,
        history: History,
        equip: Callable[[], Awaitable[Resources]],
        stream: Callable[[], bool],
        services: CallServices,
    ) -> None:
        state, equipped_at = self.state, -1
        self._halfway = (self._clock.now() + self._clock.ends) / 2
        while action := plan(state):
            if isinstance(action, Parked) and self._ends_instead_of_parking():
                return
            reviews = self._needs_review(action)
            doubted = state.in_doubt if isinstance(action, Parked) else None
            checks = doubted and doubted.checked.has_check and not doubted.check
            if isinstance(action, Ended | Parked | Stopped) and not (reviews or checks):
                self.record(action)
                continue
            if self._clock.is_up and not (checks and self._resources):
                return
            agent_changes = state.agent_changes
            try:
                if not self._resources or equipped_at != agent_changes:
                    self._resources, equipped_at = with_own_tools(await equip(), state), agent_changes
                    if state.unredacted:
                        await redact_start(state, self._resources.toolkit.redactor, services.files)
                        self._recorder.record_start()
                elif doubted:
                    await self._tools.check(doubted, self._resources)
                elif reviews:
                    await self._review(self._resources)
                else:
                    await self._step(action, self._resources, history, stream, services)
            except Stop as stop:
                await self._fail(stop, agent_changes)

    def _needs_review(self, action: Action) -> bool:
        """Whether to review the batch: before a person is asked, and before a call from before a park or a crash."""
        if isinstance(action, Parked):
            return action.reason == "approval_required" and self._reviewed_at != self._recorder.count
        if not (self._planned_before and isinstance(action, RunTools | CallAgent)) or self.state.start.beside:
            return False
        return self.state.batch[0].checked.call.id in self._planned_before

    async def _review(self, resources: Resources) -> None:
        ids = {pending.checked.call.id for pending in self.state.batch}
        if event := await review(self.state, resources, ask_rules=ids <= self._planned_before):
            self.record(event)
        self._planned_before -= ids
        self._reviewed_at = self._recorder.count

    async def _step(
        self,
        action: Action,
        resources: Resources,
        history: History,
        stream: Callable[[], bool],
        services: CallServices,
    ) -> None:
        state = self.state
        if isinstance(action, RunTools) and not services.seat.held:
            # A sub-agent has given up on its provider.
            with self._clock.paused():
                await services.seat.regain()
        if isinstance(action, Admit):
            self.record(await admit(state, resources))
            if self._stop_once_admitted:
                self.interrupt(self._stop_once_admitted)
        elif isinstance(action, CallModel):
            if state.progress > 1 or resources.toolkit.inbound:
                await self._recorder.flush()
                if self._clock.interrupted:
                    return
            live = stream() and not state.callers and resources.toolkit.streams(state.spec)
            attempts = Attempts(state, resources, services, live)
            self.record(await call_model(state, history, resources, attempts))
        elif isinstance(action, RunTools):
            await self._tools.run(action.calls, resources)
        elif isinstance(action, CallAgent):
            if not action.pending.answer:
                await self._recorder.flush()
                self._recorder.notify(Progress("tool.started", call=action.pending.checked.call))
            self.record(await call_agent(action.pending, state, resources))
        elif isinstance(action, Compact):
            if state.compactions:
                await self._recorder.flush()
            attempts = Attempts(state, resources, services, False, self._halfway)
            self.record(await compact(state, history, resources, attempts, self._halfway))
        elif isinstance(action, Retrieve):
            self.record(await retrieve(state, history, resources, (self._clock.now() + self._clock.ends) / 2))
        else:
            self.record(await guard_reply(state, resources))

    async def _fail(self, stop: Stop, agent_changes: int) -> None:
        """Handle a failed step. The failure ends the run, unless the step was a sub-agent's."""
        if stop.after:
            self.record(stop.after)
            self._clock.stop_at(self._clock.ends)
        if self.state.agent_changes != agent_changes:
            return  # The call's end has ended the sub-agent.
        event = await self._redacted(stop.event)
        if not self.state.callers or self.state.in_doubt:
            raise stop
        event.local = True
        self.record(event)

    async def _redacted(self, event: Stopped) -> Stopped:
        if self._resources and self._resources.toolkit.redactor:
            await redact_stop(event, self._resources.toolkit.redactor)
        return event

    def _ends_instead_of_parking(self) -> bool:
        """Whether to end the run and not park it: it has been stopped, or its requester can wait no longer."""
        requester = self.state.start.requester
        overdue = bool(requester and requester.waits) and self._clock.now() >= self._clock.deadline
        return not self.state.in_doubt and (overdue or self._stop_with is not None)


def _at(action: Action | None, state: State) -> str:
    match action:
        case CallModel():
            return f"at model call {state.iterations + 1}"
        case RunTools(calls):
            return f"at the call to {', '.join(dict.fromkeys(each.checked.label for each in calls))}"
        case Compact():
            return "while the history was being summed up"
        case Retrieve():
            return "during the search"
    return "in its guardrails or hooks, or while its pack was loading"
