"""One suite for nats-server and for the simulator's model of it, so that the model stays as odd as the real thing."""

import asyncio
import json
import random
import time
import uuid
from base64 import b64decode

import nats
import pytest

from tests.harness.waiting import until
from tests.simulation.nats_model import NatsModel

SECOND, LONG = 10**9, 60


class Queue:
    """A work queue and its consumer, driven through JetStream's API as a replica drives it."""

    def __init__(self, nc):
        self.nc, self.name = nc, uuid.uuid4().hex

    async def api(self, path, **asked):
        answer = await self.nc.request(f"$JS.API.{path.format(self.name)}", json.dumps(asked).encode(), 10)
        return json.loads(answer.data)

    async def create(self, *bodies, ack_wait=LONG):
        await self.api("STREAM.CREATE.{}", name=self.name, subjects=[f"{self.name}.*"], retention="workqueue")
        config = {"durable_name": "c", "ack_policy": "explicit", "ack_wait": int(ack_wait * SECOND)}
        await self.api("CONSUMER.DURABLE.CREATE.{}.c", stream_name=self.name, config=config)
        for body in bodies:
            await self.publish(body)

    async def publish(self, body, subject="a", headers=None):
        return json.loads((await self.nc.request(f"{self.name}.{subject}", body, 10, headers=headers)).data)

    async def pull(self, batch=1, expires=LONG, **more):
        inbox = await self.nc.subscribe(self.nc.new_inbox())
        asked = json.dumps({"batch": batch, "expires": int(expires * SECOND)} | more).encode()
        await self.nc.publish(f"$JS.API.CONSUMER.MSG.NEXT.{self.name}.c", asked, inbox.subject)
        return inbox

    async def take(self):
        return await (await self.pull()).next_msg(20)

    async def say(self, message, word):
        await self.nc.request(message.reply, word, 10)

    async def consumer(self, *names):
        info = await self.api("CONSUMER.INFO.{}.c")
        return tuple(info[name] for name in names)

    async def reaches(self, name, value):
        async def is_there():
            return await self.consumer(name) == (value,)

        await until(is_there)

    async def holds(self, count):
        async def is_there():
            return (await self.api("STREAM.INFO.{}"))["state"]["messages"] == count

        await until(is_there)


def numbers(message):
    """Its deliveries, and its number in the stream."""
    return message.metadata.num_delivered, message.metadata.sequence.stream


def delayed(seconds):
    return b'-NAK {"delay": %d}' % (seconds * SECOND)


@pytest.fixture(params=["nats-server", "model"])
async def queue(request, nats_url):
    loop = asyncio.get_running_loop()
    async with await loop.create_server(NatsModel(loop, random.Random(1)).connect, "127.0.0.1") as server:
        port = server.sockets[0].getsockname()[1]
        nc = await nats.connect(f"nats://127.0.0.1:{port}" if request.param == "model" else nats_url)
        yield Queue(nc)
        await nc.close()


async def test_a_message_reaches_each_subscriber_and_one_of_each_queue_group(queue):
    nc, root = queue.nc, f"{queue.name}.x"
    plain = [await nc.subscribe(f"{root}.{ending}") for ending in ("a.b", "*.b", ">", "*", "a.c")]
    group = [await nc.subscribe(f"{root}.a.b", "workers") for _ in range(3)]
    await nc.publish(f"{root}.a.b", b"\r\nbody", "back", {"Name": "value"})
    message = await plain[0].next_msg(20)
    await nc.flush()
    assert (message.data, message.reply, message.headers) == (b"\r\nbody", "back", {"Name": "value"})
    assert ([each.pending_msgs for each in plain[1:]], sum(each.pending_msgs for each in group)) == (
        [1, 1, 0, 0],
        1,
    )


async def test_a_request_that_nobody_hears_gets_no_responders(queue):
    await (await queue.nc.subscribe(f"{queue.name}.a")).unsubscribe()
    with pytest.raises(nats.errors.NoRespondersError):
        await queue.publish(b"")


async def test_a_message_id_is_remembered_even_once_its_message_has_been_acked(queue):
    await queue.create()
    assert await queue.publish(b"a", headers={"Nats-Msg-Id": "x"}) == {"stream": queue.name, "seq": 1}
    await queue.say(await queue.take(), b"+ACK")
    await queue.holds(0)
    again = await queue.publish(b"b", headers={"Nats-Msg-Id": "x"})
    assert again == {"stream": queue.name, "seq": 1, "duplicate": True}


async def test_a_delivery_bears_its_own_subject_and_an_ack_subject_with_its_time(queue):
    before = time.time()
    await queue.create(b"a", b"b", b"c")
    message = await queue.take()
    assert (message.subject, message.data, numbers(message)) == (f"{queue.name}.a", b"a", (1, 1))
    assert before <= int(message.reply.split(".")[-2]) / SECOND <= time.time()
    assert await queue.consumer("num_ack_pending", "num_pending") == (1, 2)


async def test_a_pull_has_heartbeats_and_expires_with_what_it_still_wanted(queue):
    await queue.create(b"a")
    inbox = await queue.pull(3, expires=1, idle_heartbeat=SECOND // 10)
    assert (await inbox.next_msg(20)).data == b"a"
    statuses = []
    while "408" not in statuses:
        statuses.append((headers := (await inbox.next_msg(20)).headers)["Status"])
    assert (set(statuses), headers["Nats-Pending-Messages"]) == ({"100", "408"}, "2")


async def test_waiting_pulls_take_turns_and_one_with_no_subscriber_gets_nothing(queue):
    await queue.create()
    inboxes = []
    for count in (1, 2, 3):
        inboxes.append(await queue.pull(2))
        await queue.reaches("num_waiting", count)
    await inboxes.pop(0).unsubscribe()
    for body in (b"a", b"b", b"c", b"d"):
        await queue.publish(body)
    given = [[(await inbox.next_msg(20)).data for _ in range(2)] for inbox in inboxes]
    assert given == [[b"a", b"c"], [b"b", b"d"]]


async def test_a_redelivery_goes_ahead_of_new_messages(queue):
    await queue.create(b"a", b"b")
    await queue.say(await queue.take(), b"-NAK")
    assert [numbers(await queue.take()) for _ in range(2)] == [(2, 1), (1, 2)]


async def test_a_message_comes_again_after_its_ack_wait_and_the_stale_ack_still_deletes_it(queue):
    await queue.create(b"a", ack_wait=0.3)
    began, first = time.monotonic(), await queue.take()
    assert (numbers(await queue.take()), time.monotonic() - began >= 0.3) == ((2, 1), True)
    await queue.say(first, b"+ACK")
    await queue.holds(0)


async def test_a_naks_delay_replaces_the_ack_wait_and_holds_up_nothing(queue):
    await queue.create(b"a", b"b")
    began = time.monotonic()
    await queue.say(await queue.take(), delayed(2))
    assert [numbers(await queue.take()) for _ in range(2)] == [(1, 2), (2, 1)]
    assert time.monotonic() - began >= 2


async def test_a_heartbeat_replaces_a_naks_delay_with_the_ack_wait(queue):
    await queue.create(b"a", ack_wait=1)
    await queue.say(message := await queue.take(), delayed(LONG))
    await queue.say(message, b"+WPI")
    await queue.say(await (await queue.pull()).next_msg(20), b"+ACK")
    await queue.holds(0)


async def test_a_stale_holders_nak_brings_the_message_back_from_its_new_holder(queue):
    await queue.create(b"a")
    await queue.say(first := await queue.take(), b"-NAK")
    await queue.take()
    await queue.say(first, b"-NAK")
    assert numbers(await queue.take()) == (3, 1)


async def test_the_ack_floor_stays_below_the_oldest_message_that_is_unacked(queue):
    await queue.create(b"a", b"b", b"c")
    first, _, third = [await queue.take() for _ in range(3)]
    for message in (first, third):
        await queue.say(message, b"+ACK")
    await queue.holds(1)
    floor, delivered = await queue.consumer("ack_floor", "delivered")
    assert (floor["stream_seq"], delivered["stream_seq"]) == (1, 3)


async def test_messages_are_read_and_deleted_by_number_and_found_by_subject(queue):
    await queue.create(b"1", b"2")
    await queue.publish(b"3", "b", {"Name": "value"})
    found = (await queue.api("STREAM.MSG.GET.{}", seq=1, next_by_subj=f"{queue.name}.b"))["message"]
    assert (found["seq"], b64decode(found["data"])) == (3, b"3")
    assert b64decode(found["hdrs"]) == b"NATS/1.0\r\nName: value\r\n\r\n"
    assert (await queue.api("STREAM.MSG.DELETE.{}", seq=2))["success"]
    state = (await queue.api("STREAM.INFO.{}", deleted_details=True, subjects_filter=">"))["state"]
    assert [state[name] for name in ("messages", "first_seq", "last_seq", "deleted")] == [2, 1, 3, [2]]
    assert state["subjects"] == {f"{queue.name}.a": 1, f"{queue.name}.b": 1}


@pytest.mark.parametrize(
    ("path", "asked", "error"),
    [
        ("STREAM.INFO.absent", {}, (404, 10059)),
        ("CONSUMER.INFO.absent.c", {}, (404, 10059)),
        ("CONSUMER.INFO.{}.absent", {}, (404, 10014)),
        ("STREAM.MSG.GET.{}", {"seq": 1}, (404, 10037)),
        ("STREAM.MSG.DELETE.{}", {"seq": 1}, (500, 10057)),
        ("STREAM.MSG.DELETE.{}", {}, (400, 10003)),
    ],
)
async def test_what_is_absent_is_refused(queue, path, asked, error):
    await queue.create(b"a", b"b")
    await queue.api("STREAM.MSG.DELETE.{}", seq=1)
    refusal = (await queue.api(path, **asked))["error"]
    assert (refusal["code"], refusal["err_code"]) == error
