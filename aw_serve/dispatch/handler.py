"""Takes each delivery through the stages, and reports what became of it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import structlog

from aw_bridge.connection.errors import Unavailable
from aw_bridge.protocol.letters import Letter
from aw_bridge.worker.delivery import Delivery, Outcome, Redeliver, Reply
from aw_ledger.errors import LaterFormat, LeaseLost, LedgerDamaged, LedgerUnavailable
from aw_ledger.records import Run
from aw_runtime.core.codec import Unreadable
from aw_runtime.core.history import History
from aw_runtime.core.resume import NOTHING_WAITS
from aw_runtime.engine.faults import locate
from aw_runtime.engine.recorder import Watcher
from aw_serve.attachments.store import AttachmentStore
from aw_serve.attachments.uploads import Uploads
from aw_serve.dispatch import retries, settle
from aw_serve.dispatch.admission import Admission, Unrecorded
from aw_serve.dispatch.agents import Agents
from aw_serve.dispatch.commit import Committer, Telling
from aw_serve.dispatch.decide import (
    MAX_CRASHES,
    CloseOther,
    Discard,
    Recover,
    Resume,
    Start,
    decide,
    refuse_agent,
)
from aw_serve.dispatch.execute import Execution, TurnExecutor
from aw_serve.dispatch.identity import (
    CONTROL_OPERATIONS,
    Dispatch,
    as_known_before,
    identify,
    named_run,
)
from aw_serve.dispatch.letters import letter_for
from aw_serve.dispatch.lookups import NOT_FOUND
from aw_serve.dispatch.notices import Notifier
from aw_serve.dispatch.operations import Operations
from aw_serve.dispatch.scheduler import Place, Queue, Scheduler
from aw_serve.dispatch.screening import screen
from aw_serve.dispatch.seats import WaitingRoom
from aw_serve.dispatch.settle import Settled, Settler
from aw_serve.dispatch.sharing import Sharing
from aw_serve.dispatch.situation import SituationReader
from aw_serve.dispatch.slot_line import SlotLine
from aw_serve.dispatch.verdicts import UNAVAILABLE, PassOn, Refuse, unreadable
from aw_serve.dispatch.withdrawal import withdrawing
from aw_serve.packs.catalog import Catalog
from aw_serve.sessions.control import Control
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.queries import forgotten_at, has_served, proves_token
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


def _malformed(dispatch: Dispatch) -> Refuse | None:
    if fault := dispatch.request.fault:
        return Refuse("invalid_request", fault, letter=Letter("invalid_request", fault), detail=fault)
    if dispatch.request.operation == "aw.complete" and not named_run(dispatch.delivery):
        return Refuse("invalid_resume", NOTHING_WAITS)
    given = dispatch.request.input if dispatch.request.operation == "aw.cancel" else None
    if isinstance(given, dict) and given.get("run_id") is not None and not named_run(dispatch.delivery):
        return NOT_FOUND  # Otherwise it would cancel whichever run its session has.
    return None


class Handler:
    def __init__(
        self,
        store: SessionStore,
        attachments: AttachmentStore,
        uploads: Uploads,
        queue: Queue,
        slot_line: SlotLine,
        sharing: Sharing,
        notifier: Notifier,
        telling: Telling,
        catalog: Catalog,
        tenants: Tenants,
        metrics: Metrics,
        tracing: "Tracing | None",
        dedup: str,
        clock: Callable[[], float],
    ) -> None:
        self._catalog = catalog
        self._store, self._tracing, self._dedup, self._clock = store, tracing, dedup, clock
        self._scheduler = Scheduler(store.ledger.durable, slot_line, queue)
        self._admission = Admission(store, self._scheduler, sharing, queue, clock)
        self._executor = TurnExecutor(store, attachments, WaitingRoom(slot_line), tenants, metrics, clock)
        self._situations = SituationReader(store, self._executor, clock)
        self._committer = Committer(store, telling, tenants, [metrics.watch])
        self._settler = Settler(store, self._committer, sharing.move_on, clock)
        self._notifier, self._audits = notifier, telling.audit
        self._operations = Operations(
            store, uploads, notifier.erase_letters, self._scheduler, self._settler, self._committer, clock
        )
        self._control = Control(store, self._committer.close_run, clock)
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
        self._active, report = self._active + 1, None
        try:
            if self._tracing:
                with self._tracing.span(delivery.request) as span:
                    outcome, report = await self._route(dispatch, [span.watch])
                    span.report = report
            else:
                outcome, report = await self._route(dispatch, [])
        finally:
            self._active -= 1
            self._sharing.end(
                delivery.slot, refund=bool(report and not report.agent and report.outcome != "set_aside")
            )
        if isinstance(outcome, Reply) and delivery.timer and not report.agent and not outcome.headers:
            outcome.duplicate = True  # It is no run's outcome, so the results stream isn't to have it.
        if isinstance(outcome, Reply):
            outcome.letter = await letter_for(self._store.ledger, dispatch, outcome, report)
            if outcome.letter and delivery.in_stream:
                outcome.before_ack = partial(self._erase_if_forgotten, dispatch, outcome.before_ack)
        untouched = report.outcome == "set_aside" or (isinstance(outcome, Redeliver) and not report.agent)
        self._scheduler.note_put_back(dispatch, untouched)
        self._reporter.report(delivery, outcome, report, self._clock() - dispatch.arrived)
        return outcome

    async def _erase_if_forgotten(
        self, dispatch: Dispatch, then: Callable[[], Awaitable[bool]] | None
    ) -> bool:
        """A forget may have come, and found nothing to delete, while the dispatch's letter waited to be stored."""
        if before := await forgotten_at(self._store.ledger, dispatch.session, dispatch.origin):
            with suppress(Unavailable):
                await self._notifier.erase_letters(dispatch.request.tenant, dispatch.session, before)
        return not then or await then()

    async def _route(self, dispatch: Dispatch, watchers: list[Watcher]) -> Settled:
        request = dispatch.request
        if refused := _malformed(dispatch):
            return settle.refusal(refused)
        operates = request.operation in CONTROL_OPERATIONS
        try:
            try:
                return await (self._operate(dispatch) if operates else self._queue(dispatch, watchers))
            except LaterFormat as error:
                letter = Letter("unreadable", str(error), wrote=not operates)
                return await self._settler.pass_on(dispatch, PassOn(letter))
        except LedgerDamaged as error:
            return settle.refusal(unreadable(str(error)))
        except LedgerUnavailable:
            return self._without_ledger(dispatch, replace(_AWAY, retryable=operates))
        except Exception as error:
            # A fault of our own is treated as a crash: the lease runs out, and the journal is carried on.
            detail = locate(error)
            log.error("unexpected error", error=detail, correlation_id=request.correlation_id)
            letter = Letter("crashed", detail, wrote=True)
            failed = Refuse("invoke_failed", "The service failed.", letter=letter, detail=detail)
            if dispatch.delivery.count >= MAX_CRASHES:
                return settle.refusal(failed)
            return settle.put_back(dispatch, self._store.lease_seconds, failed)

    def _without_ledger(self, dispatch: Dispatch, away: Refuse) -> Settled:
        if self._store.retry.waits or dispatch.delivery.timer:
            return settle.put_back(dispatch, 0, away)
        return settle.refusal(away)

    async def _operate(self, dispatch: Dispatch) -> Settled:
        if self._sharing.looks_ahead or not dispatch.delivery.in_stream:
            dispatch.delivery.slot.give_back()
        settled = await self._operations.perform(dispatch)
        changes = (
            dispatch.request.operation in ("aw.cancel", "aw.forget") and settled[1].outcome != "not_found"
        )
        return self._follow_up(dispatch, settled, moves_on=True, tells=True) if changes else settled

    async def _queue(self, dispatch: Dispatch, watchers: list[Watcher]) -> Settled:
        if (before := as_known_before(dispatch, self._dedup)) and await self._was_served(dispatch, before):
            dispatch = before  # Under its new identity it would write again.
        delivery, ticket, permit = dispatch.delivery, dispatch.ticket(self._store.new_token()), None
        agents = Agents(self._catalog.current, dispatch.request)
        turns, interrupts = agents.wishes()
        ticket.role = "resumes" if dispatch.resumes else "interrupts" if interrupts else ""
        if dispatch.needs_slot:
            permit = self._sharing.permit_for(dispatch)
        else:
            delivery.slot.give_back()
            delivery.slot.rest()
        with self._scheduler.schedule(dispatch, ticket, permit) as place:
            try:
                completes = dispatch.request.operation == "aw.complete"
                if completes and (refused := await self._check_token(place)):
                    return refused
                if retry := dispatch.request.retry:
                    await self._store.retry.call(partial(retries.reopen, self._store.ledger, dispatch, retry))
                settled = await self._serve(place, agents, turns, watchers)
            except LedgerUnavailable:
                return self._without_ledger(dispatch, settle.cautious(place, _AWAY))
        moves_on = (place.known or delivery.again) and ticket.followed is not False
        # Not `again`: being set aside leaves no notices, and a lapsed delivery is stale once another commits.
        tells = place.told or delivery.fence > 1 or delivery.timer or (self._audits and place.known)
        if moves_on or tells:
            return self._follow_up(dispatch, settled, moves_on=moves_on, tells=tells)
        return settled

    async def _was_served(self, dispatch: Dispatch, before: Dispatch) -> bool:
        """Later requests wait meanwhile. A copy counts only by its dispatch id: its key may be another user's too."""
        store, by_id = self._store, dispatch.request.dispatch_id and self._dedup != "key"
        position = None if by_id else dispatch.delivery.position
        served = partial(has_served, store.ledger, before.session, before.id, position)
        until = self._clock() + 3 if dispatch.expired else dispatch.cutoff
        try:
            with self._scheduler.barrier(dispatch, dispatch.ticket("")):
                async with asyncio.timeout_at(until):
                    return await store.retry.call(served)
        except TimeoutError:
            return False  # Its time is up, so it starts nothing.
        except LedgerUnavailable:
            if store.retry.waits:
                raise
            return False

    async def _check_token(self, place: Place) -> Settled | None:
        """A token names its session, so it is proved before anything there is read or changed for it."""
        dispatch, place.stalled = place.dispatch, True
        check = partial(proves_token, self._store.ledger, dispatch.request.input["token"])
        try:
            until = self._clock() + 3 if dispatch.expired else dispatch.cutoff
            async with asyncio.timeout_at(until):
                proved = await self._store.retry.call(check)
        except TimeoutError:
            late = settle.cautious(place, Refuse("timeout", _AWAY.message, retryable=True))
            return settle.put_back(dispatch, 1, late) if place.may_have_run else settle.refusal(late)
        return None if proved else settle.refusal(Refuse("invalid_resume", NOTHING_WAITS))

    def _follow_up(self, dispatch: Dispatch, settled: Settled, *, moves_on: bool, tells: bool) -> Settled:
        """Once it is answered, its session's next request may be recalled, and its notices are sent."""

        async def before_ack() -> bool:
            if moves_on and (dispatch.delivery.in_stream or dispatch.delivery.timer):
                await self._sharing.move_on(dispatch.request.tenant, dispatch.session)
            try:
                if tells:
                    await self._notifier.send(dispatch.session)
            except LedgerDamaged:
                pass
            except LedgerUnavailable:
                return not self._store.retry.waits and not dispatch.delivery.timer
            return True

        if isinstance(reply := settled[0], Reply):
            reply.before_ack = before_ack
        return settled

    async def _serve(self, place: Place, agents: Agents, turns: int, watchers: list[Watcher]) -> Settled:
        while isinstance(admitted := await self._admission.admit(place, turns), Lease):
            try:
                with admitted as lease, self._catalog.current as generation:
                    journal = self._store.journal(lease, place)
                    if agents.generation is not generation:
                        agents = Agents(generation, place.dispatch.request)
                    if settled := await self._use_lease(place, journal, agents, watchers):
                        return settled
            except LeaseLost:
                pass  # The ledger knows who is to answer now: it may be us, after a forget or a failover.
            except LedgerUnavailable:
                if self._store.retry.waits or place.dispatch.delivery.timer:
                    raise
                return await self._proceed(place, watchers)
            place.ticket.token = self._store.new_token()
        if isinstance(admitted, Unrecorded):
            return await self._proceed(place, watchers)
        return await self._settler.settle_verdict(place, admitted)

    async def _use_lease(
        self, place: Place, journal: RunJournal, agents: Agents, watchers: list[Watcher]
    ) -> Settled | None:
        """None if it was spent on closing another's run."""
        if refused := await self._refuse_retry(place.dispatch, journal.run):
            await self._store.retry.call(partial(self._store.ledger.release, place.ticket, False))
            reply, report = settle.refusal(refused)
            reply.duplicate = True  # The refusal is the retry's own, so the results stream isn't to have it.
            return reply, report
        found, history = await self._situations.read(place, journal, agents)
        await self._keep_in_step()
        if isinstance(decision := decide(place.dispatch, found), Resume):
            decision = await screen(place.dispatch, decision, agents)
        match decision := retries.keeping_letter(decision) if place.dispatch.request.retry else decision:
            case Start() | Recover() | Resume():
                if isinstance(decision, Start) and decision.beside:
                    journal, decision = await self._side_turn(place, journal.lease, decision)
                place.told |= journal.parked_before > 0
                if (
                    isinstance(decision, Start)
                    and decision.files
                    and not (agents.spec and agents.spec.redact)
                ):
                    # An agent that redacts has its turn store them, once that has been done.
                    await self._attachments.keep(place.ticket, decision.files)
                execution = self._executor.prepare(place, decision, journal, history, agents, watchers)
                await self._keep_in_step()
                await self._execute(place, execution, history, journal.lease)
                await self._keep_in_step()
                state = execution.turn.state
                if withdraws := state.withdrew and state.at_rest and not journal.lease.lost:
                    async with withdrawing(self._store, self._control, place.ticket, state):
                        settled = await self._settler.settle_turn(execution, journal)
                else:
                    settled = await self._settler.settle_turn(execution, journal)
                place.told |= journal.left_notice or withdraws
                return settled
            case Discard():
                place.told = True
                return await self._settler.discard(place, decision, journal)
            case CloseOther(event, letter):
                place.told = True
                await self._committer.close_run(journal, found.state, event, letter)
                if not place.dispatch.delivery.timer:  # Its own turn may be long.
                    self._store.retry.in_background(partial(self._notifier.send, place.ticket.session))
                return None
            case _:
                return await self._settler.settle_verdict(place, decision, leased=True)

    async def _refuse_retry(self, dispatch: Dispatch, run: Run) -> Refuse | None:
        """A run that the dispatch has begun already is carried on."""
        if not (retry := dispatch.request.retry) or (
            run.progress and not run.park and run.dispatch == dispatch.id
        ):
            return None
        return await self._store.retry.call(partial(retries.refusal_of, self._store.ledger, dispatch, retry))

    async def _side_turn(
        self, place: Place, lease: Lease, start: Start
    ) -> tuple[RunJournal, Start | Recover]:
        journal = self._store.journal(lease, place, side=True)
        try:
            begun = await journal.load() if place.dispatch.delivery.again else None
        except Unreadable as error:
            raise LedgerDamaged(str(error)) from None
        return journal, Recover(begun) if begun else start

    async def _execute(self, place: Place, execution: Execution, history: History, lease: Lease) -> None:
        timer = self._settler.answer_if_overdue(execution)
        try:
            await self._executor.execute(execution, history, lease)
        finally:
            place.writes = max(place.writes, execution.turn.state.writes)
            timer.cancel()

    async def _keep_in_step(self) -> None:
        """Let other dispatches finish this stage first, while its code is still in the CPU's caches."""
        if self._active > 1:
            await asyncio.sleep(0)

    async def _proceed(self, place: Place, watchers: list[Watcher]) -> Settled:
        request = place.dispatch.request
        with self._catalog.current as generation:
            agents = Agents(generation, request)
            refused = refuse_agent(request.target, agents.standing)
            if place.dispatch.resumes or request.retry:
                refused = Refuse("invoke_failed", UNAVAILABLE, retryable=True)
            files = refused or await self._executor.receive_files(place.dispatch, agents.file_takers)
            if not isinstance(files, Refuse):
                execution = await self._executor.execute_unrecorded(place, files, agents, watchers)
                return self._settler.settle_unrecorded(place, execution)
        reply, report = settle.refusal(settle.cautious(place, files))
        self._settler.leave_later(place, reply.body)
        return reply, report
