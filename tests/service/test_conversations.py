"""Side turns, interruptions, and reading a conversation back."""

import json

import pytest

from tests.harness.desk import agent, audit, decide, open_desk, parked, quiet
from tests.harness.world import EACH_SETUP

SIDE = {"on_text_while_parked": "side_turn"}


def users(answer):
    return [line[6:] for line in answer.seen if line.startswith("user: ")]


@EACH_SETUP
async def test_a_side_turn_only_reads_and_a_resume_queues_behind_it(world, setup):
    open_desk(world, support=agent(150, **SIDE), greedy=agent("find", 5, "export", "sleep"))
    replica = await world.start(**setup)
    park = (await world.ask("support", "refund", session="s")).output["parked"]
    side = await world.send("greedy", "news?", session="s", find="gate")
    await world.running("find")
    assert (await world.operate("status", "s")).output["parked"] == park
    resume = await world.send(
        "any", session="s", fields={"operation": "aw.resume"}, park_id=park["id"], approve=True
    )
    await replica.reaches("aw_waiting", 1)
    world.open_gate()
    kinds = [entry["kind"] for entry in (await world.answer(side)).output["trail"] if "tool" in entry["kind"]]
    assert kinds == ["tool_call", *["tool_call_blocked"] * 3]
    assert users(await world.answer(resume)) == ["news?", "refund"]
    assert [effect["tool"] for effect in world.effects()] == ["find", "refund"]


async def test_a_write_in_doubt_takes_side_turns_only_if_the_agent_says_so(world):
    open_desk(world, chatty=agent(50, **SIDE), plain=agent(50))
    await world.start()
    for name, code in (("chatty", "ok"), ("plain", "needs_reconciliation")):
        doubt = await world.ask(name, session=name, refund="raise")
        assert (await world.ask("talk", session=name)).code == code
        assert (await world.resume(doubt, resolve={"result": 1})).code == "ok"


async def test_a_side_turn_that_crashes_repeats_nothing_and_leaves_the_park(world):
    open_desk(world, support=agent(150, **SIDE), twice=agent("find", "find"))
    await world.start_many(2)
    park = (await world.ask("support", session="s")).output["parked"]
    side = await world.send("twice", session="s", find="gate")
    (await world.running("find")).kill()
    world.open_gate()
    answer = await world.answer(side)
    assert (answer.code, answer.output["usage"]["iterations"], len(world.effects("find"))) == ("ok", 3, 3)
    shown = (await world.cli("runs", "show", answer.output["run_id"]))[1]
    assert ("crash" in shown, park["id"].rpartition("-")[0] in shown) == (True, True)
    assert (await decide(world, park, approve=True)).code == "ok"


@pytest.mark.parametrize("holder", ["alive", "killed", "memory"])
@pytest.mark.parametrize("operation", ["cancel", "forget"])
async def test_a_cancel_or_forget_ends_both_runs(world, operation, holder):
    open_desk(world, support=agent(150, on_park="wait", **SIDE), greedy=agent("find", 5))
    await (world.start(redis="") if holder == "memory" else world.start_many(2))
    flow = await world.send("support", "a secret", session="s")
    await parked(world, "s")
    side = await world.send("greedy", "another secret", session="s", find="gate")
    replica = await world.running("find")
    if holder == "killed":
        replica.kill()
    assert next(iter((await world.operate(operation, "s")).output.values())) is True
    assert (await world.operate("status", "s")).output["state"] != "parked"
    world.open_gate()
    assert [(await world.answer(one)).code for one in (flow, side)] == ["cancelled"] * 2
    await quiet(world)
    assert (world.effects("refund"), len(world.answers_to(flow))) == ([], 1)
    assert operation == "cancel" or "secret" not in await world.stored_text()


@EACH_SETUP
async def test_a_new_message_stops_the_refund_and_sees_the_turn_that_it_stopped(world, setup):
    open_desk(world, support=agent("find", 50, on_busy="interrupt"), talk=agent(on_busy="interrupt"))
    await world.start_many(1 if "redis" in setup else 2, **setup)
    first = await world.send("support", "Refund A.", session="s", id="first", find="gate")
    await world.running("find")
    second = await world.ask("talk", "Wait, wrong order.", session="s")
    stopped = await world.answer(first)
    assert (stopped.code, stopped.body["error"]["retryable"]) == ("cancelled", False)
    assert (users(second), world.effects("refund")) == (["Refund A.", "Wait, wrong order."], [])
    assert (await world.ask("support", "Refund A.", session="s", id="first")).body == stopped.body


async def test_an_interruption_waits_for_a_write_and_passes_over_the_turns_between(world):
    open_desk(world, support=agent(50, 60))
    replica, interrupt = await world.start(), {"Aw-On-Busy": "interrupt"}
    sent = [await world.send("support", "one", session="s", refund="gate")]
    await world.running("refund")
    sent += [
        await world.send("support", "two", session="s"),
        await world.send("talk", "three", session="s", headers=interrupt),
    ]
    await replica.reaches("aw_waiting", 2)
    world.open_gate()
    answers = [await world.answer(one) for one in sent]
    assert [answer.code for answer in answers] == ["cancelled", "cancelled", "ok"]
    assert (users(answers[2]), world.began("refund")) == (["one", "two", "three"], ["one"])
    assert 'tool: {"refunded":true}' in answers[2].seen


async def test_duplicates_resumes_other_tenants_and_the_header_dont_interrupt(world):
    open_desk(world, support=agent("find", 50, on_busy="interrupt"))
    replica = await world.start()
    first = await world.send("support", session="s", id="first", find="gate")
    await world.running("find")
    await world.send("support", session="s", id="first")
    await world.send("support", session="s", fields={"operation": "aw.resume"}, park_id="x")
    await world.send("support", session="s", headers={"Aw-On-Busy": "queue"})
    await world.send("nobody", session="s", headers={"Aw-On-Busy": "interrupt"})
    await world.ask("support", session="s", tenant="other")
    await replica.reaches("aw_waiting", 4)
    world.open_gate()
    assert (await world.answer(first)).code == "ok"


@EACH_SETUP
async def test_history_is_read_in_pages_by_its_own_tenant(world, setup):
    open_desk(world, looper=agent("find", limits={"max_iter": 1}))
    await world.start(**setup)
    answers = [await world.ask("talk", f"é{number}", session="s") for number in range(1, 6)]
    answers.append(await world.ask("looper", "é6", session="s"))
    turns = [
        {"number": number, "run_id": a.output["run_id"], "user": f"é{number}", "reply": a.output["reply"]}
        for number, a in enumerate(answers, 1)
    ]
    for given, expected in (
        ({}, turns),
        ({"limit": 2}, turns[4:]),
        ({"limit": 3, "before": 3}, turns[:2]),
        ({"before": 1}, []),
    ):
        assert (await world.operate("history", "s", **given)).output == {"turns": expected}
    assert (await world.operate("history", "s", tenant="other")).output == {"turns": []}
    for bad in ({"limit": 201}, {"limit": "5"}, {"limit": True}, {"before": 0}):
        assert (await world.operate("history", "s", **bad)).code == "invalid_request"
    async with world.client() as client:
        assert [
            turn.model_dump(exclude_unset=True) for turn in await client.history("s", limit=1, before=6)
        ] == turns[4:5]
    assert json.loads((await world.cli("history", "s", "--json"))[1]) == turns
    await world.operate("forget", "s")
    await world.ask("talk", session="s")
    assert [turn["number"] for turn in (await world.operate("history", "s")).output["turns"]] == [1]


async def test_a_page_of_long_turns_ends_early_and_an_old_releases_turn_has_no_run_id(world, previous):
    old = await world.start(**previous)
    await world.ask("plain", "old", session="s")
    await old.terminate()
    await world.start()
    for _ in range(6):
        await world.ask("plain", "x" * 200_000, session="s")
    assert [turn["number"] for turn in (await world.operate("history", "s")).output["turns"]] == [6, 7]
    assert (await world.operate("history", "s", before=2)).output["turns"][0]["run_id"] is None


@EACH_SETUP
async def test_result_gives_a_runs_state_and_latest_outcome_to_its_own_tenant(world, setup):
    open_desk(world, support=agent(150))
    await world.start(**setup)
    flow = await world.send("support", session="s", model="gate", refund="second gate")
    await world.running("model")
    run_id = world.effects()[0]["run"]

    async def result(**given):
        answer = await world.operate("result", "any", **{"run_id": run_id} | given)
        return answer.output or answer.code

    assert [await result(), await result(tenant="other")] == [
        {"state": "running", "response": None},
        "not_found",
    ]
    world.open_gate()
    park = await world.answer(flow)
    assert await result() == {"state": "parked", "response": park.body}
    resume = {"fields": {"operation": "aw.resume"}, "park_id": park.output["parked"]["id"], "approve": True}
    sent = await world.send("any", session="s", **resume)
    await world.running("refund")
    assert await result() == {"state": "running", "response": park.body}
    world.open_gate("second gate")
    final = await world.answer(sent)
    assert await result() == {"state": "ended", "response": final.body}
    others = [
        {"tenant": "other"},
        {"headers": {"Greentic-Env": "other"}},
        {"run_id": "a}b"},
        {"run_id": None},
    ]
    assert [await result(**given) for given in others] == ["not_found"] * 3 + ["invalid_request"]
    async with world.client() as client:
        assert ((await client.result(run_id)).response.ok, await client.result("none")) == (True, None)


async def test_audit_records_survive_a_crash_and_a_forget_and_are_not_repeated(world):
    open_desk(world, support=agent(10, "find", 20))
    await world.start_many(2)
    crashed = await world.send("support", "private", session="s", tenant="a", find="gate")
    (await world.running("find")).kill()
    world.open_gate()
    run_id = (await world.answer(crashed)).output["run_id"]
    forgotten = await world.send("support", "private", session="t", find="second gate")
    (await world.running("find", 3)).kill()
    await world.start()
    await world.operate("forget", "t")
    await world.answer(forgotten)
    await quiet(world)
    *records, trace = await audit(world)
    assert [(r["kind"], r["outcome"], r["run_id"] == run_id) for r in records + trace["records"]] == [
        *[("write", "ok", True)] * 2,
        ("ended", "ok", True),
        ("write", "ok", False),
        ("ended", "cancelled", False),
    ]
    about = {"tenant": "a", "env": "default", "agent": "support", "session_id": "s"}
    assert about.items() <= records[2].items()
    assert (records[2]["usage"]["tokens_in"], "private" in json.dumps(records)) == (40, False)
    assert (await world.js.stream_info(f"{world.name}-audit")).config.max_age == 400 * 86_400


async def test_a_request_is_not_acked_until_its_audit_record_is_stored(world):
    open_desk(world)
    name = f"{world.name}-audit"
    full = {"name": name, "subjects": [f"{name}.*"], "max_msgs": 1, "discard": "new"}
    await world.js.add_stream(**full)
    replica = await world.start()
    assert [(await world.ask("talk")).code for _ in range(2)] == ["ok"] * 2
    await replica.says("can't store in the audit stream")
    assert await world.queued() == 1
    await world.js.update_stream(**full | {"max_msgs": 10})
    await world.drained()
    assert len(await audit(world)) == 2


async def test_chat_offers_an_edit_asks_again_if_it_doesnt_fit_and_records_who_decided(world):
    open_desk(world, support=agent(150, on_park="wait"), job=agent("export"))
    await world.start()
    code, printed = await world.cli("chat", "support", "--by", "Sam", stdin="refund\ne\nlots\ne\n80\n")
    assert (code, "`edit` doesn't fit refund" in printed) == (0, True)
    assert [(effect["amount"], effect["by"]) for effect in world.effects()] == [(80, "Sam")]
    code, printed = await world.cli("chat", "job", stdin="export\nany news?\n")
    assert (code, "Did it happen" in printed, "you can talk meanwhile" in printed) == (0, False, True)


@EACH_SETUP
async def test_an_approval_that_is_waiting_behind_a_side_turn_survives_an_interruption(world, setup):
    open_desk(world, support=agent(150, **SIDE), talk=agent(on_busy="interrupt"))
    replica = await world.start(**setup)
    park = (await world.ask("support", session="s")).output["parked"]
    side = await world.send("finder", session="s", find="gate")
    await world.running("find")
    resume = await world.send(
        "any", session="s", fields={"operation": "aw.resume"}, park_id=park["id"], approve=True
    )
    await replica.reaches("aw_waiting", 1)
    assert (await world.ask("talk", "Hello?", session="s")).code == "ok"
    assert ([(await world.answer(one)).code for one in (side, resume)], len(world.effects("refund"))) == (
        ["cancelled", "ok"],
        1,
    )


@EACH_SETUP
async def test_a_message_that_interrupts_takes_the_wait_over(world, setup):
    open_desk(world, finder=agent("find", on_park="wait", on_busy="interrupt"))
    await world.start(**setup)
    same = {"session": "s", "headers": {"Greentic-Correlation-Id": "flow"}}
    await world.send("finder", id="first", find="gate", **same)
    await world.running("find")
    await world.send("finder", id="second", **same)
    assert (await world.answer("flow")).headers["Greentic-Dispatch-Id"] == "second"
    await world.ask("talk", session="s")
    assert len(world.answers_to("flow")) == 1


async def test_a_plain_subscriber_sees_each_record_once_and_any_by_is_kept(world):
    open_desk(world, support=agent(150, on_park="wait"))
    await world.start_many(2)
    heard = await world.nc.subscribe(f"{world.name}-audit.*")
    for number in range(10):
        await world.send("support", session="s")
        park = await parked(world, "s")
        await (world.ask("talk", session="s") if number else decide(world, park, approve=True, by={"id": 7}))
    await quiet(world)
    records = await audit(world)
    assert (heard.pending_msgs, records[1]["by"], world.effects()[0]["by"]) == (
        len(records),
        '{"id":7}',
        '{"id":7}',
    )


async def test_chat_offers_the_approval_that_its_session_is_waiting_for(world):
    open_desk(world, support=agent(150))
    await world.start()
    await world.ask("support", session="s")
    assert (await world.cli("chat", "support", "--session", "s", stdin="y\n"))[0] == 0
    assert len(world.effects("refund")) == 1
