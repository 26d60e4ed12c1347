"""Ends a settled dispatch: its dead letter, its response, its session's follow-up, and only then its ack."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.outcomes import Abandon, Redeliver, Reply
from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_ledger.users import owner_of
from aw_serve.dispatch.dead_letters import DeadLetterKeeper
from aw_serve.dispatch.notices import Notifier
from aw_serve.dispatch.refusals import RefusalKeeper
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.settle import FollowUp, Settled
from aw_serve.dispatch.work import Work
from aw_serve.record.values import Scope
from aw_serve.sessions.store import SessionStore
from aw_serve.sharing.fleet import Fleet
from aw_serve.streams.eraser import Forget, StreamEraser
from aw_serve.streams.search import Kind

_NO_ROOM_LEASES = 4
"""How long a request stays in the queue before its dead letter is tried again."""


class Concluder:
    def __init__(
        self,
        store: SessionStore,
        fleet: Fleet,
        notifier: Notifier,
        letters: DeadLetterKeeper,
        eraser: StreamEraser,
        refusals: RefusalKeeper | None,
    ) -> None:
        self._store, self._fleet, self._notifier, self._letters = store, fleet, notifier, letters
        self._eraser, self._refusals = eraser, refusals

    async def with_letter(self, dispatch: Dispatch, work: Work, settled: Settled) -> Settled:
        """Say whose an answered request is, and decide whether it leaves a dead letter."""
        if not isinstance(reply := settled.outcome, Reply):
            return settled
        reply = replace(reply, session=dispatch.session, user=reply.user or dispatch.user)
        letter = await self._letters.letter_for(dispatch, work, reply, settled.report.run_id)
        return replace(settled, outcome=replace(reply, letter=letter))

    async def conclude(self, dispatch: Dispatch, work: Work, settled: Settled) -> None:
        match settled.outcome:
            case Abandon():
                work.abandon()
            case Redeliver(delay, letter):
                if letter:
                    await self._letters.store(dispatch, work, letter)
                await work.put_back(delay)
            case Reply() as reply:
                await self._answer(dispatch, work, reply, settled)

    async def _answer(self, dispatch: Dispatch, work: Work, reply: Reply, settled: Settled) -> None:
        letter, follow_up, stays = reply.letter, settled.follow_up, False
        if letter:
            stored = await self._letters.store(dispatch, work, letter)
            # Nobody hears of a `failed` request, so it has to stay in the queue if its letter can't be stored.
            stays = not stored and letter.reason == "failed"
        if (refusal := await work.answer(reply)) and not letter:
            refused = Letter(
                "result_refused",
                f"it was answered, but {refusal}",
                wrote=True,
                session=reply.session,
                user=reply.user,
            )
            await self._letters.store(dispatch, work, refused)
        try:
            if letter or refusal:
                await self._erase_if_forgotten("dead_letters", dispatch, reply, dispatch.origin)
            if reply.to_results:
                await self._erase_if_forgotten("results", dispatch, reply, settled.origin or dispatch.origin)
        except LedgerUnavailable:
            if self._needs_redelivery(dispatch):
                return
        if self._refusals:
            await self._refusals.keep(dispatch, settled)
        if not follow_up or await self._follow_up(dispatch, follow_up):
            await (work.put_back(_NO_ROOM_LEASES * self._store.lease_seconds) if stays else work.finish())

    async def _erase_if_forgotten(self, kind: Kind, dispatch: Dispatch, reply: Reply, origin: str) -> None:
        """A forget may have searched the stream just before the dispatch's message was stored there.

        The same outage that delayed the message may still be under way, so this waits it out.
        """
        if kind not in self._eraser.streams:
            return
        scopes = {dispatch.session: Scope(frozenset([dispatch.session]))}
        scopes |= {owner_of(reply.user): Scope(user=reply.user)} if reply.user else {}
        for owner, scope in scopes.items():
            with suppress(LedgerDamaged, LaterFormat):
                status = await self._store.retry.call(partial(self._store.ledger.status, owner))
                if origin < status.forgotten:
                    await self._eraser.erase_when_possible(kind, Forget(scope, status.forgotten))

    def _needs_redelivery(self, dispatch: Dispatch) -> bool:
        """Whether what is left undone without the ledger has to be done later, so that there is to be no ack."""
        return self._store.retry.waits or not dispatch.source.has_sender

    async def _follow_up(self, dispatch: Dispatch, follow_up: FollowUp) -> bool:
        """Returns False if a redelivery has to see to it, so that there is to be no ack."""
        if follow_up.list_next and dispatch.source.redelivers:
            await self._fleet.list_next(dispatch.request.tenant, follow_up.session)
        try:
            await self._tell_and_record(follow_up)
        except LedgerUnavailable:
            if self._needs_redelivery(dispatch):
                return False
            # Under `proceed`, a redelivery might run the turn again with no ledger.
            if follow_up.send_notices:
                self._store.retry.in_background(partial(self._tell_and_record, follow_up))
        return True

    async def _tell_and_record(self, follow_up: FollowUp) -> None:
        with suppress(LedgerDamaged):
            if follow_up.send_notices:
                await self._notifier.send(follow_up.session)
        with suppress(LedgerDamaged):
            await self._store.list_for_record(follow_up.session)
