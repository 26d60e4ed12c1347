"""Deadlines that meet writes, orphans and odd numbers."""

import signal

import pytest

from tests.harness.desk import results
from tests.harness.proxy import Proxy
from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP


@EACH_SETUP
async def test_a_deadline_doesnt_cut_a_write(world, setup):
    await world.start(warm="*", **setup)
    sent = await world.send("repayer", "one", session="s", id="one", pay="gate", fields={"deadline_ms": 1500})
    answer = await world.answer(sent)
    assert (answer.code, answer.body["error"]["retryable"], world.effects("pay", "end")) == (
        "timeout",
        False,
        [],
    )
    following = await world.send("echo", "two", session="s")
    world.open_gate()
    assert (await world.answer(following)).seen == ["one", "two"]
    stored = await world.ask("repayer", session="s", id="one")
    assert (stored.code, stored.output["run_id"]) == ("timeout", answer.output["run_id"])
    assert stored.output["trail"][1]["result"] == {"did": "pay"}
    assert (len(world.effects("pay")), len(world.answers_to(sent))) == (1, 1)


async def test_a_write_that_outlasts_its_deadline_is_answered_once_and_kept_whole(world):
    await world.start(warm="*", results_stream=f"{world.name}-results")
    replies = await world.nc.subscribe(inbox := world.nc.new_inbox())
    await world.send("payer", pay="gate", headers={"Aw-Reply-To": inbox}, fields={"deadline_ms": 1500})
    assert b'"timeout"' in (await replies.next_msg(30)).data
    world.open_gate()
    await world.drained()
    assert b'"did":"pay"' in (await world.js.get_msg(f"{world.name}-results", 1)).data
    assert replies.pending_msgs == 0


@pytest.mark.parametrize(("agent", "order"), [("putter", {"put": "gate"}), ("echo", {"model": "gate"})])
async def test_callers_with_short_deadlines_get_past_an_orphan(world, agent, order):
    await world.start_many(2, warm="*")
    await world.send(agent, session="s", **order)
    holder = await world.running(*order)
    await world.js.purge_stream(world.stream)
    holder.kill()

    async def answered():
        await world.send("echo", session="s", fields={"deadline_ms": 1000})
        await world.drained()
        return "ok" in [answer.code for answer in world.answers]

    await until(answered)


@pytest.mark.parametrize("deadline", [10**400, 2**63, 10**11])
async def test_a_deadline_too_far_to_count_is_none(world, deadline):
    await world.start()
    fields = {"deadline_ms": deadline}
    answers = [await world.ask("echo", fields=fields), await world.ask(None, fields=fields)]
    assert [answer.code for answer in answers] == ["ok", "invalid_request"]
    await world.drained()


@pytest.mark.parametrize("redis_is", ["away", "just back"])
async def test_a_write_in_doubt_parks_though_its_request_comes_back_late_to_a_failing_redis(
    own_world, redis_is
):
    world = own_world
    first = await world.start(warm="*")
    sent = await world.send("payer", session="s", pay="gate", fields={"deadline_ms": 1500})
    await world.running("pay")
    assert (await world.answer(sent)).code == "timeout"
    second = await world.start(warm="*")
    first.signal(signal.SIGSTOP)
    world.redis_server.stop()
    await until(lambda: second.logged("dispatch" if redis_is == "away" else "the ledger is away"))
    first.kill()
    world.redis_server.start()
    await world.drained()
    assert (await world.operate("status", "s")).output["parked"]["call"]["name"] == "pay"


@pytest.mark.parametrize("stalls_in", ["the write", "its intent"])
async def test_a_holder_that_lost_its_lease_after_the_deadline_doesnt_hide_the_park(world, stalls_in):
    """The new holder keeps no results, so whatever the stream has is the old one's word."""
    async with Proxy(world.redis_url) as proxy:
        world.configure(warm="*", lease_seconds=1)
        stalled = await world.start(redis=proxy.url, results_stream=f"{world.name}-results")
        await world.ask("putter")  # So that Redis has the scripts
        proxy.deaf_after = b'"type":"intended"' if stalls_in == "its intent" else None
        sent = await world.send("payer", session="s", pay="gate", fields={"deadline_ms": 1500})
        await until(lambda: proxy.deafened or world.effects("pay"))
        proxy.silent = True
        assert (await world.answer(sent)).code == "timeout"
        world.open_gate()
        await until(lambda: proxy.deafened or world.effects("pay", "end"))
        stalled.signal(signal.SIGSTOP)
        second = await world.start()
        await until(lambda: second.logged("dispatch", outcome="needs_reconciliation"))
        stalled.signal(signal.SIGCONT)
        await until(lambda: stalled.logged("the ledger is away"))
        proxy.silent, proxy.deaf_after = False, None
        await until(lambda: stalled.logged("dispatch", correlation_id=sent))
        assert await stalled.terminate() == 0
    assert {code for code, asker, _ in await results(world) if asker == sent} <= {"needs_reconciliation"}
    assert (await world.operate("status", "s")).output["parked"]["call"]["name"] == "pay"
