"""Sends commands to Redis: one server, Sentinel or a Cluster. Those of one tick share a round trip."""

import asyncio
import hashlib
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import urlsplit

import hiredis
from redis import exceptions
from redis.asyncio import ConnectionPool, RedisCluster, Sentinel
from redis.asyncio.connection import AbstractConnection, parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import SentinelConnectionPool, SentinelManagedSSLConnection
from redis.backoff import NoBackoff

from aw_ledger.ledger import LedgerRefused, LedgerUnavailable

TIMEOUT = 3
MAX_BATCH = 512

Command = tuple[str | bytes | int | float, ...]
_pack: Any = hiredis.pack_command


@dataclass(frozen=True, slots=True, repr=False)
class RedisAccess:
    url: str
    password: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    cluster: bool = False
    sentinels: tuple[tuple[str, int], ...] = ()
    """With these, the URL's host is the name of the master."""
    sentinel_password: str | None = None


class _Route(Protocol):
    async def send(self, commands: list[Command]) -> list[Any]:
        """One reply or exception for each command, in order."""

    async def reset(self) -> None: ...


def _options(access: RedisAccess) -> dict[str, Any]:
    # The client must not retry: it would reorder calls, and hide that Redis is away.
    options: dict[str, Any] = {
        "retry": Retry(NoBackoff(), 0),
        "socket_connect_timeout": TIMEOUT,
        "protocol": 2,
    }
    if access.password:
        options["password"] = access.password
    return options | _tls(access)


def _tls(access: RedisAccess) -> dict[str, Any]:
    if not access.url.startswith("rediss:"):
        return {}
    return {"ssl_ca_certs": access.ca_file, "ssl_certfile": access.cert_file, "ssl_keyfile": access.key_file}


class _OneServer:
    def __init__(self, access: RedisAccess) -> None:
        options = {**parse_url(access.url), **_options(access), "socket_timeout": None}
        self._connection: AbstractConnection | None = None
        self._sentinel = None
        self._pool: ConnectionPool
        if not access.sentinels:
            self._pool = ConnectionPool(**options)
            return
        asking = {"password": access.sentinel_password, "socket_timeout": 0.5, "retry": Retry(NoBackoff(), 0)}
        if tls := _tls(access):
            asking |= {"ssl": True, **tls}
            options["connection_class"] = SentinelManagedSSLConnection
        options.pop("host", None)
        options.pop("port", None)
        self._sentinel = Sentinel(access.sentinels, sentinel_kwargs=asking)
        master = urlsplit(access.url).netloc.rpartition("@")[2]
        self._pool = SentinelConnectionPool(master, self._sentinel, **options)  # type: ignore[no-untyped-call]

    async def send(self, commands: list[Command]) -> list[Any]:
        if (connection := self._connection) is None:
            connection = self._connection = self._pool.make_connection()  # type: ignore[no-untyped-call]
            await connection.connect()  # Only this asks the sentinels; sending would try localhost.
        await connection.send_packed_command(b"".join(map(_pack, commands)), check_health=False)
        replies: list[Any] = []
        for _ in commands:
            try:
                replies.append(await connection.read_response())
            except exceptions.ReadOnlyError:
                raise  # It is no longer the master, so connect again.
            except exceptions.ResponseError as error:
                replies.append(error)
        return replies

    async def reset(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.disconnect(nowait=True)
        for sentinel in self._sentinel.sentinels if self._sentinel else ():
            await sentinel.aclose()


class _Cluster:
    def __init__(self, access: RedisAccess) -> None:
        self._client = RedisCluster.from_url(access.url, **_options(access))

    async def send(self, commands: list[Command]) -> list[Any]:
        pipeline = self._client.pipeline()
        for command in commands:
            pipeline.execute_command(*command)
        return await pipeline.execute(raise_on_error=False)

    async def reset(self) -> None:
        await self._client.aclose()


class RedisLink:
    """Batches go one at a time, so commands reach a server in the order in which they were given."""

    def __init__(self, access: RedisAccess) -> None:
        self._route: _Route = _Cluster(access) if access.cluster else _OneServer(access)
        self._scripts: dict[str, str] = {}
        self._queued: list[tuple[Command, asyncio.Future[Any]]] = []
        self._sender: asyncio.Task[None] | None = None

    def script(self, source: str) -> str:
        """The digest by which to call this script with EVALSHA."""
        digest = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
        self._scripts[digest] = source
        return digest

    def call(self, *command: str | bytes | int | float) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        self._queued.append((command, future := loop.create_future()))
        if self._sender is None:
            self._sender = loop.create_task(self._send_queued())
        return future

    async def aclose(self) -> None:
        if self._sender:
            self._sender.cancel()
        await self._route.reset()

    async def _send_queued(self) -> None:
        try:
            while self._queued:
                batch, self._queued = self._queued[:MAX_BATCH], self._queued[MAX_BATCH:]
                try:
                    async with asyncio.timeout(TIMEOUT):
                        replies = await self._send([command for command, _ in batch])
                except Exception as error:
                    await self._route.reset()
                    batch, self._queued = batch + self._queued, []
                    replies = [error] * len(batch)
                for (_, future), reply in zip(batch, replies, strict=True):
                    if future.done():
                        continue
                    if isinstance(reply, Exception):
                        future.set_exception(_explained(reply))
                    else:
                        future.set_result(reply)
        finally:
            self._sender = None

    async def _send(self, commands: list[Command]) -> list[Any]:
        replies = await self._route.send(commands)
        unknown = [i for i, reply in enumerate(replies) if isinstance(reply, exceptions.NoScriptError)]
        if unknown:
            again: list[Command] = [
                ("EVAL", self._scripts[str(commands[i][1])], *commands[i][2:]) for i in unknown
            ]
            for i, reply in zip(unknown, await self._route.send(again), strict=True):
                replies[i] = reply
        return replies


def _explained(error: BaseException) -> LedgerUnavailable:
    while isinstance(error, exceptions.RedisClusterException) and error.__cause__:
        error = error.__cause__
    if isinstance(error, exceptions.AuthenticationError):
        return LedgerRefused("Redis refused the user name or password")
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return LedgerRefused("Redis's TLS certificate is not trusted")
    # A cluster pipeline's error starts with the command, and so with users' text.
    reason = str(error).rpartition("caused error: ")[2][:200]
    return LedgerUnavailable(reason or f"no answer in {TIMEOUT} s")
