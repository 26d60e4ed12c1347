"""What the record gives back when Redis has lost a session, or has been restored from a backup."""

import json

import pytest

from tests.harness.previous import previous_release
from tests.harness.proxy import Proxy
from tests.harness.shop import asked
from tests.harness.waiting import until


async def test_a_conversation_goes_on_with_its_history_and_handoff(shop, world):
    await world.start()
    await world.ask("front", "one", session="s")
    await world.ask("front", "two", session="s")
    await shop.flush()
    history = (await world.operate("history", "s")).output["turns"]
    assert [(turn["number"], turn["user"]) for turn in history] == [(1, "one"), (2, "two")]
    third = await world.ask("front", "three", session="s")
    assert (asked(third), third.output["agent"]) == (["one", "two", "three"], "lead")
    assert "transfer_to_lead" not in json.dumps(third.output["trail"])
    await shop.flush()
    assert asked(await world.ask("front", "four", session="s")) == ["one", "two", "three", "four"]


@pytest.mark.parametrize("lost", ["everything", "only the result"])
async def test_a_duplicate_of_a_payment_runs_nothing_and_gets_its_answer(shop, world, lost):
    await world.start()
    paid = await world.ask("payer", session="s", id="order-1")
    await shop.recorded()
    backup = await shop.backup()
    expired = (b":result:", b":journal:")
    await shop.restore(
        {k: v for k, v in backup.items() if lost != "everything" and not any(e in k for e in expired)}
    )
    again = await world.ask("payer", session="s", id="order-1")
    assert (again.body, again.replayed, len(world.effects("refund"))) == (paid.body, True, 1)
    assert (await world.ask("payer", session="s", id="order-2")).code == "ok"
    assert len(world.effects("refund")) == 2


async def test_a_request_that_is_known_only_by_its_text_is_new_once_its_result_has_gone(shop, world):
    await world.start()
    await world.ask("payer", "the usual", session="s", id="")
    await shop.flush()
    assert not (await world.ask("payer", "the usual", session="s", id="")).replayed
    assert len(world.effects("refund")) == 2


async def test_notes_and_facts_come_back_and_a_new_fact_joins_them(shop, world):
    await world.start()
    await world.ask("noter", session="s")
    await world.ask("saver", session="s", user_id="ann")
    await shop.flush()
    assert "A-1001" in (await world.ask("recaller", session="s")).output["reply"]
    await world.ask("adder", session="another", user_id="ann")
    await shop.flush()
    shown = (await world.ask("recaller", session="a third", user_id="ann")).output["reply"]
    assert ("Likes tea." in shown, "Lives in Oslo." in shown) == (True, True)
    assert "Likes tea." not in (await world.ask("recaller", session="bob's", user_id="bob")).output["reply"]


async def test_a_turn_waits_for_a_redis_that_is_slow_to_take_facts_back(shop, world):
    async with Proxy(world.redis_url) as proxy:
        replica = await world.start(redis=proxy.url, lease_seconds=30)
        await world.ask("saver", session="s", user_id="ann")
        await shop.flush()
        proxy.deaf_after = b"Likes tea."
        sent = await world.send("recaller", session="later", user_id="ann")
        await until(lambda: replica.logged("the ledger is away") or world.answers_to(sent))
        proxy.deaf_after = None
        assert "Likes tea." in (await world.answer(sent)).output["reply"]


async def test_a_park_that_redis_has_lost_cant_be_approved(shop, world):
    await world.start()
    parked = await world.ask("clerk", session="s")
    await shop.flush()
    assert (await world.resume(parked, approve=True)).code == "invalid_resume"
    shown = (await world.cli("runs", "show", parked.output["run_id"]))[1]
    assert ("Status   lost" in shown, "--approve" in shown, world.effects("refund")) == (True, False, [])


@pytest.mark.parametrize("agent", ["clerk", "twice"], ids=["it has ended", "it has parked again"])
async def test_a_refund_that_was_paid_cant_be_approved_again_from_an_old_backup(shop, world, agent):
    await world.start()
    parked = await world.ask(agent, "refund me", session="s")
    await shop.recorded()
    backup = await shop.backup()
    await world.resume(parked, approve=True)
    await shop.recorded()
    await shop.restore(backup)
    assert (await world.resume(parked, approve=True)).code == "invalid_resume"
    assert (await world.operate("status", "s")).output["state"] == "idle"
    assert asked(await world.ask("talk", "hello", session="s")) == ["refund me", "hello"][agent == "twice" :]
    assert len(world.effects("refund")) == 1


async def test_a_park_that_was_forgotten_cant_be_approved_from_an_old_backup(shop, world):
    await world.start()
    parked = await world.ask("clerk", "a secret", session="s")
    await shop.recorded()
    backup = await shop.backup()
    await world.operate("forget", "s")
    await shop.recorded()
    await shop.restore(backup)
    assert ((await world.resume(parked, approve=True)).code, world.effects("refund")) == (
        "invalid_resume",
        [],
    )
    assert "a secret" not in await world.stored_text()


async def test_setup_reconciles_a_restored_redis(shop, world):
    replica = await world.start()
    parked = await world.ask("clerk", session="approved")
    waiting = await world.ask("clerk", session="still waiting")
    await world.ask("talk", "before", session="went on")
    await world.ask("saver", "a secret", session="forgotten", user_id="ann")
    await world.ask("saver", session="bob's", user_id="bob")
    await shop.recorded()
    backup = await shop.backup()
    await world.resume(parked, approve=True)
    await world.ask("payer", "after", session="went on", id="order-1")
    await world.ask("adder", session="bob's", user_id="bob")
    await world.operate("forget", "forgotten", user_id="ann")
    await shop.recorded()
    assert await replica.terminate() == 0
    await shop.restore(backup)

    code, said = await world.cli("setup", "--restored")
    assert code == 0
    assert "from the database: 5." in said
    assert "went further: 1." in said
    assert "forgotten: 1 session, and the facts of 1 user." in said
    assert "a secret" not in await world.stored_text()
    await world.start()
    assert (await world.operate("status", "approved")).output["state"] == "idle"
    assert (await world.ask("payer", "after", session="went on", id="order-1")).replayed
    assert asked(await world.ask("talk", "now", session="went on")) == ["before", "after", "now"]
    assert "Likes tea." not in (await world.ask("recaller", session="new", user_id="ann")).output["reply"]
    assert "Oslo" in (await world.ask("recaller", session="newer", user_id="bob")).output["reply"]
    assert (await world.resume(waiting, approve=True)).code == "ok"
    assert len(world.effects("refund")) == 3


async def test_what_was_forgotten_stays_so_and_its_payment_doesnt_run_again(shop, world):
    await world.start()
    paid = await world.ask("payer", "a secret", session="s", id="order-1")
    await world.ask("saver", session="s", user_id="ann")
    await world.ask("noter", session="s")
    await shop.flush()
    assert (await world.operate("forget", "s", user_id="ann")).output["forgotten"] is True
    await shop.flush()
    assert [shop.rows(f"SELECT count(*) FROM {table}") for table in ("runs", "turns", "run_words")] == [
        [(0,)]
    ] * 3
    assert {bytes(items) for (items,) in shop.rows("SELECT items FROM memories")} <= {b"{}"}
    assert (await world.operate("result", "s", run_id=paid.output["run_id"])).code == "not_found"
    assert (await world.ask("payer", "a secret", session="s", id="order-1")).code == "cancelled"
    assert (asked(await world.ask("talk", "new", session="s")), len(world.effects("refund"))) == (["new"], 1)
    await shop.flush()
    assert asked(await world.ask("talk", "newer", session="s")) == ["new", "newer"]


async def test_sessions_that_the_last_release_left_in_redis_join_the_record(shop, world):
    old = await world.start(**previous_release(world.folder / "old", "ceb1dea"))
    paid = await world.ask("payer", "one", session="s", id="order-1")
    await world.ask("talk", "two", session="s")
    await world.ask("talk", "long ago", session="older")
    parked = await world.ask("clerk", session="p")
    await world.drained()
    assert await old.terminate() == 0
    async with world.redis() as redis:
        for key in await redis.keys(f"{world.name}:*:journal:*"):
            if b"long ago" in await redis.get(key):
                await redis.delete(key)
    await world.start()
    assert (await world.resume(parked, approve=True)).code == "ok"
    await until(lambda: shop.rows("SELECT count(*) FROM turns") == [(4,)])
    await shop.flush()
    assert asked(await world.ask("talk", "three", session="s")) == ["one", "two", "three"]
    assert asked(await world.ask("talk", "now", session="older")) == ["long ago", "now"]
    assert (await world.ask("payer", "one", session="s", id="order-1")).body == paid.body
    assert len(world.effects("refund")) == 2


@pytest.mark.parametrize("setup", [{"redis": ""}, {"jetstream": "off"}], ids=["no redis", "core mode"])
async def test_a_conversation_outlasts_its_replica_and_ledger(shop, world, setup):
    world.configure(**setup)
    first = await world.start()
    await world.ask("payer", "one", session="s", id="order-1")
    assert await first.terminate() == 0
    await shop.restore({})
    await world.start()
    assert (await world.ask("payer", "one", session="s", id="order-1")).replayed
    assert asked(await world.ask("talk", "two", session="s")) == ["one", "two"]


async def test_a_damaged_session_stops_neither_the_record_nor_a_restore_and_a_forget_mends_it(shop, world):
    await world.start()
    await world.ask("talk", session="damaged")
    await shop.recorded()
    key = (await world.key("recorded")).decode().removesuffix(":recorded")
    await world.ask("saver", session="s", user_id="ann")
    await shop.recorded()
    backup = await shop.backup()
    await world.operate("forget", "s", user_id="ann")
    await shop.recorded()
    await shop.restore(backup)
    async with world.redis() as redis:
        await redis.hset(key, "q:x", "junk")
        await redis.set(f"{key}:recorded", "junk")
    code, said = await world.cli("setup", "--restored")
    assert (code, "release's: 1 session" in said, "Likes tea" in await world.stored_text()) == (
        0,
        True,
        False,
    )
    assert (await world.ask("talk", session="damaged")).code == "invoke_failed"
    await world.operate("forget", "damaged")
    assert asked(await world.ask("talk", "new", session="damaged")) == ["new"]
