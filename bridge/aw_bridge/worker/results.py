"""Stores outcomes in the results stream."""

import asyncio
import math

import structlog

from aw_bridge.connection.errors import Denied, NoResponders, TooLarge, Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.api import ApiError, api, checked
from aw_bridge.jetstream.topology import Topology, ensure_results
from aw_bridge.protocol.frames import head_of
from aw_bridge.protocol.responses import fit
from aw_bridge.worker.delivery import Delivery

log = structlog.get_logger()
REFUSED_SECONDS = 5
"""A refusal that has lasted this long is taken to be for good."""
FAULT_SECONDS = 30


class Results:
    def __init__(self, link: Link, topology: Topology) -> None:
        self._link, self._topology = link, topology
        self._subject = f"{topology.results}.results".encode()
        self._clock = asyncio.get_running_loop().time
        self._fault, self._fault_until = "", 0.0
        self._refused_since = math.inf

    @property
    def fault(self) -> str | None:
        return self._fault if self._clock() < self._fault_until else None

    async def keep(self, delivery: Delivery, body: bytes) -> str | None:
        """It outwaits an outage. Returns the reason if the stream refuses the outcome for good."""
        head = head_of([*delivery.request.echo, (b"Nats-Msg-Id", delivery.position.encode())])
        while True:
            try:
                await self._store(await self._link.connected(), head, body)
            except Unavailable as error:
                fault = f"the results stream can't store it: {error}"
                too_large = isinstance(error, TooLarge) or (isinstance(error, ApiError) and error.too_large)
                if too_large or self._is_for_good(error):
                    return fault
                await asyncio.sleep(0.25)
            else:
                self._fault_until, self._refused_since = 0, math.inf
                return None

    async def _store(self, socket: Socket, head: bytes, body: bytes) -> None:
        room = socket.max_payload
        try:
            await checked(socket, self._subject, fit(body, room - len(head)), head)
            return
        except NoResponders:
            await ensure_results(socket, self._topology)
        except ApiError as error:
            if not error.too_large:
                raise
            room = (await api(socket, f"STREAM.INFO.{self._topology.results}"))["config"]["max_msg_size"]
        await checked(socket, self._subject, fit(body, room - len(head)), head)

    def _is_for_good(self, error: Unavailable) -> bool:
        if not self.fault:
            log.warning("can't store in the results stream", error=str(error))
            self._refused_since = math.inf
        self._fault, self._fault_until = (
            f"can't store in the results stream: {error}",
            self._clock() + FAULT_SECONDS,
        )
        refused = isinstance(error, Denied) or (isinstance(error, ApiError) and not error.passing)
        self._refused_since = min(self._refused_since, self._clock()) if refused else math.inf
        return self._clock() > self._refused_since + REFUSED_SECONDS
