"""Under `on_park: wait` a requester gets one response, however its run ends."""

import asyncio
import json
import signal
import sys

import pytest

from aw_ledger.limits import Lifetimes
from aw_ledger.scripts import Scripts
from aw_ledger.transport.access import RedisAccess
from tests.harness.desk import WAIT, agent, audit, decide, open_desk, parked, quiet, results, timers
from tests.harness.proxy import Proxy
from tests.harness.replica import Replica
from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP


def codes(world, correlation):
    return [answer.code for answer in world.answers_to(correlation)]


async def test_a_supervisor_lowers_a_refund_after_the_whole_fleet_has_been_replaced(world):
    open_desk(world, support=agent("find", 150, on_park="wait", on_text_while_parked="side_turn"))
    replicas = await world.start_many(2)
    flow = await world.send("support", "Refund 150, please.", session="s")
    park = await parked(world, "s")
    news = await world.ask("support", "Any news?", session="s")
    assert (news.code, world.answers_to(flow), world.effects("refund")) == ("ok", [], [])
    assert 'approve this, which has not happened yet:\n- refund({"amount":150})' in news.seen[1]
    assert news.output["trail"][3]["kind"] == "tool_call_blocked"
    await world.drained()
    for replica in replicas:
        replica.kill()
    await world.start_many(2)

    run_id = park["id"].rpartition("-")[0]
    code, printed = await world.cli(
        "runs", "resume", run_id, "--approve", "--edit", "amount=80", "--by", "Sam"
    )
    assert code == 0, printed
    final = await world.answer(flow)
    await quiet(world)
    assert [(effect["amount"], effect["by"]) for effect in world.effects("refund")] == [(80, "Sam")]
    assert (codes(world, flow), final.output["run_id"]) == (["ok"], run_id)
    assert final.seen[-1].endswith('the call was made with: {"amount":80}')
    records = [record for record in await audit(world) if record["run_id"] == run_id]
    assert [record["kind"] for record in records] == ["parked", "resumed", "write", "ended"]
    call = park["calls"][0]
    assert {name: records[1][name] for name in ("by", "calls", "approve", "edit")} == {
        "by": "Sam",
        "calls": [call],
        "approve": {call["call_id"]: True},
        "edit": {call["call_id"]: {"amount": 80}},
    }
    assert (records[2]["calls"][0]["args"], records[3]["outcome"]) == ({"amount": 80}, "ok")
    assert "Refund 150" not in json.dumps(records)
    history = (await world.operate("history", "s")).output["turns"]
    assert [turn["user"] for turn in history] == ["Any news?", "Refund 150, please."]
    assert (await world.cli("runs", "replay", run_id))[0] == 0


ENDS = {
    "denial": ("ok", lambda world, park: decide(world, park, approve=False, reason="no")),
    "cancel": ("cancelled", lambda world, _: world.operate("cancel", "s")),
    "forget": ("cancelled", lambda world, _: world.operate("forget", "s")),
    "new message": ("cancelled", lambda world, _: world.ask("talk", session="s")),
}


@EACH_SETUP
async def test_a_requester_hears_once_after_a_denial_a_cancel_a_forget_or_a_new_message(world, setup):
    open_desk(world, support=agent(150, on_text_while_parked="cancel"))
    await world.start(**setup)
    for name, (code, end) in ENDS.items():
        flow = await world.send("support", "a secret", session="s", headers=WAIT)
        park = await until(lambda: status(world))
        await end(world, park)
        assert (await world.answer(flow)).code == code, name

        async def told():
            return (code, flow) in [(found, origin) for found, _, origin in await results(world)]

        await until(told)
    await until(lambda: ended(world, 5))
    await until(lambda: no_timers(world))
    assert (len([a for a in world.answers if "Aw-Origin-Correlation-Id" in a.headers]), world.effects()) == (
        5,
        [],
    )


async def status(world):
    return (await world.operate("status", "s")).output["parked"]


async def no_timers(world):
    return not await timers(world)


async def ended(world, count):
    records = [each for record in await audit(world) for each in record.get("records", [record])]
    return sum(record["kind"] == "ended" for record in records) == count


async def test_a_requester_hears_of_a_cancel_by_the_command_once_a_replica_is_up(world):
    open_desk(world, support=agent(150, on_park="wait"))
    replica = await world.start()
    flow = await world.send("support", session="s")
    run_id = (await parked(world, "s"))["id"].rpartition("-")[0]
    await replica.terminate()
    assert await world.cli("runs", "cancel", run_id, results_stream="", audit_stream="") == (
        0,
        "Cancelled.\n",
    )
    await world.start_many(2)
    await quiet(world)
    assert (codes(world, flow), (await results(world))[-1]) == (["cancelled"], ("cancelled", flow, flow))
    assert (await audit(world))[-1]["outcome"] == "cancelled"


@EACH_SETUP
async def test_a_requester_hears_of_an_expiry(world, setup):
    open_desk(world, support=agent(150, on_park="wait", park_timeout=1))
    await world.start(**setup)
    flow = await world.send("support", session="s")
    expired = await world.answer(flow)
    assert (expired.code, expired.body["error"]["retryable"], await status(world)) == (
        "park_expired",
        False,
        None,
    )
    await until(lambda: ended(world, 1))
    outcomes = [outcome for outcome in await results(world) if flow in outcome]
    assert outcomes == [("approval_required", flow, None), ("park_expired", flow, flow)]


async def test_a_requester_hears_nothing_of_a_second_park_though_the_resumes_sender_does(world):
    open_desk(world, support=agent(150, 200, on_park="wait"))
    await world.start_many(2)
    flow = await world.send("support", session="s")
    second = await decide(world, await parked(world, "s"), approve=True)
    assert (second.code, second.headers["Aw-Origin-Correlation-Id"]) == ("approval_required", flow)
    assert (await world.operate("result", "s", run_id=second.output["run_id"])).output[
        "response"
    ] == second.body
    assert world.answers_to(flow) == []
    last = await world.resume(second, approve=True)
    await quiet(world)
    assert [answer.body for answer in world.answers_to(flow)] == [last.body]


@pytest.mark.parametrize("setup", [{}, {"redis": ""}], ids=["default", "memory"])
async def test_duplicates_are_silent_until_the_end(world, setup):
    open_desk(world, support=agent("find", 150, on_park="wait"))
    await world.start(**setup)
    await world.listen(inbox := f"_INBOX.{world.name}")
    copy = {"session": "s", "id": "one", "find": "gate"}
    flow = await world.send("support", **copy)
    await world.running("find")
    shared = [await world.send("support", **copy)]
    own = [await world.send("support", headers={"Aw-Reply-To": inbox}, **copy)]
    world.open_gate()
    park = await parked(world, "s")
    shared.append(await world.send("support", **copy))
    assert (await world.ask("support", headers={"Aw-On-Park": "answer"}, **copy)).code == "approval_required"
    await world.drained()
    assert [codes(world, one) for one in (flow, *shared, *own)] == [[]] * 4
    final = await decide(world, park, approve=True)
    assert [(await world.answer(one)).body for one in (flow, *own)] == [final.body] * 2
    assert (await world.ask("support", **copy)).body == final.body
    await world.drained()
    assert [codes(world, one) for one in (flow, *shared, *own)] == [["ok"], [], [], ["ok"]]


async def test_a_duplicate_of_a_run_that_never_parks_is_no_second_response(world):
    open_desk(world)
    replica = await world.start()
    sent = [await world.send("finder", id="one", headers=WAIT, find="gate") for _ in range(2)]
    await replica.reaches("aw_waiting", 1)
    world.open_gate()
    await world.drained()
    assert [codes(world, one) for one in sent] == [["ok"], []]


@pytest.mark.parametrize("later", ["resume", "message", "side turn"])
async def test_a_later_request_under_its_correlation_id_takes_the_wait_over(world, later):
    on_text = "side_turn" if later == "side turn" else "cancel"
    open_desk(world, support=agent(150, on_park="wait", on_text_while_parked=on_text))
    await world.start()
    same = {"session": "s", "headers": {"Greentic-Correlation-Id": "flow"}}
    await world.send("support", id="first", **same)
    park = await parked(world, "s")
    resume = {"fields": {"operation": "aw.resume"}, "park_id": park["id"], "approve": True}
    await world.send("talk", id="second", **same, **resume if later == "resume" else {})
    await world.answer("flow")
    if later == "side turn":
        assert (await decide(world, park, approve=True)).code == "ok"
    await quiet(world)
    assert [(a.code, a.headers["Greentic-Dispatch-Id"]) for a in world.answers_to("flow")] == [
        ("ok", "second")
    ]


@pytest.mark.parametrize("during", ["the park", "a side turn", "a resumed turn", "a write"])
async def test_at_its_deadline_it_hears_timeout(world, during):
    open_desk(world, support=agent(150, "find", on_park="wait", on_text_while_parked="side_turn"))
    await world.start_many(2)
    await asyncio.gather(*(world.ask("talk") for _ in range(4)))
    gates = {"a resumed turn": {"find": "gate"}, "a write": {"refund": "gate"}}.get(during, {})
    flow = await world.send("support", session="s", fields={"deadline_ms": 3000}, **gates)
    park = await parked(world, "s")
    if during == "a side turn":
        await world.send("finder", session="s", find="gate")
    elif gates:
        await world.send(
            "any", session="s", fields={"operation": "aw.resume"}, park_id=park["id"], approve=True
        )
    assert (await world.answer(flow)).code == "timeout"  # The shared subject gets nothing after a deadline.
    world.open_gate()
    await quiet(world)
    outcome = (await world.operate("result", "s", run_id=park["id"].rpartition("-")[0])).output
    assert (codes(world, flow), outcome["response"]["error"]["code"]) == (["timeout"], "timeout")
    assert len(world.effects("refund")) == bool(gates)


STALLS_BEFORE_SETTLING = """
import time
from aw_serve.__main__ import main
from aw_runtime.core.parks import deadline_of
from aw_serve.dispatch.turn_end import TurnEnder

def late(self, attempt, journal, executed, sound=TurnEnder.end):
    if executed.turn.state.park:
        time.sleep(max(0, deadline_of(executed.turn.state) + 0.01 - time.time()))
    return sound(self, attempt, journal, executed)

TurnEnder.end = late
main()
"""


async def test_a_deadline_that_comes_between_the_park_and_its_commit_is_a_timeout_too(world):
    open_desk(world, support=agent(150, on_park="wait"))
    await world.listen(inbox := f"_INBOX.{world.name}")
    command = (sys.executable, "-c", STALLS_BEFORE_SETTLING)
    world.replicas.append(replica := Replica(world.env, world.folder / "stalling.log", command))
    await replica.ready()
    await world.ask("talk")
    flow = await world.send(
        "support", session="s", headers={"Aw-Reply-To": inbox}, fields={"deadline_ms": 3000}
    )
    await world.answer(flow)
    await quiet(world)
    assert (codes(world, flow), await status(world), world.effects("refund")) == (["timeout"], None, [])


async def test_at_its_deadline_a_write_in_doubt_is_told_and_stays_parked(world):
    open_desk(world, support=agent(50, 150, on_park="wait"))
    await world.start()
    await world.ask("talk")
    flow = await world.send("support", session="s", id="one", fields={"deadline_ms": 2000}, refund="raise")
    doubt = await world.answer(flow)
    assert (doubt.code, await status(world)) == ("needs_reconciliation", doubt.output["parked"])
    second = await world.resume(doubt, resolve={"result": 1})
    assert (await world.resume(second, approve=False)).code == "ok"
    await quiet(world)
    assert codes(world, flow) == ["needs_reconciliation"]
    assert (await world.ask("support", session="s", id="one")).code == "ok"


@pytest.mark.parametrize("jetstream", ["on", "off"])
async def test_a_replica_that_dies_between_the_commit_and_the_response_leaves_it_owed(world, jetstream):
    open_desk(world, support=agent(150, on_park="wait"))
    world.configure(jetstream=jetstream)
    async with Proxy(world.redis_url) as proxy:
        first = await world.start(redis=proxy.url)
        flow = await world.send("support", session="s")
        park = await until(lambda: status(world))
        proxy.deaf_after = b'"parts":'  # The commit of a run that has ended
        await world.send(
            "any", session="s", fields={"operation": "aw.resume"}, park_id=park["id"], approve=True
        )

        async def committed():
            return '"type":"ended"' in await world.stored_text()

        await until(committed)
        first.kill()
    assert world.answers_to(flow) == []
    await world.start_many(2)
    await world.answer(flow)
    await until(lambda: ended(world, 1))
    if jetstream == "on":
        await quiet(world)
    assert (codes(world, flow), len(world.effects("refund"))) == (["ok"], 1)


async def test_a_request_that_is_redelivered_after_its_park_or_its_end_adds_nothing(world):
    open_desk(world, support=agent(150, on_park="wait"))
    await world.cli("setup", lease_seconds=300)
    flow = await world.send("support", session="s")
    (first,) = await (await world.js.pull_subscribe_bind("agentic-workers", world.stream)).fetch(
        1, timeout=30
    )
    await first.nak()
    async with Proxy(world.nats_url) as proxy:
        proxy.cut_on = b"+ACK"
        replica = await world.start(nats=proxy.url)
        await until(lambda: proxy.cuts)
        replica.kill()
    await world.start()
    await decide(world, await until(lambda: status(world)), approve=True)
    await world.answer(flow)
    await world.nc.publish(first.reply, b"-NAK")
    await quiet(world)
    assert (codes(world, flow), [r["kind"] for r in await audit(world)].count("parked")) == (["ok"], 1)


async def test_a_replica_that_stalls_with_the_response_in_hand_doesnt_send_it_after_another_has(world):
    open_desk(world, support=agent(150, on_park="wait"))
    async with Proxy(world.redis_url) as proxy:
        first = await world.start(redis=proxy.url, audit_stream="", lease_seconds=1)
        flow = await world.send("support", session="s")
        await parked(world, "s")
        outbox = Scripts(
            RedisAccess(world.redis_url), Lifetimes(lease=1, ended_runs=7 * 86_400), ""
        )._digests["claim_notices"]
        await world.operate("cancel", "nobody")  # So that Redis has the script.
        await world.drained()
        proxy.deaf_after = outbox.encode()
        await world.send("any", session="s", fields={"operation": "aw.cancel"})

        async def claimed():
            return "c:owed" in await world.stored_text()

        await until(claimed)
        first.signal(signal.SIGSTOP)
        proxy.deaf_after = None
        await world.start(audit_stream="", lease_seconds=1)
        await world.answer(flow)
        first.signal(signal.SIGCONT)
        assert await first.terminate() == 0
    await quiet(world)
    assert codes(world, flow) == ["cancelled"]


async def test_the_client_answers_at_a_park_unless_it_is_told_to_wait(world):
    open_desk(world, support=agent(150, on_park="wait"))
    await world.start()
    async with world.client() as approver, world.client(on_park="wait") as flow:
        assert (await approver.call("support", "hi")).parked.expires_at.endswith("Z")
        events = []
        call = asyncio.create_task(flow.call("support", "hi", session="s", on_event=events.append))
        park = await parked(world, "s")
        edit = {park["calls"][0]["call_id"]: {"amount": 120}}
        decided = await approver.resume("s", park["id"], approve=True, by="Sam", edit=edit)
        assert (await call).output == decided.output
        assert "turn.parked" not in [event.type for event in events]
    assert (await world.ask("support", headers={"Aw-On-Park": "later"})).code == "invalid_request"


@EACH_SETUP
async def test_two_people_who_decide_at_once_get_one_winner(world, setup):
    open_desk(world, support=agent(150, on_park="wait"))
    await world.start_many(1 if "redis" in setup else 2, **setup)
    for _ in range(5):
        flow, paid = await world.send("support", session="s"), len(world.effects("refund"))
        park = await until(lambda: status(world))
        answers = await asyncio.gather(
            decide(world, park, approve=True, by="yes"), decide(world, park, approve=False, by="no")
        )
        assert sorted(answer.code for answer in answers) == ["invalid_resume", "ok"]
        assert len(world.effects("refund")) - paid == (answers[0].code == "ok")
        assert (await world.answer(flow)).body == next(a.body for a in answers if a.code == "ok")
    await until(lambda: ended(world, 5))
    assert sum(record["kind"] == "resumed" for record in await audit(world)) == 5


@pytest.mark.parametrize("crash", [False, True])
async def test_an_approver_who_stops_listening_doesnt_end_the_run(world, crash):
    open_desk(world, support=agent(150, "find", on_park="wait"))
    await world.start_many(2)
    flow = await world.send("support", session="s", find="gate")
    park = await parked(world, "s")
    resume = {
        "fields": {"operation": "aw.resume", "deadline_ms": 1000},
        "park_id": park["id"],
        "approve": True,
    }
    left = await world.ask("any", session="s", **resume)
    assert (left.code, left.body["error"]["retryable"]) == ("timeout", False)
    if crash:
        (await world.running("find")).kill()
    world.open_gate()
    assert ((await world.answer(flow)).code, len(world.effects("refund"))) == ("ok", 1)


async def test_copies_that_reach_two_replicas_in_either_order_get_one_response(world):
    open_desk(world)
    await world.start_many(2)
    for number in range(100):
        for _ in range(2):
            headers = WAIT | {"Greentic-Correlation-Id": str(number)}
            await world.send("finder", id=str(number), headers=headers, find="gate")
    await world.running("find", 100)
    world.open_gate()
    await quiet(world)
    assert sorted(int(answer.headers["Greentic-Dispatch-Id"]) for answer in world.answers) == list(range(100))


async def test_a_deadline_that_passes_while_the_park_waits_for_redis_is_told_once(world):
    open_desk(world, support=agent(150, on_park="wait"))
    await world.listen(inbox := f"_INBOX.{world.name}")
    async with Proxy(world.redis_url) as proxy:
        await world.start(redis=proxy.url)
        await world.ask("talk")
        flow = await world.send(
            "support", headers={"Aw-Reply-To": inbox}, fields={"deadline_ms": 2000}, model="gate"
        )
        await world.running("model")
        proxy.close()
        world.open_gate()
        await world.answer(flow)
        proxy.open = True
        await quiet(world)
    assert codes(world, flow) == ["timeout"]


async def test_a_crashed_run_that_a_cancel_parks_for_its_write_is_still_heard_of_only_at_its_end(world):
    open_desk(world, support=agent(50, on_park="wait"))
    await world.cli("setup", lease_seconds=6)
    await world.start_many(2, lease_seconds=1)
    flow = await world.send("support", session="s", refund="gate")
    (await world.running("refund")).kill()
    await world.operate("cancel", "s")
    park = await parked(world, "s")
    assert world.answers_to(flow) == []
    await decide(world, park, resolve={"result": 1})
    await quiet(world)
    assert codes(world, flow) == ["cancelled"]
