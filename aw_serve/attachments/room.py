"""Bounds the bytes of attachments that a replica's model calls hold at once, and shares them among tenants."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

MAX_BYTES = 64 * 2**20
_SMALL = 2**20
"""A call with no more than this never waits behind large ones."""


@dataclass(slots=True, eq=False)
class _Claim:
    tenant: str
    size: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class Room:
    """The tenant that holds the least goes next, and each tenant's calls go in the order in which they came."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()
        self._waiting: list[_Claim] = []

    @asynccontextmanager
    async def hold(self, tenant: str, size: int) -> AsyncIterator[None]:
        """A call that is larger than all the room gets it alone."""
        if size <= _SMALL:
            yield
            return
        self._waiting.append(claim := _Claim(tenant, min(size, MAX_BYTES)))
        try:
            self._grant()
            await claim.granted.wait()
            yield
        finally:
            if claim.granted.is_set():
                self._held -= Counter({tenant: claim.size})
            else:
                self._waiting.remove(claim)
            self._grant(last=tenant)

    def _grant(self, last: str = "") -> None:
        """Among tenants that hold the same, the `last` to have had room goes behind the others."""
        while self._waiting:
            claim = min(self._waiting, key=lambda claim: (self._held[claim.tenant], claim.tenant == last))
            if self._held.total() + claim.size > MAX_BYTES:
                return
            self._waiting.remove(claim)
            self._held[claim.tenant] += claim.size
            claim.granted.set()
