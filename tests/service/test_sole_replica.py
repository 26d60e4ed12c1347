"""A replica with packs and no Redis has a ledger of its own, so it serves only while it is alone."""

import asyncio
import signal

import pytest

from tests.harness.proxy import Proxy
from tests.harness.waiting import until

EACH_MODE = pytest.mark.parametrize("mode", ["on", "off"], ids=["jetstream", "core"])
WAITS = "GREENTIC_AW_REDIS_URL"


async def writers(world, count=20):
    """Send that many requests, each twice. Gives the pid of each write that they made."""
    before = len(world.effects("pay"))
    for _ in range(2):
        sent = [await world.send("payer", id=f"{before}-{number}") for number in range(count)]
        assert {(await world.answer(one)).code for one in sent} == {"ok"}
    return [effect["pid"] for effect in world.effects("pay")[before:]]


@EACH_MODE
async def test_of_replicas_that_start_together_one_serves(world, mode):
    world.configure(redis="", jetstream=mode)
    replicas = [world.spawn() for _ in range(3)]
    (serving,) = await until(lambda: [replica for replica in replicas if replica.logged("serving")])
    assert await writers(world) == [serving.pid] * 20
    for replica in replicas:
        await (replica.ready() if replica is serving else replica.says(WAITS))


@EACH_MODE
async def test_the_next_serves_once_the_first_is_killed(world, mode):
    world.configure(redis="", jetstream=mode)
    first, second = await world.start(), world.spawn()
    await second.says(f"{first.pid}")
    first.kill()
    await second.ready()
    assert await writers(world, 2) == [second.pid] * 2


async def test_a_replica_that_is_draining_has_not_gone(world):
    world.configure(redis="")
    first = await world.start()
    sent = await world.send("payer", pay="gate")
    await world.running("pay")
    first.signal(signal.SIGTERM)
    await first.says("draining")
    await (second := world.spawn()).says(WAITS)
    world.open_gate()
    assert ((await world.answer(sent)).code, await first.exited()) == ("ok", 0)
    await second.ready()


async def test_a_replica_that_is_stalled_has_not_gone(world):
    world.configure(redis="")
    first = await world.start()
    first.signal(signal.SIGSTOP)
    await (second := world.spawn()).says("doesn't answer")
    first.signal(signal.SIGCONT)
    await second.says(f"{first.pid}")
    assert await writers(world, 5) == [first.pid] * 5


@EACH_MODE
async def test_a_replica_that_was_cut_off_waits_for_its_successor(world, mode):
    world.configure(redis="", jetstream=mode)
    async with Proxy(world.nats_url) as proxy:
        first, second = await world.start(nats=proxy.url), world.spawn()
        await second.says(WAITS)
        proxy.close()
        await second.ready()
        proxy.open = True
        await first.says(f"{second.pid}")
        assert await writers(world) == [second.pid] * 20


async def test_the_replica_that_has_the_ledger_goes_on_after_nats_restarts(own_world):
    world = own_world
    world.configure(redis="")
    first, second = await world.start(), world.spawn()
    await second.says(WAITS)
    world.nats_server.stop()
    world.nats_server.start()
    await until(lambda: len(first.logged("serving")) == 2)
    assert not second.logged("serving")


async def test_a_replica_doesnt_wait_for_its_own_dead_connection(world):
    async with Proxy(world.nats_url) as proxy:
        replica = await world.start(nats=proxy.url, redis="")
        claimed = proxy._greetings.copy()
        # The server's end stays open, as it does when the network drops a connection without a word.
        proxy._holds = lambda writer, client: client in claimed
        for client in claimed:
            client.transport.pause_reading()
        await until(lambda: len(replica.logged("serving")) == 2)
        assert (await world.ask("echo")).code == "ok"


async def test_a_replica_with_redis_is_company_too_whichever_came_first(world):
    alone = await world.start(redis="")
    shared = await world.start()
    await alone.says(f"{shared.pid}")
    assert await writers(world) == [shared.pid] * 20


async def test_a_client_that_listens_to_everything_is_no_replica(world):
    await world.nc.subscribe("_INBOX.aw-serve.>")
    await world.nc.flush()
    await world.start(redis="")
    await world.spawn(redis="").says(WAITS)


async def test_canned_agents_and_other_queues_are_exempt(world):
    world.configure(redis="")
    other = {"stream": f"{world.stream}b", "subjects": f"{world.root}b"}
    await asyncio.gather(world.start(packs=""), world.start(packs=""), world.start(**other), world.start())
