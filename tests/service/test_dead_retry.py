"""`dead retry` keeps a request's identity, and a forget outlasts the request's dead letter."""

import asyncio
import json
import time

import pytest

from aw_bridge.protocol.sessions import session_tag
from aw_mock import FakeProvider
from aw_serve.local_servers import nats_server
from tests.harness import desk
from tests.harness.console import Console
from tests.harness.obedient import Obedient, order
from tests.harness.previous import previous_release
from tests.harness.waiting import until
from tests.harness.world import World
from tests.runtime.kit import call

EXPIRES = {"deadline_ms": 0}
KNOWN_BY = {
    "id": ({"Greentic-Dispatch-Id": "d"}, "auto"),
    "key and body": ({"Greentic-Idempotency-Key": "k"}, "auto"),
    "key": ({"Greentic-Idempotency-Key": "k"}, "key"),
}
NO_DELETING = """
no_auth_user: admin
authorization {users: [
  {user: admin, password: pw}
  {user: worker, password: pw, permissions: {publish: {deny: ["$JS.API.STREAM.MSG.DELETE.>"]}}}
]}
"""


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return previous_release(tmp_path_factory.mktemp("released"), "ceb1dea")


@pytest.fixture
async def undeleting(tmp_path, redis_url):
    """A world whose replicas, started as `worker`, may not delete dead letters."""
    (config := tmp_path / "nats.conf").write_text(NO_DELETING)
    with nats_server(tmp_path, "-c", str(config)) as nats:
        world = await World(nats.url, redis_url, tmp_path).open()
        yield world
        await world.close()


async def publish(world, headers, fields=None, target="payer", **input):
    body = {"target": target, "input": {"user_text": "pay", **input}, **(fields or {})}
    await world.js.publish(f"{world.root}.request.v1", json.dumps(body).encode(), headers=headers or None)


async def retry(world, *options, number=1):
    return await world.cli("dead", "retry", str(number), *options)


async def expired(world, pattern):
    async with world.redis() as redis:

        async def gone():
            return not await redis.keys(f"{world.name}:{pattern}")

        await until(gone)


@pytest.mark.parametrize("first", ["caller", "operator"])
@pytest.mark.parametrize("known_by", KNOWN_BY)
async def test_a_retry_and_the_callers_own_run_once(world, known_by, first):
    headers, dedup = KNOWN_BY[known_by]
    await world.start(dedup=dedup)
    await publish(world, headers, EXPIRES)
    for who in sorted(["caller", "operator"], key=lambda who: who != first):
        await world.drained()
        if who == "caller":
            await publish(world, headers)
        else:
            assert (await retry(world))[0] == 0
    await world.drained()
    assert ([a.code for a in world.answers], len(world.effects("pay"))) == (["ok"], 1)
    assert await world.dead_letters() == []


async def both_sent(world):
    async def queued():
        return await world.queued() == 2

    await until(queued)


async def test_a_retry_and_the_callers_own_at_once_run_once(world):
    await world.start_many(2)
    await world.send("payer", id="d", fields=EXPIRES, pay="gate")
    await world.drained()
    retried = asyncio.create_task(retry(world))
    own = await world.send("payer", id="d", pay="gate")
    await both_sent(world)
    world.open_gate()
    assert ((await retried)[0], (await world.answer(own)).code, len(world.effects("pay"))) == (0, "ok", 1)


@pytest.mark.parametrize("redis", [{}, {"redis": ""}], ids=["redis", "memory"])
async def test_two_retries_at_once_of_a_request_with_no_id_run_once_in_its_session(world, redis):
    await world.start(**redis)
    await publish(world, {}, EXPIRES, pay="gate")
    (letter,) = await until(world.dead_letters)
    both = asyncio.gather(retry(world, "--json"), retry(world, "--json"))
    await both_sent(world)
    world.open_gate()
    assert ([code for code, _ in await both], len(world.effects("pay"))) == ([0, 0], 1)
    async with world.client() as client:
        assert len(await client.history(letter["session_id"])) == 1


async def test_the_api_and_the_page_keep_the_identity_too(world):
    await world.start()
    for id in "ab":
        await world.send("payer", id=id, fields=EXPIRES)
        await world.drained()
        await world.ask("payer", id=id)
    async with (console := Console(world)).http:
        await console.start()
        assert (await console.post("/v1/dead-letters/1/retry")).code == "ok"
        assert (await console.request("POST", "/dead-letters/2/retry", data={})).status == 200
    assert (len(world.effects("pay")), await world.dead_letters()) == (2, [])


async def test_once_the_callers_result_has_expired_only_force_pays_again_and_with_the_same_key(world):
    await world.start(result_ttl_seconds=1, session_ttl_seconds=1)
    for id in ("paid", "unpaid"):
        await world.send("payer", id, id=id, fields=EXPIRES)
        await world.drained()
    await world.ask("payer", "paid", id="paid")
    for kind in ("result:*", "recorded"):
        await expired(world, f"*:{kind}")
    code, said = await retry(world)
    assert (code, "--force" in said, world.began("pay")) == (1, True, ["paid"])
    assert [(await retry(world, number=2))[0], (await retry(world, "--force"))[0]] == [0, 0]
    keys = [effect["key"] for effect in world.effects("pay")]
    assert (world.began("pay"), keys[0]) == (["paid", "unpaid", "paid"], keys[2])


@pytest.mark.parametrize("agent", ["payer", "nobody"], ids=["a write in doubt", "no such agent"])
async def test_a_retry_that_is_turned_away_leaves_its_letter(world, agent):
    await world.start()
    await world.send(agent, session="s", fields=EXPIRES)
    await world.drained()
    if agent == "payer":
        assert (await world.ask("payer", session="s", pay="raise")).code == "needs_reconciliation"
    assert ((await retry(world))[0], [letter["number"] for letter in await world.dead_letters()]) == (1, [1])


async def test_force_repeats_nothing_that_has_succeeded(world):
    await world.start()
    await world.ask("payer", id="d")
    await world.send("payer", id="d", fields=EXPIRES)
    assert [letter["wrote"] for letter in await until(world.dead_letters)] == [True]
    assert ((await retry(world, "--force"))[0], len(world.effects("pay"))) == (0, 1)


@pytest.mark.parametrize(("tool", "options"), [("put", []), ("pay", ["--force"])])
async def test_a_retry_runs_again_a_request_whose_failure_is_stored(world, tool, options):
    script = [{"tool_calls": [{"name": tool}]}, {"tool_calls": [{"name": "look"}]}, "Done."]
    world.serve_agents(job={"tools": [tool, "look"], "llm": {"provider": "mock", "script": script}})
    first = await world.start(warm="*", lease_seconds=3)
    await world.send("job", id="d", fields={"deadline_ms": 2500}, look="gate")
    await world.running("look")
    first.kill()
    await world.start()
    await world.drained()
    assert (await world.ask("job", id="d")).code == "timeout"
    both = asyncio.gather(retry(world, *options), retry(world, *options))
    await both_sent(world)
    world.open_gate()
    assert [code for code, _ in await both] == [0, 0]
    once, again = [effect["key"] for effect in world.effects(tool)]
    assert (again, (await world.ask("job", id="d")).code) == (once, "ok")


async def test_letters_of_the_last_release_are_retried_as_safely(world, released):
    old = await world.start(**released)
    for id in ("paid", "forgotten", "unpaid", "old"):
        await world.send("payer", id, id=id, fields=EXPIRES)
        await world.drained()
    made = time.time()
    await world.ask("payer", "paid", id="paid")
    await world.operate("forget", "forgotten")
    await old.terminate()
    new = await world.start()
    assert [(await retry(world, number=number))[0] for number in (1, 2, 3)] == [0, 1, 0]
    await new.terminate()
    await world.start(result_ttl_seconds=1)
    await until(lambda: time.time() > made + 1)
    assert "--force" in (await retry(world, number=4))[1]
    assert world.began("pay") == ["paid", "unpaid"]
    await world.operate("forget", "old")
    assert await world.dead_letters() == []


async def test_a_runners_turn_that_the_last_release_began_is_carried_on(world, released):
    old = await world.start(**released)
    await publish(world, {"Greentic-Correlation-Id": "c::pack=p::flow=f"}, target="busy", look=1.0)
    await world.running("look", 2)
    old.kill()
    await world.start()
    await world.drained()
    assert ([a.code for a in world.answers], len(world.effects("pay"))) == (["ok"], 1)


@pytest.mark.parametrize("redis", [{}, {"redis": ""}], ids=["redis", "memory"])
async def test_a_forget_deletes_its_sessions_letters_and_no_others(world, redis):
    await world.start(**redis)
    for _ in range(2):
        for session, tenant in (("s", None), ("s", "other"), ("t", None)):
            await world.send("payer", session=session, tenant=tenant, fields=EXPIRES)
        await world.send(None, session="s")
        await world.drained()
        assert (await world.operate("forget", "s")).output["forgotten"] is True
    left = sorted((letter["tenant"], letter["session_id"]) for letter in await world.dead_letters())
    assert left == [("default", "t")] * 2 + [("other", "s")] * 2


@pytest.mark.parametrize("fields", [EXPIRES, {"target": None}], ids=["expired", "invalid"])
async def test_a_letter_that_outlasts_a_forget_and_the_session_never_runs(undeleting, fields):
    world = undeleting
    replica = await world.start(nats_user="worker", nats_password="pw", session_ttl_seconds=1)
    await world.send("payer", "private", session="s", fields=fields)
    await world.drained()
    assert [*(await world.operate("forget", "s")).output["not_erased"]] == ["dead_letters"]
    assert replica.logged("a forget left something")
    await expired(world, "{" + "?" * 24 + "}")
    assert (await retry(world, "--force"))[0] == 1
    assert (world.effects(), await world.dead_letters()) == ([], [])
    assert "private" not in await world.stored_text()


async def test_a_retry_that_waits_in_the_queue_behind_a_forget_never_runs(world):
    replica = await world.start()
    await world.send("payer", session="s", fields=EXPIRES)
    await world.drained()
    await replica.terminate()
    await world.send("any", session="s", fields={"operation": "aw.forget"})
    assert "may yet run" in (await retry(world, "--timeout", "0.3"))[1]
    await world.start()
    await world.drained()
    assert world.effects() == []


@pytest.mark.parametrize("how", ["retried", "parked"])
async def test_a_request_from_before_a_users_forget_runs_nothing_however_late(world, how):
    with FakeProvider(Obedient()) as fake:
        llm = {"provider": "openai", "model": "any", "base_url": f"{fake.url}/v1"}
        keeper = {"llm": llm, "memory": {"long_term": True}, "tools": ["pay"], "park_timeout": 3600}
        world.serve_agents(keeper=keeper)
        await world.start(session_ttl_seconds=1)
        save = order(call("pay"), call("save_memory", fact="Likes green tea."))
        if how == "parked":
            parked = await world.ask("keeper", save, session="s", user_id="ann", ask_first=True)
        else:
            await world.send("keeper", save, session="s", user_id="ann", fields=EXPIRES)
            await world.drained()
        await world.operate("forget", "other", user_id="ann")
        await expired(world, "{" + session_tag("default", "default", "other") + "}")
        if how == "parked":
            assert (await world.resume(parked, approve=True)).code == "invalid_resume"
        else:
            assert await world.dead_letters() == []
        async with world.redis() as redis:
            assert (len(world.effects("pay")), await redis.keys(f"{world.name}:*:facts")) == (0, [])


@pytest.mark.parametrize("policy", ["side_turn", "cancel"])
async def test_a_retry_beside_a_parked_run_keeps_its_letter_and_that_run(world, policy):
    script = [{"tool_calls": [{"name": "pay"}]}, "Done."]
    world.serve_agents(
        a={"llm": {"provider": "mock", "script": script}, "tools": ["pay"], "on_text_while_parked": policy}
    )
    await world.start()
    await world.send("a", "old", session="s", fields={"deadline_ms": 0})
    await world.drained()
    parked = await world.ask("a", "new", session="s", ask_first=True)
    assert ((await world.cli("dead", "retry", "1"))[0], len(await world.dead_letters())) == (1, 1)
    assert (await world.resume(parked, approve=True)).code == "ok"
    assert ((await world.cli("dead", "retry", "1"))[0], world.began("pay")) == (0, ["new", "old"])


async def test_a_forget_erases_a_letter_that_is_still_waiting_to_be_stored(world):
    await world.cli("setup")
    for number in range(400):
        await world.send("echo", session="s" if number == 100 else None, fields={"deadline_ms": 0})
    await world.send("any", session="s", fields={"operation": "aw.forget"})
    await world.start()
    await world.drained()
    assert (await world.js.stream_info(f"{world.stream}-dead")).state.messages == 399


async def test_a_forget_erases_the_letter_of_a_completion(world):
    desk.open_desk(world, job=desk.agent("export"))
    await world.start()
    await world.ask("job", session="s")
    late = {"operation": "aw.complete", "deadline_ms": 0}
    await world.send("any", fields=late, token=world.effects("export")[0]["token"], result="private")
    await world.drained()
    assert len(await world.dead_letters()) == 1
    await world.operate("forget", "s")
    assert await world.dead_letters() == []
