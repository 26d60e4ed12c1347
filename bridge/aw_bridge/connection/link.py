"""Keeps a connection to NATS open, reconnecting for as long as it takes."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import anyio
import structlog

from aw_bridge.connection.access import NatsAccess, Server
from aw_bridge.connection.errors import Refused, Unavailable
from aw_bridge.connection.socket import Socket

log = structlog.get_logger()


async def connect(access: NatsAccess, discovered: Sequence[Server] = ()) -> Socket:
    """Try each server once, and return the first connection that opens."""
    faults: list[Unavailable] = []
    for server in [*map(Server, random.sample(access.urls, len(access.urls))), *discovered]:
        try:
            return await Socket.open(access, server)
        except Unavailable as fault:
            faults.append(fault)
    raise next((fault for fault in faults if isinstance(fault, Refused)), faults[0])


class Link:
    def __init__(self, access: NatsAccess) -> None:
        self._access = access
        self.fault = "not yet connected to NATS"
        self._socket: Socket | None = None
        self._changed = asyncio.Event()

    @property
    def socket(self) -> Socket | None:
        return self._socket if self._socket and not self._socket.closed.is_set() else None

    async def connected(self) -> Socket:
        while not (socket := self.socket):
            await self._changed.wait()
        return socket

    async def run(
        self, serve: Callable[[Socket], Awaitable[None]] | None = None, first: Socket | None = None
    ) -> None:
        """Keep connecting, and run `serve` on each connection. Refused is raised only before the first connection."""
        socket = first or await self._connect([])
        while True:
            self._socket = socket
            self._changed.set()
            self._changed = asyncio.Event()
            try:
                async with anyio.create_task_group() as group:
                    if serve:
                        group.start_soon(_serve, serve, socket)
                    await socket.closed.wait()
                    group.cancel_scope.cancel()
            finally:
                discovered = socket.discovered
                with anyio.CancelScope(shield=True):
                    await socket.aclose()
            self.fault = "the connection to NATS was lost"
            if serve:
                log.warning(self.fault)
            socket = await self._connect(discovered)

    async def _connect(self, discovered: list[Server]) -> Socket:
        delay = 0.05
        while True:
            await asyncio.sleep(delay * random.random() if self._socket or delay > 0.05 else 0)
            try:
                return await connect(self._access, discovered)
            except Unavailable as fault:
                if isinstance(fault, Refused) and self._socket is None:
                    raise
                if str(fault) != self.fault and not self._socket:
                    log.warning("waiting for NATS", error=str(fault))
                self.fault = str(fault)
            delay = min(delay * 2, 1)


async def _serve(serve: Callable[[Socket], Awaitable[None]], socket: Socket) -> None:
    with suppress(Unavailable):
        return await serve(socket)
    socket.drop()
    return None
