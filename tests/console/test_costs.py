"""An unknown cost is never shown as 0, and a sum that lacks a part says so."""

import json
import re

import pytest
from playwright.async_api import expect

from aw_ledger.usage import Account, Amounts
from aw_serve.queries.usage import add_up
from aw_serve.sessions.usage import today
from tests.harness import desk
from tests.harness.waiting import until

PRICED = {"pricing": {"input_per_mtok": 1000, "output_per_mtok": 0}}
FREE = {"pricing": {"input_per_mtok": 0, "output_per_mtok": 0}}
COSTS = {
    "priced": ({"cost_usd": 0.01}, "$0.0100"),
    "free": ({"cost_usd": 0}, "$0.00"),
    "talk": ({"cost_usd": None}, "unknown"),
    "lead": ({"cost_usd": 0.02, "cost_partial": True}, "at least $0.0200"),
}


def cost_in(found):
    return {name: value for name, value in found.items() if name.startswith("cost")}


@pytest.fixture
async def runs(world, console):
    """By agent, each in a tenant of its name. `lead` has a price, and asks `talk`, which has none."""
    agents = {
        "priced": desk.agent(**PRICED),
        "free": desk.agent(**FREE),
        "lead": desk.agent("ask_talk", **PRICED),
    }
    desk.open_desk(world, **agents)
    await world.start()
    runs = {name: (await console.turn(name, tenant=name)).json["output"]["run_id"] for name in COSTS}

    async def counted():
        return sum(row["turns"] for row in (await console.get("/v1/usage")).json) == len(COSTS)

    await until(counted)
    return runs


async def test_the_api_and_commands_mark_unknown_and_partial_costs(world, console, runs):
    expected = {name: cost for name, (cost, _) in COSTS.items()}
    for rows in ((await console.get("/v1/usage")).json, json.loads((await world.cli("usage", "--json"))[1])):
        assert {row["tenant"]: cost_in(row) for row in rows} == expected
    assert {run["agent"]: cost_in(run["usage"]) for run in await console.runs(4)} == expected
    table = [re.split(r"\s{2,}", line.strip()) for line in (await world.cli("usage"))[1].splitlines()[1:]]
    assert [row[-1] for row in table] == ["at least 0.0200", "0.0100", "0.0000", "unknown"]
    for name, words in (("talk", "cost unknown"), ("lead", "at least $0.020000"), ("free", "out, $0.000000")):
        assert words in (await world.cli("runs", "show", runs[name]))[1].partition("\nUsed")[2]
    assert await world.replicas[0].metric('aw_unpriced_calls_total{agent="talk"}') == 2


async def test_the_pages_mark_unknown_and_partial_costs(console, browser, runs):
    page = await browser(console, "/overview")
    await expect(page.locator("figcaption b").last).to_have_text("at least $0.0300")
    for path in ("/overview", "/runs"):
        await page.goto(console.url + path)
        for name, (_, words) in COSTS.items():
            await expect(page.get_by_role("row").filter(has_text=name).first.locator("td").last).to_have_text(
                words
            )
    for name, (_, words) in COSTS.items():
        await page.goto(f"{console.url}/runs/{runs[name]}")
        await expect(page.locator(".tiles dd").last).to_have_text(words)
    await page.goto(f"{console.url}/playground?agent=talk")
    await page.get_by_label("Message").fill("hi")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("cost unknown")).to_be_visible()


async def test_usage_stored_without_call_counts_is_priced_by_its_tokens_and_cost(world, console):
    stored = {"tokens_in": {"a": 10, "b": 10}, "cost_usd": {"a": 0.5}}
    fields = {f'{name} ["t", "{agent}", "m"]': n for name, by in stored.items() for agent, n in by.items()}
    async with world.redis() as redis:
        await redis.hset(f"{world.name}:{{usage}}:{today()}", mapping=fields)
    by_agent, by_tenant = [(await console.get("/v1/usage", by=by)).json for by in ("agent", "tenant")]
    assert [*map(cost_in, by_agent + by_tenant)] == [
        {"cost_usd": 0.5},
        {"cost_usd": None},
        {"cost_usd": 0.5, "cost_partial": True},
    ]


def test_a_model_that_failed_and_used_no_tokens_leaves_the_sum_whole():
    usage = {
        Account(1, "t", "a", "failing"): Amounts(turns=1),
        Account(1, "t", "a", "fallback"): Amounts(0, 10, 0, 0.5, priced_calls=1),
    }
    assert add_up(usage, "agent")[0].cost.fields() == {"cost_usd": 0.5}
