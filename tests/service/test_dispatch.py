"""Requests and their responses, as the flow runner sees them."""

import asyncio
import json

import pytest

from aw_mock import FakeProvider
from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP


@EACH_SETUP
async def test_a_turn_and_its_duplicate(world, setup):
    replica = await world.start(**setup)
    headers = {"greentic-TENANT": "acme", "Greentic-Env": "prod"}
    correlation = await world.send("plain", "private words", id="one", headers=headers)
    answer = await world.answer(correlation)
    assert answer.headers == {
        "Greentic-Correlation-Id": correlation,
        "Greentic-Dispatch-Id": "one",
        "Greentic-Tenant": "acme",
        "Greentic-Env": "prod",
    }
    run_id, took = answer.output["run_id"], answer.output["trail"][1]["duration_ms"]
    assert answer.body == {
        "ok": True,
        "events": [],
        "output": {
            "reply": "It is all done.",
            "terminated_by": "final_reply",
            "run_id": run_id,
            "version": answer.output["version"],
            "usage": {"tokens_in": 0, "tokens_out": 0, "iterations": 2, "tool_calls": 1},
            "trail": [
                {"kind": "llm_call", "content": "", "tokens_in": 0, "tokens_out": 0},
                {
                    "kind": "tool_call",
                    "name": "look",
                    "call_id": "c1",
                    "args": {},
                    "result": {"did": "look"},
                    "duration_ms": took,
                },
                {"kind": "llm_call", "content": "It is all done.", "tokens_in": 0, "tokens_out": 0},
                {"kind": "reply", "text": "It is all done."},
            ],
        },
    }
    again = await world.ask("plain", id="one", headers=headers)
    assert (again.body, again.replayed, len(world.effects())) == (answer.body, True, 1)
    assert replica.logged(
        "dispatch", correlation_id=correlation, tenant="acme", agent="plain", run_id=run_id, outcome="ok"
    )
    assert "private words" not in replica.text


async def test_the_canned_agent_on_both_default_roots(own_world):
    world = own_world
    world.env = {"GREENTIC_EVENTS_NATS_URL": world.nats_url}
    replica = await world.start()
    for world.root in ("greentic.agentic", "agentic"):
        await world.listen(f"{world.root}.response.v1")
        assert (await world.ask("greeter")).output["reply"] == "Hello from aw-serve"
    assert (await world.ask("other")).code == "agent_not_found"
    stream, consumer = (
        await world.js.stream_info("greentic-agentic"),
        await world.js.consumer_info("greentic-agentic", "agentic-workers"),
    )
    assert (stream.config.retention, stream.config.storage, consumer.config.ack_wait) == (
        "workqueue",
        "file",
        15,
    )
    assert "the ledger is in memory" in replica.text


async def test_twenty_copies_at_two_replicas_run_once_and_another_tenant_gets_its_own(world):
    await world.start_many(2)
    copies = [await world.send("payer", session="key", id="", pay="gate") for _ in range(20)]
    other = await world.send("payer", session="key", id="", headers={"Greentic-Tenant": "other"}, pay="gate")
    await world.running("pay", 2)
    world.open_gate()
    answers = [await world.answer(copy) for copy in copies]
    assert [answer.body for answer in answers] == [answers[0].body] * 20
    assert (answers[0].code, sum(answer.replayed for answer in answers)) == ("ok", 19)
    assert (await world.answer(other)).output["run_id"] != answers[0].output["run_id"]
    await world.drained()
    assert (len(world.effects("pay")), len(world.answers)) == (2, 21)


@pytest.mark.parametrize("id", [None, ""], ids=["dispatch ids", "none"])
async def test_four_turns_under_one_key_each_see_the_history(world, id):
    await world.start()
    for count, agent in enumerate(["echo", "looker", "echo", "payer"], 1):
        assert (await world.ask(agent, "abcd"[count - 1], session="key", id=id)).seen == list("abcd"[:count])


@pytest.mark.parametrize(
    ("dedup", "replayed"),
    [("auto", [False, True, False, False]), ("key", [False, True, True, True]), ("message", [False] * 4)],
)
async def test_what_counts_as_a_duplicate(world, dedup, replayed):
    await world.start(dedup=dedup)
    answers = [
        await world.ask("echo", "yes", session="key", id="", a=1, b=2),
        await world.ask("echo", "yes", session="key", id="", b=2, a=1),
        await world.ask("echo", "no", session="key", id=""),
        await world.ask("echo", "no", session="key"),
    ]
    assert [answer.replayed for answer in answers] == replayed


async def test_requests_with_no_key_or_session_never_meet(world):
    await world.start()
    for _ in range(2):
        await world.nc.publish(f"{world.root}.request.v1", b'{"target": "echo", "input": "hi"}')
    await until(lambda: len(world.answers) == 2)
    assert [(answer.seen, answer.replayed) for answer in world.answers] == [(["hi"], False)] * 2


@EACH_SETUP
async def test_sixty_messages_are_answered_in_order_and_hold_nobody_up(world, setup):
    await world.start(concurrency=4, **setup)
    sent = [await world.send("looker", str(number), session="busy", look="gate") for number in range(60)]
    assert (await world.ask("echo", session="other")).code == "ok"
    assert len(world.answers) == 1
    world.open_gate()
    assert (await world.answer(sent[-1])).seen == [str(number) for number in range(39, 60)]
    assert [answer.headers["Greentic-Correlation-Id"] for answer in world.answers[1:]] == sent


async def test_a_sessions_waiters_keep_their_order_across_replicas(world):
    replicas = await world.start_many(2)
    sent = [await world.send("looker", "0", session="s", look="gate")]
    await world.running("look")
    sent += [await world.send("looker", str(number), session="s") for number in range(1, 60)]

    async def all_wait():
        waiting = [await replica.metric("aw_waiting") for replica in replicas]
        return sum(waiting) == 59 and all(waiting)

    await until(all_wait)
    world.open_gate()
    await world.answer(sent[-1])
    assert [effect["text"] for effect in world.effects()] == [str(number) for number in range(60)]


async def test_a_tool_that_outlasts_ack_wait_runs_once(world):
    await world.start_many(2, lease_seconds=1)
    assert (await world.ask("payer", pay=4.0)).code == "ok"
    await world.drained()
    delivered = (await world.js.consumer_info(world.stream, "agentic-workers")).delivered.consumer_seq
    assert (len(world.effects()), len(world.answers), delivered) == (1, 1, 1)


async def test_in_stream_order_a_replica_pulls_only_what_it_can_run(world):
    await world.start(concurrency=3, fair="off")
    sent = [await world.send("looker", look="gate") for _ in range(10)]
    await world.running("look", 3)
    consumer = await world.js.consumer_info(world.stream, "agentic-workers")
    assert (consumer.num_ack_pending, consumer.num_pending, consumer.num_waiting) == (3, 7, 0)
    world.open_gate()
    assert {(await world.answer(one)).code for one in sent} == {"ok"}


async def test_the_101st_waiter_is_told_that_the_session_is_busy(world):
    await world.start()
    sent = [await world.send("looker", session="s", look="gate") for _ in range(102)]
    refused = await world.answer(sent[-1])
    assert (refused.code, refused.body["error"]["retryable"], refused.output) == ("session_busy", True, None)
    world.open_gate()
    assert (await world.answer(sent[-2])).code == "ok"


async def crowd(world):
    """1,100 requests in 20 sessions, of which 20 can run."""
    return [await world.send("plain", session=f"s{number % 20}", look="gate") for number in range(1100)]


@pytest.mark.parametrize("ledger", [{}, {"redis": ""}], ids=["redis", "memory"])
async def test_with_fairness_off_a_crowd_of_waiters_is_set_aside_and_holds_up_no_other_session(world, ledger):
    await world.start(fair="off", lease_seconds=10, **ledger)
    await crowd(world)
    assert (await world.ask("echo")).code == "ok"
    world.open_gate()
    await until(lambda: len(world.answers) == 1101, 90)
    assert ({answer.code for answer in world.answers}, len(world.effects())) == ({"ok"}, 1100)


async def test_in_core_mode_waiters_past_a_thousand_are_refused(world):
    await world.start(jetstream="off", lease_seconds=10)
    sent = await crowd(world)
    assert {(await world.answer(late)).code for late in sent[1020:]} == {"overloaded"}
    world.open_gate()
    await until(lambda: len(world.answers) == 1100, 90)
    assert sum(answer.code == "ok" for answer in world.answers) == len(world.effects()) == 1020


async def test_silence(world):
    await world.cli("setup")
    late = await world.send("payer", fields={"deadline_ms": 1})
    forgotten = await world.send("looker", fields={"mode": "fire_and_forget", "deadline_ms": 1})
    await world.send(5, fields={"mode": "fire_and_forget"})
    replica = await world.start()
    await world.drained()
    assert (world.answers, [effect["tool"] for effect in world.effects()]) == ([], ["look"])
    assert replica.logged("dispatch", correlation_id=forgotten, outcome="ok")
    assert replica.logged("dispatch", correlation_id=late, dead_letter="expired")
    assert sorted(letter["reason"] for letter in await world.dead_letters()) == ["expired", "invalid_request"]


async def test_a_deadline_stops_a_running_turn_and_a_waiting_one(world):
    await world.start(warm="*")
    async with world.client(timeout=1.5) as hasty:
        running = asyncio.create_task(hasty.call("looker", "one", session="s", input={"look": "gate"}))
        blocker = await world.send("looker", session="t", look="gate")
        await world.running("look", 2)
        waiting = await hasty.call("echo", "two", session="t")
        running = await running
    assert (running.error.code, running.output.terminated_by, running.error.retryable) == (
        "timeout",
        "timeout",
        True,
    )
    assert (waiting.error.code, waiting.output, waiting.error.retryable) == ("timeout", None, True)
    world.open_gate()
    await world.answer(blocker)
    assert [(await world.ask("echo", "next", session=name)).seen for name in "st"] == [
        ["next"],
        ["hi", "next"],
    ]


async def test_a_failure_after_only_reads_runs_afresh_and_the_ceiling_is_final(world):
    await world.start(warm="*")
    assert (await world.ask("hasty", id="one", look="gate")).code == "timeout"
    assert (await world.ask("hasty", id="one", look="gate")).replayed is False
    first, second = [await world.ask("looper", id="two") for _ in range(2)]
    assert (first.code, first.output["terminated_by"], second.replayed) == (
        "max_iterations",
        "max_iterations",
        True,
    )
    assert first.output["reply"].startswith("Sorry")


async def test_a_response_over_max_payload_loses_its_trail(world):
    await world.start()
    answer = await world.ask("wordy", look=2_000_000)
    assert (answer.code, answer.output["trail"], answer.output["trail_truncated"]) == ("ok", [], True)
    answer = await world.ask("echo", "\\" * 400_000)
    assert answer.code == "response_too_large"


async def test_the_daily_cap_is_for_a_tenant_and_env_across_replicas(world):
    await world.start_many(2)
    codes = [(await world.ask("capped")).code for _ in range(4)]
    assert codes == ["ok", "ok", "token_budget_exceeded", "token_budget_exceeded"]
    assert (await world.ask("capped", headers={"Greentic-Env": "other"})).code == "ok"


async def test_live_events_and_the_response_go_to_the_reply_subject(world):
    await world.start()
    inbox = await world.nc.subscribe("_INBOX.mine.1")
    await world.send("plain", headers={"Aw-Reply-To": "_INBOX.mine.1", "Aw-Stream": "true"})
    events = []
    while "Aw-Event" in (message := await inbox.next_msg(30)).headers:
        events.append(json.loads(message.data))
        assert message.headers["Aw-Event"] == events[-1]["type"]
    assert (events[0]["type"], events[-2]["type"], events[5]["name"]) == (
        "input.message",
        "turn.completed",
        "look",
    )
    assert "".join(event.get("text", "") for event in events) == json.loads(message.data)["output"]["reply"]
    await world.drained()
    assert world.answers == []


async def test_in_core_mode_a_native_reply_subject_is_answered(world):
    await world.start(jetstream="0")
    response = await world.nc.request(
        f"{world.root}.request.v1", b'{"target": "echo", "input": {}}', timeout=30
    )
    assert json.loads(response.data)["ok"]


async def test_a_provider_over_http_with_no_secret_in_log_journal_or_reply(world):
    (packs := world.folder / "packs").mkdir()
    (packs / "real.yaml").write_text("llm: {provider: openai, model: gpt-4o-mini}")
    with FakeProvider([{"text": "Hello.", "tokens_in": 1000, "tokens_out": 1000}]) as fake:
        replica = await world.start(
            packs=packs, OPENAI_BASE_URL=f"{fake.url}/v1", OPENAI_API_KEY="open-sesame"
        )
        fake.fail(401, message="open-sesame is wrong")
        refused, answer = await world.ask("real"), await world.ask("real")
    assert (refused.code, refused.output["terminated_by"], refused.body["error"]["retryable"]) == (
        "invoke_failed",
        "error",
        False,
    )
    assert (answer.output["reply"], answer.output["usage"]["cost_usd"]) == ("Hello.", 0.00075)
    shown = (await world.cli("runs", "show", refused.output["run_id"], "--json"))[1]
    assert "*** is wrong" in shown
    assert replica.logged("dispatch", detail="HTTP 401")
    assert "open-sesame" not in shown + replica.text + str(refused.body)
    assert await replica.terminate() == 0
    assert not replica.logged("log")
