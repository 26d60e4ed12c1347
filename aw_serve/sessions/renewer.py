"""Renews every lease that the replica holds, and notices cancels."""

import asyncio

from aw_ledger.ledger import LeaseLost, Ledger, LedgerUnavailable
from aw_serve.sessions.lease import Holding
from aw_serve.sessions.retry import Patience

_AT_ONCE = 256


class Sweeper:
    def __init__(self, ledger: Ledger, patience: Patience, lease: float) -> None:
        self.holdings: set[Holding] = set()
        self._ledger, self._patience = ledger, patience
        self._period = min(lease / 4, 1)

    def cancel(self, run_id: str) -> None:
        for holding in self.holdings:
            if holding.run.id == run_id:
                holding.cancel()

    async def run(self) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            began, holdings = clock(), [*self.holdings]
            for first in range(0, len(holdings), _AT_ONCE):
                await asyncio.gather(*map(self._renew, holdings[first : first + _AT_ONCE]))
            await asyncio.sleep(max(self._period / 4, began + self._period - clock()))

    async def _renew(self, holding: Holding) -> None:
        try:
            if holding in self.holdings and await self._ledger.renew(holding.ticket):
                holding.cancel()
        except LeaseLost:
            holding.lose()
        except LedgerUnavailable as error:
            self._patience.note(error)
