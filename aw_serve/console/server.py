"""Serves the console on uvicorn."""

import asyncio
import logging
import socket
from contextlib import AbstractContextManager, nullcontext

import anyio
import structlog
import uvicorn

from aw_runtime.engine.faults import first_of
from aw_serve.console.app import make_app
from aw_serve.console.backend import Backend
from aw_serve.console.users_file import Users
from aw_serve.settings import Settings, SettingsError, host_and_port

log = structlog.get_logger()
_KEEPALIVE_SECONDS = 75
"""Longer than load balancers' idle timeouts, so that we never close a connection that one is about to use."""
_LAST_ANSWERS_SECONDS = 5


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Leave signal handling to the caller."""
        return nullcontext()


def listen(address: str) -> socket.socket:
    host, port = host_and_port(address)
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SettingsError(f"AW_SERVE_CONSOLE: can't listen on {address} ({error.strerror})") from None


async def serve_console(
    settings: Settings,
    users: Users,
    listener: socket.socket,
    stop: asyncio.Event,
    *,
    link_signs_in: bool = False,
) -> None:
    """Serve until `stop` is set, and then drain. A request that is still open after the drain time gets a 504."""
    backend = Backend(settings, users)
    config = uvicorn.Config(
        make_app(backend, link_signs_in=link_signs_in),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEPALIVE_SECONDS,
        timeout_graceful_shutdown=int(settings.drain_seconds) + _LAST_ANSWERS_SECONDS,
    )
    logging.getLogger("uvicorn").setLevel(logging.CRITICAL)  # uvicorn logs URLs, which may hold tokens.
    server = _Server(config)

    async def leave() -> None:
        await stop.wait()
        log.info("console stopping")
        server.should_exit = True
        backend.feeds.stop()
        await asyncio.sleep(settings.drain_seconds)
        backend.drain.end()

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(backend.run)
            group.start_soon(leave)
            log.info("console listening", console="{}:{}".format(*listener.getsockname()))
            try:
                await server.serve([listener])
            finally:  # `aw-serve dev` cancels the console as soon as its replica has stopped.
                backend.drain.end()
                if open_requests := server.server_state.tasks:
                    with anyio.CancelScope(shield=True):
                        await asyncio.wait(open_requests, timeout=1)
            group.cancel_scope.cancel()
    except* SettingsError as refused:
        raise first_of(refused) from None
