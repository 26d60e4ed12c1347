"""Runs the turn that was decided on."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import structlog

from aw_bridge.connection.errors import Unavailable
from aw_bridge.protocol.letters import Letter, Reason
from aw_runtime.core.attachments import InvalidAttachment, without_data
from aw_runtime.core.events import Beside, Ended, Event, Intended, Recovered, Retrieved, Started, Stopped
from aw_runtime.core.history import History, needs_summary
from aw_runtime.core.messages import Attachment
from aw_runtime.core.progress import Progress
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import State
from aw_runtime.core.stops import Stop, cancelled, interrupted, timed_out
from aw_runtime.core.team import follow_handoffs
from aw_runtime.engine.faults import loggable
from aw_runtime.engine.live import Live
from aw_runtime.engine.recorder import Journal, Watcher, open_run, this_replica
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.turn import Turn
from aw_serve.attachments.store import UNREADABLE, AttachmentStore, SessionFiles
from aw_serve.dispatch.agents import Agents
from aw_serve.dispatch.decide import CRASHED, MAX_CRASHES, Recover, Resume, Start
from aw_serve.dispatch.due import has_time, latest_return
from aw_serve.dispatch.identity import Dispatch
from aw_serve.dispatch.requesters import requester_of, waits
from aw_serve.dispatch.retries import REPLICA_STOPPED
from aw_serve.dispatch.scheduler import Place
from aw_serve.dispatch.seats import WaitingRoom
from aw_serve.dispatch.verdicts import EXPIRED, UNAVAILABLE, Refuse
from aw_serve.sessions.control import ASKED
from aw_serve.sessions.journal import RunJournal, UnstoredJournal
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.timers import deadline_of
from aw_serve.telemetry.metrics import Metrics
from aw_serve.tenants.tenants import Tenants

log = structlog.get_logger()
_NO_JOURNAL = "blocked: this request was delivered before, and the record of what it did then is gone"
_UNEVENTFUL = frozenset((Progress, Intended, Ended))


@dataclass(slots=True)
class Execution:
    """A turn on behalf of one dispatch."""

    place: Place
    agents: Agents
    turn: Turn
    live: Live | None
    files: SessionFiles
    letter: Letter | None = None
    """Set if the turn was given up on."""
    lost: bool = False
    """Its request may have written before, and the journal doesn't show it."""
    delay: float = 0
    """If the turn is left unfinished, its request comes again after so many seconds."""

    @property
    def dispatch(self) -> Dispatch:
        return self.place.dispatch

    def give_up(self, reason: Reason, detail: str) -> None:
        state = self.turn.state
        self.letter = Letter(reason, detail, state.start.run_id, wrote=self.lost or state.writes > 0)


def _outlives(dispatch: Dispatch, state: State) -> bool:
    """A run whose requester waits has that one's deadline. A resume's only says how long its sender listens."""
    return dispatch.resumes and waits(state.start)


class TurnExecutor:
    def __init__(
        self,
        store: SessionStore,
        attachments: AttachmentStore,
        waiting_room: WaitingRoom,
        tenants: Tenants,
        metrics: Metrics,
        clock: Callable[[], float],
    ) -> None:
        self._tenants, self._metrics, self._clock = tenants, metrics, clock
        self._usage, self._index, self._attachments = store.usage, store.index, attachments
        self._store = store
        self._park_seconds = store.session_seconds
        self._running: set[Turn] = set()
        self._waiting_room = waiting_room
        self._closing = False

    def hand_over(self) -> None:
        """Each turn stops as soon as it is not in a write."""
        self._closing = True
        for turn in self._running:
            turn.interrupt()

    async def receive_files(self, dispatch: Dispatch, team: list[AgentSpec]) -> list[Attachment] | Refuse:
        try:
            return await self._attachments.receive(dispatch.request, team, dispatch.cutoff)
        except InvalidAttachment as error:
            fault = str(error)
            detail = fault.partition(":")[0] + " is refused"  # The rest may quote the caller.
            return Refuse("invalid_request", fault, letter=Letter("invalid_request", fault), detail=detail)
        except Unavailable as error:
            if self._clock() >= dispatch.cutoff - 0.002:
                letter = Letter("expired", EXPIRED) if dispatch.expired else None
                return Refuse("timeout", "The attachments weren't read in time.", True, letter=letter)
            return Refuse(
                "invoke_failed", UNREADABLE, True, letter=Letter("unreadable", str(error)), detail=str(error)
            )

    def prepare(
        self,
        place: Place,
        decision: Start | Recover | Resume,
        journal: RunJournal,
        history: History,
        agents: Agents,
        watchers: list[Watcher],
    ) -> Execution:
        dispatch, lease = place.dispatch, journal.lease
        crashes = place.crashes(lease.claim)
        files = SessionFiles(self._attachments, dispatch.request.tenant, dispatch.session, place.ticket, [])
        if isinstance(decision, Start):
            files.received = decision.files
            state = self._open(dispatch, agents, journal, journal.run.id, history, files, decision.beside)
        else:
            state = decision.state
        execution = self._attend(place, agents, journal, state, files, watchers)
        turn = execution.turn
        if isinstance(decision, Resume):
            lease.run.dispatch, crashes = dispatch.id, 0
            if not dispatch.delivery.timer:  # A cancel or forget from before a timer is still for its run.
                lease.run.position = dispatch.delivery.position
            turn.record(decision.event)
        elif crashes or isinstance(decision, Recover):
            turn.record(Recovered(cause="crash" if crashes else "handover", replica=this_replica()))

        execution.lost = (crashes > 0 and place.lost_deliveries > 0) or place.writes > state.writes
        if execution.lost:
            turn.forbid(("write",), _NO_JOURNAL)
        if dispatch.expired and not _outlives(dispatch, state):
            turn.stop(timed_out(EXPIRED))
            execution.give_up("expired", EXPIRED)
        elif crashes >= MAX_CRASHES:
            turn.stop(Stopped(reason="error", message=CRASHED, detail=f"{crashes} crashes with no progress"))
            execution.give_up("crashed", CRASHED)
        return execution

    async def execute(self, execution: Execution, history: History, lease: Lease) -> None:
        """Until the run is at rest, or is interrupted by a hand-over or the loss of the lease."""
        turn = execution.turn

        def heed() -> None:
            if lease.run.cancel or lease.lost:
                turn.interrupt(cancelled(lease.run.why_cancelled or ASKED) if lease.run.cancel else None)
            elif lease.ticket.interrupted:
                turn.interrupt(interrupted())

        heed()
        lease.on_news = heed
        try:
            await self._run(execution, history, lease)
        finally:
            lease.on_news = None

    async def execute_unrecorded(
        self, place: Place, received: list[Attachment], agents: Agents, watchers: list[Watcher]
    ) -> Execution:
        """With no history, no duplicates noticed, and only tools that read."""
        dispatch, journal = place.dispatch, UnstoredJournal()
        files = SessionFiles(self._attachments, dispatch.request.tenant, dispatch.session, None, received)
        state = self._open(dispatch, agents, journal, place.ticket.run_id, [], files)
        execution = self._attend(place, agents, journal, state, files, watchers)
        await self._run(execution, [], None)
        if state.park:
            detail = "it would park, but nobody could resume it"
            execution.turn.stop(Stopped(reason="error", message=UNAVAILABLE, detail=detail))
        return execution

    def _open(
        self,
        dispatch: Dispatch,
        agents: Agents,
        journal: Journal,
        run_id: str,
        history: History,
        files: SessionFiles,
        beside: Beside | None = None,
    ) -> State:
        assert agents.target and agents.spec
        request, pack, spec = dispatch.request, agents.target[0].files, agents.spec
        started = Started(
            run_id=run_id,
            tenant=request.tenant,
            env=request.env,
            session_id=dispatch.session_id,
            text=request.text,
            input=without_data(request.input) if files.received else request.input,
            attachments=files.recorded,
            first=not history and not beside,
            spec=spec,
            digest=pack.digest,
            dispatch=f"{dispatch.session}-{dispatch.id}",
            compact=not beside and needs_summary(history, spec.limits),
            requester=requester_of(dispatch, spec, self._clock()),
            beside=beside,
            position=dispatch.origin if spec.memory or spec.colleagues else None,
        )
        follow_handoffs(started, history, agents.generation.directory.finder(pack, request.tenant))
        return open_run(started, journal, history)

    def _attend(
        self,
        place: Place,
        agents: Agents,
        journal: Journal,
        state: State,
        files: SessionFiles,
        watchers: list[Watcher],
    ) -> Execution:
        self._index.begin(state.start)
        dispatch, watchers, live = place.dispatch, [*watchers, self._watch], None
        if dispatch.request.stream:
            live = Live(dispatch.delivery.emit)
            live.open(state)
            watchers.append(live.watch)
        turn = Turn(state, journal, watchers, self._park_seconds)
        return Execution(place, agents, turn, live, files)

    async def _run(self, execution: Execution, history: History, lease: Lease | None) -> None:
        dispatch, turn, began = execution.dispatch, execution.turn, self._clock()
        if self._closing:
            turn.interrupt()
        self._metrics.queue_wait.observe(dispatch.delivery.age + began - dispatch.arrived)
        self._running.add(turn)
        try:
            with self._waiting_room.seat(
                execution.place, partial(self._wait_in_stream, execution, lease)
            ) as seat:
                await turn.run(
                    history,
                    partial(self._equip, execution.agents, turn.state, lease),
                    deadline=min(
                        math.inf if _outlives(dispatch, turn.state) else dispatch.cutoff,
                        began + deadline_of(turn.state) - time.time(),
                    ),
                    stream=bool(execution.live),
                    files=execution.files,
                    seat=seat,
                )
        finally:
            self._running.discard(turn)
        if not dispatch.delivery.redeliverable and not turn.state.at_rest:
            turn.stop(cancelled(REPLICA_STOPPED))
        self._metrics.count_turn(turn.state.start.spec.agent_id, self._clock() - began)

    def _wait_in_stream(self, execution: Execution, lease: Lease | None) -> None:
        """Put back a turn for which this replica has no more room, if its journal is sure to carry it on."""
        dispatch, now = execution.dispatch, self._clock()
        if lease and self._store.ledger.durable and dispatch.delivery.in_stream and has_time(dispatch, now):
            execution.delay = min(self._store.lease_seconds, latest_return(dispatch, now))
            execution.turn.interrupt()

    async def _equip(self, agents: Agents, state: State, lease: Lease | None) -> Resources:
        if state.admitting and await self._is_past_a_cap(state):
            raise Stop(
                Stopped(reason="token_budget_exceeded", message="Today's usage limit has been reached.")
            )
        resources = await agents.resources(state)
        if resources.toolkit.has_memory and lease:
            return replace(resources, memory=self._store.memory(lease, state.start))
        return resources

    async def _is_past_a_cap(self, state: State) -> bool:
        """The tenant's is for new turns. An agent's own holds however it comes to work."""
        start = state.start
        for holder in [state.holder] if state.handed_by else state.holders.values():
            tokens = holder.spec.limits.daily_token_cap_per_tenant
            if tokens is not None and await self._usage.tokens_today(start) >= tokens:
                return True
        cost = self._tenants.daily_cost(start.tenant) if state.phase == "new" else None
        return cost is not None and await self._usage.cost_today(start.tenant) >= cost

    def _watch(self, event: Event | Progress, state: State) -> None:
        if type(event) in _UNEVENTFUL:
            return
        if verdicts := getattr(event, "verdicts", None):
            self._metrics.count_verdicts(state.spec.agent_id, verdicts)
        if usage := getattr(event, "usage", None):
            self._metrics.count_usage(state.spec.agent_id, state.start.tenant, usage)
            self._usage.add(state, usage)
        else:
            self._metrics.watch(event, state)
        if type(event) is Retrieved and event.detail:
            log.warning("search failed", run_id=state.start.run_id, detail=loggable(event.detail))
