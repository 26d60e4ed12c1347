"""A customer's message while their refund waits for approval."""

import pytest

from tests.harness.desk import WAIT, agent, audit, open_desk, parked, quiet, results
from tests.harness.world import EACH_SETUP


@pytest.fixture(autouse=True)
def desk(world):
    open_desk(
        world,
        support=agent(150),
        canceller=agent(150, on_text_while_parked="cancel"),
        withdrawer=agent("withdraw_request", "find"),
    )


@EACH_SETUP
async def test_thanks_leaves_the_refund_waiting(world, setup):
    await world.start(**setup)
    asked = await world.ask("support", session="s")
    thanked = await world.ask("talk", "thanks", session="s")
    assert (thanked.code, "cancelled_run" in thanked.output) == ("ok", False)
    assert ((await world.resume(asked, approve=True)).code, len(world.effects("refund"))) == ("ok", 1)


@EACH_SETUP
@pytest.mark.parametrize(("first", "second"), [("support", "withdrawer"), ("canceller", "talk")])
async def test_a_response_names_the_run_that_its_message_ended(world, setup, first, second):
    await world.start(**setup)
    asked = await world.ask(first, session="s")
    answer, again = [await world.ask(second, "never mind", session="s", id="one") for _ in range(2)]
    assert (answer.code, answer.output["cancelled_run"], again.body) == (
        "ok",
        asked.output["run_id"],
        answer.body,
    )
    assert (await world.operate("status", "s")).output["state"] == "idle"
    assert ((await world.resume(asked, approve=True)).code, world.effects("refund")) == ("invalid_resume", [])
    assert "cancelled_run" not in (await world.ask("talk", session="s")).output


async def test_a_requester_that_waits_and_both_streams_hear_of_a_withdrawal(world):
    await world.start()
    flow = await world.send("support", session="s", headers=WAIT)
    await parked(world, "s")
    answer = await world.ask("withdrawer", session="s")
    await quiet(world)
    assert [heard.code for heard in world.answers_to(flow)] == ["cancelled"]
    assert ("cancelled", flow, flow) in await results(world)
    assert sorted(record["outcome"] for record in await audit(world) if record["kind"] == "ended") == [
        "cancelled",
        "ok",
    ]
    assert "the user withdrew" in (await world.cli("runs", "show", answer.output["cancelled_run"]))[1]
    assert (await world.cli("runs", "replay", answer.output["run_id"]))[0] == 0


async def test_a_withdrawal_outlasts_a_crash_and_an_approval_that_waits_behind_it(world):
    await world.start_many(2)
    park = (await world.ask("support", session="s")).output["parked"]
    sent = await world.send("withdrawer", session="s", find="gate")
    replica = await world.running("find")
    approval = await world.send(
        "-", session="s", fields={"operation": "aw.resume"}, park_id=park["id"], approve=True
    )
    replica.kill()
    await world.running("find", 2)
    world.open_gate()
    assert (await world.answer(sent)).output["cancelled_run"] == park["id"].removesuffix("-p1")
    assert (
        (await world.answer(approval)).code in ("invalid_resume", "cancelled"),
        world.effects("refund"),
    ) == (True, [])


async def test_a_new_message_names_the_run_that_it_ended_even_after_a_crash(world):
    await world.start_many(2)
    asked = await world.ask("canceller", session="s")
    sent = await world.send("talk", session="s", model="gate")
    (await world.running("model")).kill()
    world.open_gate()
    assert (await world.answer(sent)).output["cancelled_run"] == asked.output["run_id"]
