"""Nothing that is read back from NATS is over `max_payload`, since a leaf node would close its link for that."""

import asyncio
import json
from contextlib import aclosing, suppress

import pytest
from nats.js.api import ObjectMeta, ObjectMetaOptions

from aw_bridge.connection.access import NatsAccess
from aw_bridge.connection.link import connect
from aw_bridge.jetstream.objects import BUCKET, Objects
from aw_bridge.jetstream.topology import Topology
from aw_bridge.worker.stale_acks import _ack_what_is_gone
from aw_serve.local_servers import LocalServer, free_port, nats_server
from tests.harness.previous import previous_release
from tests.harness.proxy import Proxy
from tests.harness.topologies import needs_nats
from tests.harness.waiting import until
from tests.harness.world import World

LIMIT = 2**16
LARGE = "x" * 60_000
PADDINGS = ["x" * size for size in (10, 47_500, 48_300, 48_900, 49_200, LIMIT - 300)]
"""Around the size whose base64 just fits, and up to the largest that can be sent."""


@pytest.fixture
async def world(redis_url, tmp_path):
    """Its replicas and commands reach JetStream through a leaf node."""
    link, port = free_port(), free_port()
    both = f'max_payload: {LIMIT}\ndefault_js_domain: {{"$G": ""}}\n'
    (hub := tmp_path / "hub.conf").write_text(f'{both}leafnodes {{listen: "127.0.0.1:{link}"}}')
    (leaf := tmp_path / "leaf.conf").write_text(
        f'{both}listen: "127.0.0.1:{port}"\nleafnodes {{remotes: [{{url: "nats://127.0.0.1:{link}"}}]}}'
    )
    with (
        nats_server(tmp_path, "-c", str(hub)) as hub,
        LocalServer(["nats-server", "-c", str(leaf)], "nats", port, tmp_path) as leaf,
    ):

        async def linked():
            with suppress(ConnectionError):
                async with aclosing(await connect(NatsAccess((leaf.url,)))) as socket:
                    return await socket.request(b"$JS.API.INFO")

        await until(linked)  # nats-server may lose a subscription that is made while the link forms.
        async with Proxy(leaf.url) as proxy:
            sizes = [0]
            proxy.on_frame = lambda frame: sizes.append(len(frame.head) + len(frame.body))
            world = await World(hub.url, redis_url, tmp_path).open()
            world.configure(nats=proxy.url)
            async with aclosing(await connect(NatsAccess((proxy.url,)))) as world.socket:
                yield world
            await world.close()
            assert max(sizes) <= LIMIT


async def fill(world, replicas, **settings):
    """Start replicas whose only slot is taken until the gate opens."""
    started = await world.start_many(replicas, concurrency=1, lease_seconds=300, **settings)
    for number in range(replicas):
        await world.send("looker", look="gate")
        await world.running("look", number + 1)
    return started


@pytest.mark.parametrize(("replicas", "redis"), [(1, {"redis": ""}), (2, {})], ids=["memory", "redis"])
async def test_requests_that_were_set_aside_are_taken_back_in_order(world, replicas, redis):
    await fill(world, replicas, **redis)
    sent = []
    for number, padding in enumerate(PADDINGS):
        sent.append(await world.send("payer", str(number), session="s", padding=padding))
        await world.looked_past(len(sent))
    world.open_gate()
    await world.drained()
    assert [[answer.code for answer in world.answers_to(one)] for one in sent] == [["ok"]] * len(sent)
    assert world.began("pay") == [*"012345"]


async def test_large_requests_get_their_tenants_share_of_the_slots(world):
    world.wait_for_redeliveries()
    await fill(world, 1)
    for size, padding in [("small", "")] * 9 + [("large", LARGE)] * 3:
        await world.send("payer", size, tenant=size, padding=padding)
    await world.looked_past(12)
    world.open_gate()
    await world.drained()
    assert world.began("pay")[:7].count("large") == 3


async def test_a_request_that_an_earlier_release_set_aside_is_taken_back(world):
    (old,) = await fill(world, 1, drain_seconds=0, **previous_release(world.folder / "old", "84e66b9"))
    sent = await world.send("echo", padding=LARGE)
    await world.looked_past(1)
    assert await old.terminate() == 0
    world.open_gate()
    await world.start(lease_seconds=300)
    assert (await world.answer(sent)).code == "ok"


@pytest.mark.parametrize("retention", ["workqueue", "limits"])
async def test_status_gives_the_age_of_a_large_request(world, retention):
    await world.js.add_stream(name=world.stream, subjects=[f"{world.root}.request.v1"], retention=retention)
    replica = await world.start()
    await world.ask("echo")
    await replica.terminate()
    clock = asyncio.get_running_loop().time
    began = clock()
    await world.send("echo", padding=LARGE)
    found = json.loads((await world.cli("status", "--json"))[1])
    assert (found["nats"], found["waiting"] + found["in_progress"]) == ("ok", 1)
    assert 0 < found["oldest_seconds"] < clock() - began


async def test_large_dead_letters_are_listed_retried_and_forgotten(world):
    await world.cli("setup")
    for padding in ("", LARGE, "", LARGE):
        await world.send("echo", session="s", padding=padding, fields={"deadline_ms": 1})
    await world.start()
    await world.drained()
    letters = await world.dead_letters()
    assert [(letter["number"], letter["cut"]) for letter in letters] == [(n, False) for n in (4, 3, 2, 1)]
    (large, _) = [n for n in "1234" if LARGE in (await world.cli("dead", "show", n))[1]]
    assert (await world.cli("dead", "retry", large))[0] == 0
    assert len(await world.dead_letters()) == 3
    await world.operate("forget", "s")
    assert await world.dead_letters() == []

    async def no_consumer_is_left():
        return not (await world.js.stream_info(f"{world.stream}-dead")).state.consumer_count

    await until(no_consumer_is_left, 10)


async def test_a_callers_object_is_read_whatever_the_size_of_its_chunks(world):
    store, data = await world.js.create_object_store(BUCKET), bytes(range(256)) * 600
    for size in (20_000, LIMIT):
        meta = ObjectMeta(name="file", options=ObjectMetaOptions(max_chunk_size=size))
        stored = await store.put("file", data, meta)
        assert await Objects(world.socket).get("file", len(data), stored.digest) == data


async def test_more_uploads_than_one_answer_can_list_expire(world):
    objects = Objects(world.socket)
    for number in range(400):
        await objects.put(world.root, "default", f"{number:032}", b"file")
    world.serve_agents(reader={"llm": {"provider": "mock", "script": ["ok"]}, "attachments": True})
    await world.start(session_ttl_seconds=1, warm="*")

    async def none_are_left():
        return not (await world.js.stream_info(f"OBJ_{BUCKET}")).state.messages

    await until(none_are_left)


@pytest.mark.parametrize("gaps", [2, 20_000])
async def test_stale_acks_are_cleared_however_many_gaps_the_queue_has(world, gaps):
    if gaps > 2:
        needs_nats(2, 10)
    await world.js.add_stream(name=world.stream, subjects=["first", "kept", "gone"])
    for subject in ("first", "kept", *["gone"] * gaps):
        await world.nc.publish(subject, b"")
    await world.js.publish("kept", b"")
    for subject in ("first", "gone"):
        await world.js.purge_stream(world.stream, subject=subject)
    acks = await world.nc.subscribe("$JS.ACK.>")
    await world.nc.flush()
    await _ack_what_is_gone(world.socket, Topology(stream=world.stream), 1, 6)
    expected = ["1", "3", "4"] if gaps == 2 else ["1"]
    assert [(await acks.next_msg(10)).subject.split(".")[5] for _ in expected] == expected


async def test_a_user_that_may_make_no_consumer_still_reads_large_messages(bare):
    denied = '["$JS.API.CONSUMER.CREATE.>", "$JS.API.STREAM.INFO.queue"]'
    users = f"{{user: admin}}, {{user: me, password: pw, permissions: {{publish: {{deny: {denied}}}}}}}"
    world = await bare(
        f"max_payload: {LIMIT}\nno_auth_user: admin\nauthorization {{users: [{users}]}}"
    ).open()
    world.configure(stream="queue")
    replica = await world.start()
    await world.ask(None, LARGE)
    await replica.terminate()
    await world.send("echo", LARGE)
    world.configure(nats_user="me", nats_password="pw")
    assert [letter["cut"] for letter in await world.dead_letters()] == [False]
    assert json.loads((await world.cli("status", "--json"))[1])["oldest_seconds"] > 0
    await world.close()


@pytest.mark.parametrize("how", ["purged", "deleted"])
async def test_a_large_request_that_has_left_the_stream_doesnt_hold_up_its_session(world, how):
    await fill(world, 1)
    await world.send("echo", session="s", padding=LARGE)
    await world.looked_past(1)
    await (world.js.purge_stream(world.stream) if how == "purged" else world.js.delete_msg(world.stream, 2))
    later = await world.send("echo", session="s")
    await world.looked_past(2)
    world.open_gate()
    assert (await world.answer(later)).code == "ok"
