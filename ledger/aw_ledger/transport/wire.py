"""Sends a batch of commands and gathers its replies, on a socket that redis-py has opened and signed in on.

redis-py's own reader takes four coroutines for each reply, which is a twentieth of a short turn.
"""

import asyncio
import math
import time
from typing import Any, Self

import hiredis
from redis import exceptions
from redis.asyncio.connection import AbstractConnection, DefaultParser

Done = asyncio.Future[None]
_INCOMPLETE = object()
_CHECK_SECONDS = 0.2
_CLOSED = "the connection was closed"


class Wire(asyncio.Protocol):
    """One batch at a time. Once one has failed, it is of no more use."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._loop = transport, asyncio.get_running_loop()
        self._reader = hiredis.Reader(
            protocolError=exceptions.InvalidResponse,
            replyError=DefaultParser.parse_error,
            notEnoughData=_INCOMPLETE,
        )
        self._replies: list[Any] = []
        self._owed, self._silence, self._heard = 0, 0.0, 0.0
        self._done: Done | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    @classmethod
    def take_over(cls, connection: AbstractConnection) -> Self:
        """The transport is a private part of redis-py's connection."""
        transport: Any = connection._writer and connection._writer.transport
        transport.set_protocol(wire := cls(transport))
        return wire

    def send(self, data: bytes, count: int, replies: list[Any], silence: float, since: float) -> Done:
        """Add `count` replies to `replies` as they come. Each has `silence` seconds, the first of them from `since`."""
        # A TLS transport doesn't say that its peer has gone.
        if self._closed or self._transport.is_closing():
            raise exceptions.ConnectionError(_CLOSED)
        self._replies, self._owed, self._silence, self._heard = replies, count, silence, since
        self._transport.write(data)
        done = self._done = self._loop.create_future()
        self._check_silence()
        return done

    def data_received(self, data: bytes) -> None:
        try:
            self._reader.feed(data)
            while (reply := self._reader.gets()) is not _INCOMPLETE:
                if isinstance(reply, exceptions.ConnectionError):  # Such as LOADING or NOAUTH
                    raise reply
                if not self._owed:
                    raise exceptions.ConnectionError("Redis sent what nobody asked for")
                self._replies.append(reply)
                self._owed, self._heard = self._owed - 1, time.monotonic()
        except exceptions.RedisError as error:
            self._fail(error)
        else:
            if not self._owed:
                self._finish(None)

    def connection_lost(self, error: Exception | None) -> None:
        self._closed = True
        self._finish(exceptions.ConnectionError(f"{_CLOSED} ({error})" if error else _CLOSED))

    def _check_silence(self, due: float = math.inf) -> None:
        """A check that is late finds that the event loop was blocked, which is no silence of the server's."""
        now = time.monotonic()
        self._heard = min(now, self._heard + max(0, now - due))
        if (left := min(self._heard + self._silence - now, _CHECK_SECONDS)) > 0.01:
            self._timer = self._loop.call_later(left, self._check_silence, now + left)
        else:
            self._fail(TimeoutError())

    def _fail(self, error: Exception) -> None:
        self._finish(error)
        self._transport.abort()

    def _finish(self, error: Exception | None) -> None:
        self._owed, self._replies = 0, []
        if self._timer:
            self._timer.cancel()
        if not self._done or self._done.done():
            return
        if error:
            self._done.set_exception(error)
        else:
            self._done.set_result(None)
