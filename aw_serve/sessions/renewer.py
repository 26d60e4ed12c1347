"""Renews every lease that the replica holds, and notices cancels."""

import asyncio

from aw_ledger.ledger import Claim, LeaseLost, Ledger, LedgerUnavailable, Ticket
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.retry import LedgerRetry

_AT_ONCE = 256


class LeaseRenewer:
    def __init__(self, ledger: Ledger, retry: LedgerRetry, lease_seconds: float) -> None:
        self._leases: set[Lease] = set()
        self._ledger, self._retry = ledger, retry
        self._period = min(lease_seconds / 4, 1)

    def lease(self, ticket: Ticket, claim: Claim) -> Lease:
        return Lease(ticket, claim, self._leases)

    def cancel(self, run_id: str) -> None:
        """Tell the run at once, if this replica has it."""
        for lease in self._leases:
            if lease.run.id == run_id:
                lease.cancel()

    async def run(self) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            began, leases = clock(), [*self._leases]
            for first in range(0, len(leases), _AT_ONCE):
                await asyncio.gather(*map(self._renew, leases[first : first + _AT_ONCE]))
            await asyncio.sleep(max(self._period / 4, began + self._period - clock()))

    async def _renew(self, lease: Lease) -> None:
        try:
            if lease in self._leases and await self._ledger.renew(lease.ticket):
                lease.cancel()
        except LeaseLost:
            lease.lose()
        except LedgerUnavailable as error:
            self._retry.note(error)
