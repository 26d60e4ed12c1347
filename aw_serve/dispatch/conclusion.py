"""Ends a settled dispatch: its dead letter, its response, its session's follow-up, and only then its ack."""

from contextlib import suppress
from dataclasses import replace

from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.outcomes import Abandon, Redeliver, Reply
from aw_ledger.errors import LedgerDamaged, LedgerUnavailable
from aw_serve.dispatch.dead_letters import DeadLetterKeeper
from aw_serve.dispatch.notices import Notifier
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.settle import FollowUp, Settled
from aw_serve.dispatch.work import Work
from aw_serve.sessions.store import SessionStore
from aw_serve.sharing.fleet import Fleet

_NO_ROOM_LEASES = 4
"""How long a request stays in the queue before its dead letter is tried again."""


class Concluder:
    def __init__(
        self, store: SessionStore, fleet: Fleet, notifier: Notifier, letters: DeadLetterKeeper
    ) -> None:
        self._store, self._fleet, self._notifier, self._letters = store, fleet, notifier, letters

    async def with_letter(self, dispatch: Dispatch, work: Work, settled: Settled) -> Settled:
        """Decide whether an answered request leaves a dead letter."""
        if not isinstance(reply := settled.outcome, Reply):
            return settled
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
                await self._answer(dispatch, work, reply, settled.follow_up)

    async def _answer(self, dispatch: Dispatch, work: Work, reply: Reply, follow_up: FollowUp | None) -> None:
        letter, stays = reply.letter, False
        if letter:
            stored = await self._letters.store(dispatch, work, letter)
            # Nobody hears of a `failed` request, so it has to stay in the queue if its letter can't be stored.
            stays = not stored and letter.reason == "failed"
        if (refusal := await work.answer(reply)) and not letter:
            refused = Letter("result_refused", f"it was answered, but {refusal}", wrote=True)
            await self._letters.store(dispatch, work, refused)
        if letter and letter.session:
            await self._letters.erase_if_forgotten(dispatch)
        if not follow_up or await self._follow_up(dispatch, follow_up):
            await (work.put_back(_NO_ROOM_LEASES * self._store.lease_seconds) if stays else work.finish())

    async def _follow_up(self, dispatch: Dispatch, follow_up: FollowUp) -> bool:
        """Returns False if a redelivery has to see to it, so that there is to be no ack."""
        if follow_up.list_next and dispatch.source.redelivers:
            await self._fleet.list_next(dispatch.request.tenant, follow_up.session)
        try:
            with suppress(LedgerDamaged):
                if follow_up.send_notices:
                    await self._notifier.send(follow_up.session)
            with suppress(LedgerDamaged):
                await self._store.list_for_record(follow_up.session)
        except LedgerUnavailable:
            return dispatch.source.has_sender and not self._store.retry.waits
        return True
