"""The ledger, with all that a replica keeps beside it."""

import asyncio
from collections.abc import Callable

import anyio

from aw_ledger.ledger import Ledger
from aw_runtime.core.events import Started
from aw_serve.sessions.index import RunIndex
from aw_serve.sessions.journal import Occupant, RunJournal
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.memory import RunMemory
from aw_serve.sessions.renewer import LeaseRenewer
from aw_serve.sessions.retry import LedgerRetry
from aw_serve.sessions.timers import TimerBook
from aw_serve.sessions.usage import UsageCounter

WRITE_SECONDS = 0.25


class SessionStore:
    def __init__(
        self,
        ledger: Ledger,
        retry: LedgerRetry,
        lease_seconds: float,
        session_seconds: float,
        new_token: Callable[[], str],
    ) -> None:
        self.ledger, self.retry, self.lease_seconds, self.new_token = ledger, retry, lease_seconds, new_token
        self.session_seconds = session_seconds
        self.timers = TimerBook(ledger, retry)
        self.renewer = LeaseRenewer(ledger, retry, lease_seconds)
        self.usage, self.index = UsageCounter(ledger, retry, new_token()), RunIndex(ledger, retry)

    def journal(self, lease: Lease, seat: Occupant | None = None, *, side: bool = False) -> RunJournal:
        return RunJournal(self.ledger, self.retry, lease, self.lease_seconds, seat, side)

    def memory(self, lease: Lease, start: Started) -> RunMemory:
        return RunMemory(self.ledger.notebook, self.retry, lease, start)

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
            await self._write()

    async def _write(self) -> None:
        await self.usage.write()
        await self.index.write()
        await self.timers.write()
