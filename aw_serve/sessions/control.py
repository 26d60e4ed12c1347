"""Cancel, status and forget. They act on a session without queueing behind it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from aw_bridge.protocol import responses
from aw_ledger.ledger import Claim, LeaseLost, Ledger, Ticket
from aw_runtime.core.codec import Unreadable
from aw_runtime.core.result import result_of
from aw_runtime.core.state import State
from aw_runtime.engine.turn import Turn
from aw_serve.dispatch.identity import new_token
from aw_serve.sessions.lease import ASKED, Holding, state_from
from aw_serve.sessions.retry import Patience
from aw_serve.sessions.usage import Books

POLL_SECONDS = 0.03
PATIENCE_SECONDS = 1.5
_FORGOTTEN = responses.failure("cancelled", "The conversation was erased.")


class Control:
    """`nudge` is told the id of a run that should stop, in case this replica is running it."""

    def __init__(
        self, ledger: Ledger, patience: Patience, books: Books, nudge: Callable[[str], None] = lambda _: None
    ) -> None:
        self._ledger, self._patience, self._books, self._nudge = ledger, patience, books, nudge

    async def status(self, session: str) -> dict[str, Any]:
        status = await self._patience.insist(lambda: self._ledger.status(session))
        run = status.run
        if run and run.park and (state := await self._state(session, run.id)) and state.park:
            return {"state": "parked", "run_id": run.id, "parked": result_of(state).parked}
        if run and not run.park and (status.leased or run.progress):
            return {"state": "running", "run_id": run.id, "parked": None}
        return {"state": "idle", "run_id": None, "parked": None}

    async def cancel(self, ticket: Ticket, only: str = "", why: str = ASKED) -> bool:
        """Whether the run ended as cancelled, or will once the write that it is in has ended."""
        clock, asked = asyncio.get_running_loop().time, False
        give_up_at = clock() + PATIENCE_SECONDS
        while clock() < give_up_at:
            attempt = replace(ticket, token=new_token())
            found = await self._patience.insist(lambda: self._ledger.cancel(attempt, only))  # noqa: B023
            if found is None:
                return asked and _was_cancelled(await self._state(ticket.session, only))
            if isinstance(found, Claim):
                with suppress(LeaseLost):
                    return await self._close(
                        Holding(self._ledger, self._patience, attempt, found.run), asked, why
                    )
            else:
                only, asked = found.id, True
                self._nudge(found.id)
            await asyncio.sleep(POLL_SECONDS)
        return True

    async def forget(self, ticket: Ticket) -> bool:
        while (erased := await self._patience.insist(lambda: self._ledger.erase(ticket, _FORGOTTEN))) is None:
            await self.cancel(ticket)
        return erased

    async def _close(self, holding: Holding, was_running: bool, why: str) -> bool:
        try:
            state = await holding.load()
        except Unreadable:
            state = None
        if state:
            holding.adopt(Turn(state, holding))
        if was_running and state and state.in_doubt and state.park:
            # It parked while we waited. Cancelling now would hide a write that nobody has yet heard of.
            await self._patience.insist(lambda: holding.commit(None))
            return False
        result = holding.end_for_another(why)
        await self._patience.insist(lambda: self._books.commit(holding, result))
        return state is None or _was_cancelled(state)

    async def _state(self, session: str, run_id: str) -> State | None:
        try:
            return state_from(await self._patience.insist(lambda: self._ledger.journal(session, run_id)))
        except Unreadable:
            return None


def _was_cancelled(state: State | None) -> bool:
    return bool(state and state.ending and state.ending.reason == "cancelled")
