"""Takes each delivery through the stages, and reports what became of it."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import structlog

from aw_bridge.jetstream.dead_letters import Letter
from aw_bridge.worker.delivery import Delivery, Outcome, Redeliver, Reply
from aw_ledger.ledger import MAX_HISTORY, LaterFormat, LeaseLost, LedgerDamaged, LedgerUnavailable
from aw_runtime.core.codec import Unreadable, decode_turn
from aw_runtime.core.history import History, lacks_turns, turns_to_load
from aw_runtime.core.spec import AgentSpec
from aw_runtime.engine.faults import locate
from aw_runtime.engine.turn import Watcher
from aw_serve.attachments.store import AttachmentStore
from aw_serve.attachments.uploads import Uploads
from aw_serve.dispatch import settle
from aw_serve.dispatch.admission import Admission, Queue, Unrecorded
from aw_serve.dispatch.decide import (
    MAX_CRASHES,
    CloseOther,
    Discard,
    Recover,
    Resume,
    Situation,
    Start,
    carries_on,
    decide,
    only_to_close,
    refuse_agent,
)
from aw_serve.dispatch.execute import Execution, TurnExecutor
from aw_serve.dispatch.identity import CONTROL_OPERATIONS, Dispatch, identify
from aw_serve.dispatch.operations import Operations
from aw_serve.dispatch.scheduler import Place, Scheduler
from aw_serve.dispatch.settle import Settled, Settler
from aw_serve.dispatch.sharing import Sharing
from aw_serve.dispatch.slot_line import SlotLine
from aw_serve.dispatch.verdicts import UNAVAILABLE, PassOn, Refuse, unreadable
from aw_serve.packs.catalog import Catalog
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.queries import is_forgotten
from aw_serve.sessions.store import SessionStore
from aw_serve.telemetry.metrics import Metrics
from aw_serve.telemetry.report import Reporter
from aw_serve.tenants.tenants import Tenants

if TYPE_CHECKING:
    from aw_serve.telemetry.tracing import Tracing

log = structlog.get_logger()
_AWAY = Refuse(
    "invoke_failed", "The service can't reach its records right now. Please try again later.", True
)


class Handler:
    def __init__(
        self,
        store: SessionStore,
        attachments: AttachmentStore,
        uploads: Uploads,
        queue: Queue,
        slot_line: SlotLine,
        sharing: Sharing,
        catalog: Catalog,
        tenants: Tenants,
        metrics: Metrics,
        tracing: "Tracing | None",
        dedup: str,
        clock: Callable[[], float],
    ) -> None:
        self._store, self._tracing, self._dedup, self._clock = store, tracing, dedup, clock
        self._scheduler = Scheduler(store.ledger.durable, slot_line)
        self._admission = Admission(store, self._scheduler, sharing, queue, clock)
        self._executor = TurnExecutor(catalog, store, attachments, tenants, metrics, clock)
        self._settler = Settler(store, clock, [metrics.watch], tenants)
        self._operations = Operations(store, uploads, self._scheduler, self._settler, clock)
        self._reporter = Reporter(metrics)
        self._attachments, self._sharing, self._active = attachments, sharing, 0

    async def hand_over(self) -> None:
        """Start no new write, wait for those that are running, and hand the rest back."""
        self._store.retry.close()
        self._scheduler.close()
        self._executor.hand_over()
        while self._active:
            await asyncio.sleep(0.01)

    def give_way(self, giving: bool) -> None:
        """While it does, what waits for the ledger is put back, for a replica that can reach it."""
        retry = self._store.retry
        if giving != (retry.giving_way_since is not None):
            retry.giving_way_since = self._clock() if giving else None
            self._scheduler.wake_all()

    async def handle(self, delivery: Delivery) -> Outcome:
        dispatch = identify(delivery, self._dedup, self._clock())
        self._active += 1
        try:
            if self._tracing:
                with self._tracing.span(delivery.request) as span:
                    outcome, span.report = outcome, report = await self._route(dispatch, [span.watch])
            else:
                outcome, report = await self._route(dispatch, [])
        finally:
            self._active -= 1
            self._sharing.end(delivery.slot)
        if isinstance(outcome, Reply) and outcome.letter:
            outcome.letter.session_id = dispatch.session_id
            if await is_forgotten(self._store.ledger, dispatch.session, delivery.position):
                outcome.letter = None  # It would keep the request's text.
        untouched = report.outcome == "set_aside" or (isinstance(outcome, Redeliver) and not report.agent)
        self._scheduler.note_put_back(dispatch, untouched)
        self._reporter.report(delivery, outcome, report, self._clock() - dispatch.arrived)
        return outcome

    async def _route(self, dispatch: Dispatch, watchers: list[Watcher]) -> Settled:
        request = dispatch.request
        try:
            return await self._attempt(dispatch, watchers)
        except LedgerDamaged as error:
            return settle.refusal(unreadable(str(error)))
        except LedgerUnavailable:
            return settle.put_back(dispatch, 0, _AWAY) if self._store.retry.waits else settle.refusal(_AWAY)
        except Exception as error:
            # A fault of our own is treated as a crash: the lease runs out, and the journal is carried on.
            detail = locate(error)
            log.error("unexpected error", error=detail, correlation_id=request.correlation_id)
            letter = Letter("crashed", detail, wrote=True)
            failed = Refuse("invoke_failed", "The service failed.", letter=letter, detail=detail)
            if dispatch.delivery.count >= MAX_CRASHES:
                return settle.refusal(failed)
            return settle.put_back(dispatch, self._store.lease_seconds, failed)

    async def _attempt(self, dispatch: Dispatch, watchers: list[Watcher]) -> Settled:
        if fault := dispatch.request.fault:
            letter = Letter("invalid_request", fault)
            return settle.refusal(Refuse("invalid_request", fault, letter=letter, detail=fault))
        delivery = dispatch.delivery
        try:
            if dispatch.request.operation in CONTROL_OPERATIONS:
                if self._sharing.sets_aside or not delivery.in_stream:
                    delivery.slot.give_back()
                settled = await self._operations.perform(dispatch)
                return (
                    settled if dispatch.request.operation == "aw.status" else self._move_on(dispatch, settled)
                )
            ticket = dispatch.ticket(self._store.new_token())
            with self._scheduler.schedule(dispatch, ticket, self._sharing.permit_for(dispatch)) as place:
                settled = await self._serve(place, watchers)
            had_place = place.known or delivery.recalled or delivery.count > 1
            return self._move_on(dispatch, settled) if had_place and ticket.followed is not False else settled
        except LaterFormat as error:
            may_have_run = dispatch.request.operation not in CONTROL_OPERATIONS
            return await self._settler.pass_on(
                dispatch, PassOn(Letter("unreadable", str(error), wrote=may_have_run))
            )

    def _move_on(self, dispatch: Dispatch, settled: Settled) -> Settled:
        """Once it is answered, its session's next request may be recalled."""
        if isinstance(reply := settled[0], Reply) and dispatch.delivery.in_stream:
            reply.before_ack = partial(self._sharing.move_on, dispatch.request.tenant, dispatch.session)
        return settled

    async def _serve(self, place: Place, watchers: list[Watcher]) -> Settled:
        wanted = self._executor.history_wanted(place.dispatch)
        while isinstance(admitted := await self._admission.admit(place, wanted), Lease):
            try:
                with admitted as lease:
                    if settled := await self._use_lease(place, self._store.journal(lease, place), watchers):
                        return settled
            except LeaseLost:
                pass  # The ledger knows who is to answer now: it may be us, after a forget or a failover.
            except LedgerUnavailable:
                if self._store.retry.waits:
                    raise
                return await self._proceed(place, watchers)
            place.ticket.token = self._store.new_token()
        if isinstance(admitted, Unrecorded):
            return await self._proceed(place, watchers)
        return await self._settler.settle_verdict(place, admitted)

    async def _use_lease(self, place: Place, journal: RunJournal, watchers: list[Watcher]) -> Settled | None:
        """None if it was spent on closing another's run."""
        found, history = await self._look(place, journal)
        match decision := decide(place.dispatch, found):
            case Start() | Recover() | Resume():
                if isinstance(decision, Start) and decision.files:
                    await self._attachments.keep(place.ticket, decision.files)
                execution = self._executor.prepare(place, decision, journal, history, watchers)
                await self._execute(place, execution, history, journal.lease)
                return await self._settler.settle_turn(execution, journal)
            case Discard():
                return await self._settler.discard(place, decision, journal)
            case CloseOther(why):
                await self._settler.close_run(journal, found.state, why)
                return None
            case _:
                return await self._settler.settle_verdict(place, decision, leased=True)

    async def _execute(self, place: Place, execution: Execution, history: History, lease: Lease) -> None:
        timer = self._settler.answer_if_overdue(execution)
        try:
            await self._executor.execute(execution, history, lease)
        finally:
            place.writes = max(place.writes, execution.turn.state.writes)
            timer.cancel()

    async def _look(self, place: Place, journal: RunJournal) -> tuple[Situation, History]:
        """Read all that `decide` goes by, and the history that the turn would have."""
        dispatch, claim = place.dispatch, journal.lease.claim
        found = Situation(claim.run, crashes=place.crashes(claim))
        try:
            state = found.state = await journal.load()
            if state and carries_on(dispatch, claim.run):
                if claim.run.park or not only_to_close(found):
                    found.agent, found.fits = await self._executor.agent_of(state, dispatch.cutoff)
                found.late = self._clock() >= dispatch.cutoff - 0.002
                if state.in_doubt and not claim.run.park:
                    return found, []  # It will only park.
                return found, await self._history(dispatch, state.start.spec)
            found.agent = self._executor.agent(dispatch.request.tenant, dispatch.request.target)
            spec = self._executor.spec_for(dispatch)
            if spec and spec.attachments:
                found.files = await self._executor.receive_files(dispatch, spec)
            return found, await self._history(dispatch, spec, claim.history) if spec and not state else []
        except Unreadable as error:
            found.unreadable = error
            return found, []

    async def _history(self, dispatch: Dispatch, spec: AgentSpec, given: list[bytes] | int = 0) -> History:
        """The claim gave the turns, or else their size if they were too large to come with it."""
        if isinstance(given, list):
            history: History = [*map(decode_turn, given)]
        else:
            history = await self._read_history(dispatch, turns_to_load(spec.limits), given)
        return (
            await self._read_history(dispatch, MAX_HISTORY) if lacks_turns(history, spec.limits) else history
        )

    async def _read_history(self, dispatch: Dispatch, turns: int, size: int = 0) -> History:
        read = partial(self._store.ledger.history, dispatch.session, turns, size)
        try:
            return [*map(decode_turn, await self._store.retry.call(read))]
        except LedgerDamaged as error:
            raise Unreadable(str(error)) from None

    async def _proceed(self, place: Place, watchers: list[Watcher]) -> Settled:
        request = place.dispatch.request
        refused = refuse_agent(request.target, self._executor.agent(request.tenant, request.target))
        if request.operation == "aw.resume":
            refused = Refuse("invoke_failed", UNAVAILABLE, retryable=True)
        spec = self._executor.spec_for(place.dispatch)
        files = refused or (await self._executor.receive_files(place.dispatch, spec) if spec else [])
        if not isinstance(files, Refuse):
            execution = await self._executor.execute_unrecorded(place, files, watchers)
            return self._settler.settle_unrecorded(place, execution)
        reply, report = settle.refusal(files)
        self._settler.leave_later(place, reply.body)
        return reply, report
