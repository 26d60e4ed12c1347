"""Records that are damaged, and faults of our own."""

import sys

import pytest

from tests.harness.replica import Replica


async def test_a_run_that_cant_be_read_fails_with_a_dead_letter(world):
    await world.start_many(2)
    sent = await world.send("putter", session="s", put="gate")
    (await world.running("put")).kill()
    async with world.redis() as redis:
        await redis.set(key := await world.key("journal:*"), (await redis.get(key))[:-20], keepttl=True)
    assert (await world.answer(sent)).code == "invoke_failed"
    assert [(letter["reason"], letter["wrote"]) for letter in await world.dead_letters()] == [
        ("unreadable", True)
    ]
    assert ((await world.ask("echo", session="s")).code, len(world.effects())) == ("ok", 1)


async def test_a_park_that_cant_be_read_stays_parked_and_says_so(world):
    await world.start()
    parked = await world.ask("payer", session="s", ask_first=True)
    async with world.redis() as redis:
        journal = await redis.get(key := await world.key("journal:*"))
        await redis.set(key, journal[:-20])
        for refused in (await world.resume(parked, approve=True), await world.ask("echo", session="s")):
            assert refused.code == "invoke_failed"
        status = await world.operate("status", "s")
        assert status.output == {"state": "parked", "run_id": parked.output["run_id"], "parked": None}
        await redis.set(key, journal)
    assert (await world.resume(parked, approve=True)).code == "ok"


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("", ["SET", "?"]),
        ("", ["HSET", "q:other", "?"]),
        ("history", ["SET", "?"]),
        ("history", ["RPUSH", "?"]),
        ("history", ["RPUSH", '{"format":1,"messages":[]}']),
        ("result:*", ["SET", "?"]),
        ("result:*", ["HSET", "body", "?"]),
    ],
    ids=str,
)
async def test_a_damaged_key_fails_only_its_session_and_a_forget_mends_it(world, kind, damage):
    replica = await world.start()
    await world.ask("echo", session="s", id="one")
    async with world.redis() as redis:
        await redis.execute_command(damage[0], await world.key(kind), *damage[1:])
    again = {"session": "s", "id": "one" if "result" in kind else None}
    assert ((await world.ask("echo", **again)).code, (await world.ask("echo")).code) == (
        "invoke_failed",
        "ok",
    )
    assert [letter["reason"] for letter in await world.dead_letters()] == ["unreadable"]
    assert (await replica.metric("aw_ledger_errors_total"), await replica.is_ready()) == (0, True)
    assert (await world.operate("forget", "s")).output["forgotten"] is True
    assert (await world.ask("echo", "afresh", **again)).seen == ["afresh"]


@pytest.mark.parametrize(
    ("kind", "damage"),
    [("", ["SET", "?"]), ("", ["HSET", "q:other", "?"]), ("records", ["SET", "?"])],
    ids=str,
)
async def test_a_forget_finds_all_the_text_whatever_is_damaged(world, kind, damage):
    await world.start()
    await world.ask("echo", "private", session="s")
    await world.send("payer", "private", session="s", pay="gate")
    await world.running("pay")
    async with world.redis() as redis:
        await redis.execute_command(damage[0], await world.key(kind), *damage[1:])
    forget = await world.send("any", session="s", fields={"operation": "aw.forget"})
    world.open_gate()
    assert (await world.answer(forget)).output["forgotten"] is True
    await world.drained()
    assert "private" not in await world.stored_text()


async def test_a_forget_finds_what_was_stored_before_its_list_was_damaged(world):
    await world.start()
    await world.ask("echo", "private", session="s")
    async with world.redis() as redis:
        await redis.set(await world.key("records"), "?")
    await world.ask("echo", session="s")
    await world.operate("forget", "s")
    assert "private" not in await world.stored_text()


async def test_a_write_in_doubt_parks_though_the_history_is_damaged(world):
    await world.start_many(2)
    await world.ask("echo", session="s")
    sent = await world.send("payer", session="s", pay="gate")
    holder = await world.running("pay")
    async with world.redis() as redis:
        await redis.rpush(await world.key("history"), "?")
    holder.kill()
    assert (await world.answer(sent)).code == "needs_reconciliation"


async def test_a_cancel_doesnt_hide_a_damaged_run_that_may_have_written(world):
    await world.cli("setup", lease_seconds=5)
    await world.start_many(2, lease_seconds=1)
    await world.send("payer", session="s", pay="gate")
    (await world.running("pay")).kill()
    async with world.redis() as redis:
        await redis.set(key := await world.key("journal:*"), (await redis.get(key))[:-20], keepttl=True)
    assert (await world.operate("cancel", "s")).output == {"cancelled": True}
    await world.drained()
    assert [(letter["reason"], letter["wrote"]) for letter in await world.dead_letters()] == [
        ("unreadable", True)
    ]


async def test_damaged_indexes_and_counts_fail_nothing(world):
    replica = await world.start()
    await world.ask("capped", session="s")
    async with world.redis() as redis:
        (tokens,) = await redis.keys(f"{world.name}:tokens:*")
        await redis.delete(tokens)
        await redis.rpush(tokens, "?")
        await redis.mset(
            dict.fromkeys([await world.key("records"), f"{world.name}:runs", f"{world.name}:parked"], "?")
        )
    assert [(await world.ask(agent, session="s")).code for agent in ("capped", "thrifty")] == [
        "ok",
        "budget_exceeded",
    ]
    assert await replica.metric("aw_ledger_errors_total") == 0


FAULTY = """
import {module} as module
from aw_serve.__main__ import main

def faulty(*args, sound=module.{function}):
    if b"unlucky" in repr(args).encode():
        raise {error}
    return sound(*args)

module.{function} = faulty
main()
"""


@pytest.mark.parametrize(
    ("module", "function", "error"),
    [
        ("aw_bridge.worker.intake", "read_request", "KeyError"),
        ("aw_serve.dispatch.handler", "malformed", "OverflowError"),
        ("aw_serve.dispatch.handler", "malformed", "SystemExit"),
        ("aw_serve.dispatch.turns", "decide", "KeyError"),
        ("aw_bridge.worker.outbox", "fit", "KeyError"),
    ],
)
async def test_whatever_raises_a_request_gets_a_reply_and_a_dead_letter(world, module, function, error):
    world.configure(lease_seconds=0.5)
    program = FAULTY.format(module=module, function=function, error=error)
    replica = Replica(world.env, world.folder / "faulty.log", (sys.executable, "-c", program))
    try:
        await replica.ready()
        await world.send("echo", "unlucky")
        assert (await world.ask("echo")).code == "ok"
        await world.drained()
    finally:
        replica.kill()
    assert (len(world.answers), len(await world.dead_letters())) == (2, 1)
