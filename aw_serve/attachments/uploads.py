"""Removes what `Client` put in the object store, when its session is forgotten or has expired."""

import asyncio
import random
import time
from collections.abc import Callable, Collection

import structlog

from aw_bridge.connection.errors import Denied, Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.jetstream.objects import Objects
from aw_bridge.jetstream.topology import Topology
from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_ledger.ledger import Ledger

log = structlog.get_logger()


class Uploads:
    """Cleans up the object store.

    `wanted` says whether any agent takes attachments. If none does, the replica may lack permission to use the
    store, so errors from it are ignored.
    """

    def __init__(
        self,
        link: Link,
        topology: Topology,
        ledger: Ledger,
        session_seconds: float,
        wanted: Callable[[], bool],
    ) -> None:
        self._link, self._topology, self._ledger = link, topology, ledger
        self._session_seconds, self._wanted = session_seconds, wanted

    async def forget(self, session: str, before: float, only: Collection[str] | None = None) -> bool:
        """Remove a session's uploads, or `only` those so named. Returns whether it had any, or raises Unavailable."""
        objects, removed = Objects(await self._link.connected()), False
        try:
            for root in self._topology.roots:
                async for upload in objects.uploads(root, before, session):
                    if only is None or any(map(upload.is_named, only)):
                        removed |= await objects.remove(upload, before)
        except Unavailable as error:
            if self._wanted() and (self._topology.jetstream or isinstance(error, Denied)):
                raise
        return removed

    async def keep_sweeping(self) -> None:
        every, pause = min(max(self._session_seconds / 4, 1), 3600), 0.0
        while True:
            await asyncio.sleep(pause)
            try:
                objects = Objects(await self._link.connected())
                if self._wanted() and self._topology.jetstream:
                    await objects.ensure(self._topology.replicas)
                if pause or self._wanted():
                    await self._sweep(objects)
            except (Unavailable, LedgerUnavailable) as error:
                if self._wanted() and self._topology.jetstream:
                    log.warning("can't remove expired attachments", error=str(error))
            pause = every * random.uniform(0.5, 1)

    async def _sweep(self, objects: Objects) -> None:
        before = time.time() - self._session_seconds
        for root in self._topology.roots:
            async for upload in objects.uploads(root, before):
                if not await self._session_exists(upload.session):
                    await objects.remove(upload, before)

    async def _session_exists(self, session: str) -> bool:
        try:
            return bool((await self._ledger.status(session)).run or await self._ledger.history(session, 1))
        except (LaterFormat, LedgerDamaged):
            return True
