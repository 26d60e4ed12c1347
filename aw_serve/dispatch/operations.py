"""The operations that run no turn and wait for none."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import structlog

from aw_bridge.connection.errors import Denied, Unavailable
from aw_bridge.protocol.letters import Letter
from aw_bridge.worker.slots import Slot
from aw_ledger.records import Ticket
from aw_runtime.core.events import Event
from aw_runtime.core.keys import user_of
from aw_serve.attachments.uploads import Uploads
from aw_serve.dispatch import settle
from aw_serve.dispatch.commit import Committer
from aw_serve.dispatch.identity import Dispatch, named_run
from aw_serve.dispatch.lookups import NOT_FOUND, look_up
from aw_serve.dispatch.replay import replay
from aw_serve.dispatch.scheduler import Place, Scheduler
from aw_serve.dispatch.settle import TOMBSTONE, Settled, Settler
from aw_serve.dispatch.verdicts import EXPIRED, Refuse
from aw_serve.sessions.control import Control, asked_by
from aw_serve.sessions.memory import owner_of
from aw_serve.sessions.queries import session_status
from aw_serve.sessions.store import SessionStore

log = structlog.get_logger()
SLOW_SECONDS = 0.05
_ERASE_ATTEMPTS = 5
MAX_SLOW, MAX_SLOW_FOR_A_TENANT = 2000, 250


class Operations:
    def __init__(
        self,
        store: SessionStore,
        uploads: Uploads,
        erase_letters: Callable[[str, str, str], Awaitable[bool]],
        scheduler: Scheduler,
        settler: Settler,
        committer: Committer,
        clock: Callable[[], float],
    ) -> None:
        self._scheduler, self._uploads, self._erase_letters = scheduler, uploads, erase_letters
        self._slow: dict[str, set[Slot]] = {}
        self._ledger, self._retry, self._new_token = store.ledger, store.retry, store.new_token
        self._store, self._settler, self._committer = store, settler, committer
        self._control = Control(store, committer.close_run, clock)

    async def perform(self, dispatch: Dispatch) -> Settled:
        """One that is slow, as behind a write, mustn't keep the replica from looking ahead. So many may be."""
        tenant, slot = dispatch.request.tenant, dispatch.delivery.slot
        if len(self._slow.get(tenant, ())) >= MAX_SLOW_FOR_A_TENANT:
            return settle.put_back(dispatch, 1)

        def rest() -> None:
            if sum(map(len, self._slow.values())) < MAX_SLOW:
                self._slow.setdefault(tenant, set()).add(slot)
                slot.rest()

        timer = asyncio.get_running_loop().call_later(SLOW_SECONDS, rest)
        try:
            return await self._perform_in_time(dispatch)
        finally:
            timer.cancel()
            self._slow.get(tenant, set()).discard(slot)
            if not self._slow.get(tenant, True):
                del self._slow[tenant]

    async def _perform_in_time(self, dispatch: Dispatch) -> Settled:
        operation, ticket = dispatch.request.operation, dispatch.ticket(self._new_token())
        late = Refuse("timeout", f"{operation} didn't finish in time.", retryable=True)
        if operation in ("aw.cancel", "aw.forget"):  # They are carried out however late that is.
            timer = self._settler.answer_at_cutoff(dispatch, late)
            try:
                return await self._perform(dispatch, ticket)
            except Unavailable as error:
                left = Refuse(
                    "invoke_failed",
                    "The session's attachments or dead letters can't be erased yet.",
                    True,
                    detail=str(error),
                )
                return (
                    settle.refusal(left) if isinstance(error, Denied) else settle.put_back(dispatch, 1, left)
                )
            finally:
                timer.cancel()
        if dispatch.expired:
            return settle.refusal(replace(late, letter=Letter("expired", EXPIRED)))
        try:
            async with asyncio.timeout_at(dispatch.cutoff):
                return await self._perform(dispatch, ticket)
        except TimeoutError:
            return settle.refusal(late)

    async def _perform(self, dispatch: Dispatch, ticket: Ticket) -> Settled:
        ledger, call, operation = self._ledger, self._retry.call, dispatch.request.operation
        if operation == "aw.status":
            return settle.success(await call(partial(session_status, ledger, ticket.session)))
        if operation in ("aw.result", "aw.history"):
            found = await call(partial(look_up, ledger, dispatch))
            reply, report = settle.refusal(found) if isinstance(found, Refuse) else settle.success(found)
            # The results stream would keep a copy of the text, which no forget erases.
            reply.duplicate = True
            return reply, report
        if named_run(dispatch.delivery) and not await self._is_own_session(ticket):
            return settle.refusal(NOT_FOUND)
        with ExitStack() as barrier:
            place = barrier.enter_context(self._scheduler.barrier(dispatch, ticket))
            # Copies that are at work together act as one, on what came before the same position.
            if position := await call(partial(ledger.first_copy, replace(ticket, position=dispatch.origin))):
                act = self._cancel if operation == "aw.cancel" else self._forget
                output = await act(place, replace(ticket, position=position), barrier.close)
                barrier.close()
                return await self._settler.settle_operation(dispatch, ticket, output)
        stored = await call(partial(ledger.result, ticket.session, ticket.dispatch))
        return await (replay(self._store, dispatch, stored) if stored else self._perform(dispatch, ticket))

    async def _is_own_session(self, ticket: Ticket) -> bool:
        """Only a no has to wait for Redis's replicas."""
        for sure in (False, True):
            status = await self._retry.call(partial(self._ledger.status, ticket.session, sure=sure))
            if status.scope == ticket.scope:
                return True
        return False

    async def _cancel(self, place: Place, ticket: Ticket, marked: Callable[[], None]) -> dict[str, bool]:
        run_id, given = named_run(place.dispatch.delivery) or "", place.dispatch.request.input
        why = asked_by(given.get("by") if isinstance(given, dict) else None)
        return {
            "cancelled": await self._control.cancel(ticket, run_id, why, place.first_request_ahead(), marked)
        }

    async def _forget(self, place: Place, ticket: Ticket, marked: Callable[[], None]) -> dict[str, bool]:
        request = place.dispatch.request
        notice = partial(self._committer.notice_of_forget, ticket, ended := list[list[Event]]())
        erased = await self._control.forget(ticket, TOMBSTONE, marked, notice)
        self._committer.tidy_after_forget(ended)
        marked()
        erased |= await self._uploads.forget(ticket.session, ticket.sent_at)
        if user := user_of(request.tenant, request.env, request.input):
            erase = partial(self._ledger.notebook.erase_facts, owner_of(user), ticket.position)
            erased |= await self._retry.call(erase)
        erased |= await self._forget_letters(place.dispatch, ticket)
        if stale := self._ledger.stale_seconds():
            place.dispatch.delivery.slot.give_back()
            await asyncio.sleep(stale)
        return {"forgotten": erased}

    async def _forget_letters(self, dispatch: Dispatch, ticket: Ticket) -> bool:
        """A letter that has to be left can't be retried, since the ledger remembers the forget."""
        request = dispatch.request
        try:
            return await self._erase_letters(request.tenant, ticket.session, ticket.position)
        except Unavailable as error:
            if not isinstance(error, Denied) and dispatch.delivery.count < _ERASE_ATTEMPTS:
                raise
            log.warning(
                "can't delete a forgotten session's dead letters", tenant=request.tenant, error=str(error)
            )
            return False
