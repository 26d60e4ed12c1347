"""The ledger, with all that a replica keeps beside it."""

import asyncio
import itertools
import secrets
from collections.abc import Callable
from functools import partial

import anyio

from aw_runtime.core.events import Event
from aw_serve.sessions.index import RunIndex
from aw_serve.sessions.journal import RunJournal, SlotHolder
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.renewer import LeaseRenewer
from aw_serve.sessions.retry import LedgerRetry
from aw_serve.sessions.stores import Stores
from aw_serve.sessions.timer_book import TimerBook
from aw_serve.sessions.usage import UsageCounter

WRITE_SECONDS = 0.25


class SessionStore:
    def __init__(self, stores: Stores, retry: LedgerRetry) -> None:
        ledger = stores.ledger
        self.stores, self.ledger, self.record, self.retry = stores, ledger, stores.record, retry
        self.lease_seconds, self.session_seconds = ledger.lifetimes.lease, ledger.lifetimes.sessions
        self._process, self._numbers = secrets.token_hex(8), itertools.count()
        self.on_stored: Callable[[str, list[Event]], None] = lambda *_: None
        """Called with a run's id and events, whenever the ledger has them all."""
        self.timers = TimerBook(ledger, retry)
        self.renewer = LeaseRenewer(ledger, retry, self.lease_seconds)
        self.usage, self.index = UsageCounter(ledger, retry, self.new_token()), RunIndex(ledger, retry)
        self._writing = asyncio.Lock()

    def new_token(self) -> str:
        """A token that no other call makes, in any process."""
        return f"{self._process}-{next(self._numbers)}"

    def journal(self, lease: Lease, holder: SlotHolder | None = None, *, side: bool = False) -> RunJournal:
        journal = RunJournal(self.ledger, self.retry, lease, holder, side=side)
        journal.on_stored = partial(self.on_stored, journal.run.id, journal.events())
        return journal

    async def list_for_record(self, session: str) -> None:
        """Say that the session may owe the record something. Until this returns, a message or timer stands for that."""
        if self.record:
            await self.retry.call(partial(self.ledger.unrecorded.add, [session]))

    async def run(self) -> None:
        """Renew leases, make background calls and write the batches, until cancelled."""
        async with anyio.create_task_group() as group:
            group.start_soon(self.retry.run)
            group.start_soon(self.renewer.run)
            while True:
                await asyncio.sleep(WRITE_SECONDS)
                await self._write()

    async def finish(self) -> None:
        await self.retry.finish()
        with anyio.move_on_after(1):
            await self.usage.write()  # First, since the batch that is being written may be stuck on a shard.
            await self._write()

    async def _write(self) -> None:
        """Waits for any batch that is being written, so that `finish` doesn't cut that off."""
        async with self._writing:
            await self.usage.write()
            await self.index.write()
            await self.timers.write()
