"""Redis goes away, or loses its data."""

import asyncio
import signal
from base64 import urlsafe_b64encode

import pytest

from aw_bridge.protocol.sessions import session_tag
from tests.harness.proxy import Proxy
from tests.harness.waiting import until


async def test_wait_holds_requests_and_keeps_their_history_and_order(own_world):
    world = own_world
    replica = await world.start()
    await world.ask("echo", "0", session="s")
    running = await world.send("busy", put="gate")
    await world.running("put")
    world.redis_server.stop()
    world.open_gate()
    sent = [await world.send("echo", str(number), session="s") for number in range(1, 6)]

    async def failing():
        return await replica.metric("aw_ledger_errors_total") > 12

    await until(failing)
    status, said = await replica.get("/readyz")
    assert (status, "Redis" in said, (await replica.get("/healthz"))[0]) == (503, True, 200)
    assert (len(world.answers), world.effects("pay")) == (1, [])
    world.redis_server.start()
    assert ((await world.answer(sent[-1])).seen, (await world.answer(running)).code) == (list("012345"), "ok")


async def test_wait_ends_at_the_deadline_and_a_finished_turn_is_still_answered(world):
    async with Proxy(world.redis_url) as proxy, world.client(timeout=2) as client:
        await world.start(redis=proxy.url, warm="*", lease_seconds=10)
        finishing = asyncio.create_task(client.call("echo", "one", session="s", input={"model": "gate"}))
        await world.running("model")
        proxy.close()
        world.open_gate()
        assert (await client.call("echo", "two")).error.code == "timeout"
        assert (await finishing).ok
        proxy.open = True
        assert (await world.ask("echo", "three", session="s")).seen == ["one", "three"]


@pytest.mark.parametrize("lapse", [None, "stalled", "silent"])
async def test_a_timeout_is_retryable_only_if_no_other_replica_can_have_had_the_message(world, lapse):
    async with Proxy(world.redis_url) as redis, Proxy(world.nats_url) as nats:
        replica = await world.start(redis=redis.url, nats=nats.url, lease_seconds=2)
        redis.close()
        await world.listen(inbox := world.nc.new_inbox())
        sent = await world.send("payer", headers={"Aw-Reply-To": inbox}, fields={"deadline_ms": 6000})
        await replica.reaches("aw_in_flight", 1)
        if lapse:
            nats.silent = lapse == "silent"
            replica.signal(signal.SIGSTOP if lapse == "stalled" else 0)
            another = await world.js.pull_subscribe_bind("agentic-workers", world.stream)
            assert (await another.fetch(timeout=30))[0].metadata.num_delivered > 1
            nats.silent = False
            replica.signal(signal.SIGCONT)
        error = (await world.answer(sent)).body["error"]
        assert (error["code"], error["retryable"]) == ("timeout", not lapse)
        assert not lapse or await world.queued() == 1  # It is to come again, in case a run is open.


async def test_a_timeout_is_not_retryable_if_its_heartbeats_may_have_begun_too_late(world):
    """The link recovers just before `ack_wait`, and the message's first heartbeat may be a round later."""
    async with Proxy(world.redis_url) as redis, Proxy(world.nats_url) as nats:
        await world.start(redis=redis.url, nats=nats.url, lease_seconds=2)
        redis.close()
        nats.silent = True
        await world.listen(inbox := world.nc.new_inbox())
        sent = await world.send("payer", headers={"Aw-Reply-To": inbox}, fields={"deadline_ms": 4000})
        await asyncio.sleep(1.5)  # How long the fault lasts
        nats.silent = False
        error = (await world.answer(sent)).body["error"]
    assert (error["code"], error["retryable"]) == ("timeout", False)


@pytest.mark.parametrize("policy", ["wait", "proceed"])
async def test_a_failure_is_not_retryable_if_it_wrote_here_and_then_lost_both_its_lease_and_redis(
    world, policy
):
    async with Proxy(world.redis_url) as proxy:
        await world.start(redis=proxy.url, on_ledger_error=policy, lease_seconds=30)
        sent = await world.send("payer", session="s", pay="gate", fields={"deadline_ms": 3000})
        await world.running("pay")
        proxy.deaf_after = b'"take"'
        async with world.redis() as redis:
            await redis.hset(f"{world.name}:{{{session_tag('default', 'default', 's')}}}", "token", "another")
        world.open_gate()
        error = (await world.answer(sent)).body["error"]
        assert (proxy.deafened, error["code"], error["retryable"]) == (True, "timeout", False)


@pytest.mark.parametrize("redelivered", [False, True])
@pytest.mark.parametrize("operation", ["", "aw.resume", "aw.complete"])
async def test_under_proceed_a_redelivery_is_not_retryable_and_waits_if_it_resumes(
    world, operation, redelivered
):
    await world.cli("setup")
    named = urlsafe_b64encode(f"default default {'0' * 24}-1 c1".encode()).decode().rstrip("=")
    token = f"awt_{named}_{'0' * 32}"
    given = {"aw.resume": {"park_id": "p"}, "aw.complete": {"token": token, "result": 1}}.get(operation, {})
    async with Proxy(world.redis_url) as proxy:
        proxy.close()
        await world.listen(inbox := world.nc.new_inbox())
        waits = operation and redelivered
        fields = {"operation": operation} | ({"deadline_ms": 6000} if waits else {})
        sent = await world.send(
            "hasty", session="s", look="gate", headers={"Aw-Reply-To": inbox}, fields=fields, **given
        )
        if redelivered:
            another = await world.js.pull_subscribe_bind("agentic-workers", world.stream)
            await (await another.fetch(timeout=30))[0].nak()
        world.spawn(redis=proxy.url, on_ledger_error="proceed")
        error = (await world.answer(sent)).body["error"]
        assert not waits or (await world.js.stream_info(world.stream)).state.messages == 1
    assert error["code"] == ("invoke_failed" if operation and not waits else "timeout")
    assert error["retryable"] is not redelivered


async def test_a_backlog_from_before_a_reconnect_still_gets_timeouts_that_are_retryable(world):
    async with Proxy(world.redis_url) as redis, Proxy(world.nats_url) as nats:
        replica = await world.start(redis=redis.url, nats=nats.url, lease_seconds=10)
        redis.close()
        nats.close()
        await replica.says("NATS")

        async def no_pull():
            return not (await world.js.consumer_info(world.stream, "agentic-workers")).num_waiting

        await until(no_pull)
        await world.listen(inbox := world.nc.new_inbox())
        sent = await world.send("payer", headers={"Aw-Reply-To": inbox}, fields={"deadline_ms": 3000})
        await world.nc.flush()
        nats.open = True
        error = (await world.answer(sent)).body["error"]
        assert (error["code"], error["retryable"]) == ("timeout", True)


async def test_proceed_answers_but_only_reads(own_world):
    world = own_world
    replica = await world.start(on_ledger_error="proceed")
    await world.ask("echo", "one", session="s")
    running = await world.send("busy", put="gate")
    await world.running("put")
    world.redis_server.stop()
    world.open_gate()
    midway, fresh = await world.answer(running), await world.ask("busy", "two", session="s")
    for answer, blocked in ((midway, ["pay"]), (fresh, ["put", "pay"])):
        assert [
            entry["name"] for entry in answer.output["trail"] if entry["kind"] == "tool_call_blocked"
        ] == blocked
    assert (fresh.seen, world.effects("pay"), await replica.is_ready()) == (["two"], [], True)
    assert replica.logged("the ledger is away", policy="proceed")
    assert (await world.operate("status", "s")).code == "invoke_failed"


async def test_a_turn_outlives_a_redis_that_forgets_everything(own_world):
    world = own_world
    await world.start()
    sent = await world.send("busy", id="one", pay="gate")
    await world.running("pay")
    async with world.redis() as redis:
        await redis.flushall()
    world.open_gate()
    answer = await world.answer(sent)
    assert (answer.code, (await world.ask("busy", id="one")).replayed, len(world.effects("pay"))) == (
        "ok",
        True,
        1,
    )
    assert (await world.cli("runs", "replay", answer.output["run_id"]))[0] == 0


async def test_a_redis_that_may_evict_is_warned_of(own_world):
    async with own_world.redis() as redis:
        await redis.config_set("maxmemory-policy", "volatile-lru")
    text = (await own_world.start()).text
    assert ("noeviction" in text, "appendonly" in text) == (True, False)


async def test_a_long_outage_makes_no_orphan_of_a_live_run(world):
    world.configure(lease_seconds=1)
    async with Proxy(world.redis_url) as holders, Proxy(world.redis_url) as waiters:
        await world.start(redis=holders.url, concurrency=1)
        running = await world.send("payer", "one", session="s", pay="gate")
        await world.running("pay")
        other = await world.start(redis=waiters.url)
        waiting = await world.send("echo", "two", session="s")
        await until(lambda: other.metric("aw_waiting"))
        holders.close()
        waiters.close()
        world.open_gate()
        await other.reaches(
            "aw_ledger_errors_total", 25
        )  # Five a second: longer than a lease and the wait for an orphan
        waiters.open = True
        await until(other.is_ready)
        holders.open = True
        assert ((await world.answer(running)).code, (await world.answer(waiting)).seen) == (
            "ok",
            ["one", "two"],
        )


async def test_an_outage_doesnt_use_up_the_agents_timeout(world):
    async with Proxy(world.redis_url) as proxy:
        replica = await world.start(redis=proxy.url, warm="*")
        sent = await world.send("punctual", look="gate")
        await world.running("look")
        proxy.close()
        world.open_gate()
        await replica.reaches("aw_ledger_errors_total", 35)  # Seven a second, with the lease's renewals
        proxy.open = True
        assert (await world.answer(sent)).code == "ok"


async def test_a_waiter_that_times_out_in_an_outage_leaves_no_orphan(world):
    async with Proxy(world.redis_url) as proxy, world.client(timeout=2) as client:
        replica = await world.start(redis=proxy.url, warm="*", lease_seconds=300)
        await world.send("looker", "one", session="s", look="gate")
        await world.running("look")
        waiting = asyncio.create_task(client.call("echo", "two", session="s"))
        await until(lambda: replica.metric("aw_waiting"))
        proxy.close()
        assert (await waiting).error.code == "timeout"
        proxy.open = True
        world.open_gate()
        assert (await world.ask("echo", "three", session="s")).seen == ["one", "three"]


async def test_after_a_long_outage_a_duplicate_doesnt_take_a_live_run(world):
    async with Proxy(world.redis_url) as holders, Proxy(world.redis_url) as waiters:
        await world.start(redis=holders.url, concurrency=1, lease_seconds=3)
        running = await world.send("payer", session="s", id="one", pay="gate")
        await world.running("pay")
        other = await world.start(redis=waiters.url, lease_seconds=3)
        duplicate = await world.send("payer", session="s", id="one", pay="gate")
        await until(lambda: other.metric("aw_waiting"))
        holders.close()
        waiters.close()
        world.open_gate()
        await other.reaches("aw_ledger_errors_total", 20)  # Five a second: longer than a lease
        waiters.open = True
        await world.ask("echo")  # The duplicate has found the lease lapsed by now.
        holders.open = True
        assert [(await world.answer(sent)).code for sent in (running, duplicate)] == ["ok", "ok"]


async def test_connections_that_redis_has_closed_are_no_outage(own_world):
    replica = await own_world.start(on_ledger_error="proceed")
    for turn in range(3):
        assert len((await own_world.ask("payer", session="s")).seen) == turn + 1
        async with own_world.redis() as redis:
            assert await redis.client_kill_filter(_type="normal", skipme=True)
    assert (len(own_world.effects("pay")), await replica.metric("aw_ledger_errors_total")) == (3, 0)


@pytest.mark.parametrize("how", ["refused", "silent"])
async def test_a_replica_that_is_cut_off_leaves_the_work_to_one_that_isnt(world, how):
    async with Proxy(world.redis_url) as proxy:
        cut_off = await world.start(redis=proxy.url, warm="*")
        sent = [await world.send("busy", look="gate")]
        await world.running("look")
        healthy = await world.start()
        proxy.close() if how == "refused" else setattr(proxy, "silent", True)
        world.open_gate()
        sent += [await world.send("busy") for _ in range(20)]
        assert [(await world.answer(one)).code for one in sent] == ["ok"] * 21
        put_back = len(cut_off.logged("dispatch"))
        for _ in range(10):
            await world.ask("echo")
        assert (len(cut_off.logged("dispatch")), len(world.effects("pay"))) == (put_back, 21)
        assert (await world.cli("status"))[0] == 1

        proxy.open, proxy.silent = True, False
        assert await healthy.terminate() == 0
        assert (await world.ask("echo")).code == "ok"


async def test_a_replica_that_is_cut_off_keeps_a_run_whose_write_only_it_knows_of(world):
    async with Proxy(world.redis_url) as proxy:
        cut_off = await world.start(redis=proxy.url, lease_seconds=1)
        sent = await world.send("payer", pay="gate")
        await world.running("pay")
        await world.start(lease_seconds=1)
        proxy.close()
        world.open_gate()
        await until(lambda: cut_off.logged("leaving requests to replicas that can reach Redis"))
        await cut_off.reaches("aw_ledger_errors_total", await cut_off.metric("aw_ledger_errors_total") + 25)
        proxy.open = True
        assert (await world.answer(sent)).code == "ok"


async def test_under_a_short_lease_a_cut_off_replicas_run_is_handed_back_before_it_is_given_up(world):
    async with Proxy(world.redis_url) as proxy:
        await world.start(redis=proxy.url, lease_seconds=0.5)
        sent = [await world.send("busy", session="s", look="gate")]
        await world.running("look")
        await world.start(lease_seconds=0.5, warm="*")
        proxy.silent = True
        world.open_gate()
        sent += [await world.send("echo", session="s") for _ in range(4)]
        assert [(await world.answer(one)).code for one in sent] == ["ok"] * 5


@pytest.mark.parametrize(
    ("spoil", "mend", "said"),
    [
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "it is full"),
        ("REPLICAOF 127.0.0.1 {port}", "REPLICAOF NO ONE", "it is read-only"),
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0", "fewer replicas"),
    ],
    ids=["full", "read-only", "short of replicas"],
)
async def test_a_redis_that_answers_but_takes_no_write_is_named(own_world, spoil, mend, said):
    world = own_world
    replica = await world.start()
    async with world.redis() as redis, Proxy(world.redis_url) as nowhere:
        nowhere.close()
        await redis.execute_command(*spoil.format(port=nowhere.url.rpartition(":")[2]).split())
        sent = await world.send("payer")
        await replica.says(said)
        code, status = await world.cli("status")
        assert (code, said in status, world.effects()) == (1, True, [])
        await redis.execute_command(*mend.split())
    assert ((await world.answer(sent)).code, await replica.is_ready()) == ("ok", True)


@pytest.mark.parametrize("policy", ["wait", "proceed"])
@pytest.mark.parametrize("then", ["back", "shutdown"])
async def test_a_turn_that_was_answered_in_an_outage_is_committed_or_becomes_a_dead_letter(
    world, policy, then
):
    async with Proxy(world.redis_url) as proxy:
        replica = await world.start(redis=proxy.url, warm="*", on_ledger_error=policy, drain_seconds=0)
        sent = await world.send("echo", "one", session="s", model="gate", fields={"deadline_ms": 2500})
        await world.running("model")
        proxy.close()
        world.open_gate()
        assert (await world.answer(sent)).code == "ok"
        if then == "back":
            assert await world.queued() == 1
            proxy.open = True
            await world.drained()
            assert (await world.ask("echo", "two", session="s")).seen == ["one", "two"]
        else:
            assert await replica.terminate() == 0
            assert replica.logged("an answered turn was not committed")
    letters = [letter["reason"] for letter in await world.dead_letters()]
    assert (letters, len(world.answers_to(sent))) == (["uncommitted"] * (then == "shutdown"), 1)


@pytest.mark.parametrize(
    ("on_park", "then", "told", "queued"),
    [
        ("answer", "back", ["approval_required"], 0),
        ("answer", "shutdown", ["timeout"], 0),
        ("wait", "shutdown", [], 1),
    ],
)
async def test_under_proceed_nobody_is_told_of_a_park_that_is_not_stored(world, on_park, then, told, queued):
    script = [{"tool_calls": [{"name": "pay"}]}, {"text": "Done."}]
    agent = {"tools": ["pay"], "middleware": ["mirror"], "llm": {"provider": "mock", "script": script}}
    world.serve_agents(payer=agent | {"on_park": on_park})
    async with Proxy(world.redis_url) as proxy:
        replica = await world.start(redis=proxy.url, warm="*", on_ledger_error="proceed", drain_seconds=0)
        sent = await world.send("payer", session="s", model="gate", ask_first=True)
        await world.running("model")
        proxy.close()
        world.open_gate()
        await until(lambda: replica.logged("the ledger is away"))
        if then == "back":
            assert not world.answers_to(sent)
            proxy.open = True
            assert (await world.resume(await world.answer(sent), approve=True)).code == "ok"
        assert await replica.terminate() == 0
    assert (await world.queued(), [answer.code for answer in world.answers_to(sent)]) == (queued, told)


async def test_long_histories_over_a_slow_link_are_all_answered_and_cost_no_lease(world):
    async with Proxy(world.redis_url) as proxy:
        replica = await world.start(redis=proxy.url, warm="*")
        for one in [await world.send("plain", "x" * 400_000, session=f"s{number}") for number in range(100)]:
            await world.answer(one)
        writing = await world.send("payer", pay="gate")
        await world.running("pay")
        proxy.bytes_per_second = 8e6
        sent = [await world.send("plain", session=f"s{number}") for number in range(100)]
        await until(lambda: len(world.answers) >= 160)
        async with world.redis() as redis:
            lease = await redis.hget(
                f"{world.name}:{{{world.effects('pay')[0]['run'].partition('-')[0]}}}", "expires"
            )
            assert int(lease) / 1e6 > (await redis.time())[0]
        world.open_gate()
        assert {(await world.answer(one)).code for one in (*sent, writing)} == {"ok"}
        assert await replica.metric("aw_ledger_errors_total") == 0


async def test_a_dispatch_that_runs_again_after_redis_lost_it_has_the_same_keys(own_world):
    world = own_world
    await world.start()
    for _ in range(2):
        await world.ask("repayer", session="s", id="one")
        async with world.redis() as redis:
            await redis.flushall()
    await world.ask("repayer", session="s", id="one", headers={"Greentic-Tenant": "other"})
    keys = [effect["key"] for effect in world.effects("pay")]
    assert (keys[:3], len({*keys})) == (keys[3:6], 6)
