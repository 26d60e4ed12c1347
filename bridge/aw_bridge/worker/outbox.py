"""Sends an outcome on its way: dead letter, response, results stream, and only then the ack."""

import asyncio
from collections.abc import Callable
from typing import Any

import structlog
from pydantic_core import to_json

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream import dead_letters
from aw_bridge.jetstream.dead_letters import Letter
from aw_bridge.jetstream.topology import Topology
from aw_bridge.protocol.frames import head_of
from aw_bridge.protocol.requests import EVENT, REPLAYED
from aw_bridge.protocol.responses import fit
from aw_bridge.worker.delivery import Delivery, Reply
from aw_bridge.worker.results import Results

log = structlog.get_logger()
REQUEST_SUFFIX = b".request.v1"
_LETTER_ATTEMPTS = 5


class Outbox:
    def __init__(self, link: Link, topology: Topology) -> None:
        self.results = Results(link, topology)
        self.on_letter: Callable[[Letter], None] = lambda _: None
        self._link, self._topology = link, topology
        self._clock = asyncio.get_running_loop().time

    def emit(self, delivery: Delivery, event: dict[str, Any]) -> None:
        if (socket := self._link.socket) and not socket.congested:
            head = head_of([*delivery.request.echo, (EVENT, event["type"].encode())])
            socket.send(delivery.request.reply_to, to_json(event), head)

    def respond_now(self, delivery: Delivery, body: bytes) -> asyncio.Future[bool] | None:
        socket = self._link.socket
        return self._respond(socket, delivery, Reply(body)) if socket else None

    async def send(self, delivery: Delivery, reply: Reply) -> None:
        """Return once the server has it all, sending the response again if the link breaks first."""
        if reply.letter:
            await self._bury(delivery, reply.letter)
        response = Reply(delivery.early.body) if delivery.early else reply
        confirmed = delivery.early and delivery.early.confirmed
        confirmed = confirmed or self._respond(await self._clear_socket(), delivery, response)
        if self._topology.results and not reply.duplicate:
            refusal = await self.results.keep(delivery, reply.body)
            if refusal and not reply.letter:
                await self._bury(
                    delivery, Letter("result_refused", f"it was answered, but {refusal}", wrote=True)
                )
        while not await confirmed:
            confirmed = self._respond(await self._clear_socket(), delivery, response)

    async def _clear_socket(self) -> Socket:
        socket = self._link.socket or await self._link.connected()
        await socket.drain()
        return socket

    def _respond(self, socket: Socket, delivery: Delivery, reply: Reply) -> asyncio.Future[bool]:
        request, subject = delivery.request, delivery.request.reply_to
        # The runner would take a response that it isn't waiting for as the answer to something else.
        waited_for = request.awaited and self._clock() < delivery.deadline
        if not subject and waited_for and delivery.frame.subject.endswith(REQUEST_SUFFIX):
            subject = delivery.frame.subject.removesuffix(REQUEST_SUFFIX) + b".response.v1"
        if subject:
            head = head_of([*request.echo, (REPLAYED, b"true")] if reply.replayed else request.echo)
            if not socket.send(subject, fit(reply.body, socket.max_payload - len(head)), head):
                log.error(
                    "the response's headers leave no room for it", correlation_id=request.correlation_id
                )
        return socket.confirm()

    async def _bury(self, delivery: Delivery, letter: Letter) -> None:
        request, fault, attempts = delivery.request, "core mode has no dead letters", 0
        self.on_letter(letter)
        while delivery.in_stream and attempts < _LETTER_ATTEMPTS:
            socket = await self._link.connected()
            try:
                return await dead_letters.store(
                    socket, self._topology, letter, request, delivery.frame, delivery.position
                )
            except Unavailable as error:
                fault = str(error)
                attempts += not socket.closed.is_set()
                await asyncio.sleep(0.1 * attempts)
        log.warning(
            "dead letter not stored",
            reason=letter.reason,
            detail=letter.detail,
            correlation_id=request.correlation_id,
            tenant=request.tenant,
            error=fault,
        )
        return None
