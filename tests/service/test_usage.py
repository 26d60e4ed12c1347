"""What `aw-serve usage` counts."""

import json

import pytest

from aw_ledger.ledger import Ledger
from aw_ledger.limits import Lifetimes
from aw_ledger.transport.access import RedisAccess
from aw_ledger.usage import Account, Amounts
from aw_serve.sessions.usage import today
from tests.harness.proxy import Proxy
from tests.harness.waiting import until
from tests.service.test_limits import priced


async def usage(world, *options):
    code, printed = await world.cli("usage", "--json", *options)
    assert code == 0, printed
    return json.loads(printed)


async def test_usage_adds_up_across_parks_resumes_crashes_and_duplicates(world):
    script = [
        {"tool_calls": [{"name": "look"}], "tokens_in": 10, "tokens_out": 1},
        {"tool_calls": [{"name": "pay"}], "tokens_in": 200, "tokens_out": 20},
        {"text": "Done.", "tokens_in": 3000, "tokens_out": 300},
    ]
    world.serve_agents(one=priced(script, model="large"), two=priced(script[2:], model="small"))
    first = await world.start()
    crashed = await world.send("one", tenant="b", look="gate")
    await world.running("look")
    await until(lambda: usage(world))  # A killed replica's last counts may be lost.
    first.kill()
    world.open_gate()
    replicas = await world.start_many(2)
    parked = await world.ask("one", session="s", id="parks", tenant="a", ask_first=True)
    await world.ask("one", session="s", id="parks", tenant="a", ask_first=True)
    outcomes = [await world.resume(parked, tenant="a", approve=True), await world.answer(crashed)]
    await world.resume(parked, tenant="a", approve=True)
    await world.ask("one", session="cancelled", tenant="a", ask_first=True)
    await world.operate("cancel", "cancelled", tenant="a")
    for _ in range(3):
        await world.ask("two", id="again", tenant="a")
    await world.ask("nobody", tenant="c")
    await world.operate("forget", "s", tenant="a")
    for replica in replicas:
        await replica.terminate()

    def row(by, name, turns, tokens_in):
        amounts = {"turns": turns, "tokens_in": tokens_in, "tokens_out": tokens_in // 10}
        return {by: name, **amounts, "cost_usd": pytest.approx(tokens_in * 0.0012)}

    assert [outcome.output["usage"]["tokens_in"] for outcome in outcomes] == [3210, 3210]
    assert await usage(world) == [row("tenant", "a", 3, 6420), row("tenant", "b", 1, 3210)]
    assert await usage(world, "--by", "agent", "--days", "400") == [
        row("agent", "one", 3, 6630),
        row("agent", "two", 1, 3000),
    ]
    assert await usage(world, "--by", "model", "--tenant", "b") == [row("model", "large", 1, 3210)]
    assert (await world.cli("usage"))[1].splitlines()[1].split() == ["a", "3", "6,420", "642", "7.7040"]


async def test_usage_is_counted_once_when_redis_takes_a_batch_and_its_answer_is_lost(world):
    async with Proxy(world.redis_url) as proxy:
        replica = await world.start(redis=proxy.url)
        await world.ask("echo")
        await until(lambda: usage(world))
        proxy.deaf_after = b"{usage}"
        await world.ask("echo")
        await until(lambda: proxy.deafened)

        async def stored():
            return (await usage(world))[0]["tokens_in"] == 80

        await until(stored)
        proxy.cut()
        proxy.deaf_after = None
        await world.ask("echo")
        await replica.terminate()
    assert [(row["turns"], row["tokens_in"]) for row in await usage(world)] == [(3, 120)]


async def test_usage_covers_only_the_days_that_are_asked_for(world):
    ledger = Ledger(RedisAccess(world.redis_url), Lifetimes(), world.name)
    await ledger.usage.add(
        "one", 1, {Account(today() - ago, "a", "b", "c"): Amounts(1) for ago in (1, 29, 30, 399)}
    )
    await ledger.aclose()
    assert await world.cli("usage", "--days", "1") == (0, "No usage today.\n")
    assert [(await usage(world, *days))[0]["turns"] for days in ([], ["--days", "400"])] == [2, 4]
