"""Bounds the bytes of attachments that a replica's model calls hold at once, and shares them among tenants."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

MAX_BYTES = 64 * 2**20
_EXEMPT_BYTES = 2**20
"""A model call whose attachments total no more than this never waits."""


@dataclass(slots=True, eq=False)
class _Reservation:
    tenant: str
    size: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class ByteBudget:
    """A budget of bytes. The tenant that holds the fewest goes next, and each tenant's calls go in order."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()
        self._waiting: list[_Reservation] = []

    @asynccontextmanager
    async def hold(self, tenant: str, size: int) -> AsyncIterator[None]:
        """Reserve `size` bytes for a block. A call that is larger than the whole budget runs alone."""
        if size <= _EXEMPT_BYTES:
            yield
            return
        self._waiting.append(reservation := _Reservation(tenant, min(size, MAX_BYTES)))
        try:
            self._grant()
            await reservation.granted.wait()
            yield
        finally:
            if reservation.granted.is_set():
                self._held -= Counter({tenant: reservation.size})
            else:
                self._waiting.remove(reservation)
            self._grant(last=tenant)

    def _grant(self, last: str = "") -> None:
        """Admit waiting calls while they fit. The tenant `last` has just had its turn, so it loses a tie."""
        while self._waiting:
            reservation = min(
                self._waiting,
                key=lambda reservation: (self._held[reservation.tenant], reservation.tenant == last),
            )
            if self._held.total() + reservation.size > MAX_BYTES:
                return
            self._waiting.remove(reservation)
            self._held[reservation.tenant] += reservation.size
            reservation.granted.set()
