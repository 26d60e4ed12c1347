"""Sends an outcome on its way: dead letter, response, results stream, and only then the ack."""

import asyncio
from typing import Any

import structlog
from pydantic_core import to_json

from aw_bridge.connection.errors import NoResponders, Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream import dead_letters
from aw_bridge.jetstream.api import checked
from aw_bridge.jetstream.dead_letters import Letter
from aw_bridge.jetstream.topology import Topology, ensure_results
from aw_bridge.protocol.frames import head_of
from aw_bridge.protocol.requests import EVENT, REPLAYED
from aw_bridge.protocol.responses import fit
from aw_bridge.worker.delivery import Delivery, Reply

log = structlog.get_logger()
REQUEST_SUFFIX = b".request.v1"
_LETTER_ATTEMPTS = 5


class Outbox:
    def __init__(self, link: Link, topology: Topology) -> None:
        self._link, self._topology = link, topology
        self.results_fault: str | None = None

    def emit(self, delivery: Delivery, event: dict[str, Any]) -> None:
        if socket := self._link.socket:
            head = head_of([*delivery.request.echo, (EVENT, event["type"].encode())])
            socket.send(delivery.request.reply_to, to_json(event), head)

    async def send(self, delivery: Delivery, reply: Reply) -> None:
        """Return once the server has it all, sending the response again if the link breaks first."""
        if reply.letter:
            await self._bury(delivery, reply.letter)
        confirmed = self._respond(self._link.socket or await self._link.connected(), delivery, reply)
        if self._topology.results and not reply.duplicate:
            await self._keep(delivery, reply)
        while not await confirmed:
            confirmed = self._respond(await self._link.connected(), delivery, reply)

    def _respond(self, socket: Socket, delivery: Delivery, reply: Reply) -> asyncio.Future[bool]:
        request, subject = delivery.request, delivery.request.reply_to
        # The runner would take a response that it isn't waiting for as the answer to something else.
        waited_for = request.awaited and asyncio.get_running_loop().time() < delivery.deadline
        if not subject and waited_for and delivery.frame.subject.endswith(REQUEST_SUFFIX):
            subject = delivery.frame.subject.removesuffix(REQUEST_SUFFIX) + b".response.v1"
        if subject:
            head = head_of([*request.echo, (REPLAYED, b"true")] if reply.replayed else request.echo)
            if not socket.send(subject, fit(reply.body, socket.max_payload - len(head)), head):
                log.error(
                    "the response's headers leave no room for it", correlation_id=request.correlation_id
                )
        return socket.confirm()

    async def _keep(self, delivery: Delivery, reply: Reply) -> None:
        head = head_of([*delivery.request.echo, (b"Nats-Msg-Id", delivery.position.encode())])
        subject, missing = f"{self._topology.results}.results".encode(), False
        while True:
            socket = await self._link.connected()
            try:
                if missing:
                    await ensure_results(socket, self._topology)
                await checked(socket, subject, fit(reply.body, socket.max_payload - len(head)), head)
            except Unavailable as error:
                missing, fault = (
                    isinstance(error, NoResponders),
                    f"can't store in the results stream: {error}",
                )
                if self.results_fault is None:
                    log.warning(fault)
                self.results_fault = fault
                await asyncio.sleep(0.25)
            else:
                self.results_fault = None
                return

    async def _bury(self, delivery: Delivery, letter: Letter) -> None:
        request, fault, attempts = delivery.request, "core mode has no dead letters", 0
        while delivery.redeliverable and attempts < _LETTER_ATTEMPTS:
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
