"""One connection to one server, opened when it is needed."""

import asyncio
from collections.abc import Sequence
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection

from aw_ledger.transport.access import Options

SILENCE_SECONDS = 3

Command = tuple[str | bytes | int | float, ...]
pack: Any = hiredis.pack_command


class Connection:
    """For one caller at a time."""

    def __init__(self, options: Options) -> None:
        self._pool = ConnectionPool(**options)
        self._open: AbstractConnection | None = None

    async def ask(self, *commands: Command, silence: float = SILENCE_SECONDS) -> list[Any]:
        """One reply or ResponseError for each command."""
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
        clock = asyncio.get_running_loop().time
        heard = clock()
        try:
            async with asyncio.timeout(silence) as timer:
                if (connection := self._open) is None:
                    connection = self._open = self._pool.make_connection()  # type: ignore[no-untyped-call]
                await connection.send_packed_command(b"".join(packed), check_health=False)
                for _ in packed:
                    try:
                        replies.append(await connection.read_response())
                    except exceptions.ResponseError as error:
                        replies.append(error)
                    if clock() > heard + 0.5 and not timer.expired():
                        timer.reschedule((heard := clock()) + silence)
        except BaseException:
            await self.aclose()
            raise
