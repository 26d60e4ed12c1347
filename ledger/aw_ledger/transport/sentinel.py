"""The route to the master that the sentinels name.

After a planned failover the old master goes on taking writes for some ten seconds, and then loses them.
Nothing on its own connections shows that, so the sentinels are asked all the time.
"""

import asyncio
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import structlog

from aw_ledger.errors import LedgerRefused, LedgerUnavailable
from aw_ledger.transport.access import Address, RedisAccess, at, sentinel_options, server_options
from aw_ledger.transport.connection import SILENCE_SECONDS, Command, Connection
from aw_ledger.transport.errors import explained
from aw_ledger.transport.node import Node, Traffic
from aw_ledger.transport.replication import Replication

log = structlog.get_logger()
POLL_SECONDS = 0.2
ANSWER_SECONDS = 0.5
FRESH_SECONDS = 2 * ANSWER_SECONDS + 2 * POLL_SECONDS
"""How long a sentinel's word counts: two rounds of asking, each with some sentinel silent."""
GOSSIP_SECONDS = 3
"""How long a sentinel that we can't ask takes to tell the others of its failover."""
_NEED_THE_MASTER = ("EVALSHA", "GET", "LRANGE")
"""The scripts, and the reads of journals and histories that the console makes without one."""


@dataclass(frozen=True, slots=True)
class _View:
    """What one sentinel says."""

    epoch: int
    master: Address
    failing_over: bool
    sentinels: int
    replicas: int
    """How many replicas the master has, counting those that are away."""
    asked_at: float
    named_at: float
    """When this sentinel first named that master, which may be before we started."""


class SentinelLink:
    def __init__(self, access: RedisAccess, scripts: Mapping[str, str]) -> None:
        self._name = urlsplit(access.url).netloc.rpartition("@")[2]
        self._options = server_options(access)
        self._scripts = scripts
        self._min_replicas = access.min_replicas
        self._addresses = access.sentinels
        self._sentinels = [Connection(at(address, sentinel_options(access))) for address in access.sentinels]
        self._asking = asyncio.Lock()
        self._follower: asyncio.Task[None] | None = None
        self._node: Node | None = None
        self._view: _View | None = None
        self._fault = LedgerUnavailable("no sentinel has answered")
        self._steady = asyncio.Event()
        """Set while the sentinels have been asked, and no failover is under way."""
        self._named_at = self._doubted_at = self._last_doubt = -math.inf

    async def call(self, key: str, command: Command, traffic: Traffic, reply_bytes: int) -> Any:
        if not self._steady.is_set():
            self._follower = self._follower or asyncio.create_task(self._follow())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._steady.wait(), SILENCE_SECONDS)
        if not self._node:
            raise type(self._fault)(str(self._fault))
        if not self._steady.is_set():
            raise LedgerUnavailable("the sentinels are failing over")
        if not self._is_vouched_for() and self._min_replicas != 0 and command[0] in _NEED_THE_MASTER:
            traffic = "replicated"  # Only its replica can show that it hasn't been replaced.
        return await self._node.call(command, traffic, reply_bytes)

    def healthy_for(self, key: str) -> float:
        return time.monotonic() - self._node.failed_at if self._node else math.inf

    def stale_seconds(self) -> float:
        if self._min_replicas == 0:
            return 0
        return max(0, self._named_at + GOSSIP_SECONDS + FRESH_SECONDS - time.monotonic())

    async def hash_tags(self) -> list[str]:
        return ["ping"]

    async def aclose(self) -> None:
        if self._follower:
            self._follower.cancel()
            await asyncio.wait([self._follower])
        await asyncio.gather(*(part.aclose() for part in (*self._sentinels, self._node) if part))

    async def _follow(self) -> None:
        while True:
            views = await self._views()
            newest = max(views, key=lambda view: view.epoch, default=None)
            # An older epoch is a sentinel that is behind, unless our master fails: they may have been rebuilt.
            if newest and (not self._view or newest.epoch >= self._view.epoch or self.healthy_for("") < 1):
                await self._adopt(newest)
            if newest and any(view.failing_over and view.epoch == newest.epoch for view in views):
                self._steady.clear()
                if self._node:
                    self._node.failed_at = time.monotonic()
            else:
                self._steady.set()
            await asyncio.sleep(POLL_SECONDS if self._steady.is_set() else POLL_SECONDS / 4)

    async def _adopt(self, view: _View) -> None:
        was, old, self._view = self._view, self._node, view
        if not was or was.master != view.master:
            replication = Replication(
                self._min_replicas, partial(self._still_master, view.master), self._is_vouched_for
            )
            self._node = Node(at(view.master, self._options, self._addresses), self._scripts, replication)
            self._named_at = view.named_at
            if old:
                log.info("the Redis master has changed", master="{}:{}".format(*view.master))
                self._node.failed_at = time.monotonic()
                await old.aclose()

    def _is_vouched_for(self) -> bool:
        """Whether a sentinel has just named our master. A master with no replica can't have been replaced."""
        view = self._view
        return bool(view and (not view.replicas or time.monotonic() < view.asked_at + FRESH_SECONDS))

    async def _still_master(self, master: Address, _key: str) -> bool | None:
        if not (views := await asyncio.shield(self._views())):
            return None
        epoch = max(view.epoch for view in views)
        if any(view.epoch == epoch and (view.master != master or view.failing_over) for view in views):
            return False
        now = time.monotonic()
        if now > self._last_doubt + GOSSIP_SECONDS:
            self._doubted_at = now
        self._last_doubt = now
        return len(views) >= views[0].sentinels or now > self._doubted_at + GOSSIP_SECONDS

    async def _views(self) -> list[_View]:
        async with self._asking:
            return [view for view in await asyncio.gather(*map(self._ask, self._sentinels)) if view]

    async def _ask(self, sentinel: Connection) -> _View | None:
        asked_at = time.monotonic()
        try:
            flat, named = await sentinel.ask(
                ("SENTINEL", "MASTER", self._name),
                ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name),
                silence=ANSWER_SECONDS,
            )
            if isinstance(flat, Exception):
                raise flat
            about = dict(zip(flat[::2], flat[1::2], strict=True))
            # The second answer names the new master as soon as it is promoted, and the first only at the end.
            unchanged = named == [about[b"ip"], about[b"port"]]
            age = int(about.get(b"role-reported-time", 0)) / 1000 if unchanged else 0
            return _View(
                epoch=int(about[b"config-epoch"]),
                master=(named[0].decode(), int(named[1])),
                failing_over=unchanged and b"failover_in_progress" in about[b"flags"],
                sentinels=int(about[b"num-other-sentinels"]) + 1,
                replicas=int(about[b"num-slaves"]),
                asked_at=asked_at,
                named_at=time.monotonic() - age,
            )
        except Exception as error:
            fault = explained(error)
            kind = LedgerRefused if isinstance(fault, LedgerRefused) else LedgerUnavailable
            self._fault = kind(f"no sentinel names the master {self._name}: {fault}")
            return None
