"""Renews every lease that the replica holds, and notices cancels."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import anyio

from aw_ledger.errors import LeaseLost, LedgerDamaged, LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_ledger.records import Claim, Ticket
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.retry import LedgerRetry

_AT_ONCE = 256


class LeaseRenewer:
    """Each renewal goes its own way, so that a shard that is silent delays no other's."""

    def __init__(self, ledger: Ledger, retry: LedgerRetry, lease_seconds: float) -> None:
        self._leases: set[Lease] = set()
        self._renewing: set[Lease] = set()
        self._ledger, self._retry = ledger, retry
        self._period = min(lease_seconds / 4, 1)
        self._due = asyncio.Event()
        self._asked: set[Lease] = set()
        self.tell_others: Callable[[str], None] = lambda _: None

    def lease(self, ticket: Ticket, claim: Claim) -> Lease:
        return Lease(ticket, claim, self._leases)

    def cancel(self, run_id: str) -> None:
        """The ledger has the cancel. Tell the run at once, wherever it is."""
        if not (held := self._of(run_id)):
            self.tell_others(run_id)
        for lease in held:
            if not lease.run.cancel:
                lease.cancel()
        self.look(run_id)

    def interrupt(self, run_id: str) -> None:
        """The ledger has the interruption. Have the run's holder look, wherever it is."""
        self.look(run_id) if self._of(run_id) else self.tell_others(run_id)

    def look(self, run_id: str) -> None:
        """Renew the run's lease now, if this replica has it."""
        if held := self._of(run_id):
            self._asked.update(held)
            self._due.set()

    def _of(self, run_id: str) -> list[Lease]:
        return [lease for lease in self._leases if lease.run.id == run_id]

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            next_round = 0.0
            while True:
                self._due.clear()
                due, self._asked = self._asked, set()
                if not due or anyio.current_time() >= next_round:
                    due, next_round = self._leases, anyio.current_time() + self._period
                for number, lease in enumerate(due - self._renewing, 1):
                    self._renewing.add(lease)
                    group.start_soon(self._renew, lease)
                    if number % _AT_ONCE == 0:
                        await asyncio.sleep(0)
                with anyio.CancelScope(deadline=next_round):
                    await self._due.wait()

    async def stand_in(self, ledger: Ledger) -> None:
        """Renew the leases from another thread, until cancelled. What it hears, `run` will hear too."""

        async def renew(ticket: Ticket) -> None:
            with suppress(LeaseLost, LedgerDamaged, LedgerUnavailable):
                await ledger.renew(ticket)

        async with anyio.create_task_group() as group:
            while True:
                for lease in [*self._leases]:
                    group.start_soon(renew, replace(lease.ticket))
                await asyncio.sleep(self._period)

    async def _renew(self, lease: Lease) -> None:
        try:
            heeded = lease.run.cancel
            if lease in self._leases:
                lease.hear(cancelled := await self._ledger.renew(lease.ticket, heeded))
                if cancelled and not heeded:
                    await self._ledger.renew(lease.ticket, heeded=True)
        except (LeaseLost, LedgerDamaged):
            lease.lose()
        except LedgerUnavailable as error:
            self._retry.note(error)
        finally:
            self._renewing.discard(lease)
