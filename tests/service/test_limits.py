"""The tenants file's limits, which hold for the whole fleet."""

import json
from collections import Counter

import pytest

from tests.harness.proxy import Proxy
from tests.harness.waiting import until

EACH_WAY = pytest.mark.parametrize(
    "setup",
    [{}, {"jetstream": "off"}, {"fair": "off"}, {"redis": ""}],
    ids=["default", "core", "stream order", "memory"],
)


async def fleet(world, setup):
    world.configure(**setup)
    return await world.start_many(1 if "redis" in setup else 2)


async def waiting(world, count):
    """Return once that many requests wait, whether set aside or held."""

    async def enough():
        samples = ('aw_dispatches_total{outcome="set_aside"}', "aw_waiting")
        alive = [replica for replica in world.replicas if replica.process.poll() is None]
        return sum([await replica.metric(sample) for replica in alive for sample in samples]) >= count

    await until(enough)
    assert (await world.ask("echo", tenant="bystander")).code == "ok"


def most_at_once(world):
    now = most = 0
    for line in (world.folder / "effects").read_text().splitlines():
        now += 1 if json.loads(line)["phase"] == "start" else -1
        most = max(most, now)
    return most


@EACH_WAY
async def test_max_concurrency(world, setup):
    world.limit(a={"max_concurrency": 3})
    await fleet(world, setup)
    sent = [await world.send("looker", tenant="a", look="gate") for _ in range(10)]
    await world.running("look", 3)  # Two replicas keep no order, so a quick one might have gone first.
    sent += [await world.send("looker", tenant="a", look=0.01) for _ in range(40)]
    await waiting(world, 47)
    world.open_gate()
    assert {(await world.answer(one)).code for one in sent} == {"ok"}
    assert (most_at_once(world), len(world.answers)) == (3, 51)


@pytest.mark.parametrize("setup", [{}, {"jetstream": "off"}], ids=["default", "core"])
async def test_a_killed_replicas_share_comes_back(world, setup):
    world.limit(a={"max_concurrency": 2})
    world.configure(**setup)
    holder = await world.start()
    for _ in range(2):
        await world.send("looker", "held", tenant="a", look="gate")
    await world.running("look", 2)
    await world.start()
    holder.kill()
    if not setup:
        await world.js.purge_stream(world.stream)  # So that no redelivery gives the share back.
    for _ in range(4):
        await world.send("looker", "next", tenant="a", look="gate")
    await until(lambda: world.began().count("next") == 2)
    await waiting(world, 2)
    assert world.began().count("next") == 2


@EACH_WAY
async def test_a_rate_holds_new_turns_and_nothing_else(world, setup):
    world.limit(a={"requests_per_minute": 3})
    await fleet(world, setup)
    parked = await world.ask("payer", session="s", tenant="a", ask_first=True)
    done = await world.ask("looker", tenant="a", id="done")
    sent = [await world.send("looker", tenant="a") for _ in range(5)]
    await until(lambda: len(world.effects("look")) == 2)
    await waiting(world, 4)
    assert (await world.ask("looker", tenant="a", id="done")).body == done.body
    assert (await world.resume(parked, tenant="a", approve=True)).code == "ok"
    late = await world.ask("looker", tenant="a", fields={"deadline_ms": 1500})
    assert (late.code, late.body["error"]["retryable"], len(world.effects("look"))) == ("timeout", True, 2)
    world.limit(a={"requests_per_minute": 100})
    assert {(await world.answer(one)).code for one in sent} == {"ok"}


async def test_a_recovery_is_neither_held_to_the_rate_nor_refused(world):
    world.limit(a={"requests_per_minute": 1, "max_queued": 0, "daily_cost_usd": 1e-9})
    world.serve_agents(priced=priced([{"tool_calls": [{"name": "look"}], "tokens_in": 9}, {"text": "Done."}]))
    await world.start_many(2)
    sent = await world.send("priced", tenant="a", look="gate")
    (await world.running("look")).kill()
    world.open_gate()
    assert (await world.answer(sent)).code == "ok"
    assert (await world.ask("priced", tenant="a")).code == "rate_limited"


@EACH_WAY
@pytest.mark.parametrize("waits_for", ["its limit", "its session"])
async def test_max_queued(world, setup, waits_for):
    world.limit(a={"max_queued": 5} | ({"max_concurrency": 1} if waits_for == "its limit" else {}))
    world.configure(lease_seconds=30)
    await fleet(world, setup)
    session = "s" if waits_for == "its session" else None
    parked = await world.ask("payer", session="parked", tenant="a", ask_first=True)
    sent = [await world.send("looker", session=session, id="first", tenant="a", look="gate")]
    await world.running("look")
    for count in range(1, 6):
        sent.append(await world.send("looker", session=session, id=str(count), tenant="a"))
        await waiting(world, count)
    refused = await world.ask("looker", session=session, id="refused", tenant="a")
    assert (refused.code, refused.body["error"]["retryable"], refused.output) == ("rate_limited", True, None)
    sent.append(await world.send("looker", session=session, id="5", tenant="a"))
    resume = {"park_id": parked.output["parked"]["id"], "approve": True, "fields": {"operation": "aw.resume"}}
    sent.append(await world.send("any", session="parked", tenant="a", **resume))
    await waiting(world, 6)
    world.open_gate()
    assert {(await world.answer(one)).code for one in sent} == {"ok"}
    assert (await world.ask("looker", session=session, id="refused", tenant="a")).code == "ok"


async def test_a_burst_across_replicas_is_cut_at_max_queued(world):
    world.limit(default={"max_concurrency": 2, "max_queued": 50}, a={})
    world.configure(lease_seconds=30)
    await world.start_many(2)
    for _ in range(300):
        await world.send("looker", tenant="a", look="gate")
    await until(lambda: len(world.answers) >= 248)
    world.open_gate()
    await world.drained()
    assert Counter(answer.code for answer in world.answers) == {"rate_limited": 248, "ok": 52}


def priced(script, **llm):
    pricing = {"input_per_mtok": 1000, "output_per_mtok": 2000}
    llm = {"provider": "mock", "script": script, **llm}
    return {"system_prompt": "Be brief.", "tools": ["look", "pay"], "llm": llm, "pricing": pricing}


@EACH_WAY
async def test_the_daily_cost_is_for_all_of_a_tenants_envs_and_stops_only_new_turns(world, setup):
    world.limit(default={"daily_cost_usd": 0.25}, rich={"daily_cost_usd": None})
    world.serve_agents(
        priced=priced([{"tool_calls": [{"name": "pay"}], "tokens_in": 100}, {"text": "Done."}])
    )
    await fleet(world, setup)
    parked = await world.ask("priced", session="s", tenant="a", ask_first=True)
    answers = [await world.ask("priced", tenant="a", id=env, headers={"Greentic-Env": env}) for env in "xyz"]
    assert [answer.code for answer in answers] == ["ok", "ok", "token_budget_exceeded"]
    assert (await world.resume(parked, tenant="a", approve=True)).code == "ok"
    assert (await world.ask("priced", tenant="a", id="x", headers={"Greentic-Env": "x"})).body == answers[
        0
    ].body
    assert {(await world.ask("priced", tenant=tenant)).code for tenant in ["b", *["rich"] * 4]} == {"ok"}


@pytest.mark.parametrize(("policy", "code"), [("wait", "timeout"), ("proceed", "ok")])
async def test_with_redis_away_a_limit_follows_the_policy(world, policy, code):
    world.limit(a={"max_concurrency": 1, "max_queued": 0})
    async with Proxy(world.redis_url) as proxy:
        await world.start(redis=proxy.url, on_ledger_error=policy)
        proxy.close()
        assert (await world.ask("echo", tenant="a", fields={"deadline_ms": 1500})).code == code
        proxy.open = True
        assert (await world.ask("echo", tenant="a")).code == "ok"


async def test_a_bad_edit_is_logged_once_and_the_last_good_file_stays(world):
    world.limit(a={"max_concurrency": 0})
    replica, path = await world.start(lease_seconds=30), world.folder / "tenants.yaml"
    paused, refusal = (
        await world.send("echo", tenant="a"),
        "the tenants file was refused, so the last good one stays",
    )
    path.write_text("tenants: {a: {max_concurency: 5}}")
    await until(lambda: any("max_concurrency" in line["error"] for line in replica.logged(refusal)))
    assert await replica.metric("aw_tenants_file_refused") == 1
    assert "No replica can start with it" in (await world.cli("status"))[1]
    path.unlink()
    await until(lambda: "No such file" in replica.logged(refusal)[-1]["error"])
    await waiting(world, 1)
    assert world.answers_to(paused) == []
    world.limit(a={"max_concurrency": 1})
    assert (await world.answer(paused)).code == "ok"
    errors = [line["error"] for line in replica.logged(refusal)]
    assert (len(errors), await replica.metric("aw_tenants_file_refused")) == (len(set(errors)), 0)


@EACH_WAY
async def test_a_paused_tenants_cancelled_requests_are_answered_and_leave_its_queue(world, setup):
    world.limit(a={"max_concurrency": 0, "max_queued": 2})
    world.configure(lease_seconds=60)
    await fleet(world, setup)
    sent = [await world.send("payer", session=session, tenant="a") for session in "xy"]
    await waiting(world, 2)
    await world.operate("cancel", "x", tenant="a")
    await world.operate("forget", "y", tenant="a")
    assert [(await world.answer(one)).code for one in sent] == ["cancelled"] * 2

    async def has_room():
        return (await world.ask("payer", tenant="a", fields={"deadline_ms": 300})).code == "timeout"

    await until(has_room)


async def test_a_new_limit_holds_requests_that_were_waiting_already(world):
    world.limit()
    replica = await world.start(lease_seconds=60)
    await world.send("looker", session="s", tenant="a", look="gate")
    await world.running("look")
    for _ in range(5):
        await world.send("payer", session="s", tenant="a")
    await replica.reaches("aw_waiting", 5)
    world.limit(a={"max_concurrency": 0})
    await until(lambda: replica.logged("read the tenants file"))
    world.open_gate()
    await world.looked_past(5)
    assert world.effects("pay") == []
    assert "a: 5 waiting, at a limit (weight 1, max_concurrency 0)" in (await world.cli("status"))[1]


async def test_a_duplicate_of_a_sessions_101st_request_is_not_refused(world):
    world.limit(a={"max_queued": 101, "max_concurrency": 1})
    await world.start(concurrency=1, lease_seconds=60)
    await world.send("looker", tenant="a", look="gate")
    await world.running("look")
    sent = [await world.send("echo", session="s", id=str(number), tenant="a") for number in range(101)]
    await world.looked_past(101)
    sent.append(await world.send("echo", session="s", id="100", tenant="a"))
    await world.looked_past(102)
    world.open_gate()
    assert {(await world.answer(one)).code for one in sent} == {"ok"}


async def test_requests_that_the_stream_has_lost_spend_no_rate(world):
    world.limit(a={"max_concurrency": 0})
    await world.start(lease_seconds=300)
    for _ in range(20):
        await world.send("echo", tenant="a")
    await world.looked_past(20)
    await world.js.purge_stream(world.stream)
    world.limit(a={"requests_per_minute": 1})
    assert (await world.ask("echo", tenant="a", fields={"deadline_ms": 30_000})).code == "ok"


async def test_a_limit_that_cant_be_checked_holds_only_its_own_tenant(world):
    world.limit(a={"max_concurrency": 2})
    replica = await world.start(concurrency=8, lease_seconds=60)
    async with world.redis() as redis:
        await redis.set(f"{world.name}:{{backlog.{world.stream}.agentic-workers}}:strides", "rubbish")
    await until(lambda: "keys in Redis are damaged" in replica.text)
    for _ in range(200):
        await world.send("echo", tenant="a")
    assert ((await world.ask("echo", tenant="b")).code, len(world.answers)) == ("ok", 1)
