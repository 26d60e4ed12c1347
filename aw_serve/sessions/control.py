"""Cancel and forget, which act on a session without queueing behind it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from aw_ledger.errors import LeaseLost
from aw_ledger.records import CancelRequested, Erased, Notice, Run, Ticket, time_of
from aw_runtime.core.codec import Unreadable
from aw_runtime.core.events import Stopped
from aw_runtime.core.state import State
from aw_runtime.core.stops import cancelled
from aw_runtime.core.values import clean
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.queries import check_format, run_state
from aw_serve.sessions.store import SessionStore

POLL_SECONDS = 0.03
PATIENCE_SECONDS = 0.6
"""How long a cancel that is sure to hold waits for the run to end, so that its sender finds it ended."""
ASKED = "asked by aw.cancel"

CloseRun = Callable[[RunJournal, State | None, Stopped], Awaitable[None]]
"""Ends a run that nobody is running, for a reason, and commits it."""


def asked_by(name: object) -> str:
    return f"asked by {clean(name[:256])}" if isinstance(name, str) and name else ASKED


class Control:
    """`marked` is called once the ledger has the cancel or forget, so that no later request can overtake it."""

    def __init__(self, store: SessionStore, close_run: CloseRun) -> None:
        self._store = store
        self._ledger = store.ledger
        self._call = store.retry.call
        self._close_run = close_run

    async def cancel(
        self,
        ticket: Ticket,
        only: str | None = None,
        why: str = ASKED,
        unqueued: Ticket | None = None,
        marked: Callable[[], None] = lambda: None,
    ) -> bool:
        """Returns True once the run is sure to begin no further write, and False if there was none to end."""
        await self._check_format(ticket)
        began = time.monotonic()
        ask = partial(self._ledger.cancel, ticket, only=only, unqueued=unqueued, why=why)
        while isinstance(found := await self._call(ask), CancelRequested):
            marked()
            self._store.renewer.alert_holder(found.run.id)
            waited = time.monotonic() - began
            if not found.leased and await self._close(ticket, found, why):
                return True
            if await self._is_sure_to_hold(found, waited):
                return True
            await _pause(waited)
        return found == "ended"

    async def forget(
        self,
        ticket: Ticket,
        tombstone: bytes,
        marked: Callable[[], None],
        notice: Callable[[], Awaitable[Notice | None]],
    ) -> Erased:
        """Returns `erased`, `nothing` or `shared`. A write that is running is left to end first.

        `notice` says what is to be told of the session's run, should the forget close it.
        """
        await self._check_format(ticket)
        began = time.monotonic()
        while True:
            found = await self._call(partial(self._ledger.erase, ticket, tombstone, await self._call(notice)))
            if found in ("erased", "nothing", "shared"):
                return found
            if found == "at work":
                marked()
                run = (await self._call(partial(self._ledger.status, ticket.session))).run
                if run and run.cancel is not None:
                    self._store.renewer.cancel(run.id)
                await _pause(time.monotonic() - began)

    async def _check_format(self, ticket: Ticket) -> None:
        await self._call(partial(check_format, self._ledger, ticket.session))

    async def _is_sure_to_hold(self, found: CancelRequested, waited: float) -> bool:
        """Whoever stores an intent from now on hears of the cancel. An intent from before may be about to run."""
        out_of_patience = waited > PATIENCE_SECONDS
        if found.run.park or not (found.holder_knows or out_of_patience):
            return False  # A parked run's holder may be a side turn, which ends without closing it.
        state = await self._state(found.run)
        if found.holder_knows:
            return out_of_patience or bool(state and state.in_doubt)
        return not (found.leased and state and any(pending.under_way for pending in state.batch))

    async def _close(self, ticket: Ticket, found: CancelRequested, why: str) -> bool:
        """End a run that has no holder. Returns False if somebody else has it after all, or may have."""
        if not found.run.progress:
            return True  # The run has begun nothing, and ends as soon as its request is delivered again.
        if not (state := await self._state(found.run)):
            await self._check_format(ticket)
            if not found.run.park:
                return True  # The run is damaged. The session's next delivery closes it, with a dead letter.
        if _has_new_doubt(ticket, found, found.run, state):
            return True
        ticket = replace(ticket, token=self._store.new_token())
        seize = partial(self._ledger.seize, ticket, found.run.id, patient=bool(state and state.in_doubt))
        if not (claim := await self._call(seize)):
            return False
        with suppress(LeaseLost), self._store.renewer.holding(Lease(ticket, claim)) as lease:
            journal, state = self._store.journal(lease), None
            with suppress(Unreadable):
                state = await journal.load()
            if _has_new_doubt(ticket, found, claim.run, state):
                await self._call(partial(self._ledger.release, ticket, keep_place=False))
            else:
                await self._close_run(journal, state, cancelled(why))
            return True
        return False

    async def _state(self, run: Run) -> State | None:
        return await self._call(partial(run_state, self._ledger, run.id))


async def _pause(waited: float) -> None:
    await asyncio.sleep(max(POLL_SECONDS, min(waited / 10, 0.25)))


def _has_new_doubt(ticket: Ticket, found: CancelRequested, run: Run, state: State | None) -> bool:
    """Whether the run has parked for a write in doubt since the cancel was sent.

    To end the run now would hide that write from whoever asked. So the run stays parked, and its resume ends it.
    """
    if not (state and state.in_doubt and state.park):
        return False
    return run.park != found.first_park or state.park.at > time_of(ticket.position)
