"""Tenants share the slots, and one's backlog holds up nobody else."""

import json
from collections import Counter

import pytest
from nats.js.api import ConsumerConfig

from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP

EACH_LEDGER = pytest.mark.parametrize("setup", [{}, {"redis": ""}], ids=["default", "memory"])


async def fill(world, slots, gate="gate"):
    sent = [await world.send("looker", "filler", tenant="a", look=gate) for _ in range(slots)]
    await world.running("look", slots)
    return sent


async def all_held(world, setup, count):
    await (
        world.replicas[0].reaches("aw_waiting", count) if "jetstream" in setup else world.looked_past(count)
    )


@EACH_SETUP
async def test_a_quiet_tenant_gets_the_next_slot(world, setup):
    await world.start(concurrency=1, lease_seconds=60, **setup)
    await fill(world, 1)
    sent = [await world.send("looker", f"a{number}", tenant="a") for number in range(300)]
    sent.append(await world.send("looker", "b", tenant="b"))
    await all_held(world, setup, 301)
    world.open_gate()
    await until(lambda: len(world.answers) == 302)
    assert world.began().index("b") <= 2
    assert [text for text in world.began()[1:] if text != "b"] == [f"a{number}" for number in range(300)]
    assert {answer.code for answer in world.answers} == {"ok"}


@EACH_SETUP
async def test_backlogs_are_served_by_weight(world, setup):
    world.limit(a={"weight": 3})
    await world.start(concurrency=2, lease_seconds=60, **setup)
    await fill(world, 2)
    for tenant in "a" * 100 + "b" * 100:
        await world.send("looker", tenant, tenant=tenant)
    await all_held(world, setup, 200)
    world.open_gate()
    await until(lambda: len(world.answers) == 202)
    assert 70 <= Counter(world.began()[2:102])["a"] <= 80


@EACH_SETUP
async def test_a_tenants_long_turns_take_only_its_share_of_the_slots(world, setup):
    await world.start(concurrency=4, lease_seconds=60, **setup)
    await fill(world, 4)
    for tenant in "a" * 10 + "b" * 50:
        await world.send("looker", tenant, tenant=tenant, look="second gate" if tenant == "a" else None)
    await all_held(world, setup, 60)
    world.open_gate()
    await until(lambda: Counter(world.began()) == {"filler": 4, "a": 4, "b": 50})
    assert Counter(world.began()[:-6])["a"] == 2


@EACH_SETUP
async def test_operations_need_no_slot_and_a_cancelled_request_begins_no_write(world, setup):
    await world.start(concurrency=2, lease_seconds=60, **setup)
    await world.ask("echo", "secret", session="old", tenant="a")
    running = await world.send("busy", "running", session="running", tenant="a", look="gate")
    await world.send("looker", tenant="a", look="gate")
    await world.running("look", 2)
    for _ in range(200):
        await world.send("looker", tenant="a", look="gate")
    waiting = [await world.send("payer", text, session="s", tenant="a") for text in ("first", "second")]
    forgotten = await world.send("payer", "forgotten", session="old", tenant="a")
    await all_held(world, setup, 203)
    assert (await world.operate("status", "running", tenant="a")).output["state"] == "running"
    assert (await world.operate("cancel", "s", tenant="a")).output == {"cancelled": True}
    assert (await world.operate("forget", "old", tenant="a")).output["forgotten"] is True
    assert (await world.operate("cancel", "running", tenant="a")).output == {"cancelled": True}
    assert (await world.answer(running)).code == "cancelled"
    world.open_gate()
    assert [(await world.answer(one)).code for one in (*waiting, forgotten)] == [
        "cancelled",
        "ok",
        "cancelled",
    ]
    assert world.began("pay") == ["second"]


async def test_a_cancel_reaches_a_turn_on_another_replica_before_its_next_renewal(world):
    holder = await world.start(concurrency=1, fair="off", lease_seconds=60)
    await world.send("payer", session="s", pay="gate")
    await world.running("pay")
    await world.start()
    news = await world.nc.subscribe(f"_INBOX.aw-serve.{world.stream}.>")
    assert (await world.operate("cancel", "s")).output == {"cancelled": True}
    assert (await news.next_msg(30)).data == f"cancel {world.effects()[0]['run']}".encode()
    assert not holder.logged("dispatch")


async def test_news_that_the_ledger_doesnt_bear_out_changes_nothing(world):
    await world.start()
    running = await world.send("busy", look="gate")
    await world.running("look")
    for news in (f"cancel {world.effects()[0]['run']}".encode(), b"backlog", b"\xff", b""):
        await world.nc.publish(f"_INBOX.aw-serve.{world.stream}.agentic-workers.{world.root}.news", news)
    await world.ask("echo")
    world.open_gate()
    assert (await world.answer(running)).code == "ok"


@EACH_SETUP
async def test_a_resume_goes_ahead_with_its_sessions_earlier_messages(world, setup):
    await world.start(concurrency=1, lease_seconds=60, **setup)
    parked = [await world.ask("payer", f"pay {s}", session=s, tenant="a", ask_first=True) for s in "xy"]
    await fill(world, 1)
    for _ in range(30):
        await world.send("looker", "backlog", tenant="a")
    await world.send("looker", "any news?", session="y", tenant="a")
    await all_held(world, setup, 31)
    resume = {"tenant": "a", "approve": True, "fields": {"operation": "aw.resume"}}
    resumes = [
        await world.send("any", session=s, park_id=one.output["parked"]["id"], **resume)
        for s, one in zip("xy", parked, strict=True)
    ]
    await all_held(world, setup, 33)
    world.open_gate()
    assert [(await world.answer(one)).code for one in resumes] == ["ok", "ok"]
    began = world.began()[1:4]
    assert (sorted(began), began.index("any news?") < began.index("pay y")) == (
        ["any news?", "pay x", "pay y"],
        True,
    )


@EACH_LEDGER
async def test_duplicates_in_a_backlog_run_nothing(world, setup):
    await world.start(concurrency=1, lease_seconds=60, **setup)
    done = await world.ask("payer", "done", id="done")
    await fill(world, 1)
    sent = [await world.send("payer", name, session="s", id=name) for name in "xyxzy"]
    assert (await world.ask("payer", "done", id="done")).body == done.body
    await world.looked_past(5)
    world.open_gate()
    bodies = [(await world.answer(one)).body for one in sent]
    assert (bodies[0], bodies[1], world.began("pay")) == (bodies[2], bodies[4], ["done", *"xyz"])


@EACH_LEDGER
async def test_long_sessions_are_not_put_back_again_and_again(world, setup):
    await world.start(lease_seconds=60, **setup)
    for number in range(40):
        for session in range(30):
            await world.send("looker", f"{session} {number}", session=f"s{session}", look="gate")
    await world.looked_past(1000)
    assert (await world.ask("echo", tenant="b")).code == "ok"
    world.open_gate()
    await world.drained()
    for session in range(30):
        own = [int(text.split()[1]) for text in world.began() if text.startswith(f"{session} ")]
        assert own == list(range(40))
    assert (await world.js.consumer_info(world.stream, "agentic-workers")).delivered.consumer_seq == 1201


@EACH_LEDGER
async def test_a_session_may_have_over_a_hundred_waiting_while_the_fleet_is_full(world, setup):
    await world.start(concurrency=1, lease_seconds=60, **setup)
    await fill(world, 1)
    sent = [await world.send("looker", str(number), session="s") for number in range(150)]
    await world.looked_past(150)
    world.open_gate()
    assert {(await world.answer(one)).code for one in sent} == {"ok"}
    assert world.began()[1:] == [str(number) for number in range(150)]


async def test_a_full_replica_passes_what_it_pulls_to_one_that_has_room(world):
    world.configure(lease_seconds=60)
    await world.start(concurrency=1)
    await fill(world, 1)
    await world.start()
    for _ in range(20):
        assert (await world.ask("echo")).code == "ok"
    await world.looked_past(1)


async def test_in_core_mode_a_flood_leaves_room_for_other_tenants(world):
    replica = await world.start(jetstream="off", concurrency=1, lease_seconds=60)
    await fill(world, 1)
    flood = [await world.send("echo", tenant="a") for _ in range(1001)]
    assert (await world.answer(flood[-1])).code == "overloaded"
    quiet = await world.send("echo", tenant="b")
    await replica.reaches("aw_waiting", 1001)
    world.open_gate()
    assert (await world.answer(quiet)).code == "ok"


async def test_with_fairness_off_it_is_stream_order(world):
    await world.start(concurrency=1, fair="off")
    await fill(world, 1)
    sent = [await world.send("looker", tenant, tenant=tenant) for tenant in "aaab"]
    world.open_gate()
    await world.answer(sent[-1])
    assert world.began()[1:] == [*"aaab"]


async def test_with_fairness_off_a_large_request_that_was_set_aside_keeps_its_turn(world):
    world.wait_for_redeliveries()
    (tenants := world.folder / "one.yaml").write_text("tenants: {a: {max_concurrency: 1}}")
    replica = await world.start(concurrency=2, fair="off", tenants=tenants)
    await world.send("looker", "first", tenant="a", look="gate")
    await world.running("look")
    large = await world.send("looker", "large", tenant="a", padding="x" * 850_000)
    last = await world.send("looker", "last", tenant="a")
    await world.looked_past(2)
    await world.send("looker", "other", tenant="b", look="other gate")
    await world.running("look", 2)
    for _ in range(40):
        await world.send("looker", "backlog", tenant="b")
    world.open_gate()
    await world.answer(last)
    world.open_gate("other gate")
    assert [text for text in world.began() if text != "backlog"] == ["first", "other", "large", "last"]
    assert replica.logged("dispatch", correlation_id=large, outcome="ok", delivery=2)


async def test_fairness_works_on_an_adopted_stream_that_keeps_its_messages(world):
    await world.js.add_stream(name=world.stream, subjects=[f"{world.root}.request.v1"])
    await world.js.add_consumer(world.stream, ConsumerConfig(durable_name="agentic-workers", ack_wait=30))
    await world.start(concurrency=1)
    await fill(world, 1)
    for tenant in "a" * 20 + "b":
        await world.send("looker", tenant, tenant=tenant)
    await world.looked_past(21)
    world.open_gate()
    await until(lambda: len(world.answers) == 22)
    assert world.began().index("b") <= 2


async def test_with_no_backlog_a_turn_makes_two_calls_to_redis(own_world):
    world = own_world
    await world.start()
    await world.ask("echo")
    async with world.redis() as redis, redis.monitor() as monitor:
        for _ in range(50):
            await world.ask("echo")
        await redis.echo("the end")
        scripts = Counter()
        while (seen := await monitor.next_command())["command"] != "ECHO the end":
            if seen["command"].startswith("EVALSHA"):
                scripts[seen["command"].split()[1]] += 1
    (_, first), (_, second), *others = scripts.most_common()
    assert (first, second) == (50, 50)
    assert all(count < 25 for _, count in others)


async def test_status_shows_the_backlog_by_tenant_and_metrics_label_only_named_tenants(world):
    world.limit(a={})
    replica = await world.start(concurrency=1, lease_seconds=60)
    await fill(world, 1)
    for tenant in ["a"] * 5 + ["b"] * 2 + [f"t{number}" for number in range(10)]:
        await world.send("thrifty", tenant=tenant)
    await world.looked_past(17)
    found = json.loads((await world.cli("status", "--json"))[1])
    assert (found["waiting"], found["in_progress"], len(found["tenants"])) == (17, 1, 12)
    lines = [line.strip() for line in (await world.cli("status"))[1].splitlines()]
    assert (lines[3:5], lines[13]) == (["a: 5 waiting", "b: 2 waiting"], "2 more (see --json): 2 waiting")
    await replica.reaches('aw_tenant_set_aside{tenant="(other)"}', 12)
    assert await replica.metric('aw_tenant_set_aside{tenant="a"}') == 5
    assert await replica.metric('aw_tenant_in_flight{tenant="a"}') == 1
    world.open_gate()
    await world.drained()
    assert (
        await replica.metric('aw_tenant_dispatches_total{outcome="budget_exceeded",tenant="(other)"}') == 12
    )
    assert await replica.metric('aw_tenant_cost_usd_total{tenant="a"}') == pytest.approx(5 * 36e-6)
    assert 'tenant="b"' not in (await replica.get("/metrics"))[1]


@EACH_SETUP
async def test_each_cancel_ends_another_request_and_they_are_answered_with_no_slot(world, setup):
    await world.start(concurrency=1, lease_seconds=60, **setup)
    await fill(world, 1)
    sent = [await world.send("payer", str(number), session="s") for number in range(3)]
    await all_held(world, setup, 3)
    cancels = [await world.send("any", session="s", fields={"operation": "aw.cancel"}) for _ in range(2)]
    assert [(await world.answer(one)).output for one in cancels] == [{"cancelled": True}] * 2
    assert [(await world.answer(one)).code for one in sent[:2]] == ["cancelled"] * 2
    world.open_gate()
    assert ((await world.answer(sent[2])).code, world.began("pay")) == ("ok", ["2"])


async def test_slow_operations_dont_keep_a_replica_from_other_tenants(world):
    await world.start(concurrency=8, lease_seconds=60)
    await world.send("payer", session="s", tenant="a", pay="gate")
    await world.running("pay")
    for _ in range(600):
        await world.send("any", session="s", tenant="a", fields={"operation": "aw.forget"})
    assert (await world.ask("echo", tenant="b")).code == "ok"
    world.open_gate()
    await until(lambda: len(world.answers) == 602)


async def test_a_burst_in_one_session_is_served_whole_once_any_of_it_is_set_aside(world):
    await world.start(concurrency=4, lease_seconds=60)
    await fill(world, 3)
    sent = [await world.send("looker", str(number), session="s", look="gate") for number in range(10)]
    await world.looked_past(9)
    sent += [await world.send("looker", str(number), session="s") for number in range(10, 300)]
    await world.looked_past(299)
    world.open_gate()
    assert {(await world.answer(one)).code for one in sent} == {"ok"}
    assert world.began()[3:] == [str(number) for number in range(300)]
