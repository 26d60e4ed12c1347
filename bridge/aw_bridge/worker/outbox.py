"""All that a replica publishes: live events, responses, outcomes for the results stream, and dead letters."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import structlog

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream import dead_letters
from aw_bridge.jetstream.topology import Topology, ensure_audit, ensure_results
from aw_bridge.protocol.frames import Frame, head_of
from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.outcomes import Reply
from aw_bridge.protocol.requests import EVENT, OWNER, REPLAYED, Request
from aw_bridge.protocol.responses import fit, without_summary
from aw_bridge.worker.stream_writer import StreamWriter
from aw_digits import dumps

log = structlog.get_logger()
_LETTER_ATTEMPTS = 5
_REPLAYED = [(REPLAYED, b"true")]


class Outbox:
    def __init__(self, link: Link, topology: Topology) -> None:
        self.link, self._topology = link, topology
        self.results = StreamWriter(
            link, topology.results, "results", partial(ensure_results, topology=topology)
        )
        self.audit = StreamWriter(
            link, topology.audit, "audit", partial(ensure_audit, topology=topology, extend=True)
        )
        self._storing = asyncio.Lock()
        self._unanswered: Unavailable | None = None

    def emit(self, request: Request, event: dict[str, Any]) -> None:
        """Live events are dropped while the connection is down or congested."""
        if (socket := self.link.socket) and not socket.congested:
            head = head_of([*request.echo, (EVENT, event["type"].encode())])
            if not socket.send(request.reply_to, dumps(event), head):
                socket.send(
                    request.reply_to,
                    dumps({k: v for k, v in event.items() if k not in ("args", "result")}),
                    head,
                )

    async def clear_socket(self) -> Socket:
        """Wait for a connection that has room for a large message."""
        await (socket := await self.link.connected()).drain()
        return socket

    def respond(self, socket: Socket, subject: bytes, request: Request, reply: Reply) -> None:
        head = head_of([*request.echo, *reply.headers, *(_REPLAYED if reply.replayed else ())])
        if not socket.send(subject, fit(reply.body, socket.max_payload - len(head)), head):
            log.error("the response's headers leave no room for it", correlation_id=request.correlation_id)

    async def respond_at(
        self, routes: Iterable[tuple[bytes, Sequence[tuple[bytes, bytes]]]], body: bytes
    ) -> bool:
        """Send the body to each subject, with that subject's headers. Returns whether the server has them all."""
        if not (socket := self.link.socket):
            return False
        for subject, headers in routes:
            head = head_of(headers)
            socket.send(subject, fit(body, socket.max_payload - len(head)), head)
        return await socket.confirm()

    async def store_result(self, request: Request, position: str, reply: Reply) -> str | None:
        """Returns the reason if the results stream refuses the reply for good."""
        if not (self.results.stream and reply.to_results):
            return None
        return await self.store_outcome(position, [*request.echo, *reply.headers], reply)

    async def store_outcome(
        self, id_: str, headers: Sequence[tuple[bytes, bytes]], reply: Reply
    ) -> str | None:
        """A user's outcome is stored with no summary, which another user's forget couldn't take out of it."""
        body, owner = (
            without_summary(reply.body) if reply.user else reply.body,
            f"{reply.session}/{reply.user}",
        )
        return await self.results.store(
            "results", id_, [*headers, (OWNER, owner.encode())], partial(fit, body)
        )

    async def store_letter(
        self, letter: Letter, request: Request, frame: Frame, id_: str, *, possible: bool = True
    ) -> bool:
        """Returns whether the letter is stored whole. Any other is logged."""
        fault, attempts, stored = "core mode has no dead letters", 0, ""
        while possible and self._topology.jetstream and not stored and attempts < _LETTER_ATTEMPTS:
            socket = await self.link.connected()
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
