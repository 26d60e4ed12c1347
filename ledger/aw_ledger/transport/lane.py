"""Sends commands in order on one connection. The commands of one event-loop tick share a round trip."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from redis import exceptions

from aw_ledger.errors import LedgerUnavailable
from aw_ledger.transport.connection import SILENCE_SECONDS, Command, Connection, pack
from aw_ledger.transport.errors import explained

MAX_BATCH = 512
MAX_BATCH_BYTES = 2**20
SLOWEST_BYTES_PER_SECOND = 2**20


@dataclass(slots=True)
class _Call:
    command: Command
    reply_bytes: int
    """The expected size of the reply."""
    reply: asyncio.Future[Any]


class Lane:
    """`confirm` runs after each batch, on its connection. If that raises, so does each call of the batch."""

    def __init__(
        self,
        connection: Connection,
        scripts: Mapping[str, str],
        on_failure: Callable[[LedgerUnavailable], None],
        confirm: Callable[[Connection, Command], Awaitable[None]] | None = None,
    ) -> None:
        self._connection, self._scripts = connection, scripts
        self._on_failure, self._confirm = on_failure, confirm
        self._queued: deque[_Call] = deque()
        self._batch: list[_Call] = []
        self._sender: asyncio.Task[None] | None = None
        self._silent = False

    def call(self, command: Command, reply_bytes: int) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        if self._silent:
            self._refuse(future, TimeoutError())
            return future
        self._queued.append(_Call(command, reply_bytes, future))
        if self._sender is None:
            self._sender = loop.create_task(self._send_queued())
        return future

    async def aclose(self) -> None:
        """Fail all that is waiting for an answer."""
        self._fail(LedgerUnavailable("the master has changed"))
        if sender := self._sender:
            sender.cancel()
            await asyncio.wait([sender])
        await self._connection.aclose()

    async def _send_queued(self) -> None:
        try:
            while self._queued:
                replies: list[Any] = []
                try:
                    await self._send(replies)
                    if self._confirm and self._batch:
                        times_opened = self._connection.times_opened
                        await self._confirm(self._connection, self._batch[-1].command)
                        if self._connection.times_opened != times_opened:  # Another server may have answered.
                            raise LedgerUnavailable(
                                "the connection was lost before its writes were confirmed"
                            )
                except Exception as error:
                    self._answer([] if self._confirm else replies)
                    self._fail(error)
                    if isinstance(error, TimeoutError):
                        await self._outwait_silence()
                else:
                    self._answer(replies)
                self._batch = []
        finally:
            self._sender = None

    async def _outwait_silence(self) -> None:
        """Calls fail at once meanwhile, so that none holds a slot while it waits for nothing."""
        self._silent = True
        while self._silent:
            try:
                await self._connection.ask(("PING",))
                self._silent = False
            except Exception as error:
                self._silent = isinstance(error, TimeoutError)

    async def _send(self, replies: list[Any]) -> None:
        packed: list[bytes] = []
        size = 0
        while self._queued and len(packed) < MAX_BATCH and size < MAX_BATCH_BYTES:
            call = self._queued.popleft()
            if not call.reply.done():
                self._batch.append(call)
                packed.append(data := pack(call.command))
                size += len(data) + call.reply_bytes
        if not packed:
            return
        silence = SILENCE_SECONDS + size / SLOWEST_BYTES_PER_SECOND
        await self._connection.send(packed, replies, silence)
        if unknown := [i for i, reply in enumerate(replies) if isinstance(reply, exceptions.NoScriptError)]:
            commands = (self._batch[i].command for i in unknown)
            again = (("EVAL", self._scripts[str(command[1])], *command[2:]) for command in commands)
            for i, reply in zip(unknown, await self._connection.ask(*again, silence=silence), strict=True):
                replies[i] = reply

    def _answer(self, replies: list[Any]) -> None:
        for call, reply in zip(self._batch, replies, strict=False):
            if isinstance(reply, Exception):
                self._refuse(call.reply, reply)
            elif not call.reply.done():
                call.reply.set_result(reply)

    def _fail(self, error: Exception) -> None:
        for call in (*self._batch, *self._queued):
            self._refuse(call.reply, error)
        self._queued.clear()

    def _refuse(self, future: asyncio.Future[Any], error: Exception) -> None:
        if isinstance(failure := explained(error), LedgerUnavailable):
            self._on_failure(failure)
        if not future.done():
            future.set_exception(failure)
