"""A failover behind one address, after which the old master stays up as a replica and keeps its connections."""

import asyncio
import os
import signal
from contextlib import aclosing
from typing import get_args

import pytest
from redis import Redis

from aw_ledger.errors import LedgerUnavailable
from aw_ledger.transport.access import RedisAccess, server_options
from aw_ledger.transport.connection import MasterConnection
from aw_ledger.transport.lane import Lane
from aw_ledger.transport.link import ServerLink
from aw_ledger.transport.node import Traffic
from aw_serve.local_servers import free_port
from tests.harness.console import Console
from tests.harness.proxy import Proxy
from tests.harness.topologies import redis_pair


@pytest.fixture
async def address(tmp_path):
    with (
        redis_pair(tmp_path) as servers,
        Redis("127.0.0.1", servers[0].port, password="pw-redis") as old,
        Redis("127.0.0.1", servers[1].port, password="pw-redis") as new,
    ):
        async with Proxy(servers[0].url) as proxy:

            def fail_over(move=True):
                """The old master follows nobody who is there, so what it holds grows stale."""
                new.replicaof("NO", "ONE")
                old.replicaof("127.0.0.1", free_port())
                proxy.target = servers[move].port

            proxy.old, proxy.new, proxy.fail_over = old, new, fail_over
            proxy.url = f"redis://:pw-redis@127.0.0.1:{proxy.port}"
            yield proxy


@pytest.fixture
async def link(address):
    async with aclosing(ServerLink(RedisAccess(address.url, min_replicas=0), {})) as link:
        yield link


@pytest.mark.parametrize("lane", get_args(Traffic))
@pytest.mark.parametrize("command", [("GET", "key"), ("GETSET", "key", "newer")], ids=["read", "write"])
async def test_each_lanes_next_call_reaches_the_new_master(address, link, lane, command):
    await link.call("key", ("SET", "key", "old"), lane, 0)
    address.fail_over()
    address.new.set("key", "new")
    assert await link.call("key", command, lane, 0) == b"new"
    assert link.healthy_for("key") < 60  # Holders of leases get their grace, as after any failover.


async def test_until_the_address_has_moved_nothing_is_read_from_the_old_master(address, link):
    await link.call("key", ("SET", "key", "old"), "small", 0)
    address.fail_over(move=False)
    for _ in range(2):
        with pytest.raises(LedgerUnavailable, match="read-only"):
            await link.call("key", ("GET", "key"), "small", 0)
    address.fail_over()
    assert await link.call("key", ("SET", "key", "new"), "small", 0) == b"OK"


async def test_a_refused_write_is_enough_where_the_server_wont_tell_its_role(address, link):
    await link.call("key", ("SET", "key", "old"), "small", 0)
    address.fail_over()
    address.rewrite = {b"HELLO": b"OLLEH"}  # As some proxies and managed servers lack the command
    with pytest.raises(LedgerUnavailable, match="read-only"):
        await link.call("key", ("SET", "key", "new"), "small", 0)
    assert await link.call("key", ("SET", "key", "new"), "small", 0) == b"OK"


async def test_the_new_master_cant_confirm_a_write_that_went_to_the_old(address):
    async def confirm(connection, command):
        address.fail_over()
        await connection.ask(("WAIT", 0, 1))

    connection = MasterConnection(server_options(RedisAccess(address.url)), lambda: None)
    async with aclosing(Lane(connection, {}, lambda _: None, confirm)) as lane:
        with pytest.raises(LedgerUnavailable):
            await lane.call(("SET", "key", "paid"), 0)


async def test_a_replica_and_the_console_carry_on(world, address):
    world.serve_agents(a={"llm": {"provider": "mock", "script": ["ok"]}})
    world.configure(redis=address.url)
    console = Console(world)
    async with console.http:
        await asyncio.gather(world.start(), console.start())
        assert (await console.turn("a")).code == "ok"
        await console.runs(1)
        address.old.set("mark", 2)
        address.old.wait(1, 10_000)
        address.fail_over()
        assert (await world.ask("a")).code == "ok"
        await console.runs(2)


async def test_a_write_waits_until_the_servers_replica_has_its_intent(world, address):
    replica = await world.start(redis=address.url)
    follower = address.new.info("server")["process_id"]
    os.kill(follower, signal.SIGSTOP)
    try:
        sent = await world.send("payer")
        await replica.says("short of replicas")
        assert world.effects("pay") == []
    finally:
        os.kill(follower, signal.SIGCONT)
    assert ((await world.answer(sent)).code, len(world.effects("pay"))) == ("ok", 1)
