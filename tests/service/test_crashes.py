"""Replicas that die, stall and drain."""

import signal
import time

import pytest

from aw_serve.sessions.timer_book import alarm_of
from aw_serve.sessions.timers import RunTimer
from tests.harness import desk
from tests.harness.waiting import until


@pytest.mark.parametrize(
    ("tool", "made"), [("put", "look put put pay look"), ("look", "look look put pay look")]
)
async def test_another_replica_carries_on_from_the_journal(world, tool, made):
    replicas = await world.start_many(2)
    sent = await world.send("busy", **{tool: "gate"})
    (dead := await world.running(tool)).kill()
    world.open_gate()
    answer = await world.answer(sent)
    assert (answer.code, answer.output["usage"]["iterations"], answer.output["usage"]["tool_calls"]) == (
        "ok",
        5,
        4,
    )
    assert [effect["tool"] for effect in world.effects()] == made.split()
    assert world.effects(tool)[0]["key"] == world.effects(tool)[1]["key"]
    assert await next(r for r in replicas if r is not dead).metric('aw_recoveries_total{cause="crash"}') == 1
    assert " crash " in (await world.cli("runs", "show", answer.output["run_id"]))[1]


async def test_a_model_call_in_flight_is_made_again(world):
    await world.start_many(2)
    sent = await world.send("echo", model="gate")
    (await world.running("model")).kill()
    world.open_gate()
    assert ((await world.answer(sent)).code, len(world.effects("model"))) == ("ok", 2)


@pytest.mark.parametrize(("resolve", "writes"), [({"result": "it went through"}, 1), ({"retry": True}, 2)])
async def test_a_write_in_flight_runs_again_only_if_a_person_says_so(world, resolve, writes):
    await world.start_many(2)
    sent = await world.send("payer", "refund me", session="s", pay="gate")
    (await world.running("pay")).kill()
    parked = await world.answer(sent)
    assert (parked.code, parked.output["terminated_by"]) == ("needs_reconciliation", "parked")
    assert parked.output["parked"]["call"] == {"call_id": "c1", "name": "pay", "args": {}}
    assert (await world.ask("echo", "hello?", session="s")).body == parked.body
    world.open_gate()
    assert (await world.resume(parked, resolve=resolve)).seen == ["refund me"]
    assert len(world.effects("pay")) == writes


async def test_with_the_ledger_in_memory_an_approval_that_a_crash_cut_off_is_not_retryable(world):
    desk.open_desk(world, clerk=desk.agent(150))
    first = await world.start(redis="")
    park = (await world.ask("clerk", session="s", refund="gate")).output["parked"]
    await world.listen(inbox := world.nc.new_inbox())
    late = {"headers": {"Aw-Reply-To": inbox}, "fields": {"operation": "aw.resume", "deadline_ms": 1500}}
    sent = await world.send("any", session="s", park_id=park["id"], approve=True, **late)
    await world.running("refund")
    first.kill()
    await world.start(redis="")
    await world.drained()
    error = (await world.answer(sent)).body["error"]
    assert (error["code"], error["retryable"]) == ("timeout", False)
    assert [(letter["reason"], letter["wrote"]) for letter in await world.dead_letters()] == [
        ("expired", True)
    ]


async def test_with_the_ledger_in_memory_a_redelivery_may_not_write(world):
    await world.start(redis="")
    sent = await world.send("busy", pay="gate")
    (await world.running("pay")).kill()
    await world.start(redis="")
    trail = (await world.answer(sent)).output["trail"]
    assert [entry["name"] for entry in trail if entry["kind"] == "tool_call_blocked"] == ["pay"]
    assert (len(world.effects("pay")), len({effect["key"] for effect in world.effects("put")})) == (1, 1)


@pytest.mark.parametrize("deadline_ms", [1800, 10_000], ids=["on arrival", "in its turn"])
async def test_with_the_ledger_in_memory_a_redeliverys_timeout_is_not_retryable(world, deadline_ms):
    script = [{"tool_calls": [{"name": "pay"}]}, {"tool_calls": [{"name": "look"}]}, {"text": "Done."}]
    world.serve_agents(both={"tools": ["pay", "look"], "llm": {"provider": "mock", "script": script}})
    await world.start(redis="")
    await world.listen(inbox := world.nc.new_inbox())
    options = {"headers": {"Aw-Reply-To": inbox}, "fields": {"deadline_ms": deadline_ms}}
    sent = await world.send("both", pay="gate", look="gate", **options)
    (await world.running("pay")).kill()
    await world.start(redis="")
    error = (await world.answer(sent)).body["error"]
    assert (error["code"], error["retryable"]) == ("timeout", False)


async def test_a_stalled_replica_wakes_and_does_nothing(world):
    await world.start_many(2)
    sent = await world.send("busy", put="gate")
    (stalled := await world.running("put")).signal(signal.SIGSTOP)
    world.open_gate()
    assert (await world.answer(sent)).code == "ok"
    stalled.signal(signal.SIGCONT)
    await until(lambda: stalled.logged("dispatch", outcome="abandoned"))
    assert await stalled.terminate() == 0
    await world.drained()
    assert (len(world.effects("pay")), len(world.answers)) == (1, 1)


async def test_a_stalled_replicas_unread_copy_is_abandoned(world):
    stalled = await world.start()

    async def pulling():
        return (await world.js.consumer_info(world.stream, "agentic-workers")).num_waiting

    await until(pulling)
    stalled.signal(signal.SIGSTOP)
    sent = await world.send("payer")
    await world.start()
    await world.answer(sent)
    stalled.signal(signal.SIGCONT)
    await until(lambda: stalled.logged("dispatch"))
    assert await stalled.terminate() == 0
    await world.drained()
    assert ({line["outcome"] for line in stalled.logged("dispatch")}, len(world.answers)) == (
        {"abandoned"},
        1,
    )


@pytest.mark.parametrize("redis", [{}, {"redis": ""}], ids=["redis", "memory"])
async def test_a_poison_request_becomes_a_dead_letter_and_bystanders_get_through(world, redis):
    world.configure(lease_seconds=1, warm="*", **redis)
    await world.cli("setup")
    bystander, poison = await world.send("looker", look=0.5), await world.send("looker", look="die")
    await world.restart_until(lambda: world.answers_to(poison) and world.answers_to(bystander), at_most=7)
    assert ((await world.answer(poison)).code, (await world.answer(bystander)).code) == (
        "invoke_failed",
        "ok",
    )
    assert [letter["reason"] for letter in await world.dead_letters()] == ["crashed"]


@pytest.mark.parametrize("what", ["message", "approval", "completion", "attachment"])
async def test_a_request_is_given_up_on_without_loading_again_what_killed_the_replicas(world, what):
    desk.open_desk(world, job=desk.agent("export" if what == "completion" else 150, attachments=True))
    world.configure(lease_seconds=1)
    first = await world.start()
    await world.ask("job", session="s")
    park = await desk.parked(world, "s")
    assert await first.terminate() == 0
    fatal = "os._exit(1)"
    if what == "attachment":
        world.configure(warm="*")
        fatal = (
            "from aw_serve.attachments import store\nstore.AttachmentStore.receive = lambda *_: os._exit(1)"
        )
    with open(world.folder / "packs" / "own" / "tools.py", "a") as tools:
        tools.write(f"{fatal}\n")
    if what == "approval":
        resume = {"operation": "aw.resume"}
        poison = await world.send("job", session="s", fields=resume, park_id=park["id"], approve=True)
    elif what == "completion":
        token = world.effects()[0]["token"]
        poison = await world.send("job", fields={"operation": "aw.complete"}, token=token, result=1)
    else:
        file = {"media_type": "text/plain", "data": "U0VDUkVU"}
        poison = await world.send("job", session="s" if what == "attachment" else "other", attachments=[file])
    await world.restart_until(lambda: world.answers_to(poison), at_most=6)
    assert (await world.answer(poison)).code == "invoke_failed"
    assert [letter["reason"] for letter in await world.dead_letters()] == ["crashed"]
    assert ((await desk.parked(world, "s"))["id"], world.effects("refund")) == (park["id"], [])
    assert "U0VDUkVU" not in await world.stored_text()


@pytest.mark.parametrize(
    ("tool", "agent", "code"), [("put", "putter", "cancelled"), ("pay", "payer", "needs_reconciliation")]
)
async def test_an_orphan_is_closed_by_the_next_message_and_that_is_its_result(world, tool, agent, code):
    await world.start_many(2, lease_seconds=1)
    await world.send(agent, "one", session="s", id="orphan", **{tool: "gate"})
    holder = await world.running(tool)
    await world.js.purge_stream(world.stream)
    holder.kill()
    following = await world.ask("echo", "two", session="s")
    assert following.seen == ["one", "two"] if code == "cancelled" else following.code == code
    again = await world.ask(agent, session="s", id="orphan")
    assert (again.code, again.replayed, len(world.effects(tool))) == (code, True, 1)


async def outwait_a_timer(world, holder, kind, park):
    """As if the holder had armed it for that park and died, and the request were slow to come back."""
    run_id = (await world.key("journal:*")).rpartition(b":")[2].decode()
    await world.js.purge_stream(world.stream)
    holder.kill()
    alarm = alarm_of(RunTimer(kind, "default", "default", run_id, park, int(time.time() * 1000)))
    async with world.redis() as redis:
        key = f"{world.name}:{{timers.{world.stream}.agentic-workers}}:{alarm.lane}"
        await redis.zadd(key, {alarm.name: alarm.due})

    async def has_outwaited_an_orphan():
        return all(due > alarm.due / 1000 + 10 for due in await desk.timers(world))

    await until(has_outwaited_an_orphan, 60)
    world.open_gate()


@pytest.mark.parametrize(("kind", "comes"), [("expiry", "the request"), ("wait", "the next message")])
async def test_the_timer_of_a_first_park_that_was_never_stored_leaves_its_run_open(world, kind, comes):
    await world.start_many(2, lease_seconds=1)
    await world.send("putter", "one", session="s", id="late", put="gate")
    await outwait_a_timer(world, await world.running("put"), kind, 1)
    assert await desk.timers(world)
    if comes == "the request":
        assert (await world.ask("putter", "one", session="s", id="late")).code == "ok"
    else:
        assert (await world.ask("echo", "two", session="s")).seen == ["one", "two"]

    async def is_gone():
        return not await desk.timers(world)

    await until(is_gone)


async def test_the_timer_of_a_second_park_that_was_never_stored_leaves_its_run_open(world):
    desk.open_desk(world, clerk=desk.agent(150, "find"))
    await world.start_many(2, lease_seconds=1)
    park = (await world.ask("clerk", session="s", find="gate")).output["parked"]
    approval = {"fields": {"operation": "aw.resume"}, "id": "yes", "park_id": park["id"], "approve": True}
    await world.send("clerk", session="s", **approval)
    await outwait_a_timer(world, await world.running("find"), "expiry", 2)
    assert (await world.ask("clerk", session="s", **approval)).code == "ok"
    assert len(world.effects("refund")) == 1


async def test_a_later_message_waits_for_a_crashed_turn_to_be_carried_on(world):
    await world.start_many(2)
    first = await world.send("putter", "one", session="s", put="gate")
    (await world.running("put")).kill()
    world.open_gate()
    assert (await world.ask("echo", "two", session="s")).seen == ["one", "two"]
    assert world.answers_to(first)[0].code == "ok"


async def test_a_redelivery_past_its_deadline_closes_its_run(world):
    first = await world.start(warm="*", lease_seconds=3)
    await world.send("busy", session="s", fields={"deadline_ms": 2500}, pay="gate")
    await world.running("pay")
    first.kill()
    await world.start()
    await world.drained()
    assert (world.answers, len(world.effects("pay"))) == ([], 1)
    assert (await world.operate("status", "s")).output["parked"]["call"]["name"] == "pay"
    code, said = await world.cli("dead", "retry", "1")
    assert (code, "--force" in said) == (1, True)


async def test_a_drain_finishes_what_it_can_and_takes_no_more(world):
    replica = await world.start()
    running = await world.send("payer", pay="gate")
    await world.running("pay")
    replica.signal(signal.SIGTERM)
    await until(lambda: replica.logged("draining"))
    assert await replica.get("/readyz") == (503, "draining\n")
    await world.send("echo")
    world.open_gate()
    assert (await replica.exited(), (await world.answer(running)).code) == (0, "ok")
    assert (await world.queued(), len(world.answers)) == (1, 1)


async def test_after_the_drain_time_writes_are_waited_for_and_the_rest_is_handed_over(world):
    first = await world.start(drain_seconds=0, lease_seconds=300)
    writing, reading = await world.send("busy", "w", session="s", pay="gate"), await world.send("blocker")
    waiting = await world.send("echo", "next", session="s")
    await world.running("pay")
    await world.running("block")
    second = await world.start(lease_seconds=300)
    first.signal(signal.SIGTERM)
    assert await world.running("block", 2) is second
    first.signal(signal.SIGTERM)
    assert first.process.poll() is None
    world.open_gate()
    assert await first.exited() == 0
    assert [(await world.answer(sent)).code for sent in (writing, reading)] == ["ok", "ok"]
    assert ((await world.answer(waiting)).seen, len(world.effects("pay"))) == (["w", "next"], 1)
    assert await second.metric('aw_recoveries_total{cause="handover"}') == 2


async def test_in_core_mode_a_drain_answers_what_it_cant_finish(world):
    replica = await world.start(drain_seconds=0, jetstream="no")
    sent = [await world.send("blocker", session="s") for _ in range(2)]
    await world.running("block")
    assert await replica.terminate() == 0
    answers = [await world.answer(one) for one in sent]
    assert [(a.code, a.body["error"]["retryable"]) for a in answers] == [
        ("cancelled", True),
        ("overloaded", True),
    ]


async def test_rolling_every_replica_under_load_is_unseen_by_callers(world):
    world.configure(drain_seconds=0.05, lease_seconds=5)
    old, sent = await world.start_many(3), []
    for replica in old:
        new = world.spawn()
        while not await new.is_ready():
            sent += [
                await world.send("busy", session=f"s{len(sent) % 40 + n}", pay=0.2, look=0.05)
                for n in range(2)
            ]
            await until(lambda: len(sent) - len(world.answers) < 60)
        sent += [await world.send("busy", pay=0.2, look=0.3) for _ in range(30)]
        await world.running("look", len(world.effects("look")) + 10)
        assert await replica.terminate() == 0
    await world.drained()
    assert [answer.code for answer in world.answers] == ["ok"] * len(sent)
    assert len({effect["key"] for effect in world.effects("pay")}) == len(world.effects("pay")) == len(sent)
    assert any(replica.logged("dispatch", outcome="put_back") for replica in old)


async def test_in_core_mode_a_replica_that_lost_its_lease_still_answers(world):
    stalled = await world.start(jetstream="off", lease_seconds=0.5)
    sent = await world.send("looker", session="s", look="gate")
    await world.running("look")
    stalled.signal(signal.SIGSTOP)
    run_id = world.effects()[0]["run"]
    while "Status   cancelled" not in (await world.cli("runs", "show", run_id))[1]:
        await world.cli("runs", "cancel", run_id)
    stalled.signal(signal.SIGCONT)
    assert (await world.answer(sent)).code == "cancelled"
