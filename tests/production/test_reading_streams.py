"""A temporary consumer reads a stream to its end, however slow the server or the reader is."""

import asyncio
import json
import signal
from contextlib import aclosing, suppress

import pytest

from aw_bridge.connection.access import NatsAccess
from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.link import connect
from aw_bridge.jetstream.api import api, checked
from aw_bridge.jetstream.stored import read_messages
from aw_serve.local_servers import nats_server
from tests.harness.topologies import nats_cluster
from tests.harness.waiting import until

LARGE = bytes(900_000)


@pytest.fixture
def server(tmp_path):
    with nats_server(tmp_path) as server:
        yield server


@pytest.fixture
async def socket(server):
    """A connection to a server that has the stream `s`.

    `gets` lists the numbers asked for with STREAM.MSG.GET, whose answer for a large message closes a leaf's link.
    """
    async with aclosing(await connect(NatsAccess((server.url,)))) as socket:
        await api(socket, "STREAM.CREATE.s", {"name": "s"})
        socket.gets = gets = []
        await socket.subscribe(
            "$JS.API.STREAM.MSG.GET.s", lambda get: gets.append(json.loads(get.body)["seq"])
        )
        yield socket


async def keep_stalling(server):
    while True:
        await asyncio.sleep(0.005)
        server.process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(0.07)
        finally:
            server.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("many", [False, True])
async def test_a_server_that_stalls_while_it_loads_a_message_is_waited_for(server, socket, many, monkeypatch):
    for module in ("connection.socket", "jetstream.stored"):  # The server gets a fifteenth of the time.
        monkeypatch.setattr(f"aw_bridge.{module}.REQUEST_TIMEOUT", 45)
    for _ in range(60):
        await checked(socket, b"s", LARGE)
    stalls = asyncio.create_task(keep_stalling(server))
    try:
        read = [one.number async for one in read_messages(socket, "s", ">", 0, large=True, many=many)]
    finally:
        stalls.cancel()
    await socket.confirm()
    assert (read, socket.gets) == ([*range(1, 61)], [61])


async def test_a_slow_reader_gets_what_was_stored_after_the_server_had_run_out(socket):
    await checked(socket, b"s", LARGE)
    statuses = []
    await socket.subscribe("_INBOX.*", lambda frame: statuses.append(frame.status))
    async with aclosing(read_messages(socket, "s", ">", 0, large=True, many=True)) as messages:
        await anext(messages)
        await until(lambda: b"100" in statuses)
        await checked(socket, b"s", LARGE)
        await until(lambda: statuses.count(b"") == 2)
        read = [one.number async for one in messages]
    await socket.confirm()
    assert (read, socket.gets) == ([2], [3])


@pytest.mark.parametrize("status", [b"100", b"403", b"408", b"503"])
async def test_a_stored_message_that_looks_like_a_status_is_read(socket, status):
    await checked(socket, b"s", b"odd", b"NATS/1.0 %b\r\n\r\n" % status)
    await checked(socket, b"s", b"plain")
    read = [one.frame.body async for one in read_messages(socket, "s", ">", 0, large=True)]
    assert read == [b"odd", b"plain"]


async def test_a_new_consumer_reads_all_that_a_cluster_has_stored(tmp_path):
    """For a moment, our server may not know the way to a consumer that another has just made."""
    with nats_cluster(tmp_path) as servers:
        async with aclosing(await connect(NatsAccess((servers["n0"].url,)))) as socket:

            async def made():
                with suppress(Unavailable):
                    return await api(socket, "STREAM.CREATE.s", {"name": "s", "num_replicas": 3})

            await until(made)
            for number in range(1, 40):
                await checked(socket, b"s", b"%d" % number)
                found = [one async for one in read_messages(socket, "s", ">", number - 1, large=True)]
                assert [(one.number, one.frame.body) for one in found] == [(number, b"%d" % number)]
