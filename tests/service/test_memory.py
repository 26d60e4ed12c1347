"""Memory in the service: who has which fact, and for how long."""

from unittest.mock import ANY

import pytest

from aw_mock import FakeProvider
from tests.harness.cut_off import cut_off_after_gate
from tests.harness.obedient import Obedient, order
from tests.harness.proxy import Proxy
from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP
from tests.runtime.kit import call

SAVE = order(call("remember", key="seat", value="aisle"), call("save_memory", fact="Likes green tea."))
READ = order(call("recall", key="seat"), call("recall_memory", query="tea"))
TEA = [{"fact": "Likes green tea.", "saved": ANY}]
NOTHING, FACT, BOTH = [None, []], [None, TEA], ["aisle", TEA]


@pytest.fixture
def fake(world):
    with FakeProvider(Obedient()) as fake:
        llm = {"provider": "openai", "model": "any", "base_url": f"{fake.url}/v1"}
        keeper = {"llm": llm, "memory": {"short_term": True, "long_term": True}, "tools": ["look"]}
        world.serve_agents(keeper=keeper, discreet=keeper | {"redact": ["email"]})
        yield fake


async def read(world, agent="keeper", **who):
    trail = (await world.ask(agent, READ, **who)).output["trail"]
    return [value for entry in trail for value in entry.get("result", {}).values()]


@EACH_SETUP
async def test_no_fact_crosses_users_or_tenants_and_a_forget_erases_it(world, fake, setup):
    await world.start(**setup)
    await world.ask("keeper", SAVE, session="one", user_id="a@b.co")
    await world.ask("keeper", SAVE, session="two")
    assert await read(world, session="one", user_id="a@b.co") == BOTH
    assert await read(world, "discreet", user_id="a@b.co") == FACT
    assert await read(world, session="two") == BOTH
    others = [{"user_id": "A@b.co"}, {"user_id": "two"}, {"session": "a@b.co"}, {"user_id": ["a@b.co"]}, {}]
    others += [{"user_id": "a@b.co", "session": "one", "tenant": "b"}, {"session": "two", "tenant": "b"}]
    for who in [*others, {"user_id": "a@b.co", "headers": {"Greentic-Env": "test"}}]:
        assert await read(world, **who) == NOTHING
        assert "green tea" not in str(fake.requests[-1])
    await world.ask("keeper", "What do I drink?", user_id="a@b.co")
    assert "Likes green tea." in str(fake.requests[-1])

    async with world.client() as client, world.client(tenant="b") as stranger:
        assert (await stranger.forget(user_id="a@b.co"), await client.forget("one")) == (True, True)
        assert await read(world, session="one", user_id="a@b.co") == FACT
        assert [await client.forget(user_id="a@b.co") for _ in range(2)] == [True, False]
        assert await client.forget("two")
    assert [await read(world, session="two"), await read(world, user_id="a@b.co")] == [NOTHING] * 2


async def test_a_fact_survives_a_kill_and_the_command_erases_it(world, fake):
    await world.start()
    made = order(
        call("remember", key="seat", value="aisle"),
        call("save_memory", fact="Likes green tea."),
        call("look"),
    )
    sent = await world.send("keeper", made, session="s", user_id=7, look="gate")
    (await world.running("look")).kill()
    world.open_gate()
    await world.start()
    run_id = (await world.answer(sent)).output["run_id"]
    assert await read(world, session="s", user_id="7") == BOTH
    assert "search    " in (await world.cli("runs", "show", run_id))[1]
    assert (await world.cli("runs", "replay", run_id))[0] == 0
    async with world.redis() as redis:
        days = [round(await redis.ttl(await world.key(kind)) / 86_400) for kind in ("notes", "facts")]
    assert (days, (await world.cli("forget", "s", "--user", "7"))[0]) == ([7, 400], 0)
    left = await world.stored_text()
    assert "aisle" not in left and "green tea" not in left


async def test_a_session_that_was_only_shown_a_fact_keeps_no_copy(world, fake):
    await world.start()
    await world.ask("keeper", SAVE, session="s", user_id="7")
    async with world.client() as client:
        assert (await world.cli("call", "keeper", "Hello", "--user", "7"))[0] == 0
        assert "green tea" in str(fake.requests[-1])
        await client.call("keeper", order(call("look")), input={"user_id": 7})
        assert await client.forget("s", user_id="7")
    assert "green tea" not in await world.stored_text()


async def test_a_turn_that_began_before_a_users_forget_saves_nothing(world, fake):
    await world.start()
    made = order(call("look"), call("save_memory", fact="Likes green tea."))
    sent = await world.send("keeper", made, user_id="u", look="gate")
    await world.running("look")
    await world.operate("forget", "another", user_id="u")
    world.open_gate()
    assert ((await world.answer(sent)).code, await read(world, user_id="u")) == ("cancelled", NOTHING)


async def test_a_run_that_was_parked_before_a_forget_saves_no_fact(world):
    script = [{"tool_calls": [call("pay"), call("save_memory", fact="Likes green tea.")]}, "ok"]
    tools = [{"tool_name": "pay", "approval": True}]
    world.serve_agents(
        keeper={"llm": {"provider": "mock", "script": script}, "memory": {"long_term": True}, "tools": tools}
    )
    await world.start()
    parked = await world.ask("keeper", user_id="u")
    await world.operate("forget", "another", user_id="u")
    assert (await world.resume(parked, approve=True)).code == "invalid_resume"
    async with world.redis() as redis:
        assert await redis.keys(f"{world.name}:*:facts") == []


async def test_notes_last_as_long_as_the_session_whichever_agent_keeps_it_alive(world, fake):
    world.serve_agents(plain={"llm": {"provider": "mock", "script": ["ok"]}})
    await world.start()
    await world.ask("keeper", SAVE, session="s")
    async with world.redis() as redis:
        await redis.expire(notes := await world.key("notes"), 100)
        await world.ask("plain", session="s")
        assert await redis.ttl(notes) > 86_400


async def test_a_replica_that_is_cut_off_from_a_users_facts_hands_the_turn_back(world, fake):
    llm = {"provider": "openai", "model": "any", "base_url": f"{fake.url}/v1"}
    world.serve_agents(keeper={"llm": llm, "memory": {"long_term": True}, "middleware": ["pause"]})
    with (world.folder / "packs" / "own" / "tools.py").open("a") as tools:
        tools.write(
            "class Pause:\n    async def on_user_message(self, text, ctx):\n        await act('hook', ctx)\n"
            "pause = Pause()\n"
        )
    async with Proxy(world.redis_url) as proxy:
        cut_off = await world.start(redis=proxy.url)
        await world.ask("keeper", order(call("save_memory", fact="Likes green tea.")), user_id="u")
        sent = await world.send("keeper", "What do I drink?", user_id="u", hook="gate")
        await cut_off_after_gate(world, cut_off, proxy, "hook")
        assert (await world.answer(sent)).code == "ok"
    asked = [str(request) for request in fake.requests if "What do I drink?" in str(request)]
    assert ["Likes green tea." in request for request in asked] == [True]


async def test_without_the_ledger_a_turn_goes_on_with_no_memory(own_world):
    script = [{"tool_calls": [call("recall_memory", query="tea")]}, "ok"]
    own_world.serve_agents(
        keeper={"llm": {"provider": "mock", "script": script}, "memory": {"long_term": True}}
    )
    replica = await own_world.start(on_ledger_error="proceed")
    own_world.redis_server.stop()
    answer = await own_world.ask("keeper", user_id="u")
    assert (answer.code, answer.output["trail"][1]["result"]) == (
        "ok",
        {"error": "the memory can't be reached right now"},
    )
    await until(lambda: replica.logged("the ledger is away"))
