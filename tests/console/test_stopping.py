"""A console that is told to stop."""

import asyncio
import json
import re
import signal

import aiohttp

from tests.harness.replica import Replica
from tests.harness.waiting import until

STREAM = {"Accept": "text/event-stream"}


async def test_requests_that_outlast_the_drain_get_a_504_and_are_carried_out_once(world, console):
    replica = await world.start()
    await console.start(drain_seconds=1)
    (route, park), (other, shown) = [(await console.turn("clerk", session=name)).park for name in "ab"]
    await console.turn("talk", session="old")
    await replica.terminate()
    turn = {"body": {"agent": "payer", "text": "pay"}, "headers": {"Idempotency-Key": "k"}}
    page = other.replace("/v1/runs", "/inbox").removesuffix("/resume")
    waiting = asyncio.gather(
        console.post("/v1/turns", **turn),
        console.post(route, park | {"approve": True}),
        console.post("/v1/forget", {"session": "old"}),
        console.request("POST", page, data=shown | {"choice": "deny"}),
        console.post("/v1/turns", {"agent": "talk", "text": ""}, headers=STREAM),
    )

    async def all_are_stored():
        return await world.queued() == 5

    await until(all_are_stored)
    assert await console.process.terminate() == 0
    *plain, form, streamed = await waiting
    assert [(answer.status, answer.code) for answer in plain] == [(504, "timeout")] * 3
    assert (form.status, "may yet be carried out" in form.text) == (504, True)
    assert (
        json.loads(streamed.text.partition("event: response\ndata: ")[2].partition("\n")[0]) == plain[0].json
    )

    await asyncio.gather(world.start(), console.start())
    await world.drained()
    assert (await console.post("/v1/turns", **turn)).json["replayed"]
    assert sorted(effect["amount"] for effect in world.effects("refund")) == [50, 150]


async def test_a_turn_that_ends_within_the_drain_gets_its_answer(world, console):
    await world.start()
    turn = asyncio.create_task(console.turn("finder", input={"find": "gate"}))
    await world.running("find")
    console.process.signal(signal.SIGTERM)
    await until(lambda: console.process.logged("console stopping"))
    world.open_gate()
    assert ((await turn).code, await console.process.exited()) == ("ok", 0)


async def test_the_console_of_dev_answers_too_when_its_replica_has_nothing_to_drain(tmp_path):
    (tenants := tmp_path / "tenants.yaml").write_text("default: {max_concurrency: 0}")
    dev = Replica({"AW_SERVE_TENANTS": str(tenants)}, tmp_path / "dev.log", args=["dev", "--no-sample"])
    try:
        url, token = (await until(lambda: re.search(r"(http://\S+)/sign-in\?token=(\S+)", dev.text))).groups()
        async with aiohttp.ClientSession(url, headers={"Authorization": f"Bearer {token}"}) as http:
            turn = asyncio.ensure_future(http.post("/v1/turns", json={"agent": "greeter", "text": ""}))

            async def is_held():
                return (await (await http.get("/v1/status")).json()).get("tenants")

            await until(is_held)
            dev.signal(signal.SIGTERM)
            assert (await turn).status == 504
    finally:
        await dev.terminate()
