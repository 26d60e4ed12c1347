"""Sends an outcome on its way: dead letter, response, results stream, and only then the ack."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import structlog
from pydantic_core import to_json

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream import dead_letters
from aw_bridge.jetstream.dead_letters import DeadLetters
from aw_bridge.jetstream.letter_eraser import LetterEraser
from aw_bridge.jetstream.topology import Topology, ensure_audit, ensure_results
from aw_bridge.protocol.frames import Frame, head_of
from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.requests import EVENT, REPLAYED, Request
from aw_bridge.protocol.responses import fit
from aw_bridge.worker.delivery import Delivery, Reply
from aw_bridge.worker.keeper import Keeper

log = structlog.get_logger()
_LETTER_ATTEMPTS = 5
_REPLAYED = [(REPLAYED, b"true")]


class Outbox:
    def __init__(self, link: Link, topology: Topology) -> None:
        self.results = Keeper(link, topology.results, "results", partial(ensure_results, topology=topology))
        self.audit = Keeper(link, topology.audit, "audit", partial(ensure_audit, topology=topology))
        self.on_letter: Callable[[Letter], None] = lambda _: None
        self.redact: Callable[[Letter, Delivery], Awaitable[tuple[Letter, Frame]]] | None = None
        self._link, self._topology = link, topology
        self._storing, self._eraser = asyncio.Lock(), LetterEraser()
        self._unanswered: Unavailable | None = None
        self._clock = asyncio.get_running_loop().time

    def emit(self, delivery: Delivery, event: dict[str, Any]) -> None:
        if (socket := self._link.socket) and not socket.congested:
            head = head_of([*delivery.request.echo, (EVENT, event["type"].encode())])
            socket.send(delivery.request.reply_to, to_json(event), head)

    def respond_now(self, delivery: Delivery, body: bytes) -> asyncio.Future[bool] | None:
        socket = self._link.socket
        return self._respond(socket, delivery, Reply(body)) if socket else None

    async def send(self, delivery: Delivery, reply: Reply) -> bool:
        """Return once the server has it all, sending the response again if the link breaks first.

        False if the request must stay in the queue, since its letter is all that would be left of it and has no room.
        """
        stays = (
            reply.letter and not await self.bury(delivery, reply.letter) and reply.letter.reason == "failed"
        )
        response = Reply(delivery.early.body) if delivery.early else reply
        confirmed = delivery.early and delivery.early.confirmed
        confirmed = confirmed or self._respond(await self._clear_socket(), delivery, response)
        if self._topology.results and not reply.duplicate:
            headers = [*delivery.request.echo, *reply.headers]
            refusal = await self.results.keep("results", delivery.position, headers, partial(fit, reply.body))
            if refusal and not reply.letter:
                await self.bury(
                    delivery, Letter("result_refused", f"it was answered, but {refusal}", wrote=True)
                )
        while not await confirmed:
            confirmed = self._respond(await self._clear_socket(), delivery, response)
        return not stays

    async def respond_at(
        self, routes: Iterable[tuple[bytes, Sequence[tuple[bytes, bytes]]]], body: bytes
    ) -> bool:
        """To each subject, with its headers, at once. Whether the server has them."""
        if not (socket := self._link.socket):
            return False
        for subject, headers in routes:
            head = head_of(headers)
            socket.send(subject, fit(body, socket.max_payload - len(head)), head)
        return await socket.confirm()

    async def _clear_socket(self) -> Socket:
        socket = self._link.socket or await self._link.connected()
        if socket.congested:
            await socket.drain()
        return socket

    def _respond(self, socket: Socket, delivery: Delivery, reply: Reply) -> asyncio.Future[bool]:
        request, subject = delivery.request, delivery.request.reply_to
        # The runner would take a response that it isn't waiting for as the answer to something else.
        if not subject and self._clock() < delivery.deadline:
            subject = delivery.shared_subject
        if subject and not reply.silent:
            head = head_of([*request.echo, *reply.headers, *(_REPLAYED if reply.replayed else ())])
            if not socket.send(subject, fit(reply.body, socket.max_payload - len(head)), head):
                log.error(
                    "the response's headers leave no room for it", correlation_id=request.correlation_id
                )
        return socket.confirm()

    async def bury(self, delivery: Delivery, letter: Letter) -> bool:
        frame, possible = delivery.frame, delivery.in_stream or delivery.timer
        if self.redact and not delivery.timer:  # A timer has no user's text.
            letter, frame = await self.redact(letter, delivery)
        return await self.store_letter(letter, delivery.request, frame, delivery.position, possible=possible)

    async def store_letter(
        self, letter: Letter, request: Request, frame: Frame, id_: str, *, possible: bool = True
    ) -> bool:
        """Whether the letter is stored whole."""
        fault, attempts, stored = "core mode has no dead letters", 0, ""
        self.on_letter(letter)
        while possible and self._topology.jetstream and not stored and attempts < _LETTER_ATTEMPTS:
            socket = await self._link.connected()
            try:
                async with self._turn_to_store():
                    stored = await dead_letters.store(socket, self._topology, letter, request, frame, id_)
                fault = "the stream has no more room for this tenant: see `aw-serve dead delete`"
            except Unavailable as error:
                fault = str(error)
                attempts += not socket.closed.is_set()
                await asyncio.sleep(0.1 * attempts)
        if stored != "stored":
            log.warning(
                "dead letter cut" if stored == "cut" else "dead letter not stored",
                reason=letter.reason,
                detail=letter.detail,
                run_id=letter.run_id,
                wrote=letter.wrote,
                correlation_id=request.correlation_id,
                tenant=request.tenant,
                error=fault,
            )
        return stored == "stored"

    @asynccontextmanager
    async def _turn_to_store(self) -> AsyncIterator[None]:
        """When the stream doesn't answer, the letters that are waiting fail too, and don't each wait for it."""
        earlier = self._unanswered
        async with self._storing:
            if self._unanswered is not earlier:
                raise Unavailable(str(self._unanswered))
            try:
                yield
            except Unavailable as error:
                if type(error) is Unavailable:
                    self._unanswered = error
                raise

    async def erase_letters(self, tenant: str, session: str, before: str) -> bool:
        """Whether the session had any from before that position. Raises Unavailable if some may be left."""
        if not self._topology.jetstream:
            return False
        letters = DeadLetters(await self._link.connected(), self._topology)
        return bool(await self._eraser.erase(letters, tenant, session, before))
