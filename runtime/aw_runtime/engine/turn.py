"""The loop that performs the planner's actions and records what happens."""

import asyncio
import math
import os
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Protocol

from aw_runtime.core.events import (
    FORMAT,
    Answered,
    Ended,
    Event,
    Intended,
    Parked,
    Progress,
    Recovered,
    Resumed,
    Started,
    Stop,
    Stopped,
    ToolEnded,
    ToolLost,
    Withdrawn,
)
from aw_runtime.core.fold import apply, start
from aw_runtime.core.history import History
from aw_runtime.core.keys import idempotency_key, user_of
from aw_runtime.core.plan import Action, Admit, CallAgent, CallModel, Compact, Retrieve, RunTools, plan
from aw_runtime.core.spec import Effect
from aw_runtime.core.state import PendingCall, State
from aw_runtime.engine.attachments import Files
from aw_runtime.engine.attempts import Attempts, Surroundings
from aw_runtime.engine.clock import Seat, TurnClock
from aw_runtime.engine.compaction import compact
from aw_runtime.engine.expiry import expires_at
from aw_runtime.engine.guardrails import admit, guard_reply
from aw_runtime.engine.model_step import call_model
from aw_runtime.engine.redaction import redact_start, redact_stop
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.retrieve import retrieve
from aw_runtime.engine.review import review
from aw_runtime.engine.team import call_agent
from aw_runtime.engine.timeouts import Timeout
from aw_runtime.engine.tool_step import call_tool, fingerprint_of, refusal
from aw_runtime.engine.tools import Tool
from aw_runtime.engine.withdrawal import with_withdrawal

_HOST = socket.gethostname()
_PROMPT_SECONDS = 0.05
_NO_LEDGER = "blocked: the ledger is away, so only tools that read may run"

Watcher = Callable[[Event | Progress, State], None]
"""Sees each event just before it is applied. It must not block or raise."""


class Journal(Protocol):
    def append(self, event: Event) -> None:
        """Note an event, to be stored by the next flush."""

    async def flush(self, state: State) -> bool:
        """Whether the events are stored. An exception ends `Turn.run` with the run unfinished."""


def this_replica() -> str:
    return f"{_HOST} (pid {os.getpid()})"


def cancelled(detail: str | None = None) -> Stopped:
    return Stopped(reason="cancelled", message="The request was cancelled.", transient=True, detail=detail)


def interrupted() -> Stopped:
    return Stopped(
        reason="cancelled", message="A new message came.", detail="by a new message", interrupted=True
    )


def timed_out(detail: str | None = None) -> Stopped:
    return Stopped(reason="timeout", message="The agent ran out of time.", transient=True, detail=detail)


def superseded(dispatch: str) -> Stopped:
    """For a parked run that a new message ends. `dispatch` is the message's id, with which its run's name ends."""
    return replace(cancelled("a new message came"), superseded_by=dispatch)


def open_run(started: Started, journal: Journal, history: History = ()) -> State:
    """A new run, which takes over what the session's last turn left."""
    spec, started.format, started.at = started.spec, FORMAT, time.time()
    if history:
        started.unsettled = history[-1].unsettled
        if (by := history[-1].superseded_by) and (started.dispatch or started.run_id).endswith(by):
            started.cancelled_run = history[-1].run_id
    if spec.memory or spec.redact or spec.colleagues:
        started.user = user_of(started.tenant, started.env, started.input)
    state = start(started)
    if spec.redact:  # That may take the pack's code, so the turn does it, and only then is the run recorded.
        state.unredacted = replace(started)
        started.text, started.input, started.attachments = "", None, None
    else:
        journal.append(started)
    return state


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
        self.state, self._park_seconds = state, park_seconds
        self._journal = journal
        self._watchers = watchers
        self._forbidden: dict[Effect, str] = {}
        self._clock = TurnClock()
        self._writing = self._flushed = False
        self._stop_with: Stopped | None = None
        self._once_admitted: Stopped | None = None
        self._unrecorded: list[Event] = []
        self._resources: Resources | None = None
        self._call_ids: set[str] = set()
        self._halfway = math.inf
        self._planned_before = {p.checked.call.id for frame in (*state.callers, state) for p in frame.batch}
        """The calls that an earlier holder of the run checked, perhaps under other approval rules."""
        self._reviewed = False
        """The batch has been reviewed, and nothing has happened since."""

    def record(self, event: Event) -> None:
        event.at = time.time()
        if self.state.batch or getattr(event, "calls", None) or type(event) is Parked:
            self._stamp(event)
        if not self.state.unredacted:
            self._journal.append(event)
        else:
            self._unrecorded.append(event)
            if type(event) is Ended:
                self._record_start()
        self._flushed = self._reviewed = False
        for watch in self._watchers:
            watch(event, self.state)
        apply(self.state, event)

    def _record_start(self) -> None:
        """With no text, if the run has ended before that could be redacted."""
        self.state.unredacted = None
        for event in (self.state.start, *self._unrecorded):
            self._journal.append(event)

    def _stamp(self, event: Event) -> None:
        """What the planner can't give, having no clock and no random source."""
        if isinstance(event, Parked):
            event.expires_at = expires_at(self.state, event.at, self._park_seconds)
        elif not self.state.secret and isinstance(event, (Answered, Resumed, Recovered)):
            event.secret = secrets.token_hex(16)

    def forbid(self, effects: Sequence[Effect], reason: str) -> None:
        """From now on, block calls to tools that have these effects."""
        self._forbidden.update(dict.fromkeys(effects, reason))

    def interrupt(self, stop_with: Stopped | None = None) -> None:
        """Have `run` return as soon as no write is running. With no event, the run is left unfinished."""
        if stop_with and stop_with.interrupted and self.state.phase == "new":
            self._once_admitted = stop_with  # The history is to have the user's message.
            return
        self._clock.interrupted = True
        if stop_with and (not self._stop_with or self._stop_with.interrupted):
            self._stop_with = stop_with
        if not self._writing:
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
        stream: bool = False,
        files: Files | None = None,
        seat: Seat | None = None,
    ) -> None:
        """Work until the run ends, parks or is interrupted. The last events are left for the caller to store.

        `equip` is awaited before the first step that needs it and whenever another agent has come to work. It may raise
        Stop. `deadline` is loop time. Neither it nor the agent's timeout cuts a write short: only `tool_timeout` does.
        """
        clock = self._clock
        clock.deadline, clock.ends = (
            deadline,
            min(deadline, clock.now() + self.state.start.spec.limits.timeout),
        )
        try:
            async with Timeout(clock.ends, latest=deadline) as clock.timer:
                await self._work(
                    history, equip, stream, Surroundings(self._notify, clock, seat or Seat(), files)
                )
        except TimeoutError:
            if not (clock.timer and clock.timer.expired):
                raise
        except Stop as stop:
            self.stop(stop.event)
        finally:
            clock.timer = None
        if not self.state.at_rest and (event := self._stop_with if clock.interrupted else self._timed_out()):
            self.stop(await self._guard_last_word(event))

    def _timed_out(self) -> Stopped:
        cause = self._clock.waiting_for
        return replace(timed_out("while it waited for its provider"), cause=cause) if cause else timed_out()

    async def _guard_last_word(self, otherwise: Stopped) -> Stopped:
        """The result of a write that ends the turn is its reply, however late. Returns what to stop with if not."""
        state, resources = self.state, self._resources
        if (
            resources
            and state.last_word
            and not state.callers
            and state.pending(state.last_word.call_id).intended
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
        self, history: History, equip: Callable[[], Awaitable[Resources]], stream: bool, around: Surroundings
    ) -> None:
        state, equipped_at = self.state, -1
        self._halfway = (self._clock.now() + self._clock.ends) / 2
        while action := plan(state):
            if isinstance(action, Parked) and self._ends_instead():
                return
            reviews = self._needs_review(action)
            if isinstance(action, (Ended, Parked, Stopped)) and not reviews:
                self.record(action)
                continue
            if self._clock.is_up:
                return
            moves = state.moves
            try:
                if not self._resources or equipped_at != moves:
                    self._resources, equipped_at = with_withdrawal(await equip(), state), moves
                    if state.unredacted:
                        await redact_start(state, self._resources.toolkit.redactor, around.files)
                        self._record_start()
                elif reviews:
                    await self._review(self._resources)
                else:
                    await self._step(action, self._resources, history, stream, around)
            except Stop as stop:
                await self._fail(stop, moves)

    def _needs_review(self, action: Action) -> bool:
        """Before a person is asked, and before a call is made that was planned before a park or a crash."""
        if isinstance(action, Parked):
            return action.reason == "approval_required" and not self._reviewed
        if not (self._planned_before and isinstance(action, RunTools | CallAgent)) or self.state.start.beside:
            return False
        return self.state.batch[0].checked.call.id in self._planned_before

    async def _review(self, resources: Resources) -> None:
        ids = {pending.checked.call.id for pending in self.state.batch}
        if event := await review(self.state, resources, ask_rules=ids <= self._planned_before):
            self.record(event)
        self._planned_before -= ids
        self._reviewed = True

    async def _step(
        self, action: Action, resources: Resources, history: History, stream: bool, around: Surroundings
    ) -> None:
        state = self.state
        if isinstance(action, RunTools) and not around.seat.held:  # A sub-agent has given up on its provider.
            with self._clock.paused():
                await around.seat.regain()
        if isinstance(action, Admit):
            self.record(await admit(state, resources))
            if self._once_admitted:
                self.interrupt(self._once_admitted)
        elif isinstance(action, CallModel):
            if state.progress > 1 or resources.toolkit.inbound:
                await self._flush()
                if self._clock.interrupted:
                    return
            live = stream and not state.callers and resources.toolkit.streams(state.spec)
            attempts = Attempts(state, resources, around, live)
            self.record(await call_model(state, history, resources, attempts, self._call_ids))
        elif isinstance(action, RunTools):
            reads = action.calls[0].checked.effect == "read"
            await (self._read(action, resources) if reads else self._change(action.calls[0], resources))
        elif isinstance(action, CallAgent):
            if not action.pending.answer:
                self._notify(Progress("tool.started", call=action.pending.checked.call))
            self.record(await call_agent(action.pending, state, resources))
        elif isinstance(action, Compact):
            if state.compactions:
                await self._flush()
            attempts = Attempts(state, resources, around, False, self._halfway)
            self.record(await compact(state, history, resources, attempts, self._halfway))
        elif isinstance(action, Retrieve):
            self.record(await retrieve(state, history, resources, (self._clock.now() + self._clock.ends) / 2))
        else:
            self.record(await guard_reply(state, resources))

    async def _fail(self, stop: Stop, moves: int) -> None:
        """A step has failed. That ends the run, unless it was a sub-agent's."""
        if stop.after:
            self.record(stop.after)
            self._clock.stop_at(self._clock.ends)
        if self.state.moves != moves:
            return  # The call's end has ended the sub-agent.
        event = await self._redacted(stop.event)
        if not self.state.callers:
            raise stop
        event.local = True
        self.record(event)

    async def _redacted(self, event: Stopped) -> Stopped:
        if self._resources and self._resources.toolkit.redactor:
            await redact_stop(event, self._resources.toolkit.redactor)
        return event

    def _ends_instead(self) -> bool:
        """Of parking: it has been stopped, or its requester waited for the end and can wait no longer."""
        requester = self.state.start.requester
        overdue = bool(requester and requester.waits) and self._clock.now() >= self._clock.deadline
        return not self.state.in_doubt and (overdue or self._stop_with is not None)

    async def _flush(self) -> None:
        """Waiting for an absent ledger isn't the agent's time."""
        if not self._flushed:
            with self._clock.paused(after=_PROMPT_SECONDS):
                self._flushed = await self._journal.flush(self.state)
            if not self._flushed:
                self.forbid(("idempotent", "write"), _NO_LEDGER)

    def _notify(self, event: Progress) -> None:
        for watch in self._watchers:
            watch(event, self.state)

    async def _read(self, action: RunTools, resources: Resources) -> None:
        await self._flush()
        calls = []
        for pending in action.calls:
            self._notify(Progress("tool.started", call=pending.checked.call))
            if refused := refusal(pending, resources):
                self.record(refused)
            else:
                calls.append(pending.checked)
        if len(calls) == 1:
            self.record(await call_tool(calls[0], self.state, resources))
            await self._flush()
            return
        tasks = running = {
            asyncio.create_task(call_tool(checked, self.state, resources)) for checked in calls
        }
        try:
            while running:
                done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    self.record(task.result())
                await self._flush()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _change(self, pending: PendingCall, resources: Resources) -> None:
        """Call a tool that has an effect, but only once the journal says that it may have had it."""
        checked, call_id = pending.checked, pending.checked.call.id
        if reason := self._forbidden.get(checked.effect):
            return self.record(ToolEnded(call_id=call_id, status="blocked", result=reason))
        if refused := refusal(pending, resources):
            return self.record(refused)
        if not await self._intend(pending, resources.toolkit.tools[checked.call.name]):
            return None
        self._notify(Progress("tool.started", call=checked.call))
        self._writing = checked.effect == "write"
        if self._writing:
            self._clock.stop_at(math.inf)  # Cutting a write short would leave it in doubt.
        try:
            self.record(await call_tool(checked, self.state, resources))
        except asyncio.CancelledError:
            if self._writing:
                self.record(ToolLost(call_id=call_id, detail="the turn's task was cancelled"))
            raise
        finally:
            self._writing = False
        if not self._clock.is_up:
            await self._flush()
        return None

    async def _intend(self, pending: PendingCall, tool: Tool) -> bool:
        """Whether the call may be made now."""
        call, first, go = pending.checked.call, not pending.intended, False
        if first:
            intent = Intended(call_id=call.id, replica=this_replica(), key=idempotency_key(self.state, call))
            if tool.effect == "idempotent":
                intent.idempotent, intent.fingerprint = True, fingerprint_of(pending.checked, tool)
                intent.key = self.state.unsettled.get(intent.fingerprint or "", intent.key)
            self.record(intent)
        try:
            await self._flush()
            go = not self._clock.is_up and pending.checked.effect not in self._forbidden
        finally:
            if first and not go:
                self.record(Withdrawn(call_id=call.id))
        return go
