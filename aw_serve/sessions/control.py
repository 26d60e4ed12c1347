"""Cancel and forget. They act on a session without queueing behind it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from aw_ledger.errors import LeaseLost
from aw_ledger.records import Asked, Notice, Run, Ticket
from aw_runtime.core.codec import Unreadable
from aw_runtime.core.events import Stopped
from aw_runtime.core.state import State
from aw_runtime.core.stops import cancelled
from aw_runtime.core.values import clean
from aw_serve.sessions.journal import RunJournal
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

    def __init__(self, store: SessionStore, close_run: CloseRun, clock: Callable[[], float]) -> None:
        self._store, self._ledger, self._retry = store, store.ledger, store.retry
        self._close_run, self._clock = close_run, clock

    async def cancel(
        self,
        ticket: Ticket,
        only: str = "",
        why: str = ASKED,
        held: Ticket | None = None,
        marked: Callable[[], None] = lambda: None,
    ) -> bool:
        """True once the run is sure to begin no further write, and False if there was none to end."""
        await self._check_format(ticket)
        began, ask = self._clock(), partial(self._ledger.cancel, ticket, only, held, why)
        while isinstance(asked := await self._retry.call(ask), Asked):
            marked()
            self._store.renewer.interrupt(asked.run.id)  # Its holder then learns who asked from the ledger.
            waited = self._clock() - began
            if not asked.leased and await self._close(ticket, asked, why):
                return True
            # A parked run's holder may be a side turn, which ends without closing it.
            if (
                not asked.run.park
                and (asked.heeded or waited > PATIENCE_SECONDS)
                and await self._holds(asked, waited)
            ):
                return True
            await asyncio.sleep(max(POLL_SECONDS, min(waited / 10, 0.25)))
        return asked == "ended"

    async def forget(
        self,
        ticket: Ticket,
        tombstone: bytes,
        marked: Callable[[], None],
        notice: Callable[[], Awaitable[Notice]],
    ) -> bool:
        """Whether there was anything. A write that is running is left to end first.

        `notice` says what is to be told of the session's run, should the forget close it.
        """
        await self._check_format(ticket)
        began = self._clock()
        while True:
            erase = partial(self._ledger.erase, ticket, tombstone, await self._retry.call(notice))
            if isinstance(erased := await self._retry.call(erase), bool):
                return erased
            if erased == "changed":
                continue
            marked()
            run = (await self._retry.call(partial(self._ledger.status, ticket.session))).run
            if run and run.cancel:
                self._store.renewer.cancel(run.id)
            await asyncio.sleep(max(POLL_SECONDS, min((self._clock() - began) / 10, 0.25)))

    async def _check_format(self, ticket: Ticket) -> None:
        await self._retry.call(partial(check_format, self._ledger, ticket.session))

    async def _holds(self, asked: Asked, waited: float) -> bool:
        """Each intent that is stored from now on is told of the cancel. One stored earlier may be about to run."""
        state = await self._state(asked)
        in_flight = state is not None and any(pending.under_way for pending in state.batch)
        if asked.heeded:
            return bool(state and state.in_doubt) or waited > PATIENCE_SECONDS
        return not (in_flight and asked.leased)

    async def _close(self, ticket: Ticket, asked: Asked, why: str) -> bool:
        """False if somebody else has the run, or may have."""
        if not asked.run.progress:
            return True  # It has begun nothing, and ends as soon as its request is delivered again.
        if not (state := await self._state(asked)):
            await self._check_format(ticket)
            if not asked.run.park:
                return True  # It is damaged. The session's next delivery closes it, with a dead letter.
        in_doubt = bool(state and state.in_doubt)
        if _has_news(ticket, asked, asked.run, state):
            return True
        ticket = replace(ticket, token=self._store.new_token())
        claim = await self._retry.call(partial(self._ledger.seize, ticket, asked.run.id, in_doubt))
        if not claim:
            return False
        with suppress(LeaseLost), self._store.renewer.lease(ticket, claim) as lease:
            journal, state = self._store.journal(lease), None
            with suppress(Unreadable):
                state = await journal.load()
            if _has_news(ticket, asked, claim.run, state):
                await self._retry.call(partial(self._ledger.release, ticket, False))
            else:
                await self._close_run(journal, state, cancelled(why))
            return True
        return False

    async def _state(self, asked: Asked) -> State | None:
        return await self._retry.call(partial(run_state, self._ledger, asked.run.id))


def _has_news(ticket: Ticket, asked: Asked, run: Run, state: State | None) -> bool:
    """It has parked for a write since the cancel was sent. Ending it would hide that, so its resume ends it."""
    if not (state and state.in_doubt and state.park):
        return False
    return run.park != asked.first_park or state.park.at > ticket.sent_at
