"""`aw.status`, `aw.cancel` and `aw.forget`, which run no turn and take no place in a session's queue."""

import asyncio
import math
from functools import partial
from typing import Any

from aw_bridge.protocol import responses
from aw_serve.dispatch.identity import Dispatch
from aw_serve.dispatch.settle import Settled, Settler, refusal
from aw_serve.dispatch.verdicts import Refuse
from aw_serve.sessions.control import Control
from aw_serve.sessions.queries import session_status
from aw_serve.sessions.store import SessionStore

_FORGOTTEN = responses.failure("cancelled", "The conversation was erased.")


class Operations:
    def __init__(self, store: SessionStore, settler: Settler) -> None:
        self._store, self._settler, self._control = store, settler, Control(store, settler.close_run)

    async def perform(self, dispatch: Dispatch) -> Settled:
        try:
            async with asyncio.timeout_at(dispatch.cutoff if dispatch.cutoff < math.inf else None):
                return await self._perform(dispatch)
        except TimeoutError:
            message = f"{dispatch.request.operation} didn't finish in time."
            return refusal(Refuse("timeout", message, retryable=True))

    async def _perform(self, dispatch: Dispatch) -> Settled:
        store, operation = self._store, dispatch.request.operation
        ticket = dispatch.ticket(store.new_token())
        if stored := await store.retry.call(partial(store.ledger.result, ticket.session, ticket.dispatch)):
            return await self._settler.replay(dispatch, stored)
        output: dict[str, Any]
        if operation == "aw.status":
            output = await store.retry.call(partial(session_status, store.ledger, ticket.session))
        elif operation == "aw.cancel":
            output = {"cancelled": await self._control.cancel(ticket)}
        else:
            output = {"forgotten": await self._control.forget(ticket, _FORGOTTEN)}
        return await self._settler.settle_operation(ticket, output)
