"""Conversations, lists and searches, through the console and the commands."""

import json
from datetime import UTC, datetime

from tests.harness.console import Console
from tests.harness.desk import agent, open_desk


async def texts(console, path="/v1/runs", user="operator", **query):
    """The sessions of what is found."""
    found = await console.get(path, user, **query)
    assert found.status == 200, found.text
    return [row.get("session_id") or row["session"] for row in found.json[path.removeprefix("/v1/")]]


async def tell_a_story(world):
    await world.ask("talk", "x" * 30_000, session="s")
    parked = await world.ask("clerk", "refund me", session="s")
    await world.ask("talk", "any news?", session="s")
    await world.resume(parked, approve=True, by="Ann", edit={"c2": {"amount": 120}})
    doubted = await world.ask("payer", "pay", session="s", refund="raise")
    await world.resume(doubted, resolve={"result": "it went through"})
    await world.ask("clerk", "again", session="s")
    await world.operate("cancel", "s")
    await world.ask("front", "someone else", session="s")


def check_the_story(turns):
    assert [(turn["items"][0]["text"], turn["outcome"]) for turn in turns] == [
        ("x" * 30_000, "ok"),
        ("refund me", "ok"),
        ("any news?", "ok"),
        ("pay", "ok"),
        ("again", "cancelled"),
        ("someone else", "ok"),
    ]
    assert [[item["kind"] for item in turn["items"]] for turn in (turns[1], turns[4], turns[5])] == [
        ["user", "tool", "tool", "decision", "agent"],
        ["user", "tool", "tool", "error"],
        ["user", "handoff", "tool", "agent"],
    ]
    refund, decision = turns[1]["items"][2:4]
    assert (refund["args"], refund["status"], refund["result"]) == ({"amount": 120}, "ok", {"refunded": True})
    assert (decision["by"], decision["approve"]) == ("Ann", {"c2": True})
    assert (turns[3]["items"][1]["result"], turns[3]["items"][2]["resolve"]) == (
        "it went through",
        "happened",
    )
    assert (turns[4]["items"][2]["status"], turns[5]["agent"]) == ("not_run", "lead")


async def test_a_whole_conversation_reads_the_same_from_either_store(shop, world, console):
    await tell_a_story(world)
    fresh = (await console.get("/v1/conversation", "caller", session="s")).json
    check_the_story(fresh["turns"])
    await shop.flush()
    assert (await console.get("/v1/conversation", "caller", session="s")).json == fresh
    last = (await console.get("/v1/conversation", session="s", limit=4)).json
    first = (await console.get("/v1/conversation", session="s", limit=4, before=last["before"])).json
    assert (first["turns"] + last["turns"], first["before"]) == (fresh["turns"], None)


async def test_with_no_database_a_conversation_is_read_from_redis_and_the_rest_says_what_to_set(world):
    open_desk(
        world,
        talk=agent(),
        clerk=agent("find", 150),
        payer=agent(50),
        lead=agent("find"),
        front=agent("transfer_to_lead"),
    )
    console = Console(world)
    async with console.http:
        await world.start()
        await console.start()
        await tell_a_story(world)
        check_the_story((await console.get("/v1/conversation", session="s")).json["turns"])
        for refused in (await console.get("/v1/sessions"), await console.get("/v1/runs", q="refund")):
            assert (refused.status, "set AW_SERVE_DATABASE_URL" in refused.text) == (422, True)
    code, said = await world.cli("runs", "list", "--outcome", "failed")
    assert (code, "set AW_SERVE_DATABASE_URL" in said) == (1, True)


async def test_commands_and_pages_work_on_a_run_that_only_the_database_has(shop, world, console):
    parked = await world.ask("clerk", "refund A-1001", session="s")
    paid, run_id = await world.resume(parked, approve=True, by="Ann"), parked.output["run_id"]
    await shop.recorded()
    commands = [
        ("runs", "show", run_id),
        ("runs", "replay", run_id),
        ("history", "s"),
        ("runs", "list", "--json"),
    ]
    before = (
        [await world.cli(*command) for command in commands],
        (await console.get(f"/v1/runs/{run_id}")).json,
    )
    await shop.flush()
    after = (
        [await world.cli(*command) for command in commands],
        (await console.get(f"/v1/runs/{run_id}")).json,
    )
    assert (after, [code for code, _ in after[0]]) == (before, [0] * 4)
    assert (await world.operate("result", "s", run_id=run_id)).output == {
        "state": "ended",
        "response": paid.body,
    }
    for path, query in (
        (f"/runs/{run_id}", {}),
        ("/runs", {}),
        ("/playground", {"session": "s", "agent": "clerk"}),
    ):
        page = await console.get(path, **query)
        assert (page.status, "refund A-1001" in page.text) == (200, True), path


async def test_runs_and_sessions_are_found_by_each_filter(shop, world, console):
    await world.ask("talk", "Where is my Straße parcel? 我的包裹在哪里", session="parcel", user_id=42)
    await world.ask("front", '100% of it\0 NEAR( "quoted"', session="hand\0off", user_id="ann\0")
    between = datetime.now(UTC).isoformat()
    await world.ask("lead", "look", session="raised", find="raise")
    await world.ask("clerk", "refund", session="parked")
    await world.ask("clerk", "never mind", session="cancelled")
    await world.operate("cancel", "cancelled")
    await world.ask("talk", "parcel", session="theirs", tenant="acme")
    await shop.recorded()
    for query, expected in [
        ({"q": "STRASSE parcel"}, ["parcel"]),
        ({"q": "包裹"}, ["parcel"]),
        ({"q": "parcel refund"}, []),
        ({"q": "150"}, ["cancelled", "parked"]),
        ({"q": '100% NEAR( "quoted'}, ["hand\0off"]),
        *(({"q": odd}, []) for odd in ("%", '"', "*", "\0", "' & !", "parcel OR refund")),
        ({"user_id": "42"}, ["parcel"]),
        ({"user_id": "ann\0"}, ["hand\0off"]),
        ({"session": "hand\0off"}, ["hand\0off"]),
        ({"agent": "lead"}, ["raised", "hand\0off"]),
        ({"until": between}, ["hand\0off", "parcel"]),
        ({"since": between, "outcome": "ok"}, ["raised"]),
        ({"outcome": "tool_failed"}, ["raised"]),
        ({"outcome": "failed"}, ["cancelled"]),
        ({"outcome": "approval_required"}, ["parked"]),
    ]:
        for path in ("/v1/runs", "/v1/sessions"):
            assert await texts(console, path, tenant="default", **query) == expected, (path, query)
    assert await texts(console, q="150", state="parked") == ["parked"]
    assert (await console.get("/v1/runs", outcome="misspelt")).status == 422
    listed = await world.cli("runs", "list", "-q", "parcel", "--since", "2020-01-01", "--json")
    assert [run["session_id"] for run in json.loads(listed[1])] == ["theirs", "parcel"]


async def test_no_tenant_finds_anothers(shop, world, console):
    ours = await world.ask("talk", "parcel", session="s", user_id="ann")
    await world.ask("talk", "parcel", session="theirs", tenant="acme", user_id="ann")
    await shop.flush()
    for path in ("/v1/runs", "/v1/sessions"):
        for query in ({}, {"q": "parcel"}, {"user_id": "ann"}):
            assert await texts(console, path, "acme", **query) == ["theirs"]
        assert await texts(console, path, "acme", tenant="default") == []
    assert (await console.get(f"/v1/runs/{ours.output['run_id']}", "acme")).status == 404
    assert (await console.get("/v1/conversation", "acme", session="s", tenant="default")).status == 403
    asked = {"fields": {"operation": "aw.result"}, "run_id": ours.output["run_id"]}
    assert (await world.ask("any", tenant="acme", **asked)).code == "not_found"


async def test_pages_have_each_run_and_session_once_with_the_running_one_first(shop, world, console):
    for number in range(5):
        await world.ask("talk", f"message {number}", session=f"s{number % 3}", user_id="ann")
    await shop.recorded()
    await world.send("lead", session="s0", find="gate")
    await world.running("find")
    await console.runs(1, state="running")
    for path, expected in (("runs", ["s0", "s1", "s0", "s2", "s1", "s0"]), ("sessions", ["s1", "s0", "s2"])):
        rows, cursor = [], {}
        while cursor is not None:
            page = (await console.get(f"/v1/{path}", limit=2, **cursor)).json
            rows, cursor = rows + page[path], page["next"] and {"cursor": page["next"]}
        assert [row.get("session_id") or row["session"] for row in rows] == expected
    shown = {name: rows[1][name] for name in ("title", "turns", "user_id", "agent", "state", "cost_usd")}
    assert shown == {
        "title": "message 0",
        "turns": 2,
        "user_id": "ann",
        "agent": "talk",
        "state": "running",
        "cost_usd": None,
    }
