"""A consumer that limits deliveries is made unlimited, and no request is lost or run twice on the way."""

import json
import signal
from contextlib import aclosing

import pytest
from nats.js.api import ConsumerConfig

from aw_bridge.connection.access import NatsAccess
from aw_bridge.connection.link import connect
from aw_bridge.jetstream.consumer import ConsumerSetup, _successor
from tests.harness.proxy import Proxy
from tests.harness.waiting import until

NAME = "agentic-workers"
EACH_RETENTION = pytest.mark.parametrize("retention", ["workqueue", "limits", "interest"])


async def limit(world, retention="workqueue", **limits):
    """The stream also has a subject that is someone else's."""
    subjects = [f"{world.root}.request.v1", f"{world.root}.other"]
    await world.js.add_stream(name=world.stream, subjects=subjects, retention=retention, description="Ours")
    config = ConsumerConfig(durable_name=NAME, filter_subject=subjects[0], **{"ack_wait": 3} | limits)
    await world.js.add_consumer(world.stream, config)


async def take(world, word):
    """Be another kind of worker, for one message. Whether there was one."""
    inbox = await world.nc.subscribe(world.nc.new_inbox())
    pull = json.dumps({"batch": 1, "expires": 10**9}).encode()
    await world.nc.publish(f"$JS.API.CONSUMER.MSG.NEXT.{world.stream}.{NAME}", pull, inbox.subject)
    if ack_subject := (await inbox.next_msg(10)).reply:
        await world.nc.request(ack_subject, word, 10)
    return bool(ack_subject)


async def use_up(world):
    """Send a request, and spend all its deliveries."""
    sent = await world.send("payer")
    while await take(world, b"-NAK"):
        pass
    return sent


async def config_of(world):
    config = (await world.js.consumer_info(world.stream, NAME)).config
    return config.max_deliver, config.max_ack_pending, config.backoff, config.ack_wait, config.filter_subject


def unlimited(world, ack_wait=3):
    return -1, -1, None, ack_wait, f"{world.root}.request.v1"


def as_user(world, user):
    return world.nats_url.replace("//", f"//{user}:pw@")


@pytest.mark.parametrize(
    "limits", [{"max_deliver": 5}, {"max_ack_pending": 1}, {"max_deliver": 5, "backoff": [3, 60]}], ids=str
)
@pytest.mark.parametrize("by", ["replica", "setup"])
async def test_limits_go_and_the_rest_of_the_consumer_stays(world, limits, by):
    await limit(world, **limits)
    await world.js.publish(f"{world.root}.other", b"not ours")
    waiting = await world.send("payer")
    if by == "setup":
        assert (await world.cli("setup"))[0] == 0
        assert await config_of(world) == unlimited(world)
    await world.start(redis="")
    assert ((await world.answer(waiting)).code, len(world.began("pay"))) == ("ok", 1)
    assert await config_of(world) == unlimited(world)
    stream = await world.js.stream_info(world.stream)
    assert (stream.config.description, stream.state.first_seq) == ("Ours", 1)


@EACH_RETENTION
async def test_replicas_that_start_together_serve_the_backlog_once(world, retention):
    await limit(world, retention, max_deliver=5, backoff=[3])
    await world.send("payer", "done before")
    await take(world, b"+ACK")
    sent = [await world.send("payer", str(number)) for number in range(20)]
    await world.start_many(4)
    assert {(await world.answer(one)).code for one in sent} == {"ok"}
    assert sorted(world.began("pay")) == sorted(map(str, range(20)))
    assert await config_of(world) == unlimited(world)
    assert (await world.js.stream_info(world.stream)).state.consumer_count == 1


async def test_a_request_that_had_used_up_its_deliveries_is_served(world):
    await limit(world, max_deliver=1)
    sent = await use_up(world)
    await world.start()
    assert ((await world.answer(sent)).code, len(world.began("pay"))) == ("ok", 1)


async def test_a_used_up_request_is_served_from_an_interest_stream(world):
    await limit(world, "interest", max_deliver=1)
    sent = await use_up(world)
    await world.start()
    assert (await world.answer(sent)).code == "ok"


async def test_with_the_ledger_in_memory_only_what_was_never_delivered_may_write(world):
    await limit(world, max_deliver=1)
    spent, fresh = await use_up(world), await world.send("payer", "fresh")
    await world.cli("setup")
    await world.start(redis="")
    await world.answer(spent), await world.answer(fresh)
    assert world.began("pay") == ["fresh"]


@EACH_RETENTION
async def test_a_replica_may_die_between_deleting_the_consumer_and_making_it(world, retention):
    await limit(world, retention, max_deliver=1)
    await world.send("payer", "done before")
    await take(world, b"+ACK")
    sent = [await world.send("payer", "taken")]
    await take(world, b"+WPI" if retention != "workqueue" else b"-NAK")
    await world.js.publish(f"{world.root}.other", b"not ours")
    async with Proxy(world.nats_url) as proxy:
        proxy.deaf_after = b"CONSUMER.DELETE"
        dying = world.spawn(nats=proxy.url)
        await until(lambda: proxy.deafened or dying.logged("serving"))
        dying.kill()
    if not proxy.deafened:
        pytest.skip("this server lifts the limit in place")
    sent.append(await world.send("payer", "meanwhile"))
    await world.start()
    assert {(await world.answer(one)).code for one in sent} == {"ok"}
    assert (sorted(world.began("pay")), await world.dead_letters()) == (["meanwhile", "taken"], [])
    assert await config_of(world) == unlimited(world)


async def test_a_stream_that_keeps_answered_requests_never_has_them_delivered_again(world):
    await limit(world, "limits", max_deliver=5)
    for word in (b"+WPI", b"+ACK"):
        await world.send("payer", word.decode())
        await take(world, word)
    replica = world.spawn()
    await until(lambda: "would be delivered again" in replica.text or world.answers)
    assert "+ACK" not in world.began("pay")


async def test_a_new_consumer_is_not_fenced_off_by_the_old_ones_count_of_deliveries(world):
    await limit(world, max_deliver=-1, max_ack_pending=-1, ack_wait=300)
    sent = await world.send("busy", put="gate")
    for _ in range(3):
        await take(world, b"-NAK")
    await world.start()
    (await world.running("put")).kill()
    world.open_gate()
    await world.js.delete_consumer(world.stream, NAME)
    await limit(world, max_deliver=-1, max_ack_pending=-1, ack_wait=300)
    await world.start()
    assert ((await world.answer(sent)).code, len(world.began("pay"))) == ("ok", 1)


@pytest.mark.parametrize("holder", ["lives", "stalls"])
async def test_a_request_that_a_replica_has_in_hand_runs_once(world, holder):
    await world.start()
    sent = await world.send("busy", put="gate")
    (first := await world.running("put")).signal(signal.SIGSTOP)
    await world.js.delete_consumer(world.stream, NAME)
    await world.js.add_consumer(world.stream, durable_name=NAME, max_deliver=1, ack_wait=2)
    await take(world, b"-NAK")
    if holder == "lives":
        first.signal(signal.SIGCONT)
    await world.start()
    world.open_gate()
    assert (await world.answer(sent)).code == "ok"
    first.signal(signal.SIGCONT)
    await world.drained()
    assert await first.terminate() == 0
    assert len(world.began("pay")) == 1


@pytest.mark.parametrize(("user", "lacks"), [("worker", "DURABLE.CREATE"), ("keeper", "CONSUMER.DELETE")])
async def test_a_replica_that_may_not_replace_it_takes_nothing_and_says_what_to_do(strict_world, user, lacks):
    world = strict_world
    await limit(world, max_deliver=1)
    sent = [await use_up(world), await world.send("payer")]
    replica = world.spawn(nats=as_user(world, user))
    await replica.says(lacks)
    await replica.says("aw-serve setup")
    assert lacks in json.dumps(replica.logged("can't take requests"))
    code, said = await world.cli("setup", nats=as_user(world, user))
    assert (code, lacks in said, (await config_of(world))[0], world.answers) == (1, True, 1, [])
    assert (await world.cli("setup"))[0] == 0
    assert {(await world.answer(one)).code for one in sent} == {"ok"}
    await replica.ready()


@pytest.mark.parametrize(("user", "lacks"), [("blind", "STREAM.MSG.GET"), ("mute", "$JS.ACK.")])
async def test_a_replica_that_lacks_a_permission_on_the_queue_takes_nothing(strict_world, user, lacks):
    world = strict_world
    await world.cli("setup")
    await world.send("payer")
    replica = world.spawn(nats=as_user(world, user))
    await replica.says(lacks)
    await until(lambda: lacks in json.dumps(replica.logged("can't take requests")))
    assert (await world.js.consumer_info(world.stream, NAME)).delivered.consumer_seq == 0


async def test_a_stored_exhausted_letter_is_listed(world):
    await world.cli("setup")
    summary = {"format": 1, "reason": "exhausted", "detail": "", "run_id": "", "wrote": True, "subject": "s"}
    summary |= {"tenant": "default", "env": "default", "session_id": "s", "head_bytes": 0, "body_bytes": 2}
    await world.js.publish(f"{world.stream}-dead.exhausted", json.dumps(summary).encode() + b"\n{}")
    assert [letter["reason"] for letter in await world.dead_letters()] == ["exhausted"]


async def test_a_successor_starts_no_earlier_than_another_replicas_note_says(world):
    await limit(world, "limits", max_deliver=5, backoff=[3])
    await world.send("payer", "done before")
    await take(world, b"+ACK")
    async with aclosing(await connect(NatsAccess((world.nats_url,)))) as socket:
        setup = ConsumerSetup(socket, world.stream, NAME)
        old = await setup._find()
        await setup._write_note(_successor(old, await setup._stream_info()))
        await world.js.delete_consumer(world.stream, NAME)
        blank = old | {"delivered": {"stream_seq": 0, "consumer_seq": 0}}
        assert (await setup._replace(blank, await setup._stream_info()))["num_pending"] == 0
