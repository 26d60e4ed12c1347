"""A conversation held in memory: the runtime as a plain library."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from aw_runtime.agent import Agent, team_of
from aw_runtime.core.attachments import InvalidAttachment, read_attachments, taken_by, without_data
from aw_runtime.core.events import Beside, Completed, Event, Resumed, Started, Stopped
from aw_runtime.core.history import given_turn, is_with_human, needs_summary
from aw_runtime.core.messages import Attachment, Message
from aw_runtime.core.parks import AnswerWithPark, at_expiry, on_message, overdue
from aw_runtime.core.result import TurnResult, result_of
from aw_runtime.core.resume import InvalidResume, check_completion, check_resume
from aw_runtime.core.secrets import Secrets
from aw_runtime.core.side_turn import WITHDRAWN
from aw_runtime.core.side_turn import beside as beside_of
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.staff import NOT_WITH_HUMAN, may_act, read_act
from aw_runtime.core.state import State
from aw_runtime.core.stops import cancelled, interrupted
from aw_runtime.core.team import follow_handoffs, reachable
from aw_runtime.core.values import clean
from aw_runtime.documents.attachments import open_attachment
from aw_runtime.engine.live import Live, Observer
from aw_runtime.engine.parts import MAX_FACTS, MAX_NOTES, Fact
from aw_runtime.engine.recorder import open_run
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.results import screen_resume
from aw_runtime.engine.team import equip_team
from aw_runtime.engine.tool_step import fits
from aw_runtime.engine.turn import Turn
from aw_runtime.engine.usercode import in_thread


class Journal(list[Event]):
    async def flush(self, state: State) -> bool:
        return True


class InMemory:
    """Notes and facts in dicts. `facts` maps each fact to the day on which it was saved, oldest first."""

    def __init__(self, notes: dict[str, str], facts: dict[str, str]) -> None:
        self._notes, self._facts = notes, facts

    async def remember(self, key: str, value: str) -> bool:
        if has_room := key in self._notes or len(self._notes) < MAX_NOTES:
            self._notes[key] = value
        return has_room

    async def recall(self, key: str) -> str | None:
        return self._notes.get(key)

    async def change_facts(self, drop: list[str], save: str | None) -> None:
        for fact in (*drop, save):
            self._facts.pop(fact or "", None)
        if save:
            self._facts[save] = time.strftime("%Y-%m-%d", time.gmtime(time.time()))
        if len(self._facts) > MAX_FACTS:
            del self._facts[next(iter(self._facts))]

    async def facts(self) -> list[Fact]:
        return [Fact(*each) for each in reversed(self._facts.items())]


class Session:
    """Runs an agent's turns one after another, each with the history before it.

    Each observer is called with every live event. `deps` is what tools get as `ctx.deps`. `history` has earlier
    turns, each with `user` and `reply`.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        deps: Any = None,
        tenant: str = "default",
        env: str = "default",
        session_id: str | None = None,
        observers: Iterable[Observer] = (),
        history: Iterable[Mapping[str, str]] = (),
    ) -> None:
        self._spec = agent._spec
        self._team, self._deps = team_of(agent), deps
        self._find = {name: each._spec for name, each in self._team.items()}.get
        self._notes: dict[str, str] = {}
        self._own_facts: dict[str, str] = {}
        self._users_facts = agent._facts
        self._tenant, self._env, self._id = tenant, env, session_id or uuid.uuid4().hex
        self._observers = list(observers)
        self._lock = asyncio.Lock()
        self._turns = [given_turn(clean(turn["user"]), clean(turn["reply"])) for turn in history]
        self._journal = Journal()
        self._parked: State | None = None
        self._running: Turn | None = None
        self._interrupting = 0

    @property
    def history(self) -> list[Message]:
        return [message for turn in self._turns for message in turn]

    async def send(
        self, text: str, *, input: Any = None, secrets: Mapping[str, str] | None = None
    ) -> TurnResult:
        """Run a turn. Raises ValueError for `input["attachments"]` that the agent doesn't take.

        If a run is parked, the message is answered beside it or cancels it. If that run has a write in doubt and
        takes no side turns, its park is returned and nothing runs. An attachment's `data` may be bytes.
        """
        files = await self._open_files(input)
        async with self._next_turn():
            self._expire()
            run_id, side = uuid.uuid4().hex, None
            if self._parked:
                match on_message(self._parked, run_id, with_human=is_with_human(self._turns)):
                    case AnswerWithPark():
                        return result_of(self._parked)
                    case Stopped() as event:
                        self._end_park(event)
                    case Beside() as beside:
                        side = beside
            started = Started(
                run_id=run_id,
                tenant=self._tenant,
                env=self._env,
                session_id=self._id,
                text=clean(text),
                input={"user_text": text} if input is None else without_data(input) if files else input,
                attachments=tuple(files),
                first=not self._turns and not side,
                spec=self._spec,
                compact=not side and needs_summary(self._turns, self._spec.limits),
                beside=side,
            )
            follow_handoffs(started, self._turns, self._find)
            journal = Journal()
            self._journal = self._journal if side else journal
            return await self._run(open_run(started, journal, self._turns), journal, secrets)

    async def resume(
        self,
        park_id: str,
        *,
        approve: bool | Mapping[str, bool] | None = None,
        reason: str | None = None,
        extend: Mapping[str, float] | None = None,
        resolve: Mapping[str, Any] | None = None,
        by: str | None = None,
        groups: Sequence[str] = (),
        as_customer: bool | None = None,
        edit: Mapping[str, Mapping[str, Any]] | None = None,
        secrets: Mapping[str, str] | None = None,
    ) -> TurnResult:
        """Carry on the parked run, or raise InvalidResume."""
        given = {
            "park_id": park_id,
            "groups": groups,
            "as_customer": as_customer,
            "approve": approve,
            "reason": reason,
            "extend": extend,
            "resolve": resolve,
            "edit": edit,
        } | ({"by": by} if by else {})
        async with self._lock:
            self._expire()
            fit = fits(self._parked, (await self._equip(self._parked)).toolkit) if self._parked else None
            event = check_resume(self._parked, given, fit)
            return await self._carry_on(event, given, secrets)

    async def take_over(self, *, by: str) -> TurnResult:
        """Give the conversation to a person. Its messages are then only stored, until `hand_back`."""
        return await self._act("take_over", by)

    async def say(self, text: str, *, by: str) -> TurnResult:
        """Answer as the person who has the conversation. Raises ValueError if nobody has."""
        return await self._act("say", by, text)

    async def hand_back(self, *, by: str) -> TurnResult:
        return await self._act("hand_back", by)

    async def _act(self, kind: str, by: str, text: str = "") -> TurnResult:
        act = read_act(kind, by, text)
        async with self._lock:
            self._expire()
            if not may_act(act, with_human=is_with_human(self._turns)):
                raise ValueError(NOT_WITH_HUMAN)
            redactor = self._team[self._spec.agent_id]._toolkit.redactor
            started = Started(
                run_id=uuid.uuid4().hex,
                tenant=self._tenant,
                env=self._env,
                session_id=self._id,
                text=await redactor.redact(clean(text)) if redactor else clean(text),
                first=False,
                spec=AgentSpec(agent_id=self._spec.agent_id),
                beside=beside_of(self._parked) if self._parked else None,
                act=act,
            )
            follow_handoffs(started, self._turns, self._find)
            return await self._run(open_run(started, journal := Journal(), self._turns), journal, None)

    async def complete(self, token: str, result: Any = None, *, error: str | None = None) -> TurnResult:
        """Give a call that is waiting its result, and carry the run on. Raises InvalidResume if none is."""
        given = {"token": token, "result": result, "error": error}
        async with self._lock:
            self._expire()
            return await self._carry_on(check_completion(self._parked, given), given)

    async def time_out(self) -> TurnResult:
        """Act as if the park's `expires_at` had come: a session has no timers. Raises InvalidResume with no park."""
        async with self._lock:
            if not self._parked:
                raise InvalidResume("Nothing is parked.")
            return await self._carry_on(at_expiry(self._parked))

    def cancel(self) -> bool:
        """End the parked run, if there is one, and any side turn. To end another running turn, cancel its task."""
        if self._running and self._running.state.start.beside:
            self._running.interrupt(cancelled())
        return self._end_park(cancelled())

    async def _open_files(self, given: Any) -> list[Attachment]:
        team = reachable(self._spec, self._find)
        files = read_attachments(given, team)
        for number, file in enumerate(files):
            try:
                if file.object is not None:
                    raise ValueError("only the service can read an `object`; give its `data`")
                if file.data is not None:
                    files[number] = await in_thread(partial(open_attachment, file, file.data, taken_by(team)))
            except ValueError as error:
                raise InvalidAttachment(str(error), number, file.name) from None
        return files

    def _expire(self) -> None:
        now = time.time()
        if self._parked and (event := overdue(self._parked, now, sent_at=now)):
            self._end_park(event)

    def _end_park(self, event: Stopped) -> bool:
        if state := self._parked:
            Turn(state, self._journal).stop(event)
            self._keep_outcome(state)
        return state is not None

    @asynccontextmanager
    async def _next_turn(self) -> AsyncIterator[None]:
        interrupts = self._spec.on_busy == "interrupt"
        if interrupts and self._running:
            self._running.interrupt(interrupted())
        self._interrupting += interrupts
        try:
            await self._lock.acquire()
        finally:
            self._interrupting -= interrupts
        try:
            yield
        finally:
            self._lock.release()

    async def _carry_on(
        self,
        event: Resumed | Completed | Stopped,
        given: Any = None,
        secrets: Mapping[str, str] | None = None,
    ) -> TurnResult:
        if not isinstance(event, Stopped) and (parked := self._parked):
            await screen_resume(event, given, parked, await self._equip(parked))
        if not self._parked:
            raise InvalidResume("The run was cancelled meanwhile.")
        state, self._parked = self._parked, None
        return await self._run(state, self._journal, secrets, event)

    async def _run(
        self, state: State, journal: Journal, secrets: Mapping[str, str] | None, first: Event | None = None
    ) -> TurnResult:
        state.secrets = Secrets(secrets or {})
        live = Live(self._observe)
        turn = self._running = Turn(state, journal, [live.watch])
        live.open(state)
        if first:
            turn.record(first)
        if self._interrupting:
            turn.interrupt(interrupted())
        try:
            await turn.run(self._turns, partial(self._equip, state), stream=partial(bool, self._observers))
        except BaseException:
            turn.stop(cancelled())
            raise
        finally:
            self._running, state.secrets = None, Secrets()
            self._keep_outcome(state)
            live.close(state)
        return result_of(state)

    async def _equip(self, state: State) -> Resources:
        resources = await equip_team(state, self._find, self._resources_of)
        if not resources.toolkit.has_memory:
            return resources
        facts = self._users_facts.setdefault(user, {}) if (user := state.start.user) else self._own_facts
        return replace(resources, memory=InMemory(self._notes, facts))

    async def _resources_of(self, spec: AgentSpec) -> Resources:
        agent = self._team[spec.agent_id]
        if agent._model is None:
            raise ValueError(
                f"give `{spec.agent_id}` a script: it has a real model, which a test never calls"
            )
        return Resources(agent._toolkit, agent._model, self._deps, agent._fallbacks).of_tenant(self._tenant)

    def _keep_outcome(self, state: State) -> None:
        if not state.start.beside:
            self._parked = state if state.park else None
        if state.final and not state.park:
            self._turns.append(state.transcript)
        if state.withdrew:
            self._end_park(cancelled(WITHDRAWN))

    def _observe(self, event: dict[str, Any]) -> None:
        for observer in self._observers:
            try:
                observer(event)
            except Exception:
                logging.getLogger("aw_runtime").exception("an observer failed")
