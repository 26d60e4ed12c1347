"""Redis with replicas: planned and forced failovers, and shards that die."""

import asyncio
import signal
import time
from collections import Counter
from contextlib import aclosing, suppress
from functools import partial

import pytest
from redis.asyncio import Redis
from redis.crc import key_slot
from redis.exceptions import ConnectionError as RedisConnectionError

from aw_bridge.protocol.sessions import session_tag
from aw_ledger.errors import LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_ledger.limits import Lifetimes
from aw_ledger.run_lists import Entry
from aw_ledger.transport.access import RedisAccess
from aw_serve.local_servers import redis_server
from tests.harness import desk
from tests.harness.proxy import Proxy
from tests.harness.topologies import redis_cluster, redis_pair, redis_sentinel
from tests.harness.waiting import until


def follow(world, sentinel):
    world.configure(
        redis="redis://:pw-redis@Main",
        redis_sentinels=f"127.0.0.1:{sentinel.port}",
        redis_sentinel_password="pw-sentinel",
    )


def ledger_behind(world, link):
    """As another replica or the console has it."""
    access = RedisAccess(
        "redis://:pw-redis@Main", sentinels=(("127.0.0.1", link.port),), sentinel_password="pw-sentinel"
    )
    return Ledger(access, Lifetimes(), world.name)


class Switch:
    """A failover to a master with other data, which a replica that follows `link` hears of only at its end."""

    def __init__(self, link, old, follower, new, asking):
        self.link, self.old, self.new = link, old, new
        self._follower, self._asking = follower, asking

    async def begin(self, meanwhile=lambda: None):
        self.link.close()
        self._follower.stop()
        meanwhile()
        await self._asking.execute_command("SENTINEL", "REMOVE", "Main")

    async def end(self):
        await self._asking.execute_command("SENTINEL", "MONITOR", "Main", "127.0.0.1", self.new.port, 1)
        self.link.open = True


@pytest.fixture
async def switch(world):
    with (
        redis_sentinel(world.folder) as (master, follower, sentinel),
        redis_server(world.folder, "--requirepass", "pw-redis") as new,
    ):
        async with (
            Proxy(sentinel.url) as link,
            Redis.from_url(master.url, password="pw-redis") as old,
            Redis.from_url(sentinel.url, password="pw-sentinel") as asking,
        ):
            yield Switch(link, old, follower, new, asking)


async def nothing_is_lost_around(world, fail_over, settled):
    """Send writes and approvals all through a failover, and afterwards send each write again."""
    payments, approvals = [], []

    async def send(count):
        for _ in range(count):
            payments.append(await world.send("payer", text := f"p{len(payments)}", id=text))
            approvals.append(await world.send("payer", f"a{len(approvals)}", ask_first=True))
            await asyncio.sleep(0.04)

    await send(15)
    await asyncio.gather(fail_over(), send(60))
    first = [await world.answer(one) for one in payments]
    parks = [await world.answer(one) for one in approvals]
    await until(settled)
    again = [await world.ask("payer", f"p{number}", id=f"p{number}") for number in range(len(payments))]
    assert [answer.body for answer in again] == [answer.body for answer in first]
    assert {answer.code for answer in first} == {"ok"}
    assert {(await world.resume(park, approve=True)).code for park in parks} == {"ok"}
    assert set(Counter(effect["text"] for effect in world.effects("pay")).values()) == {1}


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_planned_sentinel_failover_repeats_no_write_and_loses_no_approval(world, replicas):
    with redis_sentinel(world.folder, replicas) as (master, *_, sentinel):
        follow(world, sentinel)
        await world.start_many(2, warm="*")
        async with (
            Redis.from_url(sentinel.url, password="pw-sentinel") as asking,
            Redis.from_url(master.url, password="pw-redis") as old,
        ):

            async def demoted():
                with suppress(RedisConnectionError):  # The sentinel kills its clients as it demotes it.
                    return (await old.info("replication"))["role"] == "slave"

            await nothing_is_lost_around(
                world, lambda: asking.execute_command("SENTINEL", "FAILOVER", "Main"), demoted
            )


@pytest.mark.parametrize("how", [(), ("TAKEOVER",)], ids=["planned", "takeover"])
async def test_a_clusters_failover_repeats_no_write_and_loses_no_approval(world, how):
    with redis_cluster(world.folder, spare=True) as servers:
        await world.start_many(2, redis=servers[1].url, redis_cluster="on", warm="*")
        async with Redis.from_url(servers[3].url) as spare, Redis.from_url(servers[0].url) as old:

            async def demoted():
                return (await old.info("replication"))["role"] == "slave"

            await nothing_is_lost_around(
                world, lambda: spare.execute_command("CLUSTER", "FAILOVER", *how), demoted
            )


async def test_a_master_that_is_alone_is_used_with_a_warning(world):
    with redis_sentinel(world.folder) as (_, follower, sentinel):
        follow(world, sentinel)
        replica = await world.start()
        follower.stop()
        assert (await world.ask("payer")).code == "ok"
        assert replica.text.count("has no replica") == 1


@pytest.mark.parametrize("was_alone", [False, True])
async def test_an_old_master_that_restarts_gets_no_write_from_a_replica_that_missed_the_failover(
    world, was_alone
):
    with redis_sentinel(world.folder) as (master, follower, sentinel):
        async with Proxy(sentinel.url) as link, Redis.from_url(follower.url, password="pw-redis") as spare:
            follow(world, link)
            replica = await world.start()
            if was_alone:
                await spare.replicaof("NO", "ONE")
            assert (await world.ask("payer")).code == "ok"
            link.close()
            sentinel.stop()  # Otherwise it would soon tell the old master.
            master.stop()
            await spare.replicaof("NO", "ONE")
            master.start()
            await replica.says("sentinel" if was_alone else "may no longer be the master")
            assert (await world.ask("payer", fields={"deadline_ms": 1000})).code == "timeout"
            assert len(world.effects("pay")) == 1


async def test_with_no_sentinel_to_ask_a_plain_turn_needs_the_masters_replica(world):
    with redis_sentinel(world.folder) as (master, follower, sentinel):
        async with Redis.from_url(follower.url, password="pw-redis") as spare:
            follow(world, sentinel)
            await world.start(warm="*")
            sentinel.stop()
            await spare.replicaof("NO", "ONE")

            async def held():
                return (await world.ask("echo", fields={"deadline_ms": 1000})).code == "timeout"

            await until(held)
            await spare.replicaof("127.0.0.1", master.port)
            assert (await world.ask("echo")).code == "ok"


async def test_once_a_forget_is_answered_nobody_reads_its_text_from_the_old_master(world):
    with redis_sentinel(world.folder) as (_, follower, sentinel):
        follow(world, sentinel)
        replica = await world.start(warm="*")
        run_id, tag = (
            (await world.ask("payer", session="s")).output["run_id"],
            session_tag("default", "default", "s"),
        )
        await world.operate("forget", "other")  # A new sentinel's word is waited out, as a failover is.
        async with (
            Proxy(sentinel.url) as link,
            Redis.from_url(follower.url, password="pw-redis") as spare,
            Redis.from_url(sentinel.url, password="pw-sentinel") as asking,
            aclosing(ledger_behind(world, link)) as behind,
        ):
            reads = (
                lambda: behind.history_page(tag, 10, 10),
                lambda: behind.history(tag, 10),
                lambda: behind.journal(tag, run_id),
            )
            (_, page), history, journal = [await read() for read in reads]
            assert (len(page), len(history), bool(journal), behind.stale_seconds()) == (1, 1, True, 0)
            link.close()
            await asking.execute_command("SENTINEL", "REMOVE", "Main")
            await spare.replicaof("NO", "ONE")
            await asking.execute_command("SENTINEL", "MONITOR", "Main", "127.0.0.1", follower.port, 1)
            async with aclosing(ledger_behind(world, sentinel)) as newcomer:
                await newcomer.health.ping()
                assert newcomer.stale_seconds() > 0
            await until(lambda: replica.logged("the Redis master has changed"))

            assert (await world.operate("forget", "s")).output["forgotten"] is True
            for read in reads:
                with pytest.raises(LedgerUnavailable):
                    await read()


@pytest.mark.parametrize("operation", ["resume", "complete"])
async def test_a_master_that_has_been_replaced_refuses_no_approval_or_result(world, switch, operation):
    desk.open_desk(world, clerk=desk.agent(150 if operation == "resume" else "export"))
    ahead = await world.start(redis=switch.new.url, redis_password="pw-redis")
    parked = await world.ask("clerk", session="s")
    await ahead.terminate()
    follow(world, switch.link)
    await world.start()
    await switch.begin()

    given = {"session_id": "s", "park_id": parked.output["parked"]["id"], "approve": True}
    if operation == "complete":
        given = {"token": world.effects("export")[0]["token"], "result": 1}
    async with switch.old.monitor() as commands:
        sent = await world.send("-", fields={"operation": f"aw.{operation}", "input": given})
        while session_tag("default", "default", "s") not in (await commands.next_command())["command"]:
            pass
    await switch.end()
    assert (await world.answer(sent)).code == "ok"


async def test_a_master_that_has_been_replaced_turns_nobody_away_for_a_park_that_only_it_has(world, switch):
    ahead = await world.start(redis=switch.new.url, redis_password="pw-redis")
    await world.ask("echo", session="s")
    await ahead.terminate()
    follow(world, switch.link)
    await world.start()
    assert (await world.ask("payer", session="s", pay="raise")).code == "needs_reconciliation"
    await switch.begin()
    async with switch.old.monitor() as commands:
        sent, mark = (
            await world.send("echo", session="s"),
            session_tag("default", "default", "s") + "}:mark",
        )
        while mark not in (await commands.next_command())["command"]:
            pass
    await switch.end()
    assert (await world.answer(sent)).code == "ok"


@pytest.mark.parametrize("policy", ["wait", "proceed"])
async def test_min_replicas_holds_writes_parks_and_outcomes_but_no_plain_turn(world, policy):
    with redis_pair(world.folder) as (master, follower):
        world.configure(
            redis=master.url, redis_password="pw-redis", redis_min_replicas=1, on_ledger_error=policy
        )
        replica = await world.start(warm="*")
        finishing = [
            await world.send("payer", id="one", pay="gate") for _ in range(2 if policy == "wait" else 1)
        ]
        await world.running("pay")
        follower.process.send_signal(signal.SIGSTOP)
        world.open_gate()
        parking, paying = await world.send("payer", ask_first=True), await world.send("payer")
        late = await world.ask("payer", ask_first=True, fields={"deadline_ms": 2000})
        assert (late.code, late.body["error"]["retryable"], (await world.ask("looker")).code) == (
            "timeout",
            False,
            "ok",
        )
        assert "short of replicas" in (await world.cli("status"))[1]
        assert (len(world.effects("pay")), any(map(world.answers_to, (*finishing, parking)))) == (1, False)
        follower.process.send_signal(signal.SIGCONT)
        codes = [(await world.answer(one)).code for one in (finishing[0], parking, paying)]
        assert (codes, await replica.is_ready()) == (["ok", "approval_required", "ok"], True)
        assert len(world.effects("pay")) == (2 if policy == "wait" else 1)


async def test_while_redis_is_short_of_replicas_a_cancel_is_noted_and_refusals_hold_no_slot(world):
    with redis_pair(world.folder) as (master, follower):
        await world.start(
            redis=master.url, redis_password="pw-redis", redis_min_replicas=1, concurrency=2, warm="*"
        )
        follower.stop()
        for session in "ab":
            await world.send(
                "-", session=session, fields={"operation": "aw.resume"}, park_id="none", approve=True
            )
        assert (await world.ask("echo")).code == "ok"

        async def run_id():
            return (await world.operate("status", "s")).output["run_id"]

        paying = await world.send("payer", session="s")
        cancel = await world.send("-", fields={"operation": "aw.cancel"}, run_id=await until(run_id))
        async with Redis.from_url(master.url, password="pw-redis") as redis:
            await until(
                lambda: redis.hget(f"{world.name}:{{{session_tag('default', 'default', 's')}}}", "cancel")
            )
        follower.start()
        assert ((await world.answer(cancel)).output, (await world.answer(paying)).code) == (
            {"cancelled": True},
            "cancelled",
        )


async def test_a_run_that_took_back_its_intent_to_write_is_answered_only_once_that_is_replicated(world):
    with redis_pair(world.folder) as (master, follower):
        replica = await world.start(
            redis=master.url, redis_password="pw-redis", redis_min_replicas=1, warm="*"
        )
        follower.stop()
        late = await world.ask("payer", fields={"deadline_ms": 1500})
        assert (late.code, late.body["error"]["retryable"]) == ("timeout", False)
        assert not replica.logged("dispatch")
        follower.start()
        await world.drained()
        assert world.effects("pay") == []


async def test_an_interrupted_turn_is_answered_only_once_that_is_replicated(world):
    with redis_pair(world.folder) as (master, follower):
        await world.start(redis=master.url, redis_password="pw-redis", redis_min_replicas=1, warm="*")
        first = await world.send("busy", session="s", look="gate")
        await world.running("look")
        follower.stop()
        await world.send("echo", session="s", headers={"Aw-On-Busy": "interrupt"})
        async with Redis.from_url(master.url, password="pw-redis") as redis:
            await until(lambda: redis.keys(f"{world.name}:*:result:*"))
        assert ((await world.ask("echo")).code, world.answers_to(first)) == ("ok", [])
        follower.start()
        assert (await world.answer(first)).code == "cancelled"


async def test_what_a_shards_failover_must_not_drop_waits_for_replication(world):
    """No shard has a replica, so each call that waits for one fails."""
    entries = [Entry(time.time(), "run", "tenant", "session", "agent")]
    with redis_cluster(world.folder) as servers:
        access = RedisAccess(servers[0].url, cluster=True, min_replicas=1)
        async with aclosing(Ledger(access, Lifetimes(), world.name)) as ledger:
            await ledger.lists.add("runs", entries)
            await ledger.users.list_session("user", "session", sure=False)
            await ledger.bind("name", "value", 60)
            for call in (
                partial(ledger.lists.add, "parked", entries),
                partial(ledger.lists.add, "with_human", entries),
                partial(ledger.users.list_session, "user", "session"),
                partial(ledger.bind, "name", "value", 60, sure=True),
            ):
                with pytest.raises(LedgerUnavailable, match="short of replicas"):
                    await call()


async def test_a_redelivery_is_called_safe_to_retry_only_once_that_is_replicated(world):
    """On a master that has been replaced, it knows nothing of what its first delivery has paid."""
    await world.cli("setup")
    sent = await world.send("hasty", look="gate")
    consumer = await world.js.pull_subscribe_bind("agentic-workers", world.stream)
    await (await consumer.fetch(1, 10))[0].nak()
    await consumer.unsubscribe()
    with redis_pair(world.folder) as (master, follower):
        follower.stop()
        world.spawn(redis=master.url, redis_password="pw-redis", redis_min_replicas=1, warm="*")
        async with Redis.from_url(master.url, password="pw-redis") as redis:
            await until(lambda: redis.keys(f"{world.name}:*:result:*"))
        assert ((await world.ask("echo")).code, world.answers_to(sent)) == ("ok", [])
        follower.start()
        assert (await world.answer(sent)).code == "timeout"


async def test_a_late_request_is_not_acked_on_a_replaced_masters_word_that_it_has_no_run(world, switch):
    ahead = await world.start(redis=switch.new.url, redis_password="pw-redis", warm="*")
    assert (await world.ask("payer", session="s", pay="gate", fields={"deadline_ms": 1500})).code == "timeout"
    follow(world, switch.link)
    behind = await world.start()
    await switch.begin(ahead.kill)
    await until(lambda: behind.logged("dispatch"))
    await switch.end()
    await world.drained()
    assert (await world.operate("status", "s")).output["state"] == "parked"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "silent"])
async def test_a_shard_that_fails_stops_only_its_own_sessions(world, how):
    def on_last_shard(session):
        return key_slot(session_tag("default", "default", session).encode()) > 10922

    sessions = [f"s{number}" for number in range(36)]
    with redis_cluster(world.folder, "--cluster-require-full-coverage", "no") as servers:
        replica = await world.start(redis=servers[0].url, redis_cluster="on", concurrency=4)
        servers[2].process.send_signal(how)
        for _ in range(8):  # More than there are slots
            await world.send("echo", session=next(filter(on_last_shard, sessions)))
        sent = {session: await world.send("busy", session=session) for session in sessions}
        assert {(await world.answer(sent[name])).code for name in sessions if not on_last_shard(name)} == {
            "ok"
        }
        assert 0 < len(world.answers) < len(sessions)
        await replica.says("Redis")
        servers[2].start() if how == signal.SIGKILL else servers[2].process.send_signal(signal.SIGCONT)
        assert {(await world.answer(one)).code for one in sent.values()} == {"ok"}
