"""A conversation held in memory: the runtime as a plain library."""

import asyncio
import logging
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from aw_runtime.agent import Agent
from aw_runtime.core.attachments import InvalidAttachment, read_attachments, without_data
from aw_runtime.core.events import Event, Started
from aw_runtime.core.history import Transcript, needs_summary
from aw_runtime.core.messages import Message
from aw_runtime.core.result import TurnResult, result_of
from aw_runtime.core.resume import check_resume
from aw_runtime.core.state import State
from aw_runtime.core.values import clean
from aw_runtime.engine.live import Live, Observer
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.tool_step import fits
from aw_runtime.engine.turn import Turn, cancelled, open_run


class _Journal(list[Event]):
    async def flush(self, state: State) -> bool:
        """Memory is all the storage that it has."""
        return True


class Session:
    """Runs an agent's turns one after another, each with the history before it.

    Each observer is called with every live event. `deps` is what tools get as `ctx.deps`.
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
    ) -> None:
        self._spec = agent._spec
        self._resources = Resources(agent._toolkit, agent._model, deps, agent._fallbacks)
        self._tenant, self._env, self._id = tenant, env, session_id or uuid.uuid4().hex
        self._observers = list(observers)
        self._lock = asyncio.Lock()
        self._turns: list[Transcript] = []
        self._journal = _Journal()
        self._parked: State | None = None

    @property
    def history(self) -> list[Message]:
        return [message for turn in self._turns for message in turn]

    async def send(self, text: str, *, input: Any = None) -> TurnResult:
        """Run a turn. It cancels a budget or approval park, and gets a reconciliation park as its answer.

        Raises ValueError for `input["attachments"]` that the agent doesn't take. Their `data` may be bytes.
        """
        files = read_attachments(input, self._spec)
        if any(file.object is not None for file in files):
            raise InvalidAttachment("only the service can read an `object`; give its `data`")
        async with self._lock:
            if self._parked and self._parked.in_doubt:
                return result_of(self._parked)
            self.cancel()
            started = Started(
                run_id=uuid.uuid4().hex,
                tenant=self._tenant,
                env=self._env,
                session_id=self._id,
                text=clean(text),
                input={"user_text": text} if input is None else without_data(input) if files else input,
                attachments=tuple(files) or None,
                first=not self._turns,
                spec=self._spec,
                compact=needs_summary(self._turns, self._spec.limits) or None,
            )
            self._journal, live = _Journal(), Live(self._observe)
            return await self._run(Turn(open_run(started, self._journal), self._journal, [live.watch]), live)

    async def resume(
        self,
        park_id: str,
        *,
        approve: bool | Mapping[str, bool] | None = None,
        reason: str | None = None,
        extend: Mapping[str, float] | None = None,
        resolve: Mapping[str, Any] | None = None,
    ) -> TurnResult:
        """Carry on the parked run, or raise InvalidResume."""
        given = {
            "park_id": park_id,
            "approve": approve,
            "reason": reason,
            "extend": extend,
            "resolve": resolve,
        }
        async with self._lock:
            event = check_resume(self._parked, given, fits(self._parked, self._resources.toolkit))
            assert self._parked
            live = Live(self._observe)
            turn, self._parked = Turn(self._parked, self._journal, [live.watch]), None
            turn.record(event)
            return await self._run(turn, live)

    def cancel(self) -> bool:
        """End the parked run, if there is one. To end a running turn, cancel its task."""
        if state := self._parked:
            Turn(state, self._journal).stop(cancelled())
            self._keep(state)
        return state is not None

    async def _run(self, turn: Turn, live: Live) -> TurnResult:
        live.open(turn.state)
        try:
            await turn.run(self._turns, self._equip, stream=bool(self._observers))
        except BaseException:
            turn.stop(cancelled())
            raise
        finally:
            self._keep(turn.state)
            live.close(turn.state)
        return result_of(turn.state)

    async def _equip(self) -> Resources:
        return self._resources

    def _keep(self, state: State) -> None:
        self._parked = state if state.park else None
        if state.final and not state.park:
            self._turns.append(state.transcript)

    def _observe(self, event: dict[str, Any]) -> None:
        for observer in self._observers:
            try:
                observer(event)
            except Exception:
                logging.getLogger("aw_runtime").exception("an observer failed")
