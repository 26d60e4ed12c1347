"""JSON of many small values, which takes far more memory than its size, in the console and in a replica."""

import asyncio
import json
import re
from pathlib import Path

import pytest

from tests.harness import desk
from tests.harness.waiting import until

LIMIT = 100_000
NEARLY = LIMIT - 20
SHAPES = {
    "lists": lambda: [[]] * NEARLY,
    "objects": lambda: [{f"{n:x}": {f"{n:x}": {f"{n:x}": {}}}} for n in range(NEARLY // 4)],
}
pytestmark = pytest.mark.skipif(
    not Path("/proc/self/status").exists(), reason="peak memory is read from /proc"
)


def peak_mb(process):
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6
    print(f"peak RSS: {peak:.0f} MB")
    return peak


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


async def publish(world, count, rows, session=None):
    body = compact({"target": "finder", "input": {"find": "gate", "rows": rows, "session_id": session}})
    for number in range(count):
        await world.js.publish(
            f"{world.root}.request.v1", body, headers={"Greentic-Dispatch-Id": str(number)}
        )


async def test_the_console_refuses_large_bodies_of_small_values_without_building_them(console):
    body = b'{"agent":"talk","text":"","input":{"rows":[%b[]]}}' % (b"[]," * (10 * 2**20))
    answers = await asyncio.gather(*(console.request("POST", "/v1/turns", data=body) for _ in range(3)))
    assert peak_mb(console.process) < 500
    assert [(answer.status, "100,000 JSON values" in answer.text) for answer in answers] == [(413, True)] * 3


async def test_a_webhooks_result_is_refused_unless_a_replica_would_take_it(world, console):
    await world.start()
    await console.turn("exporter")
    route = f"/v1/waits/{world.effects('export')[0]['token']}"
    bodies = [{"result": [0] * count} for count in (LIMIT, LIMIT - 2, NEARLY)]
    assert [(await console.post(route, body, user=None)).status for body in bodies] == [413, 413, 202]
    await console.runs(1, state="ended")


async def test_a_text_full_of_commas_and_brackets_is_one_value(world, console):
    await world.start()
    assert (await console.turn("talk", input={"pasted": '[{"a":"\\"},' * 50_000 + "," * LIMIT})).code == "ok"


async def test_a_replica_refuses_requests_of_small_values_without_building_them(world):
    desk.open_desk(world)
    replica = await world.start()
    await publish(world, 40, [[]] * 333_000)
    await until(lambda: len(world.answers) + len(world.effects("find")) >= 30)
    world.open_gate()
    await world.drained()
    assert peak_mb(replica) < 700
    assert [answer.code for answer in world.answers] == ["invalid_request"] * 40


async def test_a_redacting_agents_letter_keeps_nothing_of_a_body_that_is_too_much_to_read(world):
    desk.open_desk(world, finder=desk.agent(redact=["email"]))
    await world.start()
    await publish(world, 1, ["a@b.co", *[0] * LIMIT])
    await world.drained()
    letter = await world.js.get_msg(f"{world.stream}-dead", 1)
    assert (b"a@b.co" in letter.data, len(letter.data) < 2000) == (False, True)


@pytest.mark.parametrize(
    ("shape", "session"),
    [("lists", None), *(pytest.param("objects", name, marks=pytest.mark.long) for name in (None, "one"))],
)
async def test_a_replica_serves_many_requests_just_under_the_limit(world, shape, session):
    desk.open_desk(world)
    replica = await world.start(lease_seconds=15)
    await publish(world, 80, SHAPES[shape](), session)

    async def has_seen_them_all():
        consumer = await world.js.consumer_info(world.stream, "agentic-workers")
        return not consumer.num_pending and world.effects("find")

    await until(has_seen_them_all, 60)
    world.open_gate()
    await until(lambda: len(world.answers) == 80, 100)
    assert peak_mb(replica) < 700
    assert {answer.code for answer in world.answers} == {"ok"}


@pytest.mark.long
@pytest.mark.parametrize("shape", SHAPES)
async def test_the_console_serves_and_lists_many_turns_just_under_the_limit(world, console, shape):
    await world.start(lease_seconds=15)
    body = compact({"agent": "finder", "text": "", "input": {"find": "gate", "rows": SHAPES[shape]()}})
    turns = asyncio.gather(*(console.request("POST", "/v1/turns", data=body) for _ in range(60)))
    await world.running("find", 5)
    assert (await console.turn("talk")).code == "ok"
    world.open_gate()
    assert {answer.code for answer in await turns} == {"ok"}
    await console.runs(61, limit=100)
    assert peak_mb(console.process) < 500
