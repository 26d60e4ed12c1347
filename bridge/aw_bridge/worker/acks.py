"""The messages that a replica holds, and what it tells the stream about them."""

import asyncio
from datetime import datetime

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.api import find
from aw_bridge.jetstream.topology import Topology
from aw_bridge.worker.delivery import Delivery

_TRUST_SECONDS = 0.5


class Acks:
    """A stream that is made again numbers its messages from 1, so an old ack would delete a stranger.

    Acks are therefore sent only just after the stream has been seen to be the same one.
    """

    def __init__(self, link: Link, topology: Topology) -> None:
        self.held: dict[str, Delivery] = {}
        self.ack_wait = topology.ack_wait
        self._link, self._stream = link, topology.stream
        self._clock = asyncio.get_running_loop().time
        self._created: str | None = None
        self._seen_on: Socket | None = None
        self._seen_at = 0.0
        self._looking = asyncio.Lock()

    def saw_stream(self, socket: Socket, created: str | None) -> None:
        if created != self._created:
            born = f"{int(datetime.fromisoformat(created).timestamp() * 1e9):019}" if created else "never"
            for delivery in self.held.values():
                if delivery.position < born:
                    delivery.ack_subject = b""
        self._created, self._seen_on, self._seen_at = created, socket, self._clock()

    async def heartbeat(self, socket: Socket) -> None:
        while True:
            for delivery in self.held.values():
                if delivery.ack_subject:
                    socket.send(delivery.ack_subject, b"+WPI")
            await asyncio.sleep(min(self.ack_wait / 4, 1 + len(self.held) / 1000))

    async def send(self, delivery: Delivery, word: bytes) -> None:
        while delivery.ack_subject:
            if socket := self._trusted():
                socket.send(delivery.ack_subject, word)
                delivery.ack_subject = b""  # A heartbeat after a nak would undo its delay.
            else:
                await self._look()

    def _trusted(self) -> Socket | None:
        socket = self._link.socket
        return socket if socket is self._seen_on and self._clock() < self._seen_at + _TRUST_SECONDS else None

    async def _look(self) -> None:
        async with self._looking:
            while not self._trusted():
                socket = await self._link.connected()
                try:
                    stream = await find(socket, f"STREAM.INFO.{self._stream}")
                    self.saw_stream(socket, stream["created"] if stream else None)
                except Unavailable:
                    await asyncio.sleep(0.1)
