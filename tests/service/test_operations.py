"""Parks, and our operations: resume, cancel, status and forget."""

import shutil

import pytest

from aw_bridge import LiveEvent, Unavailable
from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP, PACKS


@EACH_SETUP
async def test_each_kind_of_park_through_the_client(world, setup):
    await world.start(**setup)
    async with world.client() as client:
        budget = await client.call("thrifty", "hi")
        park = budget.parked
        assert (budget.error.code, park.budget, park.limit, park.observed) == (
            "budget_exceeded",
            "steps",
            1,
            1,
        )
        status = await client.status(park.session_id)
        assert (status.state, status.run_id, status.parked) == ("parked", budget.output.run_id, park)
        done = await client.resume(park.session_id, park.id, extend={"steps": 2}, dispatch_id="one")
        assert (done.ok, done.output.run_id, done.output.usage.cost_usd) == (
            True,
            budget.output.run_id,
            0.000084,
        )
        assert (
            await client.resume(park.session_id, park.id, extend={"steps": 2}, dispatch_id="one")
        ).replayed
        assert (await client.status(park.session_id)).state == "idle"

        asked = await client.call("payer", "hi", session="s", input={"ask_first": True, "pay": "raise"})
        assert (asked.error.code, world.effects("pay")) == ("approval_required", [])
        doubted = await client.resume("s", asked.parked.id, approve=True)
        assert (doubted.error.code, doubted.parked.call.name) == ("needs_reconciliation", "pay")
        assert (await client.resume("s", doubted.parked.id, resolve={"result": 1})).output.trail[1][
            "result"
        ] == 1
    assert len(world.effects("pay")) == 1


async def test_a_park_outlives_its_replicas_and_its_prompt(world):
    packs = shutil.copytree(PACKS, world.folder / "packs")
    old = await world.start(packs=packs)
    parked = await world.ask("payer", session="s", ask_first=True)
    await world.drained()
    assert await old.terminate() == 0
    agent = packs / "lab" / "payer.yaml"
    agent.write_text(
        agent.read_text().replace("Be brief.", "Be wordy.").replace("tokens_in: 40", "tokens_in: 9")
    )
    await world.start(packs=packs)
    done = await world.resume(parked, approve=True)
    assert ("Be brief." in done.output["reply"], done.output["usage"]["tokens_in"]) == (True, 70)
    assert "Be wordy." in (await world.ask("payer", session="s")).output["reply"]


async def test_a_wrong_stale_or_foreign_resume_changes_nothing(world):
    await world.start()
    stale = await world.ask("payer", session="s", ask_first=True)
    await world.resume(stale, approve=False)
    parked = await world.ask("payer", session="s", ask_first=True)

    async def records():
        async with world.redis() as redis:
            keys = [
                key
                for kind in ("journal:*", "result:*", "history")
                for key in await redis.keys(f"{world.name}:*:{kind}")
            ]
            return {key: await redis.dump(key) for key in keys}

    before = await records()
    refusals = [
        await world.resume(stale, approve=True),
        await world.resume(parked, approve="yes"),
        await world.resume(parked, extend={"steps": 1}),
        await world.resume(parked, approve=True, headers={"Greentic-Tenant": "other"}),
        await world.resume(parked, approve=True, headers={"Greentic-Env": "other"}),
        await world.resume(parked, approve=True, session_id="other"),
        await world.operate("resume", "s", approve=True),
    ]
    assert {(refusal.code, refusal.output) for refusal in refusals} == {("invalid_resume", None)}
    assert (await records(), world.effects()) == (before, [])
    assert (await world.resume(parked, approve=True)).code == "ok"


async def test_two_approvals_at_once_make_one_write(world):
    await world.start_many(2)
    park_id = (await world.ask("payer", session="s", ask_first=True)).output["parked"]["id"]
    sent = [
        await world.send("any", session="s", fields={"operation": "aw.resume"}, park_id=park_id, approve=True)
        for _ in range(4)
    ]
    assert sorted([(await world.answer(one)).code for one in sent]) == ["invalid_resume"] * 3 + ["ok"]
    assert len(world.effects("pay")) == 1


async def test_a_resume_is_carried_on_after_a_crash(world):
    await world.start_many(2)
    world.open_gate()
    parked = await world.ask("busy", session="s", ask_first=True, model="gate")
    (world.folder / "gate").unlink()
    calls = len(world.effects("model"))
    sent = await world.send(
        "any",
        session="s",
        fields={"operation": "aw.resume"},
        park_id=parked.output["parked"]["id"],
        approve=True,
    )
    (await world.running("model", calls + 1)).kill()
    world.open_gate()
    assert ((await world.answer(sent)).code, len(world.effects("pay"))) == ("ok", 1)


async def test_an_ordinary_message_cancels_a_budget_park_unless_it_is_refused(world):
    await world.start()
    parked = await world.ask("thrifty", "one", session="s")
    assert (await world.ask("nobody", session="s")).code == "agent_not_found"
    assert (await world.operate("status", "s")).output["state"] == "parked"
    assert (await world.ask("echo", "two", session="s")).seen == ["one", "two"]
    assert (await world.resume(parked, extend={"steps": 1})).code == "invalid_resume"


async def test_cancel_from_another_replica(world):
    await world.start(concurrency=1)
    running = await world.send("looker", "one", session="s", look="gate")
    await world.running("look")
    other = await world.start()
    assert (await world.operate("status", "s")).output["state"] == "running"
    assert (await world.operate("cancel", "s")).output == {"cancelled": True}
    assert other.logged("dispatch", operation="aw.cancel")
    answer = await world.answer(running)
    assert (answer.code, answer.output["terminated_by"]) == ("cancelled", "cancelled")
    assert (await world.ask("echo", "two", session="s")).seen == ["two"]
    assert (await world.operate("cancel", "s")).output == {"cancelled": False}


async def test_cancel_lets_a_write_end_and_spares_the_next_turn(world):
    await world.start()
    running, following = (
        await world.send("busy", "one", session="s", pay="gate"),
        await world.send("echo", "two", session="s"),
    )
    await world.running("pay")
    assert (await world.operate("cancel", "s")).output == {"cancelled": True}
    assert world.answers_to(running) == []
    world.open_gate()
    answer = await world.answer(running)
    assert (answer.code, answer.output["trail"][-1]["result"], answer.body["error"]["retryable"]) == (
        "cancelled",
        {"did": "pay"},
        False,
    )
    assert (await world.answer(following)).seen == ["one", "two"]


@pytest.mark.parametrize("redis", [{}, {"redis": ""}], ids=["redis", "memory"])
async def test_forget_cancels_and_erases(world, redis):
    await world.start(**redis)
    async with world.client() as client:
        await client.call("echo", "private", session="s", dispatch_id="one")
        await client.call("payer", "private", session="s", input={"pay": "raise"})
        await client.call("echo", "kept", session="other")
        assert [await client.forget(session) for session in ("s", "unknown")] == [True, False]
        async with world.redis() as store:
            assert len(await store.keys(f"{world.name}:*:journal:*")) == (0 if redis else 1)
    assert (await world.ask("echo", "afresh", session="s", id="one")).seen == ["afresh"]
    assert (await world.ask("echo", "still", session="other")).seen == ["kept", "still"]


async def test_a_repeated_forget_doesnt_erase_what_came_after(world):
    await world.start()
    await world.operate("forget", "s", id="once")
    await world.ask("echo", "one", session="s")
    assert (await world.operate("forget", "s", id="once")).replayed
    assert (await world.ask("echo", "two", session="s")).seen == ["one", "two"]


async def test_an_exceptions_text_reaches_only_the_journal_and_without_secrets(world):
    replica = await world.start(SHOP_API_KEY="open-sesame")
    answer = await world.ask("looker", look="raise")
    assert answer.output["trail"][1]["result"] == {"error": "ConnectionError"}
    assert replica.logged("dispatch")[0]["detail"].startswith("ConnectionError at tools.py:")
    assert "postgres" not in replica.text
    assert (
        "postgres://***@db failed with ***" in (await world.cli("runs", "show", answer.output["run_id"]))[1]
    )


async def test_the_client_streams_and_says_when_nobody_is_there(world):
    async with world.client(timeout=1) as client:
        with pytest.raises(Unavailable, match="is aw-serve running"):
            await client.call("plain", "hi")
        await world.cli("setup")
        with pytest.raises(TimeoutError):
            await client.call("plain", "hi")
        with pytest.raises(ValueError, match="max_payload"):
            await client.call("plain", "x" * 2**20)
    replica = await world.start()
    async with world.client() as client:
        *events, response = [item async for item in client.stream("plain", "hi")]
    assert all(isinstance(event, LiveEvent) for event in events)
    assert "".join(event.text for event in events) == response.reply == "It is all done."
    await until(lambda: replica.logged("dispatch", dead_letter="expired"))


async def test_forget_doesnt_let_a_crashed_write_run_again(world):
    await world.js.add_stream(name=world.stream, subjects=[f"{world.root}.request.v1"], retention="workqueue")
    await world.js.add_consumer(world.stream, durable_name="agentic-workers", ack_wait=5)
    await world.start_many(2, lease_seconds=0.5)
    sent = await world.send("payer", session="s", id="one", pay="gate")
    (await world.running("pay")).kill()
    world.open_gate()
    assert (await world.operate("forget", "s")).code == "ok"
    assert (await world.answer(sent)).code in ("cancelled", "needs_reconciliation")
    assert ((await world.ask("payer", session="s", id="one")).code, len(world.effects("pay"))) == (
        "cancelled",
        1,
    )


async def test_a_cancel_that_expired_is_carried_out_and_its_duplicate_gets_the_answer(world):
    await world.start()
    await world.ask("thrifty", session="s")
    await world.send("any", session="s", id="one", fields={"operation": "aw.cancel", "deadline_ms": 0})
    await world.drained()
    assert (await world.operate("status", "s")).output["state"] == "idle"
    assert (await world.operate("cancel", "s", id="one")).output == {"cancelled": True}
