"""A Redis master, with a lane for each kind of traffic so that none holds up another."""

import asyncio
import math
import time
from collections.abc import Mapping
from typing import Any, Literal, get_args

from aw_ledger.errors import LedgerUnavailable
from aw_ledger.transport.access import Options
from aw_ledger.transport.connection import Command, Connection, MasterConnection
from aw_ledger.transport.errors import CommandRefused
from aw_ledger.transport.lane import Lane
from aw_ledger.transport.replication import Replication

Traffic = Literal["small", "large", "leases", "replicated"]
"""A `replicated` call must name a key, and returns once the master's replicas have what it wrote."""


class Node:
    """`movable` says that a failover may move the address to another server, with nobody to announce it."""

    def __init__(
        self, options: Options, scripts: Mapping[str, str], replication: Replication, *, movable: bool = False
    ) -> None:
        self.failed_at = -math.inf
        self._lanes = {
            traffic: Lane(
                MasterConnection(options, self._mark_failed) if movable else Connection(options),
                scripts,
                self._note,
                replication.confirm if traffic == "replicated" else None,
            )
            for traffic in get_args(Traffic)
        }

    def call(self, command: Command, traffic: Traffic, reply_bytes: int) -> asyncio.Future[Any]:
        return self._lanes[traffic].call(command, reply_bytes)

    async def aclose(self) -> None:
        await asyncio.gather(*(lane.aclose() for lane in self._lanes.values()))

    def _note(self, failure: LedgerUnavailable) -> None:
        if not (failure.partial or isinstance(failure, CommandRefused)):
            self._mark_failed()

    def _mark_failed(self) -> None:
        self.failed_at = time.monotonic()
