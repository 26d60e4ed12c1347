"""The console's connections. It reads the ledger and the record, and changes runs only by NATS requests."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Annotated, Any, TypeVar

import anyio
from fastapi import Depends, Request

from aw_bridge import Client
from aw_bridge.client.client import use_channel
from aw_bridge.client.exchange import RequestChannel
from aw_bridge.connection.errors import Refused, Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.dead_letters import DeadLetters
from aw_bridge.protocol.requests import REQUEST_SUFFIX
from aw_ledger.errors import LedgerRefused, LedgerUnavailable
from aw_serve.console.drain import Drain
from aw_serve.console.problems import no_such_run
from aw_serve.console.streams.feeds import Feeds
from aw_serve.console.users import User
from aw_serve.console.users_file import Users
from aw_serve.queries.kept import find_run
from aw_serve.queries.runs import Run
from aw_serve.queries.status import read_status
from aw_serve.settings import Settings, SettingsError
from aw_serve.streams.search import StreamSearch
from aw_serve.wiring import nats_access, open_stores, topology

T = TypeVar("T")
_RECONNECT_SECONDS = 1.5


class Backend:
    def __init__(self, settings: Settings, users: Users) -> None:
        if settings.redis_url is None:
            raise SettingsError("GREENTIC_AW_REDIS_URL: set it; the console can't read a replica's memory")
        self.settings, self.users, self.stores = settings, users, open_stores(settings)
        self.ledger = self.stores.ledger
        self._link = Link(nats_access(settings))
        self._channel = RequestChannel(self._link, settings.subjects[0].encode() + REQUEST_SUFFIX)
        self._background = anyio.create_task_group()
        self.drain, self.streams = Drain(), StreamSearch(topology(settings))
        self.feeds = Feeds(self._link, topology(settings), self.stores)

    async def run(self) -> None:
        """Keep the connections until cancelled.

        A server may be down at the start, but refused credentials are fatal.
        """
        async with aclosing(self.stores), self._background as group:
            group.start_soon(self.users.keep_reloading)
            group.start_soon(self._check_redis)
            try:
                await self._link.run(self.feeds.serve)
            except Refused as error:
                raise SettingsError(f"GREENTIC_EVENTS_NATS_URL: {error}") from None

    async def _check_redis(self) -> None:
        try:
            await self.ledger.health.ping()
        except LedgerRefused as error:
            raise SettingsError(f"GREENTIC_AW_REDIS_URL: {error}") from None
        except LedgerUnavailable:
            pass

    def outlasting(self, work: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        """Start work that must go on if its HTTP caller leaves."""
        outcome = asyncio.Future[T]()

        async def run() -> None:
            try:
                outcome.set_result(await work())
            except Exception as error:
                outcome.set_exception(error)
                outcome.exception()  # Nobody may be left to ask for it.

        self._background.start_soon(run)
        return outcome

    @property
    def nats_is_away(self) -> bool:
        return self._link.socket is None

    async def socket(self) -> Socket:
        try:
            return self._link.socket or await asyncio.wait_for(self._link.connected(), _RECONNECT_SECONDS)
        except TimeoutError:
            raise Unavailable(self._link.fault) from None

    async def client(self, tenant: str, env: str, seconds: float) -> Client:
        """Return a client. Raises Unavailable while NATS is down, so that no request is queued here for later."""
        await self.socket()
        return use_channel(
            Client(tenant=tenant, env=env, root=self.settings.subjects[0], timeout=seconds), self._channel
        )

    async def letters(self) -> DeadLetters:
        return DeadLetters(await self.socket(), topology(self.settings))

    async def status_for(self, user: User) -> dict[str, Any]:
        status = await read_status(self.settings, self.socket, self.stores, user.tenants)
        if self.users.fault and not user.tenants:
            status.setdefault("warnings", []).append(
                f"The last good users file stands in. {self.users.fault}"
            )
        return status

    async def run_for(self, user: User, run_id: str) -> Run:
        """Return the run, or raise a 404 if it doesn't exist or belongs to a tenant that the user can't see."""
        if (run := await find_run(self.stores, run_id)) and user.sees(run.tenant):
            return run
        raise no_such_run()


async def _backend_of(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


Connections = Annotated[Backend, Depends(_backend_of)]
