"""One connection to one server, opened when it is needed."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection

from aw_ledger.transport.access import Options
from aw_ledger.transport.errors import is_read_only
from aw_ledger.transport.wire import Wire

SILENCE_SECONDS = 3

Command = tuple[str | bytes | int | float, ...]
pack: Any = hiredis.pack_command
_ASK_ROLE = pack(("HELLO", 2))  # An ACL may deny ROLE and INFO, but not this.


class Connection:
    """For one caller at a time."""

    def __init__(self, options: Options) -> None:
        self._pool = ConnectionPool(**options)
        self._open: AbstractConnection | None = None
        self._wire: Wire | None = None
        self.times_opened = 0

    async def ask(self, *commands: Command, silence: float = SILENCE_SECONDS) -> list[Any]:
        """One reply or ResponseError for each command."""
        replies: list[Any] = []
        await self.send([*map(pack, commands)], replies, silence)
        return replies

    async def send(self, packed: Sequence[bytes], replies: list[Any], silence: float) -> None:
        """Add each reply to `replies` as it comes, and raise if none comes for `silence` seconds."""
        was_open, began = self._wire is not None, time.monotonic()
        try:
            await self._exchange(packed, replies, silence)
        except exceptions.ConnectionError:
            if replies or not was_open:
                raise
            await self._exchange(packed, replies, silence)  # Servers and proxies close idle connections.
        except TimeoutError:
            if was_open or replies or time.monotonic() < began + silence + 0.2:
                raise
            await self._exchange(packed, replies, silence)  # The event loop was blocked while it connected.

    async def aclose(self) -> None:
        connection, self._open, self._wire = self._open, None, None
        if connection:
            await connection.disconnect(nowait=True)

    async def _exchange(self, packed: Sequence[bytes], replies: list[Any], silence: float) -> None:
        began = time.monotonic()
        try:
            wire = self._wire or await self._connect(silence)
            await wire.send(b"".join(packed), len(packed), replies, silence, since=began)
        except BaseException:
            await self.aclose()
            raise

    async def _connect(self, silence: float) -> Wire:
        connection = self._open = self._pool.make_connection()  # type: ignore[no-untyped-call]
        async with asyncio.timeout(silence):
            await connection.connect()
        self.times_opened += 1
        wire = self._wire = Wire.take_over(connection)
        return wire


class MasterConnection(Connection):
    """To an address that a failover may move. The old master may stay up as a replica, and keep its connections.

    A replica answers reads without complaint, so each batch begins by asking the server for its role.
    """

    def __init__(self, options: Options, on_demotion: Callable[[], None]) -> None:
        super().__init__(options)
        self._on_demotion = on_demotion

    async def _exchange(self, packed: Sequence[bytes], replies: list[Any], silence: float) -> None:
        heard: list[Any] = []
        try:
            await super()._exchange([_ASK_ROLE, *packed], heard, silence)
        finally:
            demoted = bool(heard) and isinstance(heard[0], list) and b"replica" in heard[0]
            replies += [] if demoted else heard[1:]
        if demoted or any(map(is_read_only, heard)):
            self._on_demotion()
            await self.aclose()
        if demoted:  # Nothing was written, so `send` may try a new connection.
            raise exceptions.ConnectionError("it is a read-only replica")
