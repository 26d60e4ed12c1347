"""A connection to one Redis server, opened when it is needed."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection

from aw_ledger.transport.access import Options
from aw_ledger.transport.errors import is_read_only

SILENCE_SECONDS = 3
_STEPS = 10

Command = tuple[str | bytes | int | float, ...]
pack: Any = hiredis.pack_command
_ASK_ROLE = pack(("HELLO", 2))  # An ACL may deny ROLE and INFO, but not this.


@asynccontextmanager
async def _unless_silent(replies: list[Any], seconds: float) -> AsyncIterator[None]:
    """Raise TimeoutError once `replies` hasn't grown for that long.

    The time is counted in steps, so that code which blocks the event loop costs one step, however long it takes.
    """
    loop, step = asyncio.get_running_loop(), seconds / _STEPS
    timer: asyncio.TimerHandle

    def look(heard: int, steps_left: int) -> None:
        nonlocal timer
        steps_left = _STEPS if len(replies) > heard else steps_left - 1
        if steps_left:
            timer = loop.call_later(step, look, len(replies), steps_left)
        else:
            timeout.reschedule(0)

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(step, look, len(replies), _STEPS)
        try:
            yield
        finally:
            timer.cancel()


class Connection:
    """Serves one caller at a time."""

    def __init__(self, options: Options) -> None:
        self._pool = ConnectionPool(**options)
        self._open: AbstractConnection | None = None
        self.times_opened = 0

    async def ask(self, *commands: Command, silence: float = SILENCE_SECONDS) -> list[Any]:
        """Returns a reply or a ResponseError for each command."""
        replies: list[Any] = []
        await self.send([*map(pack, commands)], replies, silence)
        return replies

    async def send(self, packed: Sequence[bytes], replies: list[Any], silence: float) -> None:
        """Add each reply to `replies` as it comes, and raise if none comes for `silence` seconds."""
        was_open = self._open is not None
        try:
            await self._exchange(packed, replies, silence)
        except exceptions.ConnectionError:
            if replies or not was_open:
                raise
            await self._exchange(packed, replies, silence)  # Servers and proxies close idle connections.

    async def aclose(self) -> None:
        connection, self._open = self._open, None
        if connection:
            await connection.disconnect(nowait=True)

    async def _exchange(self, packed: Sequence[bytes], replies: list[Any], silence: float) -> None:
        try:
            async with _unless_silent(replies, silence):
                connection = self._open or await self._connect()
                await connection.send_packed_command(b"".join(packed), check_health=False)
                for _ in packed:
                    try:
                        replies.append(await connection.read_response())
                    except exceptions.ResponseError as error:
                        replies.append(error)
        except BaseException:
            await self.aclose()
            raise

    async def _connect(self) -> AbstractConnection:
        connection: AbstractConnection = self._pool.make_connection()  # type: ignore[no-untyped-call]
        self._open = connection
        await connection.connect()  # type: ignore[no-untyped-call]
        self.times_opened += 1
        return connection


class MasterConnection(Connection):
    """A connection to an address that a failover may move.

    The old master may stay up as a replica and keep its connections. A replica answers reads without complaint,
    so each batch begins by asking the server for its role.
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
