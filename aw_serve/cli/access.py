"""How commands reach the servers: by the same settings as a replica."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import click

from aw_bridge import Client
from aw_bridge.connection.link import connect
from aw_bridge.connection.socket import Socket
from aw_ledger.ledger import Ledger, Ticket
from aw_serve.dispatch.identity import new_token
from aw_serve.sessions.control import Control
from aw_serve.sessions.retry import Patience
from aw_serve.sessions.usage import Books
from aw_serve.settings import Settings, SettingsError
from aw_serve.wiring import nats_access, open_ledger


def client(settings: Settings, tenant: str = "default", env: str = "default", timeout: float = 120) -> Client:
    access = nats_access(settings)
    try:
        return Client(
            ",".join(access.urls),
            tenant=tenant,
            env=env,
            root=settings.subjects[0],
            timeout=timeout,
            user=access.user,
            password=access.password,
            token=access.token,
            nkey_file=access.nkey_file,
            creds_file=access.creds_file,
            tls=access.tls,
        )
    except ValueError as error:
        raise click.UsageError(str(error)) from None


@asynccontextmanager
async def nats(settings: Settings) -> AsyncIterator[Socket]:
    async with aclosing(await connect(nats_access(settings))) as socket:
        yield socket


@asynccontextmanager
async def redis(settings: Settings) -> AsyncIterator[Ledger]:
    if settings.redis_url is None:
        raise SettingsError(
            "GREENTIC_AW_REDIS_URL: set it; a ledger in a replica's memory can't be read from here"
        )
    async with aclosing(open_ledger(settings)) as ledger:
        await ledger.ping()
        yield ledger


@asynccontextmanager
async def control(ledger: Ledger) -> AsyncIterator[Control]:
    patience = Patience(wait=False)
    books = Books(ledger, patience)
    yield Control(ledger, patience, books)
    await books.write()


def ticket_for(session: str) -> Ticket:
    """Later than every request, whatever this machine's clock says."""
    return Ticket(session, "", f"{time.time_ns() + 86_400 * 10**9:019}", 1, new_token())
