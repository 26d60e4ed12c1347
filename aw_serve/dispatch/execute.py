"""Runs turns for dispatches: with which agent, and under whose eyes. It knows nothing of leases."""

import asyncio
from functools import partial

from aw_bridge.worker.delivery import Outcome, PutBack, Reply
from aw_runtime.core.events import (
    Admitted,
    Answered,
    Ended,
    Event,
    Progress,
    Started,
    Stop,
    Stopped,
    ToolEnded,
    ToolLost,
)
from aw_runtime.core.state import State
from aw_runtime.engine.context import History
from aw_runtime.engine.faults import loggable
from aw_runtime.engine.live import Live
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.turn import Journal, Turn, cancelled, open_run
from aw_serve.dispatch.dispatch import Dispatch
from aw_serve.dispatch.responses import response_of
from aw_serve.packs.catalog import Catalog
from aw_serve.packs.pack import PackUnavailable
from aw_serve.sessions.lease import NO_LEDGER
from aw_serve.sessions.usage import Books
from aw_serve.telemetry.metrics import Metrics

UNAVAILABLE = "The agent is unavailable right now. Please try again later."
_UNEVENTFUL = frozenset((Progress, Admitted, Ended))


class _Unrecorded:
    """The journal of a turn that runs while the ledger is away."""

    def append(self, event: Event) -> None:
        pass

    async def flush(self) -> None:
        pass


class Turns:
    def __init__(self, catalog: Catalog, books: Books, metrics: Metrics) -> None:
        self._catalog, self._books, self._metrics = catalog, books, metrics
        self._clock = asyncio.get_running_loop().time
        self._running: set[Turn] = set()
        self._closing = False

    def hand_over(self) -> None:
        """Each turn stops as soon as it is not in a write."""
        self._closing = True
        for turn in self._running:
            turn.interrupt()

    def history_wanted(self, dispatch: Dispatch) -> int:
        """At least one turn, which tells whether this is the session's first."""
        found = self._catalog.find(dispatch.request.tenant, dispatch.request.target)
        return (found[1].spec.limits.max_history_turns or 1) if found and found[1].spec else 1

    def refusal(self, dispatch: Dispatch, agent_id: str) -> Reply | None:
        found = self._catalog.find(dispatch.request.tenant, agent_id)
        if not found:
            return dispatch.refusal("agent_not_found", f"There is no agent called {agent_id[:128]!r}.")
        if found[0].files.faults:
            dispatch.detail = f"the pack {found[0].files.name} was refused"
            return dispatch.refusal("invoke_failed", UNAVAILABLE, retryable=True)
        return None

    def start(self, dispatch: Dispatch, journal: Journal, run_id: str, *, first: bool) -> Turn:
        """For a dispatch that has met no `refusal`."""
        request = dispatch.request
        found = self._catalog.find(request.tenant, request.target)
        assert found and found[1].spec
        started = Started(
            run_id=run_id,
            tenant=request.tenant,
            env=request.env,
            session_id=request.session_id,
            text=request.text,
            input=request.input,
            first=first,
            spec=found[1].spec,
            digest=found[0].files.digest,
        )
        return self.adopt(dispatch, journal, open_run(started, journal))

    def adopt(self, dispatch: Dispatch, journal: Journal, state: State) -> Turn:
        start = state.start
        self._books.note_run(start)
        dispatch.agent, dispatch.run_id, dispatch.digest = (
            start.spec.agent_id,
            start.run_id,
            start.digest or "",
        )
        dispatch.watchers.append(partial(self._watch, dispatch))
        return Turn(state, journal, dispatch.watchers)

    def for_closing(self, journal: Journal, state: State) -> Turn:
        return Turn(state, journal, [self._metrics.watch])

    async def run(self, dispatch: Dispatch, turn: Turn, history: History) -> Live | None:
        """Returns the live events, if there are any, for the caller to close once the outcome is safe."""
        delivery, state, live = dispatch.delivery, turn.state, None
        if dispatch.request.stream:
            live = Live(partial(delivery.emit, delivery))
            live.open(state)
            dispatch.watchers.append(live.watch)
        if self._closing:
            turn.interrupt()
        began = self._clock()
        self._metrics.queue_wait.observe(delivery.age + began - dispatch.arrived)
        self._running.add(turn)
        try:
            await turn.run(
                history, partial(self.equip, state), deadline=dispatch.cutoff, stream=live is not None
            )
        finally:
            self._running.discard(turn)
            dispatch.watchers.clear()  # They refer to the dispatch, and only the collector frees a cycle.
        if not delivery.redeliverable and not state.at_rest:
            turn.stop(cancelled("the replica stopped, and in core mode nobody takes over"))
        self._metrics.turn_time.observe(self._clock() - began, dispatch.agent)
        return live

    async def run_unrecorded(self, dispatch: Dispatch) -> Outcome:
        """With no history, no duplicates noticed, and only tools that read."""
        if dispatch.request.operation == "aw.resume":
            return dispatch.refusal("invoke_failed", UNAVAILABLE, retryable=True)
        if refusal := self.refusal(dispatch, dispatch.request.target):
            return refusal
        turn = self.start(dispatch, _Unrecorded(), dispatch.ticket.run_id, first=True)
        turn.forbid(("idempotent", "write"), NO_LEDGER)
        live = await self.run(dispatch, turn, [])
        if turn.state.park:
            dispatch.detail = "it would park, but nobody could resume it"
            turn.stop(Stopped(reason="error", message=UNAVAILABLE))
        if not turn.state.at_rest:
            return PutBack()
        if live:
            live.close(turn.state)
        dispatch.outcome, body = response_of(turn.state)
        return Reply(body)

    async def equip(self, state: State) -> Resources:
        start = state.start
        cap = start.spec.limits.daily_token_cap_per_tenant
        if cap is not None and state.phase == "new" and await self._books.tokens_today(start) >= cap:
            raise Stop(
                Stopped(reason="token_budget_exceeded", message="Today's usage limit has been reached.")
            )
        try:
            if found := self._catalog.find(start.tenant, start.spec.agent_id):
                return await found[0].equip(found[1], start.spec)
            detail = "its agent is gone"
        except PackUnavailable as error:
            detail = f"the pack won't load: {error}"
        raise Stop(Stopped(reason="error", message=UNAVAILABLE, transient=True, detail=detail))

    def _watch(self, dispatch: Dispatch, event: Event | Progress, state: State) -> None:
        if type(event) in _UNEVENTFUL:
            return
        if isinstance(event, (Answered, Stopped)):
            if event.usage:
                self._metrics.count_usage(dispatch.agent, event.usage)
                self._books.count_usage(state.start, event.usage)
        else:
            self._metrics.watch(event, state)
        if isinstance(event, (Stopped, ToolEnded, ToolLost)) and event.detail:
            dispatch.detail = loggable(event.detail)
