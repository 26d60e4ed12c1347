"""A cancel's true means that the turn begins no further write, and its false that there was nothing to end."""

import json
import signal

import pytest

from tests.harness.proxy import Proxy
from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP

CANCEL = {"operation": "aw.cancel"}
ONE_AT_A_TIME = {"concurrency": 1, "fair": "off"}
"""While it runs a turn, it pulls nothing."""


async def test_a_cancel_isnt_true_while_a_write_that_it_cant_stop_is_about_to_begin(world):
    world.configure(lease_seconds=30)
    async with Proxy(world.redis_url) as proxy:
        holder = await world.start(redis=proxy.url, **ONE_AT_A_TIME)
        await world.ask("looker")  # So that Redis has the scripts.
        proxy.deaf_after = b'"type":"intended"'
        running = await world.send("repayer", session="s")
        await until(lambda: proxy.deafened)
        holder.signal(signal.SIGSTOP)
        proxy.deaf_after = None
        await world.start()
        cancel = await world.send("any", session="s", fields=CANCEL)
        assert (await world.ask("any", session="s", fields=CANCEL | {"deadline_ms": 2500})).code == "timeout"
        assert world.answers_to(cancel) == []
        holder.signal(signal.SIGCONT)
        assert (await world.answer(cancel)).output == {"cancelled": True}
        writes = len(world.effects("pay"))
        assert ((await world.answer(running)).code, len(world.effects("pay"))) == ("cancelled", writes)


async def test_a_holder_that_stalls_past_its_lease_looks_again_before_it_writes(world):
    await world.cli("setup", lease_seconds=60)
    async with Proxy(world.redis_url) as proxy:
        holder = await world.start(redis=proxy.url, lease_seconds=1, **ONE_AT_A_TIME)
        await world.ask("looker")  # So that Redis has the scripts.
        proxy.deaf_after = b'"type":"intended"'
        running = await world.send("payer", session="s")
        await until(lambda: proxy.deafened)
        holder.signal(signal.SIGSTOP)
        proxy.deaf_after = None
        await world.start(lease_seconds=1)
        assert (await world.operate("cancel", "s")).output == {"cancelled": True}
        holder.signal(signal.SIGCONT)
        await world.answer(running)
    assert world.effects("pay") == []


async def test_a_cancel_is_still_true_when_it_is_redelivered(world):
    async with Proxy(world.redis_url) as proxy:
        first = await world.start(redis=proxy.url)
        await world.ask("thrifty", session="s")
        proxy.deaf_after = b"asked by aw.cancel"
        cancel = await world.send("any", session="s", fields=CANCEL)
        await until(lambda: proxy.deafened)
        first.kill()
    await world.start()
    assert (await world.answer(cancel)).output == {"cancelled": True}


@pytest.mark.parametrize("resolve", [{"retry": True}, {"result": "paid"}])
async def test_a_cancelled_run_that_parks_for_its_write_makes_no_other(world, resolve):
    await world.start_many(2)
    running = await world.send("repayer", session="s", pay="gate")
    holder = await world.running("pay")
    assert (await world.operate("cancel", "s")).output == {"cancelled": True}
    holder.kill()
    world.open_gate()
    parked = await world.answer(running)
    assert (parked.code, (await world.resume(parked, resolve=resolve)).code) == (
        "needs_reconciliation",
        "cancelled",
    )
    assert len(world.effects("pay")) == 1


async def test_a_crashed_turn_with_no_journal_is_ended_when_it_comes_back(world):
    await world.cli("setup", lease_seconds=5)
    await world.start_many(2, lease_seconds=1)
    running = await world.send("payer", session="s", model="gate")
    (await world.running("model")).kill()
    world.open_gate()
    assert (await world.operate("cancel", "s")).output == {"cancelled": True}
    assert ((await world.answer(running)).code, world.effects("pay")) == ("cancelled", [])


async def hold_next(world):
    """Take a delivery, as a replica that is slow to act on it would."""
    (held,) = await (await world.js.pull_subscribe_bind("agentic-workers", world.stream)).fetch(1, timeout=30)
    return held


async def test_a_duplicate_that_was_sent_before_it_and_comes_after_it_runs_nothing(world):
    await world.cli("setup", lease_seconds=300)
    await world.start(**ONE_AT_A_TIME)
    running = await world.send("busy", session="s", id="one", look="gate")
    await world.running("look")
    duplicate = await world.send("busy", session="s", id="one")
    held = await hold_next(world)
    await world.start()
    assert (await world.operate("cancel", "s")).output == {"cancelled": True}
    cancelled = await world.answer(running)
    await held.nak()
    assert ((await world.answer(duplicate)).body, world.effects("pay")) == (cancelled.body, [])
    assert (await world.ask("busy", session="s", id="one")).code == "ok"  # Sent afterwards, it is a retry.


async def test_a_cancel_holds_for_a_turn_with_no_journal_that_comes_back_after_the_session_has_gone_on(world):
    world.configure(lease_seconds=1)
    holder = await world.start()
    running = await world.send("payer", session="s", model="gate")
    await world.running("model")
    holder.kill()
    world.open_gate()
    held = await hold_next(world)
    await held.nak(delay=300)
    await world.start()
    assert (await world.operate("cancel", "s")).output == {"cancelled": True}
    assert (await world.ask("echo", session="s")).code == "ok"
    await world.nc.publish(held.reply, b"-NAK")
    assert ((await world.answer(running)).code, world.effects("pay")) == ("cancelled", [])


async def test_a_cancel_ends_a_request_that_redis_has_had_no_room_for(own_world):
    world = own_world
    replica = await world.start()
    async with world.redis() as redis:
        await redis.config_set("maxmemory", 1)
        first, second = [await world.send("payer", text, session="s") for text in ("first", "second")]
        await until(lambda: replica.logged("the ledger is away"))
        assert (await world.operate("cancel", "s")).output == {"cancelled": True}
        await redis.config_set("maxmemory", 0)
    assert [(await world.answer(one)).code for one in (first, second)] == ["cancelled", "ok"]
    assert [effect["text"] for effect in world.effects("pay")] == ["second"]


@EACH_SETUP
@pytest.mark.parametrize(("operation", "said"), [("cancel", "cancelled"), ("forget", "forgotten")])
async def test_an_approval_sent_just_after_it_doesnt_overtake_it(world, setup, operation, said):
    await world.start(**setup)
    for session in "abcdefgh":
        parked = await world.ask("payer", session=session, ask_first=True)
        first = await world.send("any", session=session, fields={"operation": f"aw.{operation}"})
        assert (await world.resume(parked, approve=True)).code in ("invalid_resume", "cancelled")
        assert (await world.answer(first)).output[said] is True
    assert world.effects("pay") == []


async def test_a_cancel_that_is_delivered_late_doesnt_end_a_park_that_its_sender_hadnt_heard_of(world):
    await world.cli("setup", lease_seconds=1)
    holder = await world.start(lease_seconds=1, **ONE_AT_A_TIME)
    running = await world.send("payer", session="s", pay="gate")
    await world.running("pay")
    cancel = await world.send("any", session="s", fields=CANCEL)
    await (held := await hold_next(world)).nak(delay=300)
    holder.kill()
    await world.start(lease_seconds=1)
    parked = await world.answer(running)
    await world.nc.publish(held.reply, b"-NAK")
    assert (await world.answer(cancel)).output == {"cancelled": True}
    assert (await world.operate("status", "s")).output["parked"] == parked.output["parked"]
    assert (await world.operate("cancel", "s")).output == {"cancelled": True}
    assert (await world.operate("status", "s")).output["state"] == "idle"


@pytest.mark.parametrize(("operation", "said"), [("cancel", "cancelled"), ("forget", "forgotten")])
async def test_copies_that_are_at_work_together_get_one_answer(world, operation, said):
    await world.start_many(3, results_stream=f"{world.name}-kept")
    for number in range(10):
        await world.send("busy", session=f"s{number}", look="gate")
    await world.running("look", 10)
    copy = {"id": "stop", "fields": {"operation": f"aw.{operation}"}}
    sent = [await world.send("-", session=f"s{number}", **copy) for number in range(10) for _ in range(3)]
    outputs = [(await world.answer(one)).output for one in sent]
    assert (outputs, outputs[0][said]) == ([outputs[0]] * 30, True)
    await world.drained()
    assert (await world.js.stream_info(f"{world.name}-kept")).state.messages == 20


async def stopped_by(world, run_id):
    events = json.loads((await world.cli("runs", "show", run_id, "--json"))[1])["events"]
    return {event["detail"] for event in events if event["type"] == "stopped"}


async def test_a_cancel_sent_with_no_replica_up_ends_only_what_came_before_it(world):
    replica = await world.start()
    runs = [(await world.ask("payer", session=session, ask_first=True)).output["run_id"] for session in "ab"]
    await replica.terminate()
    async with world.client(timeout=0.2) as client:
        for which in ({"session": "a"}, {"run_id": runs[1]}, {"session": "c"}):
            with pytest.raises(TimeoutError):
                await client.cancel(**which, by="ann")
    later = await world.send("payer", session="c")
    await world.start()
    await world.drained()
    assert [await stopped_by(world, run_id) for run_id in runs] == [{"asked by ann"}] * 2
    assert ((await world.answer(later)).code, await world.dead_letters()) == ("ok", [])


@pytest.mark.parametrize("where", ["here", "elsewhere", "recovered", "waiting"])
async def test_the_cancel_of_a_run_that_isnt_parked_keeps_who_asked(world, where):
    replica = await world.start()
    sent = await world.send("busy", session="s", pay="gate")
    await world.running("pay")
    run_id = world.effects("pay")[0]["run"]
    if where == "elsewhere":
        assert (await world.cli("runs", "cancel", run_id, "--by", "ann"))[0] == 0
    else:
        assert (await world.operate("cancel", "s", by="bob" if where == "waiting" else "ann")).code == "ok"
    if where == "waiting":
        sent = await world.send("echo", session="s")
        await world.operate("cancel", "s", by="ann")
    if where == "recovered":
        replica.kill()
        await world.start()
        answer = await world.resume(await world.answer(sent), resolve={"result": "done"})
    else:
        world.open_gate()
        answer = await world.answer(sent)
    assert (answer.code, await stopped_by(world, answer.output["run_id"])) == ("cancelled", {"asked by ann"})
    assert "asked by ann" in (await world.cli("runs", "show", answer.output["run_id"]))[1]
