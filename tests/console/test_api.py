"""The routes under /v1."""

import asyncio
import json
from base64 import b64encode

import pytest

from tests.harness import desk
from tests.harness.previous import previous_release
from tests.harness.waiting import until

STREAM = {"Accept": "text/event-stream"}


async def test_the_api_runs_turns_reports_history_and_usage_and_forgets(world, console):
    await world.start()
    turn = {"agent": "finder", "text": "one", "session": "a/b ?#", "tenant": "acme"}
    first, again = [await console.post("/v1/turns", turn, headers={"Idempotency-Key": "k"}) for _ in range(2)]
    assert (first.status, first.code, again.json) == (200, "ok", first.json | {"replayed": True})
    # As `curl -d` sends it
    untyped = json.dumps(turn | {"text": "two", "tenant": None}).encode()
    second = await console.request("POST", "/v1/turns?tenant=acme", data=b"\xef\xbb\xbf" + untyped)
    assert (second.code, world.began("find")) == ("ok", ["one", "two"])
    missing = await console.turn("nobody")
    assert (missing.status, missing.code) == (200, "agent_not_found")

    async def said(**query):
        return [
            t["user"] for t in (await console.get("/v1/history", session="a/b ?#", **query)).json["turns"]
        ]

    assert [await said(tenant="acme"), await said(tenant="acme", before=2), await said()] == [
        ["one", "two"],
        ["one"],
        [],
    ]

    async def counted():
        return (await console.get("/v1/usage", by="agent")).json == [
            {"agent": "finder", "turns": 2, "tokens_in": 40, "tokens_out": 0, "cost_usd": None}
        ]

    await until(counted)
    forgotten = await console.post("/v1/forget", {"session": "a/b ?#", "tenant": "acme"})
    assert (forgotten.json["forgotten"], await said(tenant="acme")) == (True, [])
    assert (await console.get(f"/v1/runs/{first.json['output']['run_id']}")).status == 404


async def test_a_turn_streams_live_events_and_outlasts_a_caller_that_leaves(world, console):
    await world.start()
    streamed = await console.post("/v1/turns", {"agent": "finder", "text": ""}, headers=STREAM)
    events = [
        dict(line.split(": ", 1) for line in block.split("\n")) for block in streamed.text.split("\n\n")[:-1]
    ]
    assert "tool.completed" in [event["event"] for event in events]
    assert (events[-1]["event"], json.loads(events[-1]["data"])["ok"]) == ("response", True)

    for number, headers in enumerate(({}, STREAM), 2):
        turn = {"agent": "finder", "text": "", "session": f"s{number}", "input": {"find": "gate"}}
        leaving = asyncio.create_task(console.post("/v1/turns", turn, headers=headers))
        await world.running("find", number)
        leaving.cancel()
    world.open_gate()
    assert {run["status"] for run in await console.runs(3, state="ended")} == {"completed"}


async def test_an_attachment_may_be_larger_than_a_message(world, console):
    await world.start()
    file = {"media_type": "text/plain", "name": "a.txt", "data": b64encode(b"x" * 2**21).decode()}
    answer = await console.turn("reader", attachments=[file])
    started = (await console.get(f"/v1/runs/{answer.json['output']['run_id']}")).json["events"][0]
    assert (answer.code, started["attachments"][0]["size"]) == ("ok", 2**21)
    assert (await console.turn("reader", attachments=[file | {"data": "?"}])).code == "invalid_request"
    assert (await console.turn("reader", "x" * 2**21)).status == 413


async def test_runs_are_filtered_and_paged_newest_first(world, console):
    await world.start()
    asked = [("clerk", "acme"), ("talk", "acme"), ("talk", "default"), ("clerk", "default"), ("talk", "acme")]
    ids = [
        (await console.turn(agent, session=f"s{number}", tenant=tenant)).json["output"]["run_id"]
        for number, (agent, tenant) in enumerate(asked)
    ]
    await world.send("slow", session="slow")
    ids.append((await console.runs(6))[0]["run_id"])

    async def numbers(user="operator", **query):
        found, page = [], {"next": None}
        while not found or page["next"]:
            more = {"cursor": page["next"]} if page["next"] else {}
            page = (await console.get("/v1/runs", user, limit=2, **query, **more)).json
            found.append([ids.index(run["run_id"]) for run in page["runs"]])
        return [number for page in found for number in page]

    assert await numbers() == [5, 4, 3, 2, 1, 0]
    assert [await numbers(state=state) for state in ("running", "parked", "ended")] == [
        [5],
        [3, 0],
        [4, 2, 1],
    ]
    assert (await numbers(tenant="acme", agent="talk"), await numbers(session="s3")) == ([4, 1], [3])
    assert (await numbers("acme"), await numbers("acme", tenant="default")) == ([4, 1, 0], [])
    async with world.redis() as redis:  # As a day later
        await redis.zremrangebyrank(f"{world.name}:runs", 0, 3)
    assert await numbers() == [5, 4, 3, 0]


@pytest.mark.parametrize("jetstream", ["on", "off"])
async def test_a_decision_is_the_signed_in_users_and_is_made_once(world, console, jetstream):
    world.configure(jetstream=jetstream)
    await asyncio.gather(world.start(), console.start())
    route, park = (await console.turn("clerk", session="s")).park
    for wrong in (
        {"approve": "yes"},
        {"approve": True, "amount": 1},
        {"approve": True, "edit": {"c2": {"amount": "a"}}},
    ):
        assert (await console.post(route, park | wrong)).status == 422
    decision = park | {
        "approve": True,
        "edit": {"c2": {"amount": 80}},
        "by": "the boss",
        "session_id": "other",
    }
    sent = [console.post(route, decision, "approver", headers={"Idempotency-Key": str(n)}) for n in range(4)]
    statuses = [answer.status for answer in await asyncio.gather(*sent)]
    assert sorted(statuses) == [200, 409, 409, 409]
    assert [(effect["amount"], effect["by"]) for effect in world.effects("refund")] == [(80, "approver")]

    again = await console.post(
        route, decision, "approver", headers={"Idempotency-Key": str(statuses.index(200))}
    )
    late = await console.post(route, park | {"approve": False})
    assert (again.json["replayed"], late.status, "approver's" in late.text) == (True, 409, True)
    shown = await console.get(route.removesuffix("/resume"))
    assert (shown.json["state"], shown.json["usage"]["tool_calls"], "secret" in shown.text) == (
        "ended",
        2,
        False,
    )


async def test_a_cancel_is_for_its_run_and_no_other(world, console):
    await world.start()
    first = await world.send("slow", session="s")
    (run,) = await console.runs(1, state="running")  # It has no journal yet.
    foreign = await world.operate("cancel", None, run_id=run["run_id"], tenant="acme")
    assert (run["agent"], foreign.code) == ("slow", "not_found")
    assert (await console.post(route := f"/v1/runs/{run['run_id']}/cancel")).json == {"cancelled": True}
    assert (await world.answer(first)).code == "cancelled"

    parked = (await console.turn("clerk", session="s")).json["output"]["run_id"]
    async with world.client() as client:
        assert (await client.cancel(run_id=run["run_id"]), (await console.post(route)).status) == (False, 409)
    assert (await console.post(f"/v1/runs/{parked}/cancel")).status == 200
    assert (await console.get(f"/v1/runs/{parked}")).json["events"][-2]["detail"] == "asked by operator"


@pytest.mark.parametrize("jetstream", ["on", "off"])
async def test_a_webhook_needs_only_its_token(world, console, jetstream):
    world.configure(jetstream=jetstream)
    await asyncio.gather(world.start(), console.start())
    runs = [(await console.turn("exporter", tenant="acme")).json["output"]["run_id"] for _ in range(2)]
    token, cancelled = (effect["token"] for effect in world.effects("export"))
    await console.post(f"/v1/runs/{runs[1]}/cancel")

    async def hook(token, body):
        return (await console.post(f"/v1/waits/{token}", body, user=None)).status

    forged = token[:-1] + ("0" if token[-1] != "0" else "1")
    assert [await hook(wrong, {"result": 1}) for wrong in (forged, "awt_x", cancelled)] == [404, 404, 409]
    assert [await hook(token, body) for body in ({}, {"result": 1, "error": "e"})] == [422, 422]
    assert [await hook(token, {"result": result}) for result in ("first", "first")] == [202, 202]
    await console.runs(2, state="ended")
    assert await hook(token, {"result": "second"}) == 202
    shown = await console.get(f"/v1/runs/{runs[0]}")
    assert [event["result"] for event in shown.json["events"] if event["type"] == "completed"] == ["first"]
    assert token not in shown.text + console.process.text


FLAKY = """
class Flaky:
    def after_tool(self, call, result, ctx):
        if not (LAB / "gate").exists():
            raise OSError


flaky = Flaky()
"""


async def test_a_stored_result_outlasts_a_hook_that_is_failing(world, console):
    desk.open_desk(world, exporter=desk.agent("export", middleware=["flaky"]))
    with (world.folder / "packs" / "own" / "tools.py").open("a") as tools:
        tools.write(FLAKY)
    replica = await world.start()
    await console.turn("exporter")
    assert (await console.post(f"/v1/waits/{world.effects()[0]['token']}", {"result": 1})).status == 202
    await until(lambda: replica.logged("dispatch", outcome="put_back"))
    world.open_gate()
    assert (await console.runs(1, state="ended"))[0]["status"] == "completed"


async def test_status_and_dead_letters_are_a_tenants_own(world, console):
    await world.start()
    for tenant in ("acme", "globex"):
        await world.send("talk", session="s", tenant=tenant, fields={"deadline_ms": 0})
        await console.turn("clerk", tenant=tenant)
    await world.drained()
    everyones, own = [await console.get("/v1/status", user) for user in ("operator", "acme")]
    assert (everyones.json["parked"], everyones.json["dead_letters"], len(everyones.json["replicas"])) == (
        2,
        {"expired": 2},
        1,
    )
    assert own.json == {
        "nats": "ok",
        "redis": "ok",
        "parked": 1,
        "dead_letters": {"expired": 1},
        "tenants": {},
        "at_limit": {},
    }
    (letter,) = (await console.get("/v1/dead-letters", "acme")).json
    assert (letter["tenant"], (await console.post("/v1/dead-letters/2/retry", user="acme")).status) == (
        "acme",
        404,
    )
    assert (await console.post("/v1/forget?session=s&tenant=acme")).json["forgotten"] is True
    assert [letter["tenant"] for letter in (await console.get("/v1/dead-letters")).json] == ["globex"]


async def test_a_key_is_never_taken_for_a_session(world, console):
    await world.start()
    await console.turn("talk", "my private words", session="42")
    keyed = {"body": {"agent": "talk", "text": "other"}, "headers": {"Idempotency-Key": "42"}}
    first, again = [await console.post("/v1/turns", **keyed) for _ in range(2)]
    assert ("private" in first.text, again.json["output"]) == (False, first.json["output"])


async def test_waits_that_an_earlier_release_listed_do_not_crowd_the_inbox(world, console, tmp_path):
    earlier = await world.start(**previous_release(tmp_path / "earlier", "6273c4c"))
    waits = await asyncio.gather(*(world.ask("exporter") for _ in range(20)))
    assert {answer.code for answer in waits} == {"waiting"}
    await earlier.terminate()
    await world.start()
    await console.turn("clerk")
    assert "clerk asks to refund" in (await console.get("/inbox")).text
