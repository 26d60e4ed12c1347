"""With NATS, Redis or the replicas away."""

import asyncio
import signal

import pytest
from redis.crc import key_slot

from aw_bridge.protocol.sessions import session_tag
from tests.harness.proxy import Proxy
from tests.harness.topologies import redis_cluster
from tests.harness.waiting import until


@pytest.mark.parametrize("server", ["nats", "redis"])
async def test_routes_and_pages_say_which_server_is_away(own_world, own_console, server):
    world, console, name = own_world, own_console, {"nats": "NATS", "redis": "Redis"}[server]
    await world.start()
    route, park = (await console.turn("clerk")).park
    await console.turn("exporter")
    await world.drained()
    getattr(world, f"{server}_server").stop()

    async def noticed():
        return (await console.get("/v1/status")).json[server] != "ok"

    await until(noticed)
    form = {"data": park | {"choice": "approve"}}
    answers = await asyncio.gather(
        console.turn("talk"),
        console.post(route, park | {"approve": True}),
        console.post(route.replace("resume", "cancel")),
        console.post("/v1/forget", {"session": "s"}),
        console.post(f"/v1/waits/{world.effects('export')[0]['token']}", {"result": 1}),
        console.request("POST", route.replace("/v1/runs", "/inbox").removesuffix("/resume"), **form),
    )
    assert [(answer.status, name in answer.text) for answer in answers] == [(503, True)] * 6
    reads = [await console.get(path) for path in ("/v1/runs", "/v1/usage", "/inbox", "/runs")]
    assert {answer.status for answer in reads} == {503 if server == "redis" else 200}
    assert ('role="status">NATS can' in reads[2].text) == (server == "nats")
    assert [answer.text for answer in answers if "127.0.0.1" in answer.text] == []
    overview = await console.get("/overview", health=1)
    assert (
        overview.status,
        f"while {name} is away" in overview.text,
        (await console.get("/healthz")).status,
    ) == (200, True, 200)

    getattr(world, f"{server}_server").start()

    async def taken():
        return (await console.post(route, park | {"approve": True})).status != 503

    await until(taken)
    await console.runs(1, state="ended")
    assert len(world.effects("refund")) == 1


async def test_decisions_wait_for_a_replica_and_the_first_is_made(world, console):
    replica = await world.start()
    route, park = (await console.turn("clerk")).park
    await console.turn("exporter")
    await replica.terminate()
    page = route.replace("/v1/runs", "/inbox").removesuffix("/resume")
    first = asyncio.create_task(console.request("POST", page, "approver", data=park | {"choice": "approve"}))
    await until(world.queued)
    second = await console.request("POST", page, data=park | {"choice": "deny"})
    assert "Your decision is stored" in (await console.request("GET", (await first).headers["Location"])).text
    hook = await console.post(f"/v1/waits/{world.effects('export')[0]['token']}", {"result": 1})
    assert (second.status, hook.status) == (303, 202)
    console.process.kill()
    await world.start()
    await world.drained()
    await (await console.start()).runs(2, state="ended")
    assert [effect["by"] for effect in world.effects("refund")] == ["approver"]


async def test_a_decision_whose_receipt_is_lost_is_made_once(world, console):
    await world.start()
    async with Proxy(world.nats_url) as proxy:
        await console.start(nats=proxy.url)
        route, park = (await console.turn("clerk")).park
        proxy.deaf_after = b"aw.resume"
        deciding = asyncio.create_task(console.post(route, park | {"approve": True}))
        await world.running("refund")
        proxy.deaf_after = None
        proxy.cut()
        assert ((await deciding).code, len(world.effects("refund"))) == ("ok", 1)


async def test_a_decision_that_cannot_fit_is_refused_with_no_replica_up(world, console):
    replica = await world.start()
    (budget, over), (approval, asked) = (
        (await console.turn("thrifty")).park,
        (await console.turn("clerk")).park,
    )
    await replica.terminate()
    answers = [
        await console.post(budget, over | {"extend": {"steps": 1.5}}),
        await console.post(approval, asked | {"approve": True, "edit": {"c2": {"amount": "all"}}}),
    ]
    assert ([answer.status for answer in answers], await world.queued()) == ([422, 422], 0)


async def test_in_core_mode_nothing_is_called_stored_until_a_replica_answers(world, console):
    replica = await world.start(jetstream="off")
    await console.start(jetstream="off")
    route, park = (await console.turn("clerk")).park
    await console.turn("exporter")
    replica.signal(signal.SIGSTOP)
    page = route.replace("/v1/runs", "/inbox").removesuffix("/resume")
    answers = await asyncio.gather(
        console.request("POST", page, data=park | {"choice": "approve"}),
        console.post(f"/v1/waits/{world.effects('export')[0]['token']}", {"result": 1}),
    )
    assert [(answer.status, "safe to send it again" in answer.text) for answer in answers] == [
        (503, True)
    ] * 2


async def test_a_shard_that_is_away_hides_only_its_own_runs(world, console):
    def shard(key):
        return (key_slot(key.encode()) > 5460) + (key_slot(key.encode()) > 10922)

    # The shard that goes away has every list but that of the parks.
    away, lists = 2, ("parked", "runs", "running", "with_human")
    prefix = next(
        prefix
        for prefix in map(str, range(10_000))
        if [shard(f"{prefix}:{name}") for name in lists] == [1, away, away, away]
    )
    with redis_cluster(world.folder, "--cluster-require-full-coverage", "no") as servers:
        world.configure(redis=servers[0].url, redis_cluster="on", redis_prefix=prefix)
        await asyncio.gather(console.start(), world.start())
        shards = {f"s{n}": shard(session_tag("default", "default", f"s{n}")) for n in range(9)}
        for session in shards:
            await console.turn("clerk", session=session)
        servers[away].stop()
        inbox, hidden = (await console.get("/inbox")).text, [*shards.values()].count(away)
        assert (inbox.count("asks to refund"), inbox.count("part of Redis is away")) == (9 - hidden, hidden)
        statuses = {n: (await console.turn("talk", session=session)).status for session, n in shards.items()}
        assert statuses == {n: 503 if n == away else 200 for n in range(3)}
