"""Redis goes away, loses its data, or holds something that can't be read."""

import asyncio

import pytest

from tests.harness.proxy import Proxy
from tests.harness.waiting import until


async def test_wait_holds_requests_and_keeps_their_history_and_order(own_world):
    world = own_world
    replica = await world.start()
    await world.ask("echo", "0", session="s")
    running = await world.send("busy", put="gate")
    await world.running("put")
    world.redis_server.stop()
    world.open_gate()
    sent = [await world.send("echo", str(number), session="s") for number in range(1, 6)]

    async def failing():
        return await replica.metric("aw_ledger_errors_total") > 12

    await until(failing)
    status, said = await replica.get("/readyz")
    assert (status, "Redis" in said, (await replica.get("/healthz"))[0]) == (503, True, 200)
    assert (len(world.answers), world.effects("pay")) == (1, [])
    world.redis_server.start()
    assert ((await world.answer(sent[-1])).seen, (await world.answer(running)).code) == (list("012345"), "ok")


async def test_wait_ends_at_the_deadline_and_a_finished_turn_is_still_answered(world):
    async with Proxy(world.redis_url) as proxy, world.client(timeout=2) as client:
        await world.start(redis=proxy.url, warm="*", lease_seconds=10)
        finishing = asyncio.create_task(client.call("echo", "one", session="s", input={"model": "gate"}))
        await world.running("model")
        proxy.close()
        world.open_gate()
        assert (await client.call("echo", "two")).error.code == "timeout"
        assert (await finishing).ok
        proxy.open = True
        assert (await world.ask("echo", "three", session="s")).seen == ["one", "three"]


async def test_proceed_answers_but_only_reads(own_world):
    world = own_world
    replica = await world.start(on_ledger_error="proceed")
    await world.ask("echo", "one", session="s")
    running = await world.send("busy", put="gate")
    await world.running("put")
    world.redis_server.stop()
    world.open_gate()
    midway, fresh = await world.answer(running), await world.ask("busy", "two", session="s")
    for answer, blocked in ((midway, ["pay"]), (fresh, ["put", "pay"])):
        assert [
            entry["name"] for entry in answer.output["trail"] if entry["kind"] == "tool_call_blocked"
        ] == blocked
    assert (fresh.seen, world.effects("pay"), await replica.is_ready()) == (["two"], [], True)
    assert replica.logged("the ledger is away", policy="proceed")
    assert (await world.operate("status", "s")).code == "invoke_failed"


async def test_a_turn_outlives_a_redis_that_forgets_everything(own_world):
    world = own_world
    await world.start()
    sent = await world.send("busy", id="one", pay="gate")
    await world.running("pay")
    async with world.redis() as redis:
        await redis.flushall()
    world.open_gate()
    answer = await world.answer(sent)
    assert (answer.code, (await world.ask("busy", id="one")).replayed, len(world.effects("pay"))) == (
        "ok",
        True,
        1,
    )
    assert (await world.cli("runs", "replay", answer.output["run_id"]))[0] == 0


@pytest.mark.parametrize("damage", [lambda j: j[:-20], lambda j: j.replace(b'"format":1', b'"format":99')])
async def test_a_run_that_cant_be_read_fails_with_a_dead_letter(world, damage):
    await world.start_many(2)
    sent = await world.send("putter", session="s", put="gate")
    (await world.running("put")).kill()
    async with world.redis() as redis:
        (key,) = await redis.keys(f"{world.name}:*:journal:*")
        await redis.set(key, damage(await redis.get(key)), keepttl=True)
    assert (await world.answer(sent)).code == "invoke_failed"
    assert [(letter["reason"], letter["wrote"]) for letter in await world.dead_letters()] == [
        ("unreadable", True)
    ]
    assert ((await world.ask("echo", session="s")).code, len(world.effects())) == ("ok", 1)


async def test_a_history_that_cant_be_read_is_not_taken_for_an_empty_one(world):
    await world.start()
    await world.ask("echo", session="s")
    async with world.redis() as redis:
        await redis.rpush(*await redis.keys(f"{world.name}:*:history"), b"?")
    assert (await world.ask("echo", session="s")).code == "invoke_failed"
    await world.operate("forget", "s")
    assert (await world.ask("echo", session="s")).code == "ok"


async def test_a_redis_that_may_evict_is_warned_of(own_world):
    async with own_world.redis() as redis:
        await redis.config_set("maxmemory-policy", "volatile-lru")
    text = (await own_world.start()).text
    assert ("noeviction" in text, "appendonly" in text) == (True, False)


async def test_a_park_survives_a_replica_that_cant_read_it(world):
    await world.start()
    parked = await world.ask("payer", session="s", ask_first=True)
    async with world.redis() as redis:
        (key,) = await redis.keys(f"{world.name}:*:journal:*")
        journal = await redis.get(key)
        await redis.set(key, journal.replace(b'"format":1', b'"format":99'))
        for refused in (await world.resume(parked, approve=True), await world.ask("echo", session="s")):
            assert refused.code == "invoke_failed"
        await redis.set(key, journal)
    assert (await world.resume(parked, approve=True)).code == "ok"


async def errors_reach(replica, count):
    async def reached():
        return await replica.metric("aw_ledger_errors_total") >= count

    await until(reached)


async def test_a_long_outage_makes_no_orphan_of_a_live_run(world):
    world.configure(lease_seconds=1)
    async with Proxy(world.redis_url) as holders, Proxy(world.redis_url) as waiters:
        await world.start(redis=holders.url, concurrency=1)
        running = await world.send("payer", "one", session="s", pay="gate")
        await world.running("pay")
        other = await world.start(redis=waiters.url)
        waiting = await world.send("echo", "two", session="s")
        await until(lambda: other.metric("aw_waiting"))
        holders.close()
        waiters.close()
        world.open_gate()
        await errors_reach(other, 25)  # Five a second: longer than a lease and the wait for an orphan
        waiters.open = True
        await until(other.is_ready)
        holders.open = True
        assert ((await world.answer(running)).code, (await world.answer(waiting)).seen) == (
            "ok",
            ["one", "two"],
        )


async def test_an_outage_doesnt_use_up_the_agents_timeout(world):
    async with Proxy(world.redis_url) as proxy:
        replica = await world.start(redis=proxy.url, warm="*")
        sent = await world.send("punctual", look="gate")
        await world.running("look")
        proxy.close()
        world.open_gate()
        await errors_reach(replica, 35)  # Seven a second, with the lease's renewals
        proxy.open = True
        assert (await world.answer(sent)).code == "ok"


async def test_a_waiter_that_times_out_in_an_outage_leaves_no_orphan(world):
    async with Proxy(world.redis_url) as proxy, world.client(timeout=2) as client:
        replica = await world.start(redis=proxy.url, warm="*", lease_seconds=300)
        await world.send("looker", "one", session="s", look="gate")
        await world.running("look")
        waiting = asyncio.create_task(client.call("echo", "two", session="s"))
        await until(lambda: replica.metric("aw_waiting"))
        proxy.close()
        assert (await waiting).error.code == "timeout"
        proxy.open = True
        world.open_gate()
        assert (await world.ask("echo", "three", session="s")).seen == ["one", "three"]
