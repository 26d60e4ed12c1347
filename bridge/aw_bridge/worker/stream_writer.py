"""Stores messages in the results stream, or in the audit stream."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence

import structlog

from aw_bridge.connection.errors import Denied, NoResponders, TooLarge, Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.api import ApiError, api, checked
from aw_bridge.protocol.frames import head_of

log = structlog.get_logger()
REFUSED_SECONDS = 5
"""A refusal that has lasted this long is taken to be for good."""
FAULT_SECONDS = 30


class StreamWriter:
    """`what` names the stream in faults, and `ensure` makes it if it has gone."""

    def __init__(
        self, link: Link, stream: str | None, what: str, ensure: Callable[[Socket], Awaitable[None]]
    ) -> None:
        self.stream = stream
        self._link, self._what, self._ensure = link, what, ensure
        self._clock = asyncio.get_running_loop().time
        self._fault, self._fault_until = "", 0.0
        self._refused_since = math.inf

    @property
    def fault(self) -> str | None:
        return self._fault if self._clock() < self._fault_until else None

    async def store(
        self, kind: str, id_: str, headers: Sequence[tuple[bytes, bytes]], body: Callable[[int], bytes]
    ) -> str | None:
        """Store a message, waiting out any outage. Returns the reason if the stream refuses it for good.

        `body` makes the message from the room that there is for it. A repeated id adds nothing.
        """
        subject, head = f"{self.stream}.{kind}".encode(), head_of([*headers, (b"Nats-Msg-Id", id_.encode())])
        while True:
            try:
                await self._publish(await self._link.connected(), subject, head, body)
            except Unavailable as error:
                fault = f"the {self._what} stream can't store it: {error}"
                too_large = isinstance(error, TooLarge) or (isinstance(error, ApiError) and error.too_large)
                if too_large or self._is_for_good(error):
                    return fault
                await asyncio.sleep(0.25)
            else:
                self._fault_until, self._refused_since = 0, math.inf
                return None

    async def _publish(
        self, socket: Socket, subject: bytes, head: bytes, body: Callable[[int], bytes]
    ) -> None:
        room = socket.max_payload
        try:
            await checked(socket, subject, body(room - len(head)), head)
            return
        except NoResponders:
            await self._ensure(socket)
        except ApiError as error:
            if not error.too_large:
                raise
            room = (await api(socket, f"STREAM.INFO.{self.stream}"))["config"]["max_msg_size"]
        await checked(socket, subject, body(room - len(head)), head)

    def _is_for_good(self, error: Unavailable) -> bool:
        if not self.fault:
            log.warning(f"can't store in the {self._what} stream", error=str(error))
            self._refused_since = math.inf
        self._fault = f"can't store in the {self._what} stream: {error}"
        self._fault_until = self._clock() + FAULT_SECONDS
        refused = isinstance(error, Denied) or (isinstance(error, ApiError) and not error.passing)
        self._refused_since = min(self._refused_since, self._clock()) if refused else math.inf
        return self._clock() > self._refused_since + REFUSED_SECONDS
