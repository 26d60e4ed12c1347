"""Tools and hooks that exit, or won't stop."""

import pytest

from tests.harness.waiting import until


@pytest.mark.parametrize("order", ["interrupt", "exit in a task"])
async def test_code_that_exits_fails_only_its_own_call(world, order):
    replica = await world.start()
    answers = [await world.ask("busy", **{where: order}) for where in ("look", "pay", "model")]
    assert [answer.code for answer in answers] == ["ok", "needs_reconciliation", "invoke_failed"]
    assert answers[0].output["trail"][1]["result"] == {"error": "Interrupted"}
    assert await replica.terminate() == 0


@pytest.mark.parametrize("order", ["exit in a callback", "leave a thread"])
async def test_what_a_tool_leaves_behind_neither_ends_the_replica_nor_keeps_it(world, order):
    replica = await world.start()
    assert (await world.ask("busy", put=order)).code == "ok"
    assert await replica.terminate() == 0


@pytest.mark.parametrize("order", ["never stop", "never stop in a task"])
async def test_a_tool_that_wont_stop_is_abandoned_and_runs_no_more(world, order):
    replica = await world.start()
    parked = await world.ask("brisk", session="s", put=order, pay=order)
    assert (parked.code, parked.output["trail"][3]["result"]) == (
        "needs_reconciliation",
        {"error": "timed out after 0.3 s"},
    )
    steps = len(world.effects(phase="again"))
    assert (await world.ask("looker", look=0.3)).code == "ok"
    assert len(world.effects(phase="again")) == steps
    assert await replica.terminate() == 0


@pytest.mark.parametrize("where", ["look", "model"])
async def test_code_that_wont_stop_holds_up_no_deadline_cancel_or_drain(world, where):
    replica, order = await world.start(warm="*", drain_seconds=0), {where: "never stop"}
    assert (await world.ask("looker", session="s", fields={"deadline_ms": 1500}, **order)).code == "timeout"
    sent = await world.send("looker", session="s", **order)
    await world.running(where, 2)
    assert (await world.operate("cancel", "s")).output == {"cancelled": True}
    assert (await world.answer(sent)).code == "cancelled"
    await world.send("looker", session="s", **order)
    await until(lambda: len(world.effects(where)) == 3)
    assert (await replica.terminate(), await world.queued()) == (0, 1)
