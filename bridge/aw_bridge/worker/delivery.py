"""A delivery of a request, from JetStream or core NATS, and the ways to end it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from aw_bridge.connection.socket import Socket
from aw_bridge.protocol.frames import Frame
from aw_bridge.protocol.outcomes import Reply
from aw_bridge.protocol.requests import REQUEST_SUFFIX, Request
from aw_bridge.worker.acks import ACK, Acks, HeldMessage, nak
from aw_bridge.worker.outbox import Outbox
from aw_bridge.worker.slots import Slot


@dataclass(slots=True, kw_only=True)
class Delivery:
    request: Request
    frame: Frame
    message: HeldMessage
    slot: Slot
    in_stream: bool
    fence: int
    """Higher for a later delivery of the message, even under a new consumer, which counts from 1 again."""
    recalled: bool
    """The message was set aside, and has been taken back before it was due."""
    stored_at: float
    deadline: float
    """Both times are in loop time. With no deadline, that is infinite."""
    acks: Acks
    outbox: Outbox
    on_stale: Callable[[], None]
    early_answer: bytes | None = field(default=None, init=False)
    _early_confirmed: Awaitable[bool] | None = field(default=None, init=False)

    @property
    def deliveries(self) -> int:
        return self.message.deliveries

    @property
    def may_be_elsewhere(self) -> bool:
        """Whether another replica may have had this very message, before or meanwhile."""
        repeated = self.fence > 1 or self.recalled
        return self.in_stream and (repeated or self.message.exposed or self.acks.unheard)

    @property
    def shared_subject(self) -> bytes:
        """Where the request is answered if it is awaited and names no subject of its own. Otherwise empty."""
        request, subject = self.request, self.frame.subject
        if request.reply_to or not request.awaited or not subject.endswith(REQUEST_SUFFIX):
            return b""
        return subject.removesuffix(REQUEST_SUFFIX) + b".response.v1"

    def emit(self, event: dict[str, Any]) -> None:
        if not self.early_answer:
            self.outbox.emit(self.request, event)

    def answer_early(self, body: bytes) -> None:
        if not self.early_answer:
            self.early_answer = body
            if socket := self.outbox.link.socket:
                self._early_confirmed = self._respond(socket, Reply(body))

    async def answer(self, reply: Reply) -> str | None:
        """The response is sent again if the link breaks before the server has it."""
        response = Reply(self.early_answer) if self.early_answer else reply
        confirmed = self._early_confirmed or self._respond(await self.outbox.clear_socket(), response)
        refusal = await self.outbox.store_result(self.request, self.message.position, reply)
        while not await confirmed:
            confirmed = self._respond(await self.outbox.clear_socket(), response)
        return refusal

    async def finish(self) -> None:
        await self.acks.send(self.message, ACK)

    async def put_back(self, delay: float) -> None:
        with suppress(TimeoutError):  # By then the message has been redelivered anyway.
            async with asyncio.timeout(self.acks.ack_wait):
                await self.acks.send(self.message, nak(delay))

    def abandon(self) -> None:
        if self.message.ack_subject and not self.recalled:
            self.on_stale()  # Its fence may be too low, if there is a new consumer that we have yet to learn of.

    def _respond(self, socket: Socket, reply: Reply) -> Awaitable[bool]:
        # Greentic's runner would take a response that it no longer waits for as the answer to something else.
        in_time = asyncio.get_running_loop().time() < self.deadline
        subject = self.request.reply_to or (self.shared_subject if in_time else b"")
        if subject and not reply.silent:
            self.outbox.respond(socket, subject, self.request, reply)
        return socket.confirm()
