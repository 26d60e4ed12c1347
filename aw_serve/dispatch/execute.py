"""Runs the turn that was decided on."""

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

import structlog

from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.outcomes import Redeliver, Reply
from aw_runtime.core.attachments import without_data
from aw_runtime.core.codec import encode_turn
from aw_runtime.core.events import Beside, Event, Opening, Recovered, Retrieved, Started, Stopped
from aw_runtime.core.history import History, needs_summary
from aw_runtime.core.messages import Attachment
from aw_runtime.core.parks import deadline_of
from aw_runtime.core.progress import Progress
from aw_runtime.core.secrets import Secrets
from aw_runtime.core.state import State
from aw_runtime.core.stops import Stop, cancelled, interrupted
from aw_runtime.core.team import follow_handoffs
from aw_runtime.core.values import loggable
from aw_runtime.engine.live import Live
from aw_runtime.engine.recorder import Journal, open_run, this_replica
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.turn import Turn
from aw_serve.attachments.store import AttachmentStore, SessionFiles
from aw_serve.dispatch.agents import Agents
from aw_serve.dispatch.broadcast import Broadcaster, RunFeed
from aw_serve.dispatch.rules.decide import Recover, Resume, Start, outlives, stop_at_once
from aw_serve.dispatch.rules.due import has_time, latest_return
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.requesters import requester_of
from aw_serve.dispatch.rules.responses import response_of, unfinished_response
from aw_serve.dispatch.rules.settle import Settled
from aw_serve.dispatch.rules.verdicts import REPLICA_STOPPED, UNAVAILABLE
from aw_serve.dispatch.seeding import earlier_turns
from aw_serve.dispatch.work import Attempt, moment, now
from aw_serve.sessions.control import ASKED
from aw_serve.sessions.journal import RunJournal, UnstoredJournal
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.memory import RunMemory
from aw_serve.sessions.store import SessionStore
from aw_serve.sharing.place import Place
from aw_serve.telemetry.metrics import Metrics
from aw_serve.telemetry.report import Report
from aw_serve.tenants.tenants import Tenants

log = structlog.get_logger()
_NO_JOURNAL = "blocked: this request was delivered before, and the record of what it did then is gone"


@dataclass(frozen=True, slots=True)
class Executed:
    """A turn that has ended, has parked, or was left unfinished by a hand-over or the loss of its lease."""

    turn: Turn
    live: Live | None
    letter: Letter | None
    """Set if the turn was given up on."""
    delay: float
    """An unfinished turn's request is to come again after this many seconds."""


class TurnExecutor:
    def __init__(
        self,
        store: SessionStore,
        attachments: AttachmentStore,
        tenants: Tenants,
        metrics: Metrics,
        broadcaster: Broadcaster,
    ) -> None:
        self._broadcaster = broadcaster
        self._store, self._attachments, self._tenants, self._metrics = store, attachments, tenants, metrics
        self._running: dict[Turn, None] = {}
        self._closing = False

    def hand_over(self) -> None:
        """Stop each turn as soon as it is not in a write."""
        self._closing = True
        for turn in self._running:
            turn.interrupt()

    async def execute(
        self,
        attempt: Attempt,
        place: Place,
        journal: RunJournal,
        decision: Start | Recover | Resume,
        history: History,
        agents: Agents,
    ) -> Executed:
        dispatch, lease = attempt.dispatch, journal.lease
        received = decision.files if isinstance(decision, Start) else []
        files = SessionFiles(
            self._attachments, dispatch.request.tenant, dispatch.session, lease.ticket, received
        )
        if not (agents.spec and agents.spec.redact):  # An agent that redacts stores them itself, once it has.
            await self._attachments.keep(lease.ticket, received)
        if isinstance(decision, Start) and decision.of_staff:
            state = open_run(replace(decision.of_staff, run_id=journal.run.id), journal, history)
        elif isinstance(decision, Start):
            if not history and not decision.beside and (history := await earlier_turns(dispatch, agents)):
                await self._store.retry.call(
                    partial(self._store.ledger.seed, lease.ticket, [*map(encode_turn, history)])
                )
            state = _open_run(dispatch, agents, journal, journal.run.id, history, files, decision.beside)
        else:
            state = decision.state
        feed = RunFeed(self._broadcaster, journal.run.id, journal.events())
        journal.on_stored = feed.note_stored
        turn, live = self._new_turn(attempt, journal, state, feed)
        letter = _begin(attempt, journal, decision, turn, agents.version_for(state.start))
        delay = 0.0

        def wait_in_stream() -> None:
            """This replica has no room for another turn that waits for its provider."""
            nonlocal delay
            if self._store.ledger.durable and dispatch.source.sets_aside and has_time(dispatch, now()):
                delay = min(self._store.lease_seconds, latest_return(dispatch, now()))
                turn.interrupt()

        lease.on_change = partial(_obey, lease, turn)
        lease.on_change()
        # At its deadline a turn may still be in a write, or in code that is slow to stop.
        with attempt.answering_at(
            (dispatch.cutoff + dispatch.deadline) / 2, partial(unfinished_response, state)
        ):
            try:
                equip = partial(self._equip, agents, turn, journal)
                await self._run(attempt, place, turn, history, equip, files, feed, wait_in_stream)
            finally:
                attempt.note_writes(state)
                lease.on_change = lambda: None
        return Executed(turn, live, letter, delay)

    async def execute_unrecorded(
        self, attempt: Attempt, place: Place, run_id: str, received: list[Attachment], agents: Agents
    ) -> Settled:
        """Run a turn with no ledger: it has no history, notices no duplicate, and may call only tools that read."""
        dispatch, journal = attempt.dispatch, UnstoredJournal()
        files = SessionFiles(self._attachments, dispatch.request.tenant, dispatch.session, None, received)
        history, feed = await earlier_turns(dispatch, agents), RunFeed(self._broadcaster, run_id, journal)
        state = _open_run(dispatch, agents, journal, run_id, history, files)
        turn, live = self._new_turn(attempt, journal, state, feed)
        equip = partial(self._equip, agents, turn, None)
        await self._run(attempt, place, turn, history, equip, files, feed, lambda: None)
        if state.park:
            turn.stop(
                Stopped(
                    reason="error", message=UNAVAILABLE, detail="it would park, but nobody could resume it"
                )
            )
        if not state.at_rest:
            return Settled(Redeliver(), Report.of("put_back", state))
        feed.note_stored()
        if live:
            live.close(state)
        self._store.usage.add_turn(state)
        code, body = response_of(state, attempt.unconfirmed_writes)
        return Settled(Reply(body), Report.of(code, state))

    def _new_turn(
        self, attempt: Attempt, journal: Journal, state: State, feed: RunFeed
    ) -> tuple[Turn, Live | None]:
        request = attempt.dispatch.request
        state.secrets = Secrets(request.secrets or {})
        if request.watched:
            self._broadcaster.watch([feed.session], False)
        self._store.index.begin(state.start)
        live = Live(attempt.work.emit) if request.stream else None
        if live:
            live.open(state)
        watchers = [*attempt.watchers, self._count, feed.watch, *([live.watch] if live else [])]
        return Turn(state, journal, watchers, self._store.session_seconds), live

    async def _run(
        self,
        attempt: Attempt,
        place: Place,
        turn: Turn,
        history: History,
        equip: Callable[[], Awaitable[Resources]],
        files: SessionFiles,
        feed: RunFeed,
        when_full: Callable[[], None],
    ) -> None:
        dispatch, request, state, began = attempt.dispatch, attempt.dispatch.request, turn.state, now()
        deadline = min(
            math.inf if outlives(dispatch, state) else dispatch.cutoff,
            began + deadline_of(state) - time.time(),
        )
        if self._closing:
            turn.interrupt()
        self._metrics.queue_wait.observe(began - dispatch.stored_at)
        self._running[turn] = None
        files.hand_back = turn.interrupt
        try:
            with (
                place.seat(request.target, unattended=not request.awaited, when_full=when_full) as seat,
                self._broadcaster.at_work(feed),
            ):
                stream = (lambda: True) if request.stream else feed.is_watched
                await turn.run(history, equip, deadline=deadline, stream=stream, files=files, seat=seat)
        finally:
            del self._running[turn]
        if not dispatch.source.redelivers and not state.at_rest:
            turn.stop(cancelled(REPLICA_STOPPED))
        self._metrics.count_turn(state.start.spec.agent_id, now() - began)

    async def _equip(self, agents: Agents, turn: Turn, journal: RunJournal | None) -> Resources:
        state = turn.state
        if state.admitting and not state.start.with_human and await self._is_past_a_cap(state):
            raise Stop(
                Stopped(reason="token_budget_exceeded", message="Today's usage limit has been reached.")
            )
        resources = await agents.resources(state)
        if resources.toolkit.has_memory and journal:
            return replace(resources, memory=RunMemory(self._store, journal, turn))
        return resources

    async def _is_past_a_cap(self, state: State) -> bool:
        """A tenant's cap stops only new turns. An agent's own cap holds however the agent comes to work."""
        start, usage = state.start, self._store.usage
        for holder in [state.holder] if state.handed_by else state.holders.values():
            tokens = holder.spec.limits.daily_token_cap_per_tenant
            if tokens is not None and await usage.tokens_today(start) >= tokens:
                return True
        cost = self._tenants.daily_cost(start.tenant) if state.phase == "new" else None
        return cost is not None and await usage.cost_today(start.tenant) >= cost

    def _count(self, event: Event | Progress, state: State) -> None:
        self._metrics.watch(event, state)
        self._metrics.count_verdicts(state.spec.agent_id, getattr(event, "verdicts", None) or ())
        if usage := getattr(event, "usage", None):
            self._metrics.count_usage(state.spec.agent_id, state.start.tenant, usage)
            self._store.usage.add(state, usage)
        if isinstance(event, Retrieved) and event.detail:
            log.warning("search failed", run_id=state.start.run_id, detail=loggable(event.detail))


def _open_run(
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
        version=agents.target[1].version,
        dispatch=f"{dispatch.session}-{dispatch.id}",
        compact=not beside and needs_summary(history, spec.limits),
        requester=requester_of(dispatch, spec, moment()),
        beside=beside,
        position=dispatch.origin if dispatch.user or spec.memory or spec.colleagues else None,
    )
    follow_handoffs(started, history, agents.generation.directory.finder(pack, request.tenant))
    return open_run(started, journal, history)


def _begin(
    attempt: Attempt, journal: RunJournal, decision: Start | Recover | Resume, turn: Turn, version: str | None
) -> Letter | None:
    """Record how the dispatch comes to the run. Returns its dead letter, if the turn is given up on at once."""
    dispatch, crashes = attempt.dispatch, journal.lease.claim.crashes
    if isinstance(decision, Resume):
        # A cancel that was sent before a timer fired is still for the run.
        journal.take_over(
            dispatch.id, dispatch.position if dispatch.source.has_sender else journal.run.position
        )
        event = decision.event
        turn.record(replace(event, version=version) if isinstance(event, Opening) else event)
    elif crashes or isinstance(decision, Recover):
        turn.record(
            Recovered(cause="crash" if crashes else "handover", replica=this_replica(), version=version)
        )
    if attempt.may_have_written_beyond(turn.state):
        turn.forbid(("write",), _NO_JOURNAL)
    if stop := stop_at_once(dispatch, turn.state, crashes):
        turn.stop(stop[0])
    return stop[1] if stop else None


def _obey(lease: Lease, turn: Turn) -> None:
    if lease.cancelled:
        turn.interrupt(cancelled(lease.signals.cancel or ASKED))
    elif lease.lost:
        turn.interrupt()
    elif lease.signals.interrupted:
        turn.interrupt(interrupted())
