"""Renews every lease that the replica holds. A renewal also tells a run that it has been cancelled or interrupted."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import anyio

from aw_ledger.errors import LeaseLost, LedgerDamaged, LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_ledger.records import Signals, Ticket
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.retry import LedgerRetry

_AT_ONCE = 256


class LeaseRenewer:
    """Each renewal is a task of its own, so that a silent shard delays no renewal on another."""

    def __init__(self, ledger: Ledger, retry: LedgerRetry, lease_seconds: float) -> None:
        self.announce_cancel: Callable[[str], None] = lambda _: None
        """Has the other replicas call `renew_now` with a run's id."""
        self._ledger, self._retry, self._period = ledger, retry, min(lease_seconds / 4, 1)
        self._leases: dict[Lease, None] = {}
        self._renewing: set[Lease] = set()
        self._urgent: list[Lease] = []
        self._due = asyncio.Event()

    @contextmanager
    def holding(self, lease: Lease) -> Iterator[Lease]:
        self._leases[lease] = None
        try:
            yield lease
        finally:
            del self._leases[lease]

    def cancel(self, run_id: str) -> None:
        """Stop a run at once, wherever it is. The ledger must have the cancel already."""
        for lease in self._leases_of(run_id):
            if not lease.cancelled:
                lease.hear(Signals(cancel=""))
        self.alert_holder(run_id)

    def alert_holder(self, run_id: str) -> None:
        """Have the run's holder ask the ledger now, whichever replica that is."""
        self.renew_now(run_id) if self._leases_of(run_id) else self.announce_cancel(run_id)

    def renew_now(self, run_id: str) -> None:
        if held := self._leases_of(run_id):
            self._urgent += held
            self._due.set()

    def _leases_of(self, run_id: str) -> list[Lease]:
        return [lease for lease in self._leases if lease.claim.run.id == run_id]

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            next_round = 0.0
            while True:
                self._due.clear()
                due, self._urgent = self._urgent, []
                if not due or anyio.current_time() >= next_round:
                    due, next_round = [*self._leases], anyio.current_time() + self._period
                for number, lease in enumerate(due, 1):
                    if lease not in self._renewing:
                        self._renewing.add(lease)
                        group.start_soon(self._renew, lease)
                    if number % _AT_ONCE == 0:
                        await asyncio.sleep(0)
                with anyio.CancelScope(deadline=next_round):
                    await self._due.wait()

    async def stand_in(self, ledger: Ledger) -> None:
        """Renew the leases from the watchdog's thread, until cancelled. Signals are left for `run` to hear."""

        async def renew(ticket: Ticket) -> None:
            with suppress(LeaseLost, LedgerDamaged, LedgerUnavailable):
                await ledger.renew(ticket)

        async with anyio.create_task_group() as group:
            while True:
                for lease in [*self._leases]:
                    group.start_soon(renew, lease.ticket)
                await asyncio.sleep(self._period)

    async def _renew(self, lease: Lease) -> None:
        try:
            if lease in self._leases:
                knew = lease.cancelled
                lease.hear(await self._ledger.renew(lease.ticket, saw_cancel=knew))
                if lease.cancelled and not knew:
                    await self._ledger.renew(lease.ticket, saw_cancel=True)
        except (LeaseLost, LedgerDamaged):
            lease.lose()
        except LedgerUnavailable as error:
            self._retry.note(error)
        finally:
            self._renewing.discard(lease)
