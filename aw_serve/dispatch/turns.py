"""Serves a dispatch that is for a turn: admit it, read its situation, decide, execute, and settle."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Literal

from aw_ledger.errors import LeaseLost, LedgerDamaged, LedgerUnavailable
from aw_ledger.records import Stored, Ticket
from aw_runtime.core.codec import Unreadable
from aw_runtime.core.history import History
from aw_runtime.core.resume import NOTHING_WAITS
from aw_serve.dispatch.admission import Admission, Stream
from aw_serve.dispatch.agents import Agents
from aw_serve.dispatch.commit import Committer
from aw_serve.dispatch.dead_letters import refusal_of_retry, reopen_for_retry
from aw_serve.dispatch.execute import TurnExecutor
from aw_serve.dispatch.notices import Notifier
from aw_serve.dispatch.record_check import RecordCheck
from aw_serve.dispatch.rules import settle
from aw_serve.dispatch.rules.admit import Unrecorded, when_record_is_away
from aw_serve.dispatch.rules.decide import (
    CloseOther,
    Discard,
    Recover,
    Resume,
    Start,
    carries_on,
    decide,
    refuse_unrecorded,
)
from aw_serve.dispatch.rules.identity import Dispatch, as_stored_before
from aw_serve.dispatch.rules.letters import for_a_retry
from aw_serve.dispatch.rules.settle import Settled
from aw_serve.dispatch.rules.verdicts import ERASED, LEDGER_AWAY, Refuse
from aw_serve.dispatch.screening import screen
from aw_serve.dispatch.settle import Settler
from aw_serve.dispatch.situation import SituationReader
from aw_serve.dispatch.staff_acts import prepare_act
from aw_serve.dispatch.turn_end import TurnEnder
from aw_serve.dispatch.work import Attempt, now
from aw_serve.packs.catalog import Catalog
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.queries import has_served, proves_token
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.users import list_for_users
from aw_serve.sharing.place import Place
from aw_serve.sharing.sharing import Sharing


class TurnServer:
    def __init__(
        self,
        store: SessionStore,
        stream: Stream,
        sharing: Sharing,
        catalog: Catalog,
        situations: SituationReader,
        executor: TurnExecutor,
        settler: Settler,
        committer: Committer,
        notifier: Notifier,
        record_check: RecordCheck,
        dedup: str,
    ) -> None:
        self._store, self._ledger, self._retry = store, store.ledger, store.retry
        self._stream, self._sharing, self._catalog, self._dedup = stream, sharing, catalog, dedup
        self._situations, self._executor, self._settler = situations, executor, settler
        self._committer, self._notifier, self._ender = committer, notifier, TurnEnder(store, committer)
        self._record_check = record_check
        self.hand_over = executor.hand_over

    async def serve(self, attempt: Attempt) -> Settled:
        attempt = await self._under_stored_identity(attempt)
        dispatch = attempt.dispatch
        turns, interrupts = Agents(self._catalog.current, dispatch.request).wishes()
        ticket = dispatch.ticket("", interrupts=interrupts)
        with self._sharing.place(ticket, attempt.work.slot, needs_slot=dispatch.needs_slot) as place:
            admission = Admission(self._store, self._stream, attempt, place, turns)
            try:
                if refused := await self._check_token(attempt, place, admission):
                    return refused
                if retry := dispatch.request.retry:
                    await self._retry.call(partial(reopen_for_retry, self._ledger, dispatch, retry))
                settled = await self._admit_and_serve(attempt, place, admission)
            except LedgerUnavailable:
                writes, waits = attempt.unconfirmed_writes, admission.waits_for_ledger
                return settle.without_ledger(dispatch, writes, waits=waits)
        follow_up = settled.follow_up or settle.follow_up_for(
            dispatch,
            queued=place.spot.stage == "queued",
            leased=admission.has_had_lease,
            may_be_elsewhere=attempt.work.may_be_elsewhere,
        )
        return replace(settled, follow_up=follow_up)

    async def _admit_and_serve(self, attempt: Attempt, place: Place, admission: Admission) -> Settled:
        while isinstance(admitted := await admission.admit(), Lease):
            try:
                if settled := await self._use_lease(attempt, place, admitted):
                    return settled
            except LeaseLost:
                pass  # The ledger knows who is to answer now. After a forget or a failover, that may still be us.
            except LedgerUnavailable:
                if self._retry.waits or not attempt.dispatch.source.has_sender:
                    raise
                if not admission.waits_for_ledger:
                    return await self._proceed(attempt, place, admission.ticket)
        if isinstance(admitted, Unrecorded):
            return await self._proceed(attempt, place, admission.ticket)
        return await self._settler.settle(attempt, place, admission.ticket, admitted)

    async def _use_lease(self, attempt: Attempt, place: Place, lease: Lease) -> Settled | None:
        """Returns None if the lease was spent on closing another dispatch's run, or on loading the session."""
        dispatch, retry, run = attempt.dispatch, attempt.dispatch.request.retry, lease.claim.run
        with self._store.renewer.holding(lease), self._catalog.current as generation:
            agents, journal = Agents(generation, dispatch.request), self._store.journal(lease, place)
            checked = await self._record_check.check(dispatch, lease)
            if checked == "ask again":
                return None
            if checked != "go on":
                return await self._settle_by_record(attempt, place, lease, checked)
            recovers = not run.park and carries_on(dispatch, run)
            if dispatch.origin < await list_for_users(self._store, lease) and not (recovers and run.progress):
                return await self._settler.release_and_settle(attempt, place, lease, ERASED)
            if not recovers and (refused := await self._check_retry(dispatch)):
                settled = await self._settler.release_and_settle(attempt, place, lease, refused)
                # The refusal is the retry's, and not the request's.
                return settled.with_reply(to_results=False)

            found, history = await self._situations.read(dispatch, journal, agents)
            if isinstance(decision := decide(dispatch, found), Resume):
                decision = await screen(dispatch, decision, agents)
            elif isinstance(decision, Start) and dispatch.is_staff_act:
                decision = await prepare_act(
                    self._store, generation, dispatch, decision, found.state, history
                )
            match decision := for_a_retry(decision) if retry else decision:
                case Start() | Recover() | Resume():
                    return await self._run_turn(attempt, place, journal, decision, history, agents)
                case CloseOther(event, letter):
                    await self._committer.close_run(journal, found.state, event, letter)
                    # Our turn may be long.
                    self._retry.in_background(partial(self._notifier.send, dispatch.session))
                    return None
                case Discard(refusal) if run.dispatch == dispatch.id:
                    return await self._ender.discard(attempt, journal, refusal)
                case Discard(refusal):
                    await self._committer.close_unreadable_run(journal)
                    return await self._settler.settle(attempt, place, lease.ticket, refusal)
                case _:
                    return await self._settler.release_and_settle(attempt, place, lease, decision)

    async def _settle_by_record(
        self, attempt: Attempt, place: Place, lease: Lease, checked: Stored | Literal["away"]
    ) -> Settled:
        await self._retry.call(partial(self._ledger.release, lease.ticket, keep_place=checked == "away"))
        verdict = (
            when_record_is_away(attempt.dispatch, now(), waits=self._retry.waits)
            if checked == "away"
            else checked
        )
        if isinstance(verdict, Unrecorded):
            return await self._proceed(attempt, place, lease.ticket)
        return await self._settler.settle(attempt, place, lease.ticket, verdict)

    async def _run_turn(
        self,
        attempt: Attempt,
        place: Place,
        journal: RunJournal,
        decision: Start | Recover | Resume,
        history: History,
        agents: Agents,
    ) -> Settled:
        if isinstance(decision, Start) and decision.beside:
            journal = self._store.journal(journal.lease, place, side=True)
            try:
                begun = await journal.load() if attempt.work.may_be_elsewhere else None
            except Unreadable as error:
                raise LedgerDamaged(str(error)) from None
            decision = Recover(begun) if begun else decision
        executed = await self._executor.execute(attempt, place, journal, decision, history, agents)
        return await self._ender.end(attempt, journal, executed)

    async def _proceed(self, attempt: Attempt, place: Place, ticket: Ticket) -> Settled:
        """Serve the dispatch with no ledger."""
        dispatch = attempt.dispatch
        with self._catalog.current as generation:
            agents = Agents(generation, dispatch.request)
            agents.follow_rollout(dispatch.session, [])
            refused = refuse_unrecorded(dispatch, agents.condition)
            files = refused or await self._situations.files(dispatch, agents)
            if isinstance(files, Refuse):
                settled = settle.refusal(files, attempt.unconfirmed_writes)
            else:
                settled = await self._executor.execute_unrecorded(
                    attempt, place, ticket.run_id, files, agents
                )
        self._settler.leave_later(attempt, place, ticket, settled)
        return settled

    async def _check_retry(self, dispatch: Dispatch) -> Refuse | None:
        if not (retry := dispatch.request.retry):
            return None
        return await self._retry.call(partial(refusal_of_retry, self._ledger, dispatch, retry))

    async def _check_token(self, attempt: Attempt, place: Place, admission: Admission) -> Settled | None:
        """A wait token names its session, so it is proved before anything there is read or changed for it."""
        dispatch = attempt.dispatch
        if dispatch.request.operation != "aw.complete":
            return None
        place.spot.stall()
        prove = partial(proves_token, self._ledger, dispatch.given["token"])
        try:
            proved = await self._ask_in_time(
                dispatch, prove, always=admission.waits_for_ledger and not self._retry.waits
            )
        except TimeoutError:
            late, writes = replace(LEDGER_AWAY, code="timeout"), attempt.unconfirmed_writes
            if not writes:
                return settle.refusal(late)
            if dispatch.source.redelivers and not dispatch.expired:
                attempt.work.answer_early(settle.STILL_AT_WORK)
            return settle.put_back(dispatch, 1, late, writes)
        return None if proved else settle.refusal(Refuse("invalid_resume", NOTHING_WAITS))

    async def _under_stored_identity(self, attempt: Attempt) -> Attempt:
        """A request that an earlier release has served keeps that release's identity, or it would write again."""
        dispatch = attempt.dispatch
        if not (before := as_stored_before(dispatch, self._dedup, repeated=attempt.work.may_be_elsewhere)):
            return attempt
        # A copy counts only by its dispatch id, since its key may be another user's too.
        position = None if dispatch.request.dispatch_id and self._dedup != "key" else dispatch.position
        try:
            with self._sharing.barrier(dispatch.ticket("")):
                ask = partial(has_served, self._ledger, before.session, before.id, position)
                served = await self._ask_in_time(dispatch, ask)
            return Attempt(before, attempt.work, attempt.watchers) if served else attempt
        except TimeoutError:
            return attempt  # Its time is up, so it will start nothing.
        except LedgerUnavailable:
            if self._retry.waits:
                raise
            return attempt

    async def _ask_in_time(
        self, dispatch: Dispatch, ask: Callable[[], Awaitable[bool]], *, always: bool = False
    ) -> bool:
        until = now() + dispatch.time_to_answer(now()) if dispatch.expired else dispatch.cutoff
        async with asyncio.timeout_at(until):
            return await self._retry.call(ask, always=always)
