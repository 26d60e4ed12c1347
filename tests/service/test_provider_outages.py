"""A queue whose provider is away, or is limiting it."""

import json

import pytest

from aw_mock import FakeProvider
from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP
from tests.runtime.kit import Fragile, call, calls

PAYS = [calls(call("pay")), "Paid."]


@pytest.fixture
def fake(world):
    with FakeProvider(PAYS) as fake:
        llm = {"provider": "openai", "model": "gpt-4o-mini", "base_url": f"{fake.url}/v1"}
        world.serve_agents(
            payer={"llm": llm, "tools": ["pay"]},
            hasty={"llm": llm, "tools": ["pay"], "limits": {"provider_wait": 1}},
            other={"llm": {"provider": "mock", "script": ["Hello."]}},
        )
        yield fake


async def wait_without_slots(replica, count):
    async def so():
        return await replica.metric("aw_waiting") >= count and await replica.metric("aw_in_flight") == 0

    await until(so)


@EACH_SETUP
async def test_turns_wait_out_an_outage_with_no_slot_and_each_pays_once(world, fake, setup):
    replica = await world.start(concurrency=2, **setup)
    with fake.outage():
        sent = [await world.send("payer", str(number)) for number in range(30)]
        await wait_without_slots(replica, 30)
        assert replica.logged("turns are waiting for a provider", agent="payer")
        assert (await world.ask("other")).code == "ok"
    assert {(await world.answer(one)).code for one in sent} == {"ok"}
    assert sorted(map(int, world.began("pay"))) == [*range(30)]


async def test_turns_that_are_let_go_together_still_run_only_in_slots(world, fake):
    replica = await world.start(concurrency=2)
    with fake.outage():
        sent = [await world.send("payer", pay="gate") for _ in range(10)]
        await wait_without_slots(replica, 10)
    await world.running("pay", 2)
    assert ((await world.operate("status", "any")).code, len(world.effects("pay"))) == ("ok", 2)
    world.open_gate()
    assert {(await world.answer(one)).code for one in sent} == {"ok"}


@EACH_SETUP
@pytest.mark.parametrize("tenant", ["default", "another"])
async def test_a_new_request_doesnt_wait_for_all_the_turns_that_are_let_go(world, fake, setup, tenant):
    replica = await world.start(concurrency=2, **setup)
    with fake.outage():
        for _ in range(120):
            await world.send("payer", pay=0.2)
        await wait_without_slots(replica, 120)
    await world.running("pay", 4)
    assert (await world.ask("other", tenant=tenant)).code == "ok"
    assert len(world.effects("pay")) < 40


async def test_past_provider_wait_only_turns_that_nobody_awaits_go_on_waiting(world, fake):
    await world.start()
    with fake.outage():
        for _ in range(3):
            await world.send("hasty", "unattended", fields={"mode": "fire_and_forget"})
        errors = [(await world.ask("hasty")).body["error"] for _ in range(3)]
    assert {(e["code"], e["cause"], e["retryable"]) for e in errors} == {
        ("invoke_failed", "unavailable", True)
    }
    await world.drained()
    assert (world.began("pay"), await world.dead_letters()) == (["unattended"] * 3, [])


async def test_a_deadline_a_cancel_and_a_forget_each_end_a_turn_that_waits(world, fake):
    replica = await world.start()
    with fake.outage():
        sent = [await world.send("payer", session=session) for session in ("cancel", "forget", "stays")]
        await wait_without_slots(replica, 3)
        late = (await world.ask("payer", fields={"deadline_ms": 1500})).body["error"]
        assert (late["code"], late["cause"], late["retryable"]) == ("timeout", "unavailable", True)
        for operation in ("cancel", "forget"):
            assert (await world.operate(operation, operation)).code == "ok"
    assert [(await world.answer(one)).code for one in sent] == ["cancelled", "cancelled", "ok"]
    assert len(world.effects("pay")) == 1


@pytest.mark.parametrize("ending", ["kill", "terminate"])
async def test_another_replica_takes_over_turns_that_wait(world, fake, ending):
    first = await world.start(drain_seconds=0)
    with fake.outage():
        sent = [await world.send("payer") for _ in range(5)]
        await wait_without_slots(first, 5)
        first.kill() if ending == "kill" else await first.terminate()
        await wait_without_slots(await world.start(), 5)
    assert ({(await world.answer(one)).code for one in sent}, len(world.effects("pay"))) == ({"ok"}, 5)


async def test_turns_that_a_replica_has_no_room_for_wait_in_the_stream(world, fake):
    replica = await world.start(concurrency=4)
    with fake.outage():
        sent = [await world.send("payer", str(number), padding="x" * 900_000) for number in range(85)]
        await replica.reaches('aw_dispatches_total{outcome="put_back"}', 12)
        assert (await world.ask("other")).code == "ok"
    assert {(await world.answer(one)).code for one in sent} == {"ok"}
    assert sorted(map(int, world.began("pay"))) == [*range(85)]
    assert json.loads((await world.cli("dead", "list", "--json"))[1]) == []


async def test_requests_that_break_a_healthy_provider_shut_no_other_tenant_out(world):
    with FakeProvider(Fragile(["ok"])) as fake:
        llm = {"provider": "openai", "model": "gpt-4o-mini", "base_url": f"{fake.url}/v1"}
        world.serve_agents(talk={"llm": llm, "limits": {"provider_wait": 0.5}})
        await world.start()
        for _ in range(8):
            await world.send("talk", "poison", fields={"mode": "fire_and_forget"})
        await until(lambda: fake.calls > 11)
        assert (await world.ask("talk", tenant="another")).code == "ok"


async def test_a_wait_before_a_hand_over_counts_against_no_budget(world, fake):
    llm = {"provider": "openai", "model": "gpt-4o-mini", "base_url": f"{fake.url}/v1"}
    world.serve_agents(payer={"llm": llm, "tools": ["pay"], "budgets": {"max_wall_time_seconds": 3}})
    first = await world.start(drain_seconds=0, warm="*")
    with fake.outage():
        sent = [await world.send("payer") for _ in range(3)]
        await until(lambda: fake.calls > 12)
        await first.terminate()
    await world.start(warm="*")
    assert {(await world.answer(one)).code for one in sent} == {"ok"}


async def test_a_caller_whose_sub_agent_gives_up_takes_a_slot_before_it_writes(world, fake):
    llm = {"provider": "openai", "model": "gpt-4o-mini", "base_url": f"{fake.url}/v1"}
    script = [calls(call("ask_aide", task="Go."), call("pay")), "Done."]
    world.serve_agents(
        lead={"llm": {"provider": "mock", "script": script}, "tools": ["pay", {"agent": "aide"}]},
        aide={"llm": llm, "limits": {"provider_wait": 1}},
    )
    replica = await world.start(concurrency=2)
    with fake.outage():
        for _ in range(8):
            await world.send("lead", pay="gate")
        await world.running("pay", 2)
        assert await replica.metric("aw_in_flight") == 2
        assert len(world.effects("pay")) == 2


async def test_a_refused_key_loses_no_request_that_nobody_awaits(world, fake):
    await world.start()
    with fake.outage(401):
        await world.send("payer", fields={"mode": "fire_and_forget"})
        await world.drained()
        assert (await world.cli("dead", "retry", "1"))[0] == 1
    (letter,) = await world.dead_letters()
    assert (letter["reason"], "(credentials)" in letter["detail"]) == ("failed", True)
    assert ((await world.cli("dead", "retry", "1"))[0], len(world.effects("pay"))) == (0, 1)
