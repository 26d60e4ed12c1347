"""Everything that was requested before a forget ends `cancelled`, and leaves no text."""

import signal

import pytest

from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP


async def is_gone(world, *sent):
    assert [(await world.answer(one)).code for one in sent] == ["cancelled"] * len(sent)
    assert "private" not in await world.stored_text()
    assert (await world.ask("echo", "afresh", session="s")).seen == ["afresh"]
    return True


@EACH_SETUP
async def test_requests_that_were_waiting_dont_run(world, setup):
    await world.start(**setup)
    sent = [await world.send("looker", "private", session="s", look="gate")]
    await world.running("look")
    sent += [await world.send("payer", "private", session="s") for _ in range(5)]
    forget = await world.send("any", session="s", fields={"operation": "aw.forget"})
    later = await world.send("echo", "later", session="s")
    assert (await world.answer(forget)).output["forgotten"] is True
    assert [(await world.answer(one)).code for one in sent] == ["cancelled"] * 6
    assert ((await world.answer(later)).seen, world.effects("pay")) == (["later"], [])
    assert "private" not in await world.stored_text()


@pytest.mark.parametrize(
    "fields", [{}, {"deadline_ms": 1}, {"target": None}], ids=["plain", "expired", "invalid"]
)
async def test_a_request_that_is_delivered_after_the_forget_leaves_nothing(world, fields):
    await world.cli("setup", lease_seconds=300)
    sent = await world.send("payer", "private", session="s", fields=fields)
    (held,) = await (await world.js.pull_subscribe_bind("agentic-workers", world.stream)).fetch(1, timeout=30)
    await world.start()
    assert (await world.operate("forget", "s")).code == "ok"
    await held.nak()
    await world.drained()
    assert (world.effects(), await world.dead_letters()) == ([], [])
    assert await is_gone(world, *[sent] * (not fields))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["crashed", "stalled"])
@pytest.mark.parametrize("where", ["model", "put"], ids=["no journal", "journal"])
async def test_a_turn_whose_replica_has_stopped(world, how, where):
    await world.cli("setup", lease_seconds=6)
    holder = await world.start(lease_seconds=1, concurrency=1)
    sent = await world.send("busy", "private", session="s", **{where: "gate"})
    await world.running(where)
    await world.start(lease_seconds=1)
    holder.signal(how)
    assert (await world.operate("forget", "s")).output["forgotten"] is True
    world.open_gate()
    holder.signal(signal.SIGCONT)
    await world.drained()
    assert await is_gone(world, sent)
    assert world.effects("pay") == []


async def test_a_forget_that_outwaits_its_deadline_behind_a_write_still_happens(world):
    await world.start()
    await world.ask("echo", "private", session="s")
    sent = await world.send("repayer", "private", session="s", id="one", pay="gate")
    await world.running("pay")
    late = await world.ask("any", session="s", fields={"operation": "aw.forget", "deadline_ms": 1000})
    assert late.code == "timeout"
    world.open_gate()
    assert await is_gone(world, sent, await world.send("repayer", session="s", id="one"))
    assert len(world.effects("pay")) == 1


async def test_another_tenants_session_of_that_name_is_spared(world):
    await world.start()
    other = {"Greentic-Tenant": "other"}
    sent = [await world.send("looker", "theirs", session="s", headers=other, look="gate") for _ in range(2)]
    await world.running("look")
    assert (await world.operate("forget", "s")).output["forgotten"] is False
    world.open_gate()
    assert (await world.answer(sent[1])).seen == ["theirs", "theirs"]


async def test_forget_status_and_cancel_work_when_redis_is_full(own_world):
    world = own_world
    await world.start(concurrency=2)
    await world.ask("echo", "private", session="s")
    await world.ask("payer", "private", session="s", ask_first=True)
    running = [await world.send("busy", "private", session=name, look="gate") for name in "tu"]
    await world.running("look", 2)
    async with world.redis() as redis:
        await redis.config_set("maxmemory", 1)
        world.open_gate()
        held = [await world.send("echo") for _ in range(5)]
        assert (await world.operate("status", "s")).output["state"] == "parked"
        assert (await world.operate("cancel", "t")).output == {"cancelled": True}
        assert [(await world.operate("forget", name)).output["forgotten"] for name in "stu"] == [True] * 3
        await until(lambda: all(map(world.answers_to, running)))
        assert "private" not in await world.stored_text()
        await redis.config_set("maxmemory", 0)
    assert await is_gone(world, *running)
    assert {(await world.answer(one)).code for one in held} == {"ok"}


async def test_status_stores_nothing(world):
    await world.start()
    await world.operate("status", "s")
    await world.send("any", session="s", fields={"operation": "aw.status", "deadline_ms": 0})
    await world.drained()
    assert await world.stored_text() == "[]"


@EACH_SETUP
async def test_a_message_sent_just_after_it_sees_none_of_the_history(world, setup):
    await world.start(**setup)
    for session in "abcdefgh":
        await world.ask("echo", "private", session=session)
        await world.send("any", session=session, fields={"operation": "aw.forget"})
        assert (await world.ask("echo", "later", session=session)).seen == ["later"]


async def test_of_two_forgets_neither_answers_before_the_text_is_gone(world):
    await world.start()
    sent = await world.send("payer", "private", session="s", pay="gate")
    await world.running("pay")
    first = await world.send("any", session="s", fields={"operation": "aw.forget"})
    second = await world.ask("any", session="s", fields={"operation": "aw.forget", "deadline_ms": 1000})
    assert (second.code, world.answers_to(first)) == ("timeout", [])
    world.open_gate()
    assert (await world.answer(first)).output["forgotten"] is True
    assert await is_gone(world, sent)


async def test_a_duplicate_of_a_request_that_parked_and_then_paid_doesnt_run_again(world):
    await world.start()
    parked = await world.ask("payer", "private", session="s", id="one", ask_first=True)
    await world.resume(parked, approve=True)
    await world.operate("forget", "s")
    assert await is_gone(world, await world.send("payer", session="s", id="one"))
    assert len(world.effects("pay")) == 1


async def test_a_forget_that_is_delivered_after_its_deadline_still_happens(world):
    await world.start()
    await world.ask("echo", "private", session="s")
    await world.send("any", session="s", fields={"operation": "aw.forget", "deadline_ms": 0})
    await world.drained()
    assert (await is_gone(world), await world.dead_letters()) == (True, [])
