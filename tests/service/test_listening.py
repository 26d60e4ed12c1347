"""Two processes that start together may both bind a port, and only one of them can listen on it."""

import socket

import pytest
import uvloop
from prometheus_client import CollectorRegistry

from aw_serve import SettingsError
from aw_serve.telemetry.health import serving


def test_a_port_that_is_taken_between_bind_and_listen_is_reported_as_taken():
    class Overtaken(uvloop.Loop):
        async def create_server(self, *args, **options):
            server = await super().create_server(*args, **options, start_serving=False)
            rival.listen()
            await server.start_serving()
            return server

    async def listen():
        async with serving(f"127.0.0.1:{rival.getsockname()[1]}", None, CollectorRegistry()):
            pass

    with socket.socket() as rival:
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        rival.bind(("127.0.0.1", 0))
        with pytest.raises(SettingsError, match=r"can't listen on .*already in use"):
            uvloop.run(listen(), loop_factory=Overtaken)
