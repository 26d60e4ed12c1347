"""One caller's key, id or filter is never taken for another's, or ignored."""

import asyncio
import re

import pytest

from tests.harness.console import Console
from tests.harness.previous import previous_release
from tests.harness.waiting import until

KEY = {"Idempotency-Key": "message-1"}


def keyed(console, user="caller", agent="payer", text="hi", **input):
    return console.post("/v1/turns", {"agent": agent, "text": text, "input": input}, user, headers=KEY)


async def test_a_key_with_no_session_is_the_calling_users_own(world, console):
    await world.start()
    first, other = await keyed(console, text="ann's"), await keyed(console, "operator", text="bob's")
    assert ("ann's" in other.text, world.began("refund")) == (False, ["ann's", "bob's"])
    assert (await keyed(console, text="again")).json == first.json | {"replayed": True}


async def test_a_key_with_another_agent_or_user_id_is_refused_by_any_console_at_any_time(world, console):
    second = Console(world)
    async with second.http:
        await asyncio.gather(second.start(), world.cli("setup"))

        async def assert_refused():
            others = [{"user_id": 8}, {}, {"user_id": 7, "agent": "talk"}]
            answers = [await asyncio.wait_for(keyed(second, **other), 10) for other in others]
            assert [(answer.status, answer.code) for answer in answers] == [(422, "invalid_request")] * 3

        first = asyncio.create_task(keyed(console, user_id=7, refund="gate"))
        await until(world.queued)
        await assert_refused()
        await world.start()
        await world.running("refund")
        await assert_refused()
        world.open_gate()
        await first
        await assert_refused()
        assert (await keyed(second, user_id="7")).json == (await first).json | {"replayed": True}


async def test_of_two_customers_who_send_one_key_at_once_only_one_is_served(world, console):
    await world.start()
    answers = await asyncio.gather(*(keyed(console, user_id=name) for name in ("ann", "bob")))
    assert (sorted(answer.status for answer in answers), len(world.effects("refund"))) == ([200, 422], 1)


async def test_customers_are_kept_apart_while_redis_is_away(own_world, own_console):
    own_world.configure(on_ledger_error="proceed")
    await asyncio.gather(own_world.start(), own_console.start())
    own_world.redis_server.stop()
    answers = [await keyed(own_console, agent="talk", text=name, user_id=name) for name in ("ann", "bob")]
    assert [(answer.code, "ann" in answer.text) for answer in answers] == [("ok", True), ("ok", False)]


async def test_a_key_that_was_used_before_an_upgrade_is_still_a_repeat(world, console, tmp_path):
    await asyncio.gather(world.start(), console.start(**previous_release(tmp_path / "earlier", "ceb1dea")))
    first = await keyed(console, user_id="ann")
    await console.start()
    assert (await keyed(console, user_id="bob")).status == 422
    assert (await keyed(console, user_id="ann")).json == first.json | {"replayed": True}


async def test_another_decision_under_one_key_is_not_told_that_it_was_made(world, console):
    await world.start()
    route, park = (await console.turn("clerk")).park
    answers = [await console.post(route, park | {"approve": yes}, headers=KEY) for yes in (True, False, True)]
    assert [answer.status for answer in answers] == [200, 409, 200]


async def test_a_decision_is_only_for_the_run_in_its_path(world, console):
    await world.start()
    earlier = (await console.turn("talk", session="s")).json["output"]["run_id"]
    _, park = (await console.turn("clerk", session="s")).park
    answer = await console.post(f"/v1/runs/{earlier}/resume", park | {"approve": True}, headers=KEY)
    assert (answer.status, world.effects("refund")) == (409, [])


async def test_a_session_may_be_a_whole_number(world, console):
    await world.start()
    for text, named in (("a", {"session": 0}), ("b", {"input": {"session_id": 0}}), ("c", {"session": 1})):
        await console.turn("talk", text, **named)
    turns = (await console.get("/v1/history", session="0")).json["turns"]
    assert [turn["user"] for turn in turns] == ["a", "b"]
    assert (await console.post("/v1/forget", {"session": 1})).json["forgotten"] is True


async def test_a_session_id_that_is_no_string_or_whole_number_is_refused(console):
    for wrong in (4.5, True, [], {"id": 1}):
        for given in ({"session": wrong}, {"input": {"session_id": wrong}}):
            answer = await console.turn("talk", timeout=1, **given)
            assert (given, answer.status, answer.code) == (given, 422, "invalid_request")


async def test_every_route_refuses_a_query_parameter_that_it_would_ignore(console):
    paths = (await console.get("/openapi.json")).json["paths"]
    routes = [(method, re.sub(r"\{\w+\}", "1", path)) for path in paths for method in paths[path]]
    assert len(routes) >= 12
    for method, path in routes:
        answer = await console.request(method, f"{path}?customer=ann")
        assert (path, answer.status, "customer" in answer.text) == (path, 422, True)
    assert (await console.request("GET", "/v1/runs?tenant=acme&tenant=globex")).status == 422


async def test_a_runs_routes_heed_the_tenant_and_env_in_their_query(world, console):
    await world.start()
    run = "/v1/runs/" + (await console.turn("clerk", tenant="acme")).json["output"]["run_id"]
    queries = ({"tenant": "acme", "env": "default"}, {"tenant": "globex"}, {"env": "test"})
    assert [(await console.get(run, **query)).status for query in queries] == [200, 404, 404]
    assert (await console.post(f"{run}/cancel?tenant=globex")).status == 404


@pytest.mark.parametrize("ids", [(1.5, 2.5), ({"id": 1}, {"id": 2})], ids=str)
async def test_user_ids_of_any_type_keep_a_key_apart(world, console, ids):
    await world.start()
    assert [(await keyed(console, user_id=one)).status for one in ids] == [200, 422]


async def test_the_page_of_runs_refuses_a_filter_that_it_lacks(console):
    assert (await console.get("/runs", customer="ann")).status == 422
