"""One connection to a real Redis, of each kind, on both event loops."""

import asyncio
from contextlib import aclosing
from tempfile import TemporaryDirectory

import pytest
from redis import exceptions

from aw_ledger.transport.access import RedisAccess, server_options
from aw_ledger.transport.connection import Connection, pack
from aw_serve.local_servers import LocalServer, free_port, redis_server
from tests.harness.topologies import certificates
from tests.harness.waiting import until

NEVER = ("BLPOP", "empty", 0)


@pytest.fixture(params=[False, True], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param}


@pytest.fixture(scope="module", params=["plain", "unix", "tls"])
def options(request, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("redis"), free_port()
    if request.param != "tls":
        with TemporaryDirectory() as short, redis_server(folder, "--unixsocket", f"{short}/s") as server:
            yield server_options(RedisAccess(f"unix://{short}/s" if request.param == "unix" else server.url))
        return
    ca, cert, key = certificates(folder)
    command = ["redis-server", "--bind", "127.0.0.1", "--port", "0", "--tls-port", str(port), "--save", ""]
    command += ["--tls-ca-cert-file", ca, "--tls-cert-file", cert, "--tls-key-file", key]
    with LocalServer(command, "rediss", port, folder) as server:
        yield server_options(RedisAccess(server.url, ca_file=ca, cert_file=cert, key_file=key))


@pytest.fixture
async def ours(options):
    async with aclosing(Connection(options)) as connection:
        yield connection


@pytest.fixture
async def admin(options):
    async with aclosing(Connection(options)) as connection:
        yield connection


async def is_blocked(admin, client):
    return b"cmd=blpop" in (await admin.ask(("CLIENT", "LIST", "ID", client)))[0]


async def test_each_command_gets_its_own_reply_of_any_kind_or_size(ours):
    large = b"\r\n" * 2**21
    stored, nothing, error, found, zero = await ours.ask(
        ("SET", "large", large), ("GET", "absent"), ("INCR", "large"), ("GET", "large"), ("EXISTS", "absent")
    )
    assert (stored, nothing, type(error), found == large, zero) == (
        b"OK",
        None,
        exceptions.ResponseError,
        True,
        0,
    )


async def test_a_connection_that_was_closed_while_idle_is_replaced_at_once(ours, admin):
    (client,) = await ours.ask(("CLIENT", "ID"))
    assert await admin.ask(("CLIENT", "KILL", "ID", client)) == [1]
    await admin.ask(("PING",))
    assert await ours.ask(("PING",), silence=3600) == [b"PONG"]


async def test_a_batch_that_is_cut_off_keeps_its_replies_and_is_not_sent_again(ours, admin):
    _, client = await ours.ask(("DEL", "count"), ("CLIENT", "ID"))
    sending = asyncio.create_task(ours.send([pack(("INCR", "count")), pack(NEVER)], replies := [], 3600))
    await until(lambda: replies)
    await admin.ask(("CLIENT", "KILL", "ID", client))
    with pytest.raises(exceptions.ConnectionError):
        await sending
    assert (replies, await ours.ask(("GET", "count"))) == ([1], [b"1"])


async def test_silence_is_counted_from_the_last_reply(ours):
    assert await ours.ask(*[("BLPOP", "empty", 0.1)] * 12, silence=1) == [None] * 12
    with pytest.raises(TimeoutError):
        await ours.ask(("PING",), NEVER, silence=0.1)
    assert await ours.ask(("ECHO", "next")) == [b"next"]


async def test_the_reply_to_a_cancelled_call_goes_to_no_other(ours, admin):
    (client,) = await ours.ask(("CLIENT", "ID"))
    asking = asyncio.create_task(ours.ask(("BLPOP", "late", 0)))
    await until(lambda: is_blocked(admin, client))
    asking.cancel()
    await asyncio.wait([asking])
    await admin.ask(("RPUSH", "late", "stale"), ("DEL", "late"))
    assert await ours.ask(("ECHO", "next")) == [b"next"]


async def test_a_refusal_of_the_connection_is_raised(options, ours, admin):
    await admin.ask(("CONFIG", "SET", "requirepass", "sesame"))
    try:
        with pytest.raises(exceptions.AuthenticationError):
            await ours.ask(("PING",))
    finally:
        await admin.ask(("CONFIG", "SET", "requirepass", ""))
