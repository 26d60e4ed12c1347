"""What keeps a replica from serving, and its stepping aside when it alone can't reach Redis."""

import asyncio

import structlog

from aw_bridge.connection.patience import patience
from aw_bridge.connection.roll_call import Standing
from aw_bridge.worker.bridge import Bridge
from aw_ledger.errors import LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_runtime.engine.recorder import this_replica
from aw_serve.dispatch.handler import Handler
from aw_serve.packs.catalog import Catalog
from aw_serve.settings import Settings

log = structlog.get_logger()
PING_SECONDS = 0.5
ANSWER_SECONDS = 1


class Readiness:
    def __init__(
        self, settings: Settings, bridge: Bridge, ledger: Ledger, catalog: Catalog, handler: Handler
    ) -> None:
        self._bridge, self._ledger, self._catalog, self._handler = bridge, ledger, catalog, handler
        self._needs_ledger = settings.on_ledger_error == "wait"
        self._puts_back = self._needs_ledger and settings.jetstream
        self._cut_off: str | None = None
        self._stores = settings.optional_stores
        self._aside = self._draining = self._warned = False

    def drain(self) -> None:
        self._draining = True
        self._bridge.close()

    async def faults(self) -> list[str]:
        """What `/readyz` says."""
        standing = await self.standing()
        return [*standing.own, *standing.nats, *(standing.redis if self._needs_ledger else ())]

    async def standing(self) -> Standing:
        if self._draining:
            return Standing(this_replica(), [], [], ["draining"])
        nats, redis = await asyncio.gather(self._bridge.faults(), self._ledger_faults())
        catalog = self._catalog
        broken = [pack.fault for pack in catalog.current.packs.values() if pack.fault]
        return Standing(this_replica(), nats, redis, catalog.faults(), catalog.refusals, broken, self._stores)

    async def warn_once(self) -> None:
        """Log what Redis may lose. Call this when Redis has answered."""
        if not self._warned:
            self._warned = True
            for warning in await self._ledger.health.warnings():
                log.warning(warning)

    async def take_requests(self) -> None:
        """If no replica can reach Redis, all go on taking requests, to answer each at its deadline."""
        while True:
            # The second ping rules out that Redis has just come back for all of us.
            aside = (
                await self._is_cut_off()
                and await self._bridge.has_healthy_peer()
                and await self._is_cut_off()
            )
            if aside != self._aside:
                log.warning(
                    "leaving requests to replicas that can reach Redis" if aside else "taking requests again"
                )
                self._aside = aside
            self._handler.give_way(aside and self._puts_back)
            if aside or self._draining:
                self._bridge.close()
            else:
                self._bridge.open()
            if not self._cut_off:
                await self.warn_once()
            await asyncio.sleep(PING_SECONDS)

    async def _is_cut_off(self) -> bool:
        try:
            async with patience(ANSWER_SECONDS):
                await self._ledger.health.ping()
            self._cut_off = None
        except LedgerUnavailable as error:
            self._cut_off = None if error.partial else str(error)
        except TimeoutError:
            self._cut_off = "no answer in time"
        return self._cut_off is not None

    async def _ledger_faults(self) -> list[str]:
        try:
            async with patience(0.25 if self._cut_off else 2):
                await self._ledger.health.check()
        except (LedgerUnavailable, TimeoutError) as error:
            return [f"can't use Redis: {str(error) or self._cut_off or 'no answer in time'}"]
        return []
