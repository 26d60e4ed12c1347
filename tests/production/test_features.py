"""Backlogs, limits, waits and the one response, on clusters and through failovers."""

import asyncio
import json
from collections import Counter
from contextlib import suppress

import nats
import pytest
from redis.asyncio import Redis

from tests.harness.desk import agent, complete, decide, open_desk
from tests.harness.topologies import nats_cluster, redis_cluster, redis_sentinel
from tests.harness.waiting import until
from tests.harness.world import World
from tests.production.test_failover import follow

COUNT = 30


async def work_through(world, fault=None, **settings):
    """Each flow naps, is approved, and waits for a webhook. The fault comes while most are set aside."""
    open_desk(world, support=agent("find", "sleep", 150, "export", on_park="wait"))
    world.limit(t0={"max_concurrency": 2, "requests_per_minute": 1000}, t1={"weight": 3})
    await world.start_many(2, concurrency=2, warm="*", **settings)
    tenants = {f"s{number}": f"t{number % 3}" for number in range(COUNT)}
    flows = [
        await world.send("support", s, session=s, tenant=t, find="gate", timeout=600, nap=0.2)
        for s, t in tenants.items()
    ]
    await world.running("find", 4)
    await world.looked_past(COUNT - 4)
    if fault:
        await fault()
    world.open_gate()

    async def see_through(session, tenant):
        async def approval():
            await asyncio.sleep(0.2)
            park = (await world.operate("status", session, tenant=tenant)).output["parked"]
            return park if park and "calls" in park else None

        assert (await decide(world, await until(approval, 90), tenant=tenant, approve=True)).code == "waiting"
        (token,) = (effect["token"] for effect in world.effects("export") if effect["text"] == session)
        assert (await complete(world, token, tenant=tenant, result=1)).code == "ok"

    await asyncio.gather(*(see_through(*pair) for pair in tenants.items()))
    await until(lambda: all(map(world.answers_to, flows)))
    assert [[answer.code for answer in world.answers_to(flow)] for flow in flows] == [["ok"]] * COUNT
    assert Counter(world.began("refund")) == dict.fromkeys(tenants, 1)


async def test_on_a_redis_cluster(world):
    with redis_cluster(world.folder) as servers:
        world.configure(redis=servers[0].url, redis_cluster="on")
        await work_through(world)

        async def counted():
            return sum(row["turns"] for row in json.loads((await world.cli("usage", "--json"))[1])) == COUNT

        await until(counted)


async def test_through_a_planned_sentinel_failover(world):
    with redis_sentinel(world.folder, 1) as (*_, sentinel):
        follow(world, sentinel)
        async with Redis.from_url(sentinel.url, password="pw-sentinel") as asking:
            await work_through(world, lambda: asking.execute_command("SENTINEL", "FAILOVER", "Main"))


async def test_when_a_jetstream_cluster_loses_the_consumers_leader(redis_url, tmp_path):
    with nats_cluster(tmp_path) as servers:
        world = await World(",".join(server.url for server in servers.values()), redis_url, tmp_path).open()

        async def stop_the_leader():
            leader = (await world.js.consumer_info(world.stream, "agentic-workers")).cluster.leader
            await world.nc.request(
                f"$JS.API.CONSUMER.LEADER.STEPDOWN.{world.stream}.agentic-workers", b"", 10
            )

            async def has_another():
                with suppress(nats.errors.Error):
                    info = await world.js.consumer_info(world.stream, "agentic-workers")
                    return info.cluster.leader not in (None, leader)

            await until(has_another)

        try:
            await work_through(world, stop_the_leader, stream_replicas=3, lease_seconds=5)
        finally:
            await world.close()


@pytest.mark.parametrize("more", ["", "feature_flags {js_ack_fc_v2: true}"], ids=["v1 acks", "v2 acks"])
async def test_with_the_documented_permissions(documented, more):
    world = documented(more)
    await world.open(user="caller", password="change-me")
    await work_through(world, nats_user="worker", nats_password="change-me")
    await world.nc.close()
    assert "Violation" not in next(world.folder.glob("nats-*.log")).read_text()


async def test_a_forget_leaves_a_clusters_streams_working(redis_url, tmp_path):
    with nats_cluster(tmp_path) as servers:
        world = await World(",".join(server.url for server in servers.values()), redis_url, tmp_path).open()
        try:
            open_desk(world, payer=agent(50))
            await world.start(stream_replicas=3)
            for session in ("first", "second"):
                await world.ask("payer", session=session)
                await world.drained()
                output = (await world.operate("forget", session)).output
                assert (output.get("not_erased"), output["erased"]["audit"]) == (None, 2)
        finally:
            await world.close()
    assert not any("Resetting stream" in log.read_text() for log in tmp_path.glob("nats-*.log"))
