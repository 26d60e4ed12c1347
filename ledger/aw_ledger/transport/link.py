"""What the ledger asks of a route to Redis, and the route to a single server."""

import time
from collections.abc import Awaitable, Mapping
from typing import Any, Protocol

from aw_ledger.transport.access import RedisAccess, server_options
from aw_ledger.transport.connection import Command
from aw_ledger.transport.node import Node, Traffic
from aw_ledger.transport.replication import Replication


class Link(Protocol):
    def call(self, key: str, command: Command, traffic: Traffic, reply_bytes: int) -> Awaitable[Any]:
        """Send the command to the key's master. `reply_bytes` is a guess, which sizes batches and timeouts."""

    def healthy_for(self, key: str) -> float:
        """Seconds since the key's master last failed us, or changed."""

    def stale_seconds(self) -> float:
        """How much longer others may read from a master that has been replaced, as far as that is known."""

    async def hash_tags(self) -> list[str]:
        """For each master, a hash tag that leads to it."""

    async def aclose(self) -> None: ...


class ServerLink:
    """`scripts` has each script's source under its digest."""

    def __init__(self, access: RedisAccess, scripts: Mapping[str, str]) -> None:
        self._node = Node(
            server_options(access), scripts, Replication(access.min_replicas, None), movable=True
        )

    def call(self, key: str, command: Command, traffic: Traffic, reply_bytes: int) -> Awaitable[Any]:
        return self._node.call(command, traffic, reply_bytes)

    def healthy_for(self, key: str) -> float:
        return time.monotonic() - self._node.failed_at

    def stale_seconds(self) -> float:
        return 0

    async def hash_tags(self) -> list[str]:
        return ["ping"]

    async def aclose(self) -> None:
        await self._node.aclose()
