"""Cancel and forget. They act on a session without queueing behind it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from aw_ledger.ledger import Claim, LeaseLost, Ticket
from aw_runtime.core.codec import Unreadable
from aw_runtime.core.state import State
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.queries import run_state
from aw_serve.sessions.store import SessionStore

POLL_SECONDS = 0.03
PATIENCE_SECONDS = 1.5
ASKED = "asked by aw.cancel"

CloseRun = Callable[[RunJournal, State | None, str], Awaitable[None]]
"""Ends a run that nobody is running, for a reason, and commits it."""


class Control:
    def __init__(self, store: SessionStore, close_run: CloseRun) -> None:
        self._store, self._ledger, self._retry, self._close_run = store, store.ledger, store.retry, close_run

    async def cancel(self, ticket: Ticket, only: str = "", why: str = ASKED) -> bool:
        """Whether the run ended as cancelled, or will once the write that it is in has ended."""
        clock, asked = asyncio.get_running_loop().time, False
        give_up_at = clock() + PATIENCE_SECONDS
        while clock() < give_up_at:
            attempt = replace(ticket, token=self._store.new_token())
            found = await self._retry.call(partial(self._ledger.cancel, attempt, only))
            if found is None:
                return asked and _was_cancelled(
                    await self._retry.call(partial(run_state, self._ledger, only))
                )
            if isinstance(found, Claim):
                with suppress(LeaseLost), self._store.renewer.lease(attempt, found) as lease:
                    return await self._close(self._store.journal(lease), asked, why)
            else:
                only, asked = found.id, True
                self._store.renewer.cancel(found.id)
            await asyncio.sleep(POLL_SECONDS)
        return True

    async def forget(self, ticket: Ticket, tombstone: bytes) -> bool:
        while (erased := await self._retry.call(lambda: self._ledger.erase(ticket, tombstone))) is None:
            await self.cancel(ticket)
        return erased

    async def _close(self, journal: RunJournal, was_running: bool, why: str) -> bool:
        try:
            state = await journal.load()
        except Unreadable:
            state = None
        if was_running and state and state.in_doubt and state.park:
            # It parked while we waited. Cancelling now would hide a write that nobody has yet heard of.
            await self._retry.call(lambda: journal.commit(state, None))
            return False
        await self._close_run(journal, state, why)
        return state is None or _was_cancelled(state)


def _was_cancelled(state: State | None) -> bool:
    return bool(state and state.ending and state.ending.reason == "cancelled")
