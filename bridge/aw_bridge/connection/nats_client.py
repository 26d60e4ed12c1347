"""A subclass of nats-py's client, which holds all our use of its private parts.

nats-py does the handshake, TLS and pings. Messages bypass it in both directions, because its reader dies on odd
headers and subjects, drops messages under load, and can't echo a header byte for byte.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from nats.aio.client import Client
from nats.aio.transport import TcpTransport

from aw_bridge.connection.access import Server
from aw_bridge.protocol.frames import Frame, FrameParser


class NatsClient(Client):
    def __init__(self, on_frame: Callable[[int, Frame], None]) -> None:
        super().__init__()
        self._ps = FrameParser(on_frame, self._ps.parse)  # type: ignore[assignment]
        self._greeting: bytes | None = None

    @property
    def ungreeted(self) -> bool:
        """Whether the server accepted the connection and then sent nothing."""
        return self._greeting == b""

    def when_lost(self, callback: Callable[[], None]) -> None:
        assert self._reading_task
        self._reading_task.add_done_callback(lambda _: callback())

    def write(self, command: bytes) -> None:
        """Queue a command, in order with nats-py's own. The commands of one event-loop tick are written together."""
        if not self._pending:
            asyncio.get_running_loop().call_soon(self._write_pending)
        self._pending.append(command)
        self._pending_data_size += len(command)

    def _write_pending(self) -> None:
        if self._pending and isinstance(self._transport, TcpTransport):
            pending, self._pending, self._pending_data_size = self._pending, [], 0
            with suppress(RuntimeError):  # The transport has closed, which the reader reports.
                self._transport.writelines(pending)  # type: ignore[no-untyped-call]
        elif self._pending and self._flush_queue:  # A WebSocket is written to only by nats-py's own task.
            self._flush_queue.put_nowait(asyncio.get_running_loop().create_future())

    async def add_subscription(self, subject: str, queue: str) -> int:
        return (await self.subscribe(subject, queue))._id

    def remove_subscription(self, sid: int) -> None:
        self._subs.pop(sid, None)
        self.write(b"UNSUB %d\r\n" % sid)

    def peers(self, server: Server) -> list[Server]:
        """Return the cluster's other servers, each with the name that its certificate must have.

        A peer that is known only by its IP address must have the name of `server`. So must a peer from a greeting
        that came before TLS, which anyone on the path could have written. nats-py drops such peers, but before
        version 2.11 a server names them nowhere else.
        """
        name = server.tls_name or urlsplit(server.url).hostname
        by_address = None if self._host_is_ip(name) else name
        found = {
            uri.netloc: Server(uri.geturl(), by_address if self._host_is_ip(uri.hostname) else None)
            for uri in self.discovered_servers
        }
        if self._transport_encrypted and self._greeting:
            with suppress(ValueError, TypeError, AttributeError):
                for address in json.loads(self._greeting.partition(b" ")[2]).get("connect_urls", ()):
                    found.setdefault(address, Server("tls://" + address, name))
        return [*found.values()]

    async def _process_connect_init(self) -> None:
        transport: Any = self._transport
        readline: Callable[[], Awaitable[bytes]] = transport.readline

        async def read_greeting() -> bytes:
            del transport.readline
            self._greeting = b""
            self._greeting = await readline()
            return self._greeting

        transport.readline = read_greeting
        await super()._process_connect_init()

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        """Also update `max_payload`, since an account's own limit comes in a later INFO."""
        self._max_payload = info.get("max_payload", self._max_payload)
        await super()._process_info(info, initial_connection)
