"""On a consumer that keeps its `max_deliver`, a message's last delivery is answered, whatever has gone before."""

import signal

from nats.js.api import ConsumerConfig

from tests.harness.proxy import Proxy
from tests.harness.waiting import until

SCRIPT = [{"tool_calls": [{"name": "pay"}]}, {"tool_calls": [{"name": "look"}]}, {"text": "Done."}]
PAYS_THEN_LOOKS = {"tools": ["pay", "look"], "llm": {"provider": "mock", "script": SCRIPT}}


async def keep_max_deliver(world, count, ack_wait=30):
    """Where the server would let it be lifted, the replica's user may not."""
    await world.js.add_stream(name=world.stream, subjects=[f"{world.root}.request.v1"], retention="workqueue")
    config = ConsumerConfig(
        durable_name="agentic-workers", max_deliver=count, max_ack_pending=-1, ack_wait=ack_wait
    )
    await world.js.add_consumer(world.stream, config)
    return world.nats_url.replace("//", "//worker:pw@")


async def delivered(world, count):
    async def reached():
        return (await world.js.consumer_info(world.stream, "agentic-workers")).delivered.consumer_seq >= count

    await until(reached)


async def test_none_is_lost_on_a_consumer_that_keeps_its_max_deliver(strict_world):
    world = strict_world
    replica = await world.start(nats=await keep_max_deliver(world, 1), concurrency=32, lease_seconds=30)
    warning = "tenants can't share fairly, so requests are served in stream order"
    assert "max_deliver" in replica.logged(warning)[0]["why"]
    sent = [await world.send("plain", session=f"s{number % 20}", look="gate") for number in range(1300)]
    await replica.reaches("aw_waiting", 1000)
    world.open_gate()
    await until(lambda: len(world.answers) == len(sent), 90)
    assert {answer.code for answer in world.answers} == {"ok"}


async def test_one_that_cant_be_served_on_its_last_delivery_is_answered_and_kept(strict_world):
    world = strict_world
    replica = await world.start(nats=await keep_max_deliver(world, 1), drain_seconds=0)
    sent = [await world.send("looker", session="s", look="gate") for _ in range(2)]
    await replica.reaches("aw_waiting", 1)
    await world.running("look")
    assert await replica.terminate() == 0
    errors = [(await world.answer(one)).body["error"] for one in sent]
    assert [(error["code"], error["retryable"]) for error in errors] == [
        ("cancelled", True),
        ("overloaded", True),
    ]
    assert [letter["reason"] for letter in await world.dead_letters()] == ["exhausted"] * 2


async def test_nor_is_it_called_safe_to_retry_if_an_earlier_delivery_began_a_write(strict_world):
    world = strict_world
    nats = await keep_max_deliver(world, 2, ack_wait=3)
    first = await world.start(nats=nats)
    sent = await world.send("payer", pay="gate")
    await world.running("pay")
    first.kill()
    async with Proxy(world.redis_url) as proxy:
        proxy.close()
        last = world.spawn(nats=nats, redis=proxy.url, drain_seconds=0)
        await last.reaches("aw_in_flight", 1)
        assert await last.terminate() == 0
    error = (await world.answer(sent)).body["error"]
    assert (error["code"], error["retryable"]) == ("overloaded", False)


async def test_a_last_delivery_that_reaches_the_replica_which_has_an_earlier_one_is_not_put_back(
    strict_world,
):
    world = strict_world
    nats = await keep_max_deliver(world, 2, ack_wait=2)
    async with Proxy(world.redis_url) as proxy:
        replica = await world.start(nats=nats, redis=proxy.url)
        proxy.close()
        sent = await world.send("payer", fields={"deadline_ms": 6000})
        await replica.reaches("aw_in_flight", 1)
        replica.signal(signal.SIGSTOP)
        await delivered(world, 2)
        replica.signal(signal.SIGCONT)
        error = (await world.answer(sent)).body["error"]
        proxy.open = True
        assert (await until(lambda: replica.logged("dispatch")))[0]["outcome"] == "timeout"
        await world.drained()
    assert (error["code"], error["retryable"]) == ("timeout", False)


async def test_nor_if_it_arrives_while_the_earlier_one_is_being_put_back(strict_world):
    world = strict_world
    await keep_max_deliver(world, 2, ack_wait=3)
    async with Proxy(world.redis_url) as redis, Proxy(world.nats_url) as nats:
        replica = await world.start(nats=nats.url.replace("//", "//worker:pw@"), redis=redis.url)
        redis.close()
        sent = await world.send("payer", fields={"deadline_ms": 2500})
        await replica.reaches("aw_in_flight", 1)
        nats.silent = True
        await delivered(world, 2)
        nats.silent = False
        await until(lambda: replica.logged("dispatch", outcome="timeout"))
        redis.open = True
        await world.drained()
    assert [answer.code for answer in world.answers_to(sent)] == ["timeout"]
    assert [letter["reason"] for letter in await world.dead_letters()] == ["expired"]


async def test_nor_is_it_dropped_because_another_replica_has_had_one_in_between(strict_world):
    world = strict_world
    direct = await keep_max_deliver(world, 3, ack_wait=2)
    async with Proxy(world.redis_url) as redis, Proxy(world.nats_url) as nats:
        first = await world.start(nats=nats.url.replace("//", "//worker:pw@"), redis=redis.url)
        redis.close()
        sent = await world.send("looker", look="gate")
        await first.reaches("aw_in_flight", 1)
        nats.close()
        second = await world.start(nats=direct, drain_seconds=0)
        await world.running("look")
        assert await second.terminate() == 0
        nats.open = True
        await delivered(world, 3)
        redis.open = True
        world.open_gate()
        assert (await world.answer(sent)).code == "ok"
        await world.drained()


async def test_nor_is_it_answered_twice_if_its_ack_must_wait_for_redis(strict_world):
    world = strict_world
    nats = await keep_max_deliver(world, 2, ack_wait=2)
    async with Proxy(world.redis_url) as proxy:
        replica = await world.start(nats=nats, redis=proxy.url, drain_seconds=1)
        proxy.close()
        sent = await world.send("payer")
        await replica.reaches("aw_in_flight", 1)
        replica.signal(signal.SIGSTOP)
        await delivered(world, 2)
        replica.signal(signal.SIGCONT)
        assert await replica.terminate() == 0
    assert len(await world.dead_letters()) == 1
    assert [answer.code for answer in world.answers_to(sent)] == ["overloaded"]


async def test_one_that_wrote_and_then_gives_way_to_another_replica_isnt_called_safe_to_retry(strict_world):
    world = strict_world
    world.serve_agents(both=PAYS_THEN_LOOKS)
    nats = await keep_max_deliver(world, 1)
    async with Proxy(world.redis_url) as proxy:
        await world.start(nats=nats, redis=proxy.url)
        sent = await world.send("both", look="gate")
        await world.running("look")
        await world.start(nats=nats)
        proxy.close()
        world.open_gate()
        error = (await world.answer(sent)).body["error"]
    assert (len(world.began("pay")), error["code"], error["retryable"]) == (1, "invoke_failed", False)


async def test_its_dead_letter_warns_of_a_write_that_only_a_lost_ledger_knew_of(strict_world):
    world = strict_world
    world.serve_agents(both=PAYS_THEN_LOOKS)
    nats = await keep_max_deliver(world, 2, ack_wait=2)
    await world.start(nats=nats, redis="")
    await world.send("both", pay="gate", look="gate")
    (await world.running("pay")).kill()
    await world.start(nats=nats, redis="", drain_seconds=0)
    assert await (await world.running("look")).terminate() == 0
    assert [(letter["reason"], letter["wrote"]) for letter in await world.dead_letters()] == [
        ("exhausted", True)
    ]


async def test_a_new_consumer_serves_one_whose_replica_died_on_its_last_delivery(strict_world):
    world = strict_world
    await world.start(nats=await keep_max_deliver(world, 1, ack_wait=1))
    sent = await world.send("busy", put="gate")
    (await world.running("put")).kill()
    world.open_gate()
    await world.js.delete_consumer(world.stream, "agentic-workers")
    await world.start()
    assert (await world.answer(sent)).code == "ok"
    assert (len(world.effects("look")), len(world.effects("pay"))) == (2, 1)
