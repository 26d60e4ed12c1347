"""Strange messages, adopted queues, and NATS going away."""

import asyncio
import json

import pytest
from nats.js.api import ConsumerConfig

from tests.harness.proxy import Proxy
from tests.harness.waiting import until


async def publish_raw(world, head, body, reply=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(world.nats_url.rpartition(":")[2]))
    subject = f"{world.root}.request.v1".encode()
    writer.write(b'CONNECT {"headers": true, "verbose": false}\r\n')
    writer.write(
        b"HPUB %b %b %d %d\r\n%b%b\r\nPING\r\n" % (subject, reply, len(head), len(head + body), head, body)
    )
    await reader.readuntil(b"PONG\r\n")
    writer.close()


@pytest.mark.parametrize("mode", ["on", "off"])
async def test_no_message_stops_deafens_or_wedges_a_replica(world, mode):
    replica = await world.start(jetstream=mode, concurrency=1)
    good, start = b'{"target": "plain"}', b"NATS/1.0\r\n"
    served = [
        (b"NATS/1.0", good),
        (b"NATS/1.0 408 Request Timeout\r\n\r\n", good),
        (start + b"Status: 404\r\nno colon\r\n\xff: \xff\r\n\r\n", good),
        (start + b"\r\n", b'{"target": "plain", "deadline_ms": 18446744073709551615, "input": [NaN, 1e999]}'),
        (start + b"\r\n", b'{"target": "plain", "input": ' + b'{"a":' * 198 + b"1" + b"}" * 199),
    ]
    refused = [
        (start + b"\r\n", b""),
        (start + b"\r\n", b"\xff" * (2**20 - 12)),
        (start + b"\r\n", b"[" * 100_000),
        (start + b"Greentic-Correlation-Id: " + b"c" * 60_000 + b"\r\n\r\n", good),
        (start + b"Aw-Reply-To: _INBOX." + b"r" * 5000 + b"\r\n\r\n", good),
        (start + b"Aw-Reply-To: $JS.API.STREAM.DELETE." + world.stream.encode() + b"\r\n\r\n", good),
        (start + b"Greentic-Tenant: ../*\x1b[2J\r\n\r\n", good),
    ]
    for head, body in served + refused:
        await publish_raw(world, head, body)
    await publish_raw(world, start + b"\r\n", b"{", reply=b"\xff\x0c")
    assert (await world.ask("echo")).code == "ok"
    await until(lambda: len(world.answers) == len(served) + len(refused) + 2)
    assert sorted(answer.code for answer in world.answers) == ["invalid_request"] * 8 + ["ok"] * 6
    assert len(replica.logged("serving")) == 1
    assert "\x1b" not in replica.text
    if mode == "on":
        await world.drained()
        assert [letter["cut"] for letter in await world.dead_letters()] == [False] * 6 + [True, False]
    else:
        assert len(replica.logged("dead letter not stored", reason="invalid_request")) == 8


async def test_an_existing_queue_is_adopted_with_its_backlog(world):
    await world.js.add_stream(name=world.stream, subjects=[f"{world.root}.request.v1"], retention="workqueue")
    config = ConsumerConfig(durable_name="agentic-workers", ack_wait=7, max_deliver=5, description="theirs")
    await world.js.add_consumer(world.stream, config)
    waiting = await world.send("echo")
    replica = await world.start(subjects=f"{world.root},{world.root}b")
    assert (await world.answer(waiting)).code == "ok"
    config = (await world.js.consumer_info(world.stream, "agentic-workers")).config
    assert (config.ack_wait, config.description, config.max_deliver) == (7, "theirs", -1)
    assert '"max_deliver":5' in replica.text
    assert "served in core mode" in replica.text
    assert json.loads(
        (await world.nc.request(f"{world.root}b.request.v1", b'{"target": "echo", "input": {}}', 30)).data
    )["ok"]


async def test_an_adopted_stream_that_captures_responses_doesnt_answer_them(world):
    await world.js.add_stream(name=world.stream, subjects=[f"{world.root}.>"], retention="workqueue")
    await world.start()
    assert (await world.ask("echo")).code == "ok"
    await world.drained()
    assert len(world.answers) == 1


async def test_a_consumer_that_cant_be_used_is_named_by_readyz(world):
    await world.js.add_stream(name=world.stream, subjects=[f"{world.root}.request.v1"])
    await world.js.add_consumer(
        world.stream, durable_name="agentic-workers", deliver_subject=f"{world.root}.push"
    )
    replica = world.spawn()
    await until(lambda: replica.logged("can't take requests"))
    assert await replica.get("/readyz") == (
        503,
        "the consumer agentic-workers must be a pull consumer with explicit acks\n",
    )


@pytest.mark.parametrize("what", ["consumer", "stream"])
async def test_a_deleted_queue_is_made_again(world, what):
    await world.start()
    running = await world.send("payer", pay="gate")
    await world.running("pay")
    await (
        world.js.delete_stream(world.stream)
        if what == "stream"
        else world.js.delete_consumer(world.stream, "agentic-workers")
    )

    async def pulling():
        found = await world.nc.request(f"$JS.API.CONSUMER.INFO.{world.stream}.agentic-workers", b"", 10)
        return json.loads(found.data).get("num_waiting")

    await until(pulling)
    later = await world.send("looker", look="second gate")
    await world.running("look")
    world.open_gate()
    assert (await world.answer(running)).code == "ok"
    assert (await world.ask("echo")).code == "ok"

    async def only_the_later_is_left():
        return await world.queued() == 1

    await until(only_the_later_is_left)
    world.open_gate("second gate")
    await world.answer(later)
    await world.drained()
    assert len(world.effects("pay")) == 1


async def test_nats_may_be_away_at_the_start_and_restart_mid_turn(own_world):
    world = own_world
    world.nats_server.stop()
    replica = world.spawn()
    assert (await replica.get("/healthz"))[0] == 200
    await until(lambda: replica.logged("waiting for NATS"))
    assert "can't reach NATS" in (await replica.get("/readyz"))[1]
    world.nats_server.start()
    await replica.ready()
    await until(lambda: world.nc.is_connected)
    async with world.client() as client:
        call = asyncio.create_task(client.call("payer", "hi", input={"pay": "gate"}))
        await world.running("pay")
        world.nats_server.stop()
        world.open_gate()
        await until(lambda: replica.logged("dispatch"))
        world.nats_server.start()
        assert (await call).ok
    await until(lambda: world.nc.is_connected)
    await world.drained()
    assert len(world.effects()) == 1


@pytest.mark.parametrize(("lost", "answers"), [(b".response.v1", 1), (b"+ACK", 2)])
async def test_a_link_that_breaks_on_the_reply_or_the_ack_loses_nothing(world, lost, answers):
    async with Proxy(world.nats_url) as proxy:
        await world.start(nats=proxy.url)
        proxy.cut_on = lost
        await world.ask("payer")
        await world.drained()
        assert (proxy.cuts, len(world.effects())) == (1, 1)
    assert [answer.body for answer in world.answers] == [world.answers[0].body] * answers


async def test_a_redelivery_whose_first_holder_lives_is_put_back_unanswered(world):
    async with Proxy(world.nats_url) as proxy:
        await world.start(nats=proxy.url)
        sent = await world.send("payer", pay="gate")
        await world.running("pay")
        proxy.close()
        second = await world.start()
        await until(lambda: second.logged("dispatch", outcome="put_back"))
        assert world.answers == []
        world.open_gate()
        assert (await world.answer(sent)).replayed
    assert len(world.effects()) == 1


async def test_a_consumer_that_is_away_reads_every_outcome_once(world):
    world.configure(results_stream=f"{world.name}-results")
    first, _ = await world.start_many(2)
    for number in range(1500):
        await world.send("plain", id=str(number), fields={"mode": "fire_and_forget"} if number % 2 else None)
        if number == 750:
            await until(lambda: first.logged("dispatch"))
            first.kill()
    await world.send("plain", id="7")
    await world.drained()
    reader = await world.js.pull_subscribe(
        f"{world.name}-results.results", "reader", config=ConsumerConfig(ack_policy="none")
    )
    kept = []
    while len(kept) < 1500:
        kept += await reader.fetch(min(500, 1500 - len(kept)), timeout=30)
    assert sorted(int(message.headers["Greentic-Dispatch-Id"]) for message in kept) == list(range(1500))
    assert all(json.loads(message.data)["ok"] for message in kept)
    assert (await world.js.stream_info(f"{world.name}-results")).state.messages == 1500


async def test_a_full_replicas_ack_deletes_nothing_from_a_stream_made_again(world):
    await world.start(concurrency=1)
    await world.send("looker", look="gate")
    await world.running("look")
    await world.js.delete_stream(world.stream)
    await world.cli("setup")
    sent = [await world.send("echo") for _ in range(3)]
    await world.nc.flush()
    world.open_gate()
    assert [(await world.answer(one)).code for one in sent] == ["ok"] * 3


async def test_acks_that_a_killed_server_forgot_dont_starve_the_queue(own_world):
    world, server = own_world, own_world.nats_server

    async def restart(meanwhile):
        server.process.terminate()
        server.process.wait()
        meanwhile()
        await until(lambda: not world.nc.is_connected)
        server.start()
        await until(lambda: world.nc.is_connected)

    await world.cli("setup", lease_seconds=1)
    older = await world.send("looker", look="gate")
    for _ in range(299):
        await world.send("echo")
    taken = await (await world.js.pull_subscribe_bind("agentic-workers", world.stream)).fetch(300, timeout=30)
    saved = []
    await restart(lambda: saved.append(next(world.folder.rglob("agentic-workers/o.dat")).read_bytes()))
    for message in taken[1:]:
        await message.ack_sync(10)
    await restart(lambda: next(world.folder.rglob("agentic-workers/o.dat")).write_bytes(saved[0]))

    async def cleared():
        return (await world.js.consumer_info(world.stream, "agentic-workers")).num_ack_pending == 1

    await world.start()
    await until(cleared)
    assert ((await world.ask("echo")).code, await world.queued() > 0) == ("ok", True)
    world.open_gate()
    assert (await world.answer(older)).code == "ok"


async def test_in_core_mode_a_replica_is_serving_only_once_the_server_has_its_subscription(world):
    async with Proxy(world.nats_url) as proxy:
        proxy.bytes_per_second = 500
        replica = world.spawn(nats=proxy.url, jetstream="off")
        await until(lambda: replica.logged("serving"))
        assert (await world.ask("echo")).code == "ok"
