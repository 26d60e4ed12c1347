"""Tools that wait for a webhook or a time, and parks that expire."""

import asyncio
import json
import time
from base64 import urlsafe_b64encode
from datetime import datetime

import pytest

from tests.harness.desk import WAIT, agent, audit, complete, open_desk, parked, quiet, results, timers
from tests.harness.proxy import Proxy
from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP

COMPLETE = {"operation": "aw.complete"}


def token(world):
    return world.effects("export")[-1]["token"]


def result_of(answer):
    return next(entry["result"] for entry in answer.output["trail"] if entry["kind"] == "tool_call")


@EACH_SETUP
async def test_a_webhook_carries_the_run_on_once(world, setup):
    open_desk(world, job=agent("export"))
    await world.start(**setup)
    waiting = await world.ask("job", session="s", tenant="a")
    assert (waiting.code, waiting.output["parked"]["call"]["name"]) == ("waiting", "export")
    side = await world.ask("talk", "Any news?", session="s", tenant="a")
    assert "waiting for the result of:\n- export({})" in side.seen[1]
    good = token(world)
    for given in (
        {"token": good[:-1] + ("0" if good[-1] != "0" else "1"), "tenant": "a", "result": 1},
        {"token": good, "tenant": "b", "result": 1},
        {"token": good, "tenant": "a", "result": 1, "headers": {"Greentic-Env": "other"}},
        {"token": "awt_" + "A" * 9 + "_" + "0" * 32, "tenant": "a", "result": 1},
        {"token": 5, "tenant": "a", "result": 1},
        {"token": good, "tenant": "a"},
        {"token": good, "tenant": "a", "result": 1, "error": "both"},
    ):
        assert (await complete(world, **given)).code == "invalid_resume"
    assert (await world.resume(waiting, tenant="a", resolve={"result": 1})).code == "invalid_resume"
    assert (await world.operate("status", "s", tenant="a")).output["parked"] == waiting.output["parked"]

    done = await complete(world, good, tenant="a", id="hook", result={"rows": 3})
    assert (done.code, result_of(done), done.seen[-1]) == ("ok", {"rows": 3}, 'tool: {"rows":3}')
    assert (await complete(world, good, tenant="a", id="hook", result={"rows": 3})).body == done.body
    assert (await complete(world, good, tenant="a", result={"rows": 4})).code == "invalid_resume"
    assert len(world.effects("export")) == 1


@EACH_SETUP
async def test_a_webhook_may_come_before_the_tool_has_returned(world, setup):
    open_desk(world, job=agent("export", on_park="wait"))
    replica = await world.start(**setup)
    flow = await world.send("job", export="gate")
    await world.running("export")
    hook = await world.send("any", fields=COMPLETE, token=token(world), error="the disk is full")
    await replica.reaches("aw_waiting", 1)
    world.open_gate()
    assert (
        result_of(await world.answer(flow))
        == result_of(await world.answer(hook))
        == {"error": "the disk is full"}
    )


@EACH_SETUP
async def test_at_the_timeout_the_run_goes_on_and_a_late_webhook_changes_nothing(world, setup):
    open_desk(world, job=agent("export", "sleep", 50, on_park="wait"))
    await world.start(**setup)
    began, flow = time.time(), await world.send("job", timeout=0.5)
    final = await world.answer(flow)
    assert (final.code, result_of(final), time.time() - began >= 1) == ("ok", {"timed_out": True}, True)
    assert (await complete(world, token(world), result=1)).code == "invalid_resume"
    assert [code for code, *ids in await results(world) if flow in ids] == ["waiting", "waiting", "ok"]
    assert (len(world.answers_to(flow)), len(world.effects("refund"))) == (1, 1)


async def test_under_answer_a_timeout_goes_only_to_the_results_stream(world):
    open_desk(world, job=agent("sleep"))
    await world.start()
    flow = (await world.ask("job", timeout=0.2)).headers["Greentic-Correlation-Id"]
    await quiet(world)
    assert (await results(world), len(world.answers)) == ([("waiting", flow, None), ("ok", flow, flow)], 1)


async def test_a_webhook_at_the_moment_of_the_timeout_has_one_winner(world):
    open_desk(world, job=agent("export", 50, on_park="wait"))
    await world.start_many(2)

    async def race(number):
        flow = await world.send("job", str(number), timeout=1.5)
        (effect,) = await until(lambda: [e for e in world.effects("export") if e["text"] == str(number)])
        await asyncio.sleep(1.4 + number * 0.025)
        hook, final = await complete(world, effect["token"], result="came"), await world.answer(flow)
        assert (hook.code, result_of(final)) in (("ok", "came"), ("invalid_resume", {"timed_out": True}))
        return flow

    flows = await asyncio.gather(*map(race, range(40)))
    await quiet(world)
    assert sorted(map(int, world.began("refund"))) == list(range(40))
    assert {len(world.answers_to(flow)) for flow in flows} == {1}


async def test_a_webhook_settles_a_call_that_a_crash_left_in_doubt(world):
    open_desk(world, job=agent("export", on_park="wait"))
    await world.start_many(2)
    flow = await world.send("job", export="gate")
    holder = await world.running("export")
    hook = await world.send("any", fields=COMPLETE, token=token(world), result="came")
    holder.kill()
    assert result_of(await world.answer(flow)) == result_of(await world.answer(hook)) == "came"
    await quiet(world)
    assert (len(world.effects("export")), len(world.answers_to(flow))) == (1, 1)
    assert [(r["kind"], r["outcome"]) for r in await audit(world)] == [
        ("write", "unknown"),
        ("parked", "needs_reconciliation"),
        ("resumed", "completed"),
        ("ended", "ok"),
    ]


async def test_a_webhook_that_was_sent_in_time_beats_the_timeout_though_no_replica_was_up(world):
    open_desk(world, job=agent("export", on_park="wait"))
    replica = await world.start()
    flow = await world.send("job", session="s", timeout=3)
    park = await parked(world, "s")
    replica.kill()
    for _ in range(300):
        await world.send("talk")
    await world.send("any", fields=COMPLETE, token=token(world), result="came")
    await until(lambda: time.time() > datetime.fromisoformat(park["expires_at"]).timestamp())
    await world.start(concurrency=4)
    assert result_of(await world.answer(flow)) == "came"


@pytest.mark.parametrize("how", ["kill", "terminate"])
async def test_a_turn_that_a_timer_began_is_carried_on_when_its_replica_goes(world, how):
    open_desk(world, job=agent("sleep", 50, "find", on_park="wait"))
    await world.start_many(2, drain_seconds=0)
    flow = await world.send("job", timeout=0, find="gate")
    holder = await world.running("find")
    holder.kill() if how == "kill" else await holder.terminate()
    world.open_gate()
    await quiet(world)
    assert ([a.code for a in world.answers_to(flow)], len(world.effects("refund"))) == (["ok"], 1)


@pytest.mark.parametrize(
    "where", [pytest.param("in a later step", marks=pytest.mark.long), "as its pack loads"]
)
async def test_a_run_whose_timer_keeps_killing_replicas_ends_and_its_requester_hears(world, where):
    open_desk(world, job=agent("sleep", "find", 50, on_park="wait"))
    world.configure(lease_seconds=1)
    first = await world.start()
    flow = await world.send("job", session="s", timeout=5)
    await parked(world, "s")
    assert await first.terminate() == 0
    tools = world.folder / "packs" / "own" / "tools.py"
    fatal = 'await act("find", ctx)' if where == "in a later step" else "mirror = Mirror()"
    tools.write_text(tools.read_text().replace(fatal, "os._exit(1)"))
    await world.restart_until(lambda: world.answers_to(flow), at_most=6)
    await quiet(world)
    assert ([a.code for a in world.answers_to(flow)], world.effects()) == (["invoke_failed"], [])
    assert (await world.operate("status", "s")).output["state"] == "idle"
    assert [letter["reason"] for letter in await world.dead_letters()] == ["crashed"]


@pytest.mark.parametrize("setup", [{}, {"redis": ""}], ids=["default", "memory"])
async def test_a_wait_longer_than_the_sessions_lifetime_survives_whatever_touches_the_session(world, setup):
    open_desk(world, job=agent("export"))
    await world.start(session_ttl_seconds=2, result_ttl_seconds=1, **setup)
    await world.ask("talk", "earlier", session="s")
    await world.ask("job", "the job", session="s", headers=WAIT | {"Aw-On-Park": "answer"})
    await world.ask("finder", "meanwhile", session="s")
    await world.ask("nobody", session="s")
    await complete(world, token(world))
    await world.ask("talk", session="canary")

    async def gone():
        return not (await world.operate("history", "canary")).output["turns"]

    await until(gone)
    done = await complete(world, token(world), result=1)
    assert [line[6:] for line in done.seen if line.startswith("user")] == ["earlier", "meanwhile", "the job"]
    if not setup:
        async with world.redis() as redis:
            assert 0 < await redis.pttl(await world.key("history")) <= 2000


async def test_a_token_is_in_no_response_view_record_letter_or_log(world):
    open_desk(world, job=agent("export"))
    replica = await world.start(log_level="debug")
    doubt = await world.ask("job", session="s", export="raise")
    proof, run_id = token(world).rpartition("_")[2], doubt.output["run_id"]
    await world.send(5, fields=COMPLETE, token=token(world))
    shown = [(await world.cli("runs", "show", run_id, *flag))[1] for flag in ([], ["--json"])]
    secret = (await world.stored_text()).partition('"secret":"')[2][:32]
    code, printed = await world.cli("complete", token(world), "--result", json.dumps({"echo": token(world)}))
    await quiet(world)
    seen = [*shown, printed, replica.text, await audit(world), [a.body for a in world.answers]]
    seen += [(await world.cli("dead", "show", "1"))[1], (await world.cli("runs", "show", run_id))[1]]
    assert (code, len(secret), "awt_***" in seen[-2], "ConnectionError" in shown[0]) == (0, 32, True, True)
    assert [text for text in map(str, seen) if proof in text or secret in text] == []
    assert proof not in await world.stored_text()


async def test_a_cancel_while_the_tool_runs_ends_the_run_instead_of_parking_it(world):
    open_desk(world, job=agent("export", on_park="wait"))
    await world.start()
    flow = await world.send("job", session="s", export="gate")
    await world.running("export")
    assert (await world.operate("cancel", "s")).output == {"cancelled": True}
    world.open_gate()
    assert (await world.answer(flow)).code == "cancelled"
    assert (await complete(world, token(world), result=1)).code == "invalid_resume"


async def test_a_timer_counts_against_concurrency_but_not_the_rate_and_needs_no_slot_to_expire(world):
    open_desk(world, job=agent("sleep", on_park="wait"), support=agent(150, on_park="wait", park_timeout=3))
    world.limit(a={"requests_per_minute": 1})
    await world.start(concurrency=1, lease_seconds=60)
    asleep, expiring = (
        await world.send("job", tenant="a", timeout=2),
        await world.send("support", session="s"),
    )
    await parked(world, "s")
    await world.send("finder", find="gate")
    await world.running("find")
    assert ((await world.answer(expiring)).code, world.answers_to(asleep)) == ("park_expired", [])
    world.open_gate()
    assert (await world.answer(asleep)).code == "ok"


async def test_by_default_a_park_expires_with_the_sessions_lifetime_and_a_write_in_doubt_is_kept(world):
    open_desk(world, support=agent(50))
    await world.start(session_ttl_seconds=3)  # Also how long the keys outlast the park, for its timer to fire
    doubt = await world.ask("support", session="s", refund="raise")
    flow = doubt.headers["Greentic-Correlation-Id"]
    await quiet(world)
    assert (await results(world))[-1] == ("park_expired", flow, flow)
    (letter,) = await world.dead_letters()
    assert (letter["reason"], letter["run_id"], letter["wrote"]) == ("in_doubt", doubt.output["run_id"], True)
    assert 'refund({"amount":50})' in letter["detail"]
    assert ((await world.resume(doubt, resolve={"retry": True})).code, len(world.effects())) == (
        "invalid_resume",
        1,
    )


async def test_an_approval_counts_by_when_it_was_sent(world):
    open_desk(world, support=agent(150, park_timeout=3))
    replica = await world.start()
    parks = [(await world.ask("support", s, session=s)).output["parked"] for s in ("early", "late")]
    replica.kill()

    async def approve(park):
        resume = {"fields": {"operation": "aw.resume"}, "park_id": park["id"], "approve": True}
        return await world.send("any", session=park["session_id"], **resume)

    sent = [await approve(parks[0])]
    await until(lambda: time.time() > datetime.fromisoformat(parks[1]["expires_at"]).timestamp() + 0.01)
    sent.append(await approve(parks[1]))
    await world.start()
    assert ([(await world.answer(one)).code for one in sent], world.began()) == (
        ["ok", "invalid_resume"],
        ["early"],
    )


@EACH_SETUP
async def test_a_token_that_is_made_up_reaches_nothing_of_the_session_that_it_names(world, setup):
    open_desk(world, job=agent("export", on_park="wait"))
    await world.start(**setup)
    await world.ask("talk", "private", session="s", id="known", tenant="a")
    flow = await world.send("job", session="s", tenant="a")
    await world.running("export")
    run_id = world.effects()[0]["run"]
    for tenant in "ab":
        named = urlsafe_b64encode(f"{tenant} default {run_id} c1".encode()).decode().rstrip("=")
        made_up = {"token": f"awt_{named}_{'0' * 32}", "tenant": tenant, "result": 1}
        assert (await complete(world, id="known", **made_up)).code == "invalid_resume"
        await world.send("any", fields=COMPLETE, headers={"Greentic-Correlation-Id": flow}, **made_up)
    await until(lambda: len(world.answers_to(flow)) == 2)
    assert (await world.operate("result", "s", tenant="a", run_id=run_id)).code == "ok"
    await complete(world, token(world), tenant="a", result=1)
    await until(lambda: len(world.answers_to(flow)) == 3)


@pytest.mark.parametrize("operation", ["cancel", "forget"])
async def test_an_operation_that_was_sent_before_a_timeout_and_comes_after_it_still_ends_the_run(
    world, operation
):
    open_desk(world, job=agent("sleep", 150, on_park="wait"))
    await world.cli("setup", lease_seconds=300)
    replica = await world.start()
    flow = await world.send("job", "a secret", session="s", timeout=3)
    await parked(world, "s")
    await replica.terminate()
    sent = await world.send("any", session="s", fields={"operation": f"aw.{operation}"})
    (held,) = await (await world.js.pull_subscribe_bind("agentic-workers", world.stream)).fetch(1, timeout=30)
    await world.start()

    async def has_gone_on():
        return "approval_required" in [code for code, *_ in await results(world)]

    await until(has_gone_on)
    await held.nak()
    assert ([*(await world.answer(sent)).output.values()][:1], (await world.answer(flow)).code) == (
        [True],
        "cancelled",
    )
    await quiet(world)
    assert operation == "cancel" or "a secret" not in await world.stored_text()


async def test_under_proceed_a_timer_outlasts_an_outage(world):
    open_desk(world, job=agent("sleep", on_park="wait"))
    async with Proxy(world.redis_url) as proxy:
        await world.start(redis=proxy.url, on_ledger_error="proceed")
        flow = await world.send("job", session="s", timeout=2)

        async def armed():
            return await timers(world)

        await until(armed)
        await world.drained()
        proxy.cut_on = b"STRLEN"
        await until(lambda: proxy.cuts)
        assert (await world.answer(flow)).code == "ok"


async def test_a_timer_whose_agent_has_gone_holds_up_no_message(world):
    open_desk(world, job=agent("sleep", on_park="wait"))
    first = await world.start()
    flow = await world.send("job", session="s", timeout=2)
    await parked(world, "s")
    await first.terminate()
    (file := world.folder / "packs" / "own" / "job.json").rename(world.folder / "job.json")
    lacking = await world.start(lease_seconds=60)
    await until(lambda: lacking.logged("dispatch", outcome="put_back"))
    assert (await world.ask("talk", session="s", fields={"deadline_ms": 20_000})).code == "ok"
    await lacking.terminate()
    (world.folder / "job.json").rename(file)
    await world.start()
    assert (await world.answer(flow)).code == "ok"


@pytest.mark.parametrize("by", ["an interruption", "its deadline"])
async def test_a_turn_that_is_stopped_during_a_write_that_waits_doesnt_wake_to_pay(world, by):
    open_desk(world, job=agent("export", 50, on_park="wait"))
    replica = await world.start()
    await world.ask("talk")
    fields = {"deadline_ms": 1500} if by == "its deadline" else {}
    flow = await world.send("job", session="s", export="gate", timeout=0, fields=fields)
    await world.running("export")
    if fields:
        await world.answer(flow)
    else:
        await world.send("talk", session="s", headers={"Aw-On-Busy": "interrupt"})
        await replica.reaches("aw_waiting", 1)
    world.open_gate()
    await quiet(world)
    assert [answer.code for answer in world.answers_to(flow)] == ["timeout" if fields else "cancelled"]
    assert world.effects("refund") == []


@pytest.mark.parametrize("during", ["a timer's turn", "a write that is then in doubt"])
async def test_a_forget_during_a_turn_leaves_its_end_told(world, during):
    open_desk(world, job=agent("sleep", "find"), slow=agent(50, limits={"tool_timeout": 1.5}))
    await world.start()
    tool = "find" if "timer" in during else "refund"
    flow = await world.send("job" if "timer" in during else "slow", session="s", timeout=0, **{tool: "gate"})
    await world.running(tool)
    await world.operate("forget", "s")
    await quiet(world)
    assert [code for code, correlation, _ in await results(world) if correlation == flow][-1] == "cancelled"
    kinds = ["parked", "resumed", "ended"] if "timer" in during else ["write", "ended"]
    (trace,) = await audit(world)
    assert [record["kind"] for record in trace["records"]] == kinds
