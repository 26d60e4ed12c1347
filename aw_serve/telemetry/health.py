"""The replica's HTTP endpoints: `/healthz`, `/readyz` and `/metrics`."""

import errno
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from aw_serve.settings import DEFAULT_HTTP, SettingsError, host_and_port

log = structlog.get_logger()


async def _listen(runner: web.AppRunner, address: str) -> None:
    site = web.TCPSite(runner, *host_and_port(address))
    try:
        await site.start()
    except AttributeError:
        # Another process took the port between bind and listen. uvloop hides that, and aiohttp finds no socket.
        raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE)) from None


@asynccontextmanager
async def serving(
    address: str, faults: Callable[[], Awaitable[list[str]]], registry: CollectorRegistry
) -> AsyncIterator[None]:
    async def healthz(_: web.Request) -> web.Response:
        """Liveness fails only if the event loop is stuck, since a restart fixes nothing else."""
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        found = await faults()
        return web.Response(text="\n".join(found or ["ready"]) + "\n", status=503 if found else 200)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await _listen(runner, address)
            log.info("listening", http=f"{host_and_port(address)[0]}:{runner.addresses[0][1]}")
        except OSError as error:
            if address != DEFAULT_HTTP:
                raise SettingsError(f"AW_SERVE_HTTP: can't listen on {address} ({error.strerror})") from None
            log.warning("the default port is taken, so there are no health checks or metrics", http=address)
        yield
    finally:
        await runner.cleanup()
