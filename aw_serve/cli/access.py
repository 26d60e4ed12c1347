"""Connects commands to the servers, with the same settings as a replica."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import click

from aw_bridge import Client
from aw_bridge.connection.link import connect
from aw_bridge.connection.socket import Socket
from aw_serve.sessions.retry import LedgerRetry
from aw_serve.sessions.store import SessionStore
from aw_serve.settings import Settings, SettingsError
from aw_serve.wiring import nats_access, open_client, open_store


def client(
    settings: Settings, tenant: str = "default", env: str = "default", timeout: float = 120, **options: Any
) -> Client:
    try:
        return open_client(settings, tenant, env, timeout, **options)
    except SettingsError:
        raise
    except ValueError as error:
        raise click.UsageError(str(error)) from None


@asynccontextmanager
async def nats(settings: Settings) -> AsyncIterator[Socket]:
    async with aclosing(await connect(nats_access(settings))) as socket:
        yield socket


@asynccontextmanager
async def redis(settings: Settings) -> AsyncIterator[SessionStore]:
    if settings.redis_url is None:
        raise SettingsError(
            "GREENTIC_AW_REDIS_URL: set it; a ledger in a replica's memory can't be read from here"
        )
    store = open_store(settings, LedgerRetry(wait=False))
    async with aclosing(store.stores):
        await store.ledger.health.ping()
        yield store
        await store.finish()
