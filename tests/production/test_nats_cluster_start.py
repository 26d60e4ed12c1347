"""Replicas that start together, each on its own server of a JetStream cluster."""

from contextlib import suppress

import nats

from tests.harness.topologies import nats_cluster
from tests.harness.waiting import until
from tests.harness.world import World
from tests.service.test_consumer import NAME, config_of, unlimited, use_up
from tests.service.test_sole_replica import writers


async def on_a_cluster(servers, redis_url, folder):
    world = await World(",".join(server.url for server in servers.values()), redis_url, folder).open()
    subjects = [f"{world.root}.request.v1"]

    async def made():
        with suppress(nats.errors.Error):
            await world.js.add_stream(
                name=world.stream, subjects=subjects, retention="workqueue", num_replicas=3
            )
            limited = {"max_deliver": 1, "ack_wait": 3, "filter_subject": subjects[0]}
            return await world.js.add_consumer(world.stream, durable_name=NAME, **limited)

    await until(made)
    return world


async def test_replicas_that_start_together_replace_a_limited_consumer(redis_url, tmp_path):
    with nats_cluster(tmp_path) as servers:
        world = await on_a_cluster(servers, redis_url, tmp_path)
        try:
            sent = [await use_up(world)] + [await world.send("payer") for _ in range(10)]
            for replica in [world.spawn(nats=server.url) for server in servers.values()]:
                await replica.ready()
            assert {(await world.answer(one)).code for one in sent} == {"ok"}
            assert (len(world.began("pay")), await config_of(world)) == (11, unlimited(world))
        finally:
            await world.close()


async def test_with_no_redis_one_serves(redis_url, tmp_path):
    with nats_cluster(tmp_path) as servers:
        world = await on_a_cluster(servers, redis_url, tmp_path)
        try:
            replicas = [world.spawn(nats=server.url, redis="") for server in servers.values()]
            (serving,) = await until(lambda: [replica for replica in replicas if replica.logged("serving")])
            assert await writers(world) == [serving.pid] * 20
        finally:
            await world.close()
