"""The route to a Cluster's shards. Each has connections of its own, so one that is dead holds up no other."""

import asyncio
import itertools
import math
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from aw_ledger.errors import LedgerRefused, LedgerUnavailable
from aw_ledger.transport.access import Address, RedisAccess, at, server_options
from aw_ledger.transport.connection import Command, Connection
from aw_ledger.transport.errors import Redirected, explained
from aw_ledger.transport.node import Node, Traffic
from aw_ledger.transport.replication import Replication

ANSWER_SECONDS = 1
REFRESH_SECONDS = 0.1

_Slots = list[Address | None]
"""Each slot's master."""


class ClusterLink:
    def __init__(self, access: RedisAccess, scripts: Mapping[str, str]) -> None:
        self._options = server_options(access)
        self._scripts = scripts
        self._min_replicas = access.min_replicas
        self._seed: Address = (self._options.get("host", "localhost"), self._options.get("port", 6379))
        self._members: list[Address] = []
        self._slots: _Slots = []
        self._nodes: dict[Address, Node] = {}
        self._refresher: asyncio.Task[None] | None = None
        self._refreshed_at = -math.inf
        self._fault = LedgerUnavailable("no node has answered")

    async def call(self, key: str, command: Command, traffic: Traffic, reply_bytes: int) -> Any:
        await self._have_slots()
        try:
            try:
                return await self._node(key).call(command, traffic, reply_bytes)
            except Redirected:
                await asyncio.wait([self._refresh()])
                return await self._node(key).call(command, traffic, reply_bytes)
        except LedgerRefused:
            raise
        except LedgerUnavailable as error:
            self._refresh()
            raise type(error)(str(error), partial=True) from None

    def healthy_for(self, key: str) -> float:
        node = self._nodes.get(master) if (master := self._master(key)) else None
        return time.monotonic() - node.failed_at if node else math.inf

    def stale_seconds(self) -> float:
        return 0  # A master that is cut off stops by itself, at about the time that it is replaced.

    async def hash_tags(self) -> list[str]:
        await self._have_slots()
        tags: dict[Address | None, str] = {}
        masters, candidates = len({*self._slots}), (f"ping{number}" for number in itertools.count())
        while len(tags) < masters:
            tags.setdefault(self._master(tag := next(candidates)), tag)
        return [*tags.values()]

    async def aclose(self) -> None:
        if self._refresher:
            self._refresher.cancel()
            await asyncio.wait([self._refresher])
        await asyncio.gather(*(node.aclose() for node in self._nodes.values()))

    def _master(self, key: str) -> Address | None:
        return self._slots[key_slot(key.encode())] if self._slots else None

    def _node(self, key: str) -> Node:
        if master := self._master(key):
            return self._nodes[master]
        raise LedgerUnavailable("no node of the Cluster has the session's slot")

    async def _have_slots(self) -> None:
        if not self._slots:
            await asyncio.wait([self._refresh()])
        if not self._slots:
            raise type(self._fault)(str(self._fault))

    def _refresh(self) -> asyncio.Task[None]:
        if not self._refresher or self._refresher.done():
            self._refresher = asyncio.create_task(self._learn_slots())
        return self._refresher

    async def _learn_slots(self) -> None:
        """Ask the node that was asked longest ago, so that a node which is cut off can't mislead us for long."""
        await asyncio.sleep(self._refreshed_at + REFRESH_SECONDS - time.monotonic())
        for address in [*dict.fromkeys([*self._members, self._seed])]:
            if found := await self._ask(address):
                await self._adopt(found[0])
                members = dict.fromkeys([*(known for known in self._members if known in found[1]), *found[1]])
                self._members = sorted(members, key=lambda member: member == address)
                break
        self._refreshed_at = time.monotonic()

    async def _adopt(self, slots: _Slots) -> None:
        was, self._slots = self._slots, slots
        masters = {master for master in {*slots} if master}
        for master in masters - self._nodes.keys():
            replication = Replication(self._min_replicas, partial(self._still_master, master))
            self._nodes[master] = Node(at(master, self._options, [self._seed]), self._scripts, replication)
            if was:
                self._nodes[master].failed_at = time.monotonic()
        await asyncio.gather(*(self._nodes.pop(gone).aclose() for gone in self._nodes.keys() - masters))

    async def _still_master(self, master: Address, key: str) -> bool | None:
        others = [member for member in self._members if member != master]
        views = [found[0] for found in await asyncio.gather(*map(self._ask, others)) if found]
        if others and not views:
            return None
        return all(slots[key_slot(key.encode())] == master for slots in views)

    async def _ask(self, address: Address) -> tuple[_Slots, list[Address]] | None:
        """A node's view of the slots, and of the masters and replicas that serve them."""
        connection = Connection(at(address, self._options, [self._seed]))
        try:
            (ranges,) = await connection.ask(("CLUSTER", "SLOTS"), silence=ANSWER_SECONDS)
            if isinstance(ranges, Exception):
                raise ranges
        except Exception as error:
            fault = explained(error)
            self._fault = fault if isinstance(fault, LedgerUnavailable) else self._fault
            return None
        finally:
            await connection.aclose()
        slots: _Slots = [None] * REDIS_CLUSTER_HASH_SLOTS
        members = []
        for first, last, *nodes in ranges:
            serving = [(node[0].decode() if node[0] else address[0], node[1]) for node in nodes]
            slots[first : last + 1] = [serving[0]] * (last + 1 - first)
            members += serving
        return (slots, members) if members else None
