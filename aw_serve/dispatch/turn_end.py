"""Ends a dispatch whose turn has run. `rules/settle.py` says what is committed, and what the caller is told."""

import asyncio
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import structlog

from aw_bridge.protocol.outcomes import Redeliver
from aw_ledger.errors import LeaseLost, LedgerDamaged, LedgerUnavailable
from aw_ledger.records import CommitOptions, Committed
from aw_runtime.core.parks import REQUESTER_LEFT, is_overdue
from aw_runtime.core.state import State
from aw_runtime.core.stops import cancelled, timed_out
from aw_serve.dispatch.commit import Committer
from aw_serve.dispatch.execute import Executed
from aw_serve.dispatch.rules import settle
from aw_serve.dispatch.rules.settle import Commit, FollowUp, Settled, TurnFacts
from aw_serve.dispatch.rules.verdicts import Refuse
from aw_serve.dispatch.withdrawal import withdrawing
from aw_serve.dispatch.work import Attempt, moment, now
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.queries import forgotten_at
from aw_serve.sessions.store import SessionStore
from aw_serve.telemetry.report import Report

log = structlog.get_logger()


class TurnEnder:
    def __init__(self, store: SessionStore, committer: Committer) -> None:
        self._store, self._ledger, self._retry, self._committer = store, store.ledger, store.retry, committer

    async def end(self, attempt: Attempt, journal: RunJournal, executed: Executed) -> Settled:
        turn, state, lease, work = executed.turn, executed.turn.state, journal.lease, attempt.work
        if lease.lost:
            raise LeaseLost
        if not state.at_rest:
            await journal.flush(state)
            await self._retry.call(partial(self._ledger.release, lease.ticket, keep_place=True))
            return Settled(Redeliver(executed.delay), Report.of("put_back", state))
        if (
            state.park
            and lease.cancelled
            and await forgotten_at(self._ledger, lease.ticket.session, journal.run.requested)
        ):
            turn.stop(cancelled())  # No park outlasts a forget.
        if state.park and is_overdue(state, time.time()):
            turn.stop(timed_out(REQUESTER_LEFT))

        # A timer's outcome is the earlier request's, so that a forget which was sent since erases it.
        ticket = (
            lease.ticket
            if attempt.dispatch.source.has_sender
            else replace(lease.ticket, position=journal.run.position)
        )
        async with (
            withdrawing(self._store, self._committer, ticket, state) if state.withdrew else nullcontext()
        ):
            facts = TurnFacts(
                writes=attempt.writes,
                letter=executed.letter,
                resumed=journal.parks_at_load > 0,
                answered_early=bool(work.early_answer),
                may_be_elsewhere=work.may_be_elsewhere,
            )
            settled = await self._commit(
                attempt, journal, state, settle.commit_for(attempt.dispatch, ticket, state, facts, moment())
            )
            if executed.live and not settled.reply.silent:
                executed.live.close(state)
        settled = replace(settled, origin=journal.run.origin)
        # Closing the withdrawn run may have left more to follow up than the commit knew of.
        follow_up = FollowUp(ticket.session, list_next=True, send_notices=True)
        return replace(settled, follow_up=follow_up) if state.withdrew else settled

    async def discard(self, attempt: Attempt, journal: RunJournal, refusal: Refuse) -> Settled:
        """Close the dispatch's own run, which can't be read."""
        settled = settle.refusal(refusal)
        result = settle.result_for(journal.lease.ticket, settled.reply.body, final=bool(refusal.writes))
        return await self._commit(attempt, journal, None, Commit(result, CommitOptions(), settled))

    async def _commit(
        self, attempt: Attempt, journal: RunJournal, state: State | None, commit: Commit
    ) -> Settled:
        """If the ledger is away, the caller is answered by its deadline, and the message is held until the commit."""
        dispatch, work, replicates = attempt.dispatch, attempt.work, self._ledger.replicates
        write = partial(self._committer.commit, journal, state, commit.result, commit.options)
        cannot_proceed = commit.must_precede_answer(replicates=replicates) and not self._retry.waits
        try:
            async with asyncio.timeout_at(max(dispatch.deadline - 0.03, now() + 0.05)):
                committed = await journal.insist(write, state, always=cannot_proceed)
        except (LedgerUnavailable, TimeoutError) as error:
            at_deadline = isinstance(error, TimeoutError)
            if not at_deadline and self._retry.waits and dispatch.source.redelivers:
                raise  # This replica is closing or is cut off, and another will carry the run on.
            if body := settle.answer_before_commit(commit, replicates=replicates, at_deadline=at_deadline):
                work.answer_early(body)
            work.slot.give_back()
            try:
                committed = await self._commit_late(attempt, journal, state, commit)
            except (LedgerUnavailable, LedgerDamaged, LeaseLost) as cause:
                return self._give_up(attempt, journal, commit, cause)
        return settle.after_commit(commit.settled, committed, dispatch.session, journal.run.id)

    async def _commit_late(
        self, attempt: Attempt, journal: RunJournal, state: State | None, commit: Commit
    ) -> Committed:
        write, route = partial(self._committer.commit, journal, state, commit.result), commit.options.route
        if not (route and attempt.work.early_answer and commit.settled.reply.silent):
            return await self._retry.call(partial(write, commit.options), always=True)
        # The requester has had its one response, whether or not an earlier attempt stored its route.
        committed = await self._retry.call(
            partial(write, replace(commit.options, route=replace(route, data=b""))), always=True
        )
        owe = partial(
            self._ledger.notices.owe_response, attempt.dispatch.session, journal.run.id, commit.result.body
        )
        await self._retry.call(partial(owe, heard=route.key), always=True)
        return replace(committed, has_notices=True)

    def _give_up(self, attempt: Attempt, journal: RunJournal, commit: Commit, cause: Exception) -> Settled:
        lease_lost, heard = isinstance(cause, LeaseLost), attempt.work.early_answer
        if not heard or (lease_lost and heard != commit.result.body):
            raise cause  # The caller hasn't heard the outcome, so the ledger still has the last word.
        why = "another holder took the session" if lease_lost else f"Redis failed ({cause})"
        settled = settle.uncommitted(commit, journal.run.id, why, lease_lost=lease_lost)
        log.error("an answered turn was not committed", run_id=journal.run.id, detail=why)
        may_have_notices = (
            journal.parks_at_load > 0
            or self._committer.streams.audit
            or bool(self._committer.streams.notified)
        )
        return replace(
            settled,
            follow_up=FollowUp(attempt.dispatch.session, list_next=True, send_notices=may_have_notices),
        )
