"""Whatever befalls the fleet, requests that were set aside are answered, once each and in their sessions' order."""

import asyncio
import time

import pytest

from aw_bridge.protocol.sessions import session_tag
from tests.harness.proxy import Proxy
from tests.harness.waiting import until

SESSIONS, LENGTH = 12, 5


async def backlog(world, replicas=2, **fields):
    """Every slot is held by a turn that waits at the gate."""
    world.configure(concurrency=2)
    started = await world.start_many(replicas)
    for _ in range(2 * replicas):
        await world.send("looker", look="gate")
    await world.running("look", 2 * replicas)
    sent = {}
    for number in range(LENGTH):
        for session in range(SESSIONS):
            options = {"session": f"s{session}", "tenant": f"t{session % 3}", "fields": fields}
            sent[await world.send("payer", f"{session} {number}", **options)] = session
        await world.looked_past(len(sent))
    return started, sent


async def check(world, sent):
    await until(lambda: all(map(world.answers_to, sent)), 90)
    await world.drained()
    assert [[answer.code for answer in world.answers_to(one)] for one in sent] == [["ok"]] * len(sent)
    for session in range(SESSIONS):
        own = [text for text in world.began("pay") if text.startswith(f"{session} ")]
        assert own == [f"{session} {number}" for number in range(LENGTH)]


@pytest.mark.parametrize("how", ["kill", "terminate"])
async def test_after_every_replica_has_gone(world, how):
    world.configure(drain_seconds=0)
    replicas, sent = await backlog(world)
    for replica in replicas:
        replica.kill() if how == "kill" else await replica.terminate()
    world.open_gate()
    replacements = await world.start_many(2)
    await check(world, sent)
    assert sum([await one.metric('aw_recoveries_total{cause="crash"}') for one in replacements]) <= 4


@pytest.mark.parametrize("how", ["terminate", "kill"])
async def test_after_nats_restarts(own_world, how):
    world = own_world
    replicas, sent = await backlog(world)
    getattr(world.nats_server.process, how)()
    await asyncio.to_thread(world.nats_server.process.wait)
    await until(lambda: not world.nc.is_connected)
    world.nats_server.start()
    await until(lambda: world.nc.is_connected)
    await world.nc.flush()
    for replica in replicas:
        await replica.ready()
    world.open_gate()
    await check(world, sent)


@pytest.mark.parametrize("lost", ["{backlog*", "*:aside", "*"])
async def test_after_redis_loses_the_hints(world, lost):
    _, sent = await backlog(world)
    async with world.redis() as redis:
        assert await redis.delete(*await redis.keys(f"{world.name}:{lost}"))
    world.open_gate()
    await check(world, sent)


async def test_after_redis_loses_everything_once_they_have_been_set_aside_again(world):
    _, sent = await backlog(world)
    await world.looked_past(len(sent) + SESSIONS)
    async with world.redis() as redis:
        assert await redis.delete(*await redis.keys(f"{world.name}:*"))
    world.open_gate()
    await check(world, sent)


@pytest.mark.parametrize("damaged", ["{backlog*:rota", "*:aside"])
async def test_after_the_hints_are_damaged(world, damaged):
    _, sent = await backlog(world)
    async with world.redis() as redis:
        await redis.mset(dict.fromkeys(await redis.keys(f"{world.name}:{damaged}"), "rubbish"))
    world.open_gate()
    await check(world, sent)


async def test_when_nobody_is_left_to_recall_them(world):
    replicas, sent = await backlog(world, deadline_ms=60_000)
    for replica in replicas:
        replica.kill()
    world.open_gate()
    await world.start_many(2, fair="off")
    later = await world.send("echo", "last", session="s0", tenant="t0")
    await check(world, sent)
    assert (await world.answer(later)).seen == [*(f"0 {number}" for number in range(LENGTH)), "last"]


async def test_behind_a_turn_that_the_previous_release_is_running(world, previous):
    await world.start(concurrency=1, **previous)
    first = await world.send("looker", "first", session="s", look="gate")
    await world.running("look")
    await world.start(concurrency=1)
    await world.send("looker", look="second gate")
    await world.running("look", 2)
    second = await world.send("echo", "second", session="s")
    await world.looked_past(1)
    world.open_gate("second gate")
    world.open_gate()
    assert ((await world.answer(first)).code, (await world.answer(second)).seen) == (
        "ok",
        ["first", "second"],
    )


@pytest.mark.parametrize("ledger", [{}, {"redis": ""}], ids=["redis", "memory"])
async def test_requests_are_not_taken_for_crashes_however_often_they_come_back(world, ledger):
    world.configure(lease_seconds=0.5, **ledger)
    replica = await world.start(concurrency=1)
    await world.send("looker", look="gate")
    await world.running("look")
    sent = await world.send("payer")
    await world.looked_past(3)
    world.open_gate()
    assert ((await world.answer(sent)).code, len(world.effects("pay"))) == ("ok", 1)
    assert await replica.metric('aw_recoveries_total{cause="crash"}') == 0


async def test_a_replica_with_the_ledger_in_memory_hands_them_back_when_it_stops(world):
    world.configure(redis="", lease_seconds=300, drain_seconds=0, concurrency=1)
    replica = await world.start()
    await world.send("looker", look="gate")
    await world.running("look")
    sent = [await world.send("echo", str(number), session="s") for number in range(5)]
    await world.looked_past(5)
    assert await replica.terminate() == 0
    world.open_gate()
    await world.start()
    assert (await world.answer(sent[-1])).seen == [*"01234"]


async def test_their_deadlines_hold(world):
    world.configure(lease_seconds=60, concurrency=1, drain_seconds=0)
    await world.start()
    await world.send("looker", look="gate")
    await world.running("look")
    first = await world.send("echo", session="s")
    deadlines = [600, 2500, 4000]
    began = time.monotonic()
    sent = [
        await world.send("payer", session=s, fields={"deadline_ms": ms}) for ms in deadlines for s in "sst"
    ]
    await world.looked_past(1 + len(sent))
    # A response on the shared subject is sent only before the deadline.
    answers = [await world.answer(one) for one in sent]
    assert time.monotonic() - began > deadlines[-1] / 1000 - 0.5
    assert ([answer.code for answer in answers], await world.dead_letters()) == (["timeout"] * 9, [])
    world.open_gate()
    assert (await world.answer(first)).code == "ok"
    assert ((await world.ask("echo", session="s")).code, world.effects("pay")) == ("ok", [])


@pytest.mark.parametrize("how", ["purged", "deleted"])
async def test_a_session_goes_on_when_the_stream_has_lost_its_requests(world, how):
    replica = await world.start(concurrency=1, lease_seconds=300)
    await world.send("looker", look="gate")
    await world.running("look")
    for _ in range(3):
        await world.send("payer", session="s")
    await world.looked_past(3)
    await (world.js.purge_stream if how == "purged" else world.js.delete_stream)(world.stream)
    await world.cli("setup")
    await replica.ready()
    sent = [await world.send("echo", str(number), session="s") for number in range(5)]
    world.open_gate()
    assert ((await world.answer(sent[-1])).seen, world.effects("pay")) == ([*"01234"], [])


async def test_after_the_consumer_is_deleted(world):
    _, sent = await backlog(world)
    await world.js.delete_consumer(world.stream, "agentic-workers")
    world.open_gate()
    await check(world, sent)


async def test_a_deadline_holds_when_only_the_sessions_hint_is_lost(world):
    await world.start(concurrency=1, lease_seconds=300)
    await world.send("looker", look="gate")
    await world.running("look")
    sent = await world.send("echo", session="s", fields={"deadline_ms": 4000})
    await world.looked_past(1)
    async with world.redis() as redis:
        assert await redis.delete(await world.key("aside"))
    world.open_gate()
    assert (await world.answer(sent)).code == "ok"


async def test_a_request_that_times_out_while_redis_is_away_leaves_its_session_free(world):
    async with Proxy(world.redis_url) as proxy:
        await world.start(redis=proxy.url, concurrency=1, lease_seconds=300)
        await world.send("looker", look="gate")
        await world.running("look")
        sent = [
            await world.send("echo", session="s", fields=fields) for fields in ({"deadline_ms": 2500}, {})
        ]
        await world.looked_past(2)
        proxy.close()
        assert (await world.answer(sent[0])).code == "timeout"
        proxy.open = True
        world.open_gate()
        assert (await world.answer(sent[1])).code == "ok"


async def test_a_timeout_isnt_retryable_if_its_heartbeats_reach_the_server_but_not_the_consumer(strict_world):
    world = strict_world
    await world.cli("setup")
    async with Proxy(world.redis_url) as proxy:
        proxy.close()
        replica = world.spawn(redis=proxy.url, nats=world.nats_url.replace("//", "//worker:pw@"))
        await until(lambda: replica.logged("serving"))
        await world.listen(inbox := world.nc.new_inbox())
        sent = await world.send("payer", headers={"Aw-Reply-To": inbox}, fields={"deadline_ms": 4000})
        await replica.reaches("aw_in_flight", 1)
        await world.js.delete_consumer(world.stream, "agentic-workers")  # This user can't make it again.
        error = (await world.answer(sent)).body["error"]
    assert (error["code"], error["retryable"]) == ("timeout", False)


@pytest.mark.parametrize("unheard", [b'"late default"', b'"hints":["late '], ids=["set aside", "listed"])
async def test_a_request_that_may_have_been_recalled_elsewhere_isnt_called_safe_to_retry(world, unheard):
    async with Proxy(world.redis_url) as proxy:
        await world.start(redis=proxy.url, concurrency=1)
        await world.send("looker", look="gate")
        await world.running("look")
        proxy.deaf_after = unheard
        answer = await world.ask("payer", tenant="late", fields={"deadline_ms": 2500})
        assert (proxy.deafened, answer.code, answer.body["error"]["retryable"]) == (True, "timeout", False)
        proxy.deaf_after = None
        world.open_gate()
        await world.drained()
    assert not world.began("pay")


async def test_under_proceed_such_a_one_gives_up_its_place_in_its_session(world):
    async with Proxy(world.redis_url) as proxy:
        await world.start(redis=proxy.url, concurrency=1, on_ledger_error="proceed")
        await world.send("looker", look="gate")
        await world.running("look")
        proxy.deaf_after = b'"late default"'
        answer = await world.ask("payer", tenant="late", session="s", fields={"deadline_ms": 2500})
        assert (proxy.deafened, answer.code) == (True, "timeout")
        proxy.deaf_after = None

        async def has_left():
            async with world.redis() as redis:
                fields = await redis.hkeys(f"{world.name}:{{{session_tag('late', 'default', 's')}}}")
                return not any(field.startswith(b"q:") for field in fields)

        await until(has_left, 20)
