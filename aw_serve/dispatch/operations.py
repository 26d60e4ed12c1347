"""The operations that run no turn and wait for none. To add one, give it a method and a row in `Operations`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from aw_bridge.connection.errors import Unavailable
from aw_bridge.protocol.letters import Letter
from aw_ledger.records import Ticket
from aw_serve.dispatch.commit import Committer
from aw_serve.dispatch.feedback import keep_feedback
from aw_serve.dispatch.forgetting import Forgetter
from aw_serve.dispatch.lookups import look_up
from aw_serve.dispatch.replay import replay
from aw_serve.dispatch.rules import settle
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.settle import FollowUp, Settled
from aw_serve.dispatch.rules.verdicts import EXPIRED, LEDGER_AWAY, NOT_FOUND, Refuse
from aw_serve.dispatch.work import Attempt
from aw_serve.packs.catalog import Catalog
from aw_serve.record.values import RecordUnavailable
from aw_serve.sessions.control import Control, asked_by
from aw_serve.sessions.queries import is_with_a_person, session_status
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.stores import Stores
from aw_serve.sharing.line import Spot
from aw_serve.sharing.sharing import Sharing

_RECORD_RETRY_SECONDS = 2

Read = Callable[[Dispatch], Awaitable[Settled]]
Change = Callable[[Attempt, Ticket, Spot, Callable[[], None]], Awaitable[dict[str, Any]]]
"""Returns the response's output. It calls its last argument once the session's later requests can't overtake it."""


class Operations:
    def __init__(
        self,
        store: SessionStore,
        sharing: Sharing,
        committer: Committer,
        forgetter: Forgetter,
        catalog: Catalog,
    ) -> None:
        self._store, self._ledger, self._call = store, store.ledger, store.retry.call
        self._sharing, self._forgetter, self._catalog = sharing, forgetter, catalog
        self._control = Control(store, committer.close_run)
        self._operations = {
            "aw.status": partial(self._read, self._status),
            "aw.result": partial(self._read, self._look_up),
            "aw.history": partial(self._read, self._look_up),
            "aw.feedback": partial(self._read, self._feedback),
            "aw.cancel": partial(self._change, self._cancel),
            "aw.forget": partial(self._change, self._forget),
        }

    async def perform(self, attempt: Attempt) -> Settled:
        slot, slow = attempt.work.slot, self._sharing.slow_operations
        slot.give_back()
        if not slow.has_room_for(slot):
            return settle.put_back(attempt.dispatch, 1)
        with slow.watching(slot):
            return await self._operations[attempt.dispatch.request.operation](attempt)

    # Operations that leave the ledger as it is. They are abandoned at their deadline, and a duplicate runs again.

    async def _read(self, read: Read, attempt: Attempt) -> Settled:
        if (dispatch := attempt.dispatch).expired:
            return settle.refusal(replace(_late(dispatch), letter=Letter("expired", EXPIRED)))
        try:
            async with asyncio.timeout_at(dispatch.cutoff):
                return await self._call(partial(read, dispatch))
        except TimeoutError:
            return settle.refusal(_late(dispatch))
        except RecordUnavailable as error:
            return settle.refusal(replace(LEDGER_AWAY, detail=str(error)))

    async def _status(self, dispatch: Dispatch) -> Settled:
        status = await session_status(self._ledger, dispatch.session)
        with_human = await is_with_a_person(Stores(self._ledger), dispatch.session)
        return settle.success(status | {"with_human": True} if with_human else status)

    async def _look_up(self, dispatch: Dispatch) -> Settled:
        found = await look_up(self._store.stores, dispatch)
        settled = settle.refusal(found) if isinstance(found, Refuse) else settle.success(found)
        return settled.with_reply(to_results=False)

    async def _feedback(self, dispatch: Dispatch) -> Settled:
        refused = await keep_feedback(self._store.stores, self._catalog, dispatch)
        return (settle.refusal(refused) if refused else settle.success({"stored": True})).with_reply(
            to_results=False
        )

    # Operations that change a session. They are carried out however late, and once for all their copies.

    def hand_over(self) -> None:
        self._forgetter.hand_over()

    async def _change(self, change: Change, attempt: Attempt) -> Settled:
        dispatch, ticket = attempt.dispatch, attempt.dispatch.ticket(self._store.new_token())
        try:
            with attempt.answering_at(dispatch.cutoff, lambda: settle.refusal(_late(dispatch)).reply.body):
                if dispatch.named_run and not await self._is_own_session(ticket):
                    return settle.refusal(NOT_FOUND)
                settled = await self._change_once(change, attempt, ticket)
        except RecordUnavailable as error:
            settled = settle.put_back(
                dispatch, _RECORD_RETRY_SECONDS, replace(LEDGER_AWAY, detail=str(error))
            )
        except Unavailable as error:
            message = "The session's attachments, or its messages in the streams, can't be erased yet."
            refuse = Refuse("invoke_failed", message, transient=True, detail=str(error))
            settled = settle.put_back(dispatch, 1, refuse)
        return replace(settled, follow_up=FollowUp(dispatch.session, list_next=True, send_notices=True))

    async def _change_once(self, change: Change, attempt: Attempt, ticket: Ticket) -> Settled:
        dispatch, settled = attempt.dispatch, None
        with ExitStack() as barrier:
            spot = barrier.enter_context(self._sharing.barrier(ticket))
            # Copies that are at work together act as one, on what came before the same position.
            if position := await self._call(
                partial(self._ledger.first_copy, replace(ticket, position=dispatch.origin))
            ):
                settled = settle.success(
                    await change(attempt, replace(ticket, position=position), spot, barrier.close)
                )
        if settled:
            result = settle.result_for(ticket, settled.reply.body, final=True)
            if await self._call(partial(self._ledger.leave, ticket, result)):
                return settled
        if stored := await self._call(partial(self._ledger.result, ticket.session, ticket.dispatch)):
            return await replay(self._store, dispatch, stored)  # Another copy has stored its answer.
        return settled or await self._change_once(change, attempt, ticket)

    async def _is_own_session(self, ticket: Ticket) -> bool:
        """Whether the session is of the request's tenant and env. Only a no has to wait for Redis's replicas."""
        for sure in (False, True):
            if (
                await self._call(partial(self._ledger.status, ticket.session, sure=sure))
            ).scope == ticket.scope:
                return True
        return False

    async def _cancel(
        self, attempt: Attempt, ticket: Ticket, spot: Spot, marked: Callable[[], None]
    ) -> dict[str, Any]:
        run_id, why = attempt.dispatch.named_run, asked_by(attempt.dispatch.given.get("by"))
        return {
            "cancelled": await self._control.cancel(ticket, run_id, why, spot.first_request_ahead(), marked)
        }

    async def _forget(
        self, attempt: Attempt, ticket: Ticket, _: Spot, marked: Callable[[], None]
    ) -> dict[str, Any]:
        return await self._forgetter.forget(attempt, ticket, marked)


def _late(dispatch: Dispatch) -> Refuse:
    return Refuse("timeout", f"{dispatch.request.operation} didn't finish in time.", transient=True)
