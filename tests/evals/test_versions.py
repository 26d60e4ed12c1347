"""Rollouts, feedback, and comparing versions."""

import asyncio
import json

import pytest
from playwright.async_api import expect

from aw_serve.dispatch.rules.rollouts import goes_over
from tests.chat.conftest import SECRET, SHOP, token_for
from tests.chat.test_playground import say
from tests.console.test_pages import MARKUP, PHONE, SHOWN, button, fits
from tests.harness import desk
from tests.harness.console import Console
from tests.harness.shop import Shop

SESSIONS = [f"s{number}" for number in range(30)]


def saying(text, **settings):
    return {"llm": {"provider": "mock", "script": [text]}, **settings}


def roll_out(world, percent, **more):
    rollout = {"rollout": {"to": "new", "percent": percent}} if percent is not None else {}
    desk.open_desk(world, **{"old": saying("old", **rollout), "new": saying("new", redact=["email"])} | more)


async def sides(world, sessions=SESSIONS):
    return [
        each.output["reply"]
        for each in await asyncio.gather(*(world.ask("old", session=s) for s in sessions))
    ]


@pytest.mark.parametrize(
    ("percent", "earlier", "is_moved"),
    [
        (100, [], True),
        (100, ["other"], True),
        (100, ["a"], False),
        (100, [None], False),
        (0.01, ["b", "other"], True),
        (0, ["b"], False),
        (100, ["b", "a"], False),
    ],
)
def test_a_session_stays_on_the_side_of_its_last_turn(percent, earlier, is_moved):
    assert goes_over("a", "b", percent, "s", earlier) == is_moved


def test_new_sessions_go_over_in_their_share():
    assert 950 < sum(goes_over("a", "b", 10, str(number), []) for number in range(10_000)) < 1050


async def test_a_rollout_keeps_each_session_on_one_version_until_it_takes_them_back(world):
    shop = Shop(world, f"sqlite:///{world.folder}/record.db")

    async def restart(percent):
        await asyncio.gather(*(each.terminate() for each in world.replicas if each.process.poll() is None))
        roll_out(world, percent)
        await world.start_many(2)

    await restart(None)
    version = (await world.ask("old", session="before")).output["version"]
    await restart(50)
    first = await sides(world)
    assert (5 < first.count("new") < 25, await sides(world)) == (True, first)
    assert (await world.ask("old", session="before")).output["version"] == version
    await shop.flush()
    await restart(100)
    assert (await sides(world), await sides(world, ["before", "after"])) == (first, ["old", "new"])
    await restart(0)
    assert {*await sides(world)} == {"old"}
    await shop.recorded()
    compared = json.loads((await world.cli("usage", "--by", "version", "--json"))[1])
    assert [(each["agent"], each["turns"]) for each in compared] == [
        ("new", 3 * first.count("new") + 1),
        ("old", 3 * first.count("old") + 33),
    ]


async def test_a_side_turn_stays_with_the_version_whose_run_is_parked(world):
    roll_out(world, 100, new=desk.agent(150))
    first = await world.start()
    parked = await world.ask("old", session="s")
    await first.terminate()
    roll_out(world, 0.01, new=desk.agent(150))
    await world.start()
    assert (await world.ask("old", session="s")).output["version"] == parked.output["version"]
    assert (await world.resume(parked, approve=True)).code == "ok"


@pytest.mark.parametrize(
    ("agents", "fault"),
    [
        (
            {"old": saying("a", rollout={"to": "neww", "percent": 1})},
            "rollout.to: name another agent of this pack",
        ),
        (
            {"old": saying("a", rollout={"to": "new", "percent": 101})},
            "rollout.percent: make it less than or equal to 100",
        ),
        ({"new": saying("b", rollout={"to": "old", "percent": 1})}, "has a rollout too"),
        ({"new": saying("b", tenants=["acme"])}, "not all of its tenants may use `new`"),
    ],
)
async def test_check_names_a_rollouts_fault(world, agents, fault):
    roll_out(world, 10, **agents)
    code, printed = await world.cli("check")
    assert (code, fault in printed) == (1, True)


async def test_feedback_is_the_customers_own_is_redacted_and_goes_with_a_forget(world, database_url):
    shop = Shop(world, database_url)
    roll_out(world, 100)
    world.configure(SHOP_SECRET=SECRET)
    async with (console := Console(world, customers=[SHOP | {"agents": ["old"]}])).http:
        await asyncio.gather(console.start(), world.start())

        def post(path, body, customer="cy"):
            return console.post(path, body, None, headers={"Authorization": f"Bearer {token_for(customer)}"})

        run_id = (await post("/v1/turns", {"agent": "old", "text": "hi"})).json["output"]["run_id"]
        route = f"/v1/runs/{run_id}/feedback"
        for score in (1, 0):
            assert (
                await post(route, {"score": score, "comment": "Bad.\0 Mail cy@mail.example"})
            ).status == 200
        assert (await console.post(route, {"score": 0.5}, "approver")).status == 200
        assert [
            (await post(route, body)).status
            for body in ({"score": 2}, {"score": True}, {"score": 1, "by": "x"})
        ] == [422] * 3
        assert (
            (await post(route, {"score": 1}, "di")).status,
            (await console.post(route, {"score": 1}, "viewer")).status,
        ) == (404, 403)
        async with world.client(tenant="globex") as client:
            assert not await client.feedback(run_id, 1)
        kept = (await console.get(f"/v1/runs/{run_id}")).json["feedback"]
        assert [(each["by"], each["score"], each["comment"]) for each in kept] == [
            ("customer", 0, "Bad.\0 Mail [REDACTED_EMAIL]"),
            ("approver", 0.5, None),
        ]
        (version,) = (await console.get("/v1/usage", by="version")).json
        assert (
            version["scores"],
            version["mean_score"],
            (await console.get("/v1/usage", by="version", tenant="globex")).json,
        ) == (2, 0.25, [])
        assert "Bad." in (await console.get("/v1/export", user_id="cy", tenant="acme")).text
        await console.post("/v1/forget", {"user_id": "cy", "tenant": "acme"})
        assert ((await post(route, {"score": 1})).status, shop.rows("SELECT * FROM feedback")) == (404, [])


async def test_feedback_says_that_it_needs_a_database(world):
    await world.start()
    run_id = (await world.ask("echo")).output["run_id"]
    assert (
        "needs a database"
        in (await world.operate("feedback", None, run_id=run_id, score=1)).body["error"]["message"]
    )


async def test_a_thumb_in_the_playground_shows_among_the_versions_and_its_run_is_saved_as_a_case(
    world, browser
):
    shop = Shop(world, f"sqlite:///{world.folder}/record.db")
    roll_out(world, 50)
    async with (console := Console(world)).http:
        await world.start()
        await asyncio.gather(console.start(), sides(world))
        page = await browser(console, "/playground?agent=old", **PHONE)
        await say(page, "Hello")
        await button(page, "Bad answer").click()
        await page.get_by_label("Comment").fill(MARKUP)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(f"operator gave it a thumbs down: {SHOWN}")).to_be_visible()
        await page.get_by_role("link", name="See the run").click()
        async with page.expect_download() as download:
            await page.get_by_role("link", name="Save as a case").click()
        await (await download.value).save_as(
            world.folder / "packs" / "own" / "evals" / (await download.value).suggested_filename
        )
        assert (await world.cli("eval", "cases"))[0] == 0
        await shop.recorded()
        await page.goto(f"{console.url}/versions")
        await expect(page.get_by_text("50% of new sessions go to new")).to_be_visible()
        await expect(page.get_by_role("row", name="Score")).to_contain_text("0.00 from 1")
        assert await fits(page)
        await page.get_by_role("row", name="Turns").get_by_role("link").first.click()
        await expect(page.locator("tbody tr").first).to_contain_text("Hello")
