"""Which requests become dead letters, and whose letters a full stream keeps."""

import json

import pytest

from tests.harness.console import Console
from tests.harness.waiting import until

UNAWAITED = {"mode": "fire_and_forget"}


async def reasons(world):
    return [letter["reason"] for letter in await world.dead_letters()]


async def test_a_failure_that_nobody_awaits_is_one_letter_which_a_retry_runs(world):
    await world.start()
    assert (await world.ask("hasty", look="gate")).code == "timeout"
    for _ in range(2):
        await world.send("hasty", id="d", fields=UNAWAITED, look="gate")
    await world.send("nobody", fields=UNAWAITED)
    await world.drained()
    (letter,) = await world.dead_letters()
    assert (letter["reason"], letter["wrote"], bool(letter["run_id"])) == ("failed", False, True)
    assert ((await world.cli("dead", "retry", "1"))[0], await world.dead_letters()) == (1, [letter])
    world.open_gate()
    assert ((await world.cli("dead", "retry", "1"))[0], await world.dead_letters()) == (0, [])


async def test_a_failure_whose_letter_has_no_room_stays_in_the_queue_until_there_is(world):
    config = {"name": f"{world.stream}-dead", "subjects": [f"{world.stream}-dead.*"]}
    await world.js.add_stream(**config, max_bytes=20_000)
    replica = await world.start(lease_seconds=0.5)
    await world.send("hasty", "x" * 15_000, fields=UNAWAITED, look="gate")
    await until(lambda: len(replica.logged("dead letter not stored")) > 1)
    assert (await world.queued(), await reasons(world)) == (1, [])
    await world.js.update_stream(**config, max_bytes=10**6)
    await world.drained()
    assert (await reasons(world), len(world.effects("look"))) == (["failed"], 1)


@pytest.mark.parametrize("dies_in", ["Outbox.store_letter", "Outbox.clear_socket"], ids=["before", "after"])
async def test_a_crash_on_either_side_of_storing_the_letter_leaves_one(world, dies_in):
    world.serve_agents(
        hasty={"tools": ["look"], "limits": {"timeout": 0.3}}
        | {"llm": {"provider": "mock", "script": [{"tool_calls": [{"name": "look"}]}]}}
    )
    tools = world.folder / "packs" / "own" / "tools.py"
    sound = tools.read_text()
    tools.write_text(
        f"{sound}\nfrom aw_bridge.worker.outbox import Outbox\n{dies_in} = lambda *_, **__: os._exit(9)"
    )
    first = await world.start(warm="*")
    await world.send("hasty", fields=UNAWAITED, look="gate")
    await first.exited()
    tools.write_text(sound)
    await world.start()
    await world.drained()
    assert (await reasons(world), len(world.effects("look"))) == (["failed"], 1)


async def test_a_run_that_was_closed_because_its_message_stayed_away_is_a_letter(world):
    first = await world.start()
    await world.send("looker", session="s", fields=UNAWAITED, look="gate")
    await world.running("look")
    first.kill()
    (held,) = await (await world.js.pull_subscribe_bind("agentic-workers", world.stream)).fetch(1, timeout=30)
    await world.start()
    later = await world.send("echo", session="s")

    async def answered():
        await held.in_progress()
        return world.answers_to(later)

    await until(answered)
    await held.nak()
    await world.drained()
    assert await reasons(world) == ["failed"]


async def test_a_request_for_a_pack_that_wont_load_is_a_letter(world):
    world.serve_agents(
        keyless={"llm": {"provider": "openai", "model": "any", "base_url": "http://127.0.0.1:1"}}
    )
    (world.folder / "packs" / "own" / "tools.py").write_text("raise ImportError")
    await world.start()
    await world.send("keyless", fields=UNAWAITED)
    await world.drained()
    assert await reasons(world) == ["failed"]


async def test_a_request_over_its_tenants_limit_is_a_letter_and_a_cancelled_one_is_not(world):
    world.limit(default={"max_concurrency": 1, "max_queued": 1})
    await world.start()
    await world.send("looker", session="a", fields=UNAWAITED, look="gate")
    await world.running("look")
    await world.send("looker", session="b", fields=UNAWAITED, look="gate")
    await world.looked_past(1)
    await world.send("looker", session="c", fields=UNAWAITED)
    await until(world.dead_letters)
    await world.operate("forget", "b")
    await world.operate("cancel", "a")
    await world.drained()
    (letter,) = await world.dead_letters()
    assert (letter["session_id"], letter["detail"].partition(":")[0]) == ("c", "rate_limited")


async def test_a_resume_that_finds_redis_away_is_a_letter(own_world):
    world = own_world
    await world.start(on_ledger_error="proceed")
    park = (await world.ask("payer", session="s", ask_first=True)).output["parked"]
    world.redis_server.stop()
    resume = UNAWAITED | {"operation": "aw.resume"}
    await world.send("any", session="s", fields=resume, park_id=park["id"], approve=True)
    await world.drained()
    assert ((await world.cli("dead", "retry", "1"))[0], await reasons(world)) == (1, ["failed"])
    world.redis_server.start()

    async def retried():
        return (await world.cli("dead", "retry", "1"))[0] == 0

    await until(retried)
    assert len(world.effects("pay")) == 1


async def flood(world, count, size, tenant=lambda _: "noisy"):
    for number in range(count):
        await world.js.publish(
            f"{world.root}.request.v1", b"x" * size, headers={"Greentic-Tenant": tenant(number)}
        )
    await world.drained()


async def letters_of(world, tenant):
    listed = json.loads(
        (await world.cli("dead", "list", "--json", "--limit", "1000"))[1].partition("\nThere")[0]
    )
    return [(letter["reason"], letter["cut"]) for letter in listed if letter["tenant"] == tenant]


async def test_a_flood_neither_pushes_out_nor_keeps_out_another_tenants_letters(world):
    replicas = await world.start_many(2)
    await world.send("payer", tenant="acme", fields={"deadline_ms": 0})
    await world.drained()
    await flood(world, 160, 900_000)
    await world.send("payer", "x" * 900_000, tenant="acme", fields={"deadline_ms": 0})
    await world.drained()
    assert await letters_of(world, "acme") == [("expired", False)] * 2
    kept = await letters_of(world, "noisy")
    told = sum(len(replica.logged("dead letter cut", tenant="noisy")) for replica in replicas)
    assert (len(kept), 0 < kept.count(("invalid_request", True)) <= told) == (
        160,
        True,
    )  # A redelivery logs again.
    assert await world.cli("dead", "delete", "--tenant", "noisy") == (0, "Dead letters deleted: 160.\n")
    assert await reasons(world) == ["expired"] * 2


@pytest.mark.parametrize("tenant", [lambda _: "noisy", "t{}".format], ids=["one name", "many names"])
async def test_a_flood_of_small_letters_leaves_room_for_one_that_may_follow_a_write(world, tenant):
    name = f"{world.stream}-dead"
    await world.js.add_stream(name=name, subjects=[f"{name}.*"], max_msgs=40)
    replica = await world.start()
    await world.ask("payer", id="d", tenant="acme")
    for _ in range(2):
        await world.send("payer", id="d", tenant="acme", fields={"deadline_ms": 0})
        await world.drained()
        await flood(world, 50, 10, tenant)
    assert await letters_of(world, "acme") == [("expired", False)] * 2
    stored = (await world.js.stream_info(name)).state.messages
    assert len(replica.logged("dead letter not stored")) == 102 - stored


async def test_a_flood_doesnt_hide_another_tenants_letters_from_its_operator(world):
    await world.start()
    await world.send("payer", tenant="acme", fields={"deadline_ms": 0})
    await until(world.dead_letters)
    await flood(world, 2010, 10)
    async with (console := Console(world)).http:
        await console.start()
        assert [letter["number"] for letter in (await console.get("/v1/dead-letters", "acme")).json] == [1]
