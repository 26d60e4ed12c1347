"""Each page in Chromium."""

import asyncio
import re
import signal
from pathlib import Path

from playwright.async_api import expect

from tests.harness import desk
from tests.harness.replica import Replica
from tests.harness.waiting import until

EXAMPLES = Path(__file__).parents[2] / "examples" / "packs"
MARKUP = '<img src=x onerror=alert(1)></textarea>"{{7*7}}\u202e'
SHOWN = MARKUP.replace("\u202e", "\\u202e")
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def fits(page):
    return await page.evaluate("document.documentElement.scrollWidth <= 360")


async def test_a_newcomer_causes_a_refund_approves_it_with_an_edit_and_reads_the_run(browser, tmp_path):
    dev = Replica({}, tmp_path / "dev.log", args=["dev", "--packs", str(EXAMPLES), "--no-sample"])
    try:
        page = await browser()
        printed = (await until(lambda: re.search(r"http://\S+/sign-in\S+", dev.text)))[0]
        await page.goto(printed.partition("?")[0])
        await expect(page.get_by_text("Open the link that aw-serve dev has printed")).to_be_visible()
        await page.goto(printed)
        await page.get_by_role("link", name="triage").click()
        await page.get_by_label("Message").fill("My kettle is broken.")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("heading", name="support asks to refund")).to_be_visible()
        await page.get_by_text("find_order by support").click()
        await expect(page.get_by_text('"total": 120')).to_be_visible()
        await page.reload()
        await expect(page.get_by_text("I am sorry to hear that.").first).to_be_visible()
        await page.get_by_label("Amount").fill("80")
        await button(page, "Approve with changes").click()
        await expect(page.get_by_text("I have done what I can for order A-1001.")).to_be_visible()
        await page.get_by_role("link", name="See the run").click()
        for step in (
            "Handed off to support",
            "Asked researcher",
            "Approved with changes by",
            '{"refunded":80.0}',
        ):
            await expect(page.locator(".timeline summary").filter(has_text=step)).to_be_visible()
        await expect(page.locator(".tiles")).to_contain_text("$0.0006")
    finally:
        dev.signal(signal.SIGTERM)
        assert await dev.exited() == 0


async def test_the_inbox_keeps_itself_up_to_date_and_takes_each_kind_of_decision(world, console, browser):
    _, page = await asyncio.gather(world.start(), browser(console, user="approver", **PHONE))
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    parks = [await console.turn("clerk", text) for text in ("first", "second", "third")]
    await console.turn("thrifty", "fourth")
    await console.turn("exporter", "not for a person")
    for text in ("fifth", "sixth"):
        await console.turn("payer", text, input={"refund": "raise"})
    await expect(page.locator(".said.user p")).to_have_text(
        ["first", "second", "third", "fourth", "fifth", "sixth"]
    )
    assert ("(6) Inbox" in await page.title(), await fits(page)) == (True, True)
    edited, denied, foreign, budget, happened, retried = await page.get_by_role("article").all()

    await edited.get_by_label("Amount").fill("1,000")
    await page.keyboard.press("Enter")
    await console.post(parks[2].park[0], parks[2].park[1] | {"approve": False})
    await expect(foreign).to_contain_text("Denied by operator")
    await expect(edited.get_by_text("Was: 150")).to_be_visible()
    await button(edited, "Approve with changes").click()
    await expect(edited.get_by_role("alert")).to_contain_text("Amount must be a number")
    await edited.get_by_label("Amount").fill("99.5")
    for _ in range(2):
        await page.keyboard.press("Tab")
    await page.keyboard.press("Space")
    await expect(edited.get_by_role("heading")).to_have_text("Approved with changes by approver")
    await expect(edited.get_by_role("heading")).to_be_focused()
    await expect(edited).to_contain_text('refund {"amount":99.5}')

    await denied.get_by_label("Reason").fill("Too old")
    await button(denied, "Deny").click()
    await expect(denied).to_contain_text("denied: Too old")
    await budget.get_by_label("More steps").fill("0.5")
    await button(budget, "Extend the budget").click()
    await expect(budget.get_by_role("alert")).to_have_text("The amount must be a positive whole number.")
    await budget.get_by_label("More steps").fill("5")
    await button(budget, "Extend the budget").click()
    await expect(budget).to_contain_text("Completed")
    await expect(happened).to_contain_text("ConnectionError")
    await happened.get_by_label("Its result").fill("receipt 7")
    await button(happened, "It happened").click()
    await expect(happened).to_contain_text("tool: receipt 7")
    await button(retried, "It didn't: run it again").click()
    await until(lambda: len(world.effects("refund")) == 4)
    made = [(effect["text"], effect["amount"]) for effect in world.effects("refund")]
    assert made == [("fifth", 50), ("sixth", 50), ("first", 99.5), ("sixth", 50)]


async def test_a_click_never_lands_on_the_form_of_a_park_that_the_reader_has_not_seen(
    world, console, browser
):
    desk.open_desk(world, twice=desk.agent(150, 9000))
    await world.start()
    route, park = (await console.turn("twice")).park
    pages = [
        await browser(console, path) for path in ("/inbox", route.removeprefix("/v1").removesuffix("/resume"))
    ]
    for page in pages:  # A refresh between the two parks would show neither.
        await page.context.set_offline(True)
    await console.post(route, park | {"approve": True})
    for page in pages:
        await page.context.set_offline(False)
        await expect(button(page, "Show it")).to_be_visible()
        await expect(button(page, "Approve")).to_be_disabled()
        await button(page, "Show it").click()
        await expect(page.get_by_label("Amount")).to_have_value("9000")
    await button(page, "Approve").click()
    await until(lambda: [effect["amount"] for effect in world.effects("refund")] == [150, 9000])


async def test_a_card_that_the_reader_has_begun_on_stays_when_another_decides_it(world, console, browser):
    await world.start()
    parks = [(await console.turn("clerk", text)).park for text in ("begun", "untouched", "last")]
    page = await browser(console)
    await page.get_by_label("Reason").first.fill("Half a thou")
    await page.mouse.move(0, 0)
    for route, park in parks[:2]:
        await console.post(route, park | {"approve": False}, "approver")
    await expect(page.locator(".said.user p")).to_have_text(["begun", "last"])
    await expect(page.locator(".badge")).to_have_text(["Denied by approver", "Needs approval"])


async def test_a_decision_that_no_replica_has_taken_is_still_shown_after_a_reload(world, console, browser):
    replica = await world.start()
    await console.turn("clerk")
    _, page = await asyncio.gather(replica.terminate(), browser(console))
    await button(page, "Approve").click()
    await expect(page.get_by_role("heading", name="Your decision is stored")).to_be_visible()
    await page.reload()
    await expect(page.get_by_text("You sent a decision on this")).to_be_visible()


async def test_the_playground_keeps_a_parked_conversations_order_and_shows_a_refused_edit(
    world, console, browser
):
    desk.open_desk(world, patient=desk.agent(150, on_text_while_parked="side_turn"))
    await world.start(reload="on", warm_packs="*")
    for agent, text in (("talk", "before"), ("patient", "refund"), ("talk", "meanwhile")):
        await console.turn(agent, text, session="s")
    page = await browser(console, "/playground?agent=patient&session=s")
    await expect(button(page, "Approve")).to_be_visible()
    await expect(page.locator(".said.user p:visible")).to_have_text(["before", "refund", "meanwhile"])
    (world.folder / "packs" / "own" / "tools.py").write_text("raise KeyError('oops')")
    await expect(page.get_by_text("An edit was refused")).to_contain_text("KeyError")


async def test_a_link_leads_to_its_item_which_works_with_no_script(world, console, browser):
    both = desk.agent(150, on_text_while_parked="side_turn")
    both["llm"]["script"][0]["tool_calls"].append({"name": "refund", "args": {"amount": 200}})
    desk.open_desk(world, both=both)
    await world.start()
    link = "/inbox/" + (await console.turn("both", session="s")).json["output"]["run_id"]
    await console.turn("talk", "Never mind the first.", session="s")
    watcher = await browser(console, link, "viewer")
    await expect(watcher.get_by_text("Only an approver or an operator can decide.")).to_be_visible()
    page = await browser(console, link, "approver", java_script_enabled=False)
    await expect(page.locator(".said.user p")).to_have_text(["hi", "Never mind the first."])
    await page.get_by_role("checkbox").first.uncheck()
    await button(page, "Approve").click()
    for each in (page, watcher):
        await expect(each.get_by_role("heading", name="Approved in part by approver")).to_be_visible()
    assert [effect["amount"] for effect in world.effects("refund")] == [200]


async def test_runs_are_found_followed_through_a_crash_and_cancelled(world, console, browser):
    replica, page = await asyncio.gather(world.start(), browser(console, "/runs"))
    await expect(page.get_by_text("No runs yet")).to_be_visible()
    await asyncio.gather(*(world.ask("talk", "small talk") for _ in range(51)))
    await world.send("finder", "the slow one", find="gate")
    await expect(page.get_by_role("link", name="the slow one")).to_be_visible()
    await page.get_by_role("link", name="Older").click()
    await expect(page.get_by_role("link", name="small talk")).to_have_count(2)
    await page.get_by_label("State").select_option("running")
    await button(page, "Filter").click()
    await page.get_by_role("link", name="the slow one").click()

    await page.get_by_text("Calls find", exact=True).click()
    replica.kill()
    await world.start()
    await expect(page.get_by_text("Carried on by")).to_be_visible()
    await expect(page.get_by_text('"type": "answered"')).to_be_visible()
    await page.get_by_text("Cancel the run").click()
    await button(page, "Yes, cancel it").click()
    await expect(page.locator("#summary .badge")).to_have_text("Cancelled")


async def test_the_overview_shows_health_backlog_usage_and_dead_letters(world, console, browser):
    world.limit(acme={"max_concurrency": 0})
    await world.cli("setup")
    await world.send("finder", "late", fields={"deadline_ms": 2000})
    await asyncio.sleep(2)  # It expires, and yet a retry has time.
    await world.start()
    await world.send("talk", tenant="acme")
    await world.ask("talk")
    await world.looked_past(1)
    page = await browser(console, "/overview", color_scheme="dark")
    await expect(page.locator(".backlog")).to_have_text(re.compile(r"acme.*1", re.S))
    await expect(page.get_by_text("Healthy")).to_have_count(2)
    await expect(page.get_by_role("img", name="Tokens by day, at most 10")).to_be_visible()

    async def is_dark():
        return (
            int(re.search(r"\d+", await page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
            < 50
        )

    assert await is_dark()
    await page.get_by_label("Switch between light and dark").click()
    await page.get_by_label("Retry no. 1").click()
    await expect(page.get_by_text("the letter has been removed")).to_be_visible()
    assert not await is_dark()


async def test_text_stays_text_on_every_page(world, console, browser, tmp_path):
    hostile = desk.agent("find", 150, attachments=True, middleware=[], description=MARKUP, agent_id=MARKUP)
    hostile["llm"]["script"][0] |= {
        "text": MARKUP,
        "tool_calls": [{"name": "find", "args": {MARKUP: MARKUP}}],
    }
    desk.open_desk(world, hostile=hostile)
    (file := tmp_path / "<i>notes.md").write_text("# Notes")
    _, page = await asyncio.gather(world.start(), browser(console, "/playground", **PHONE))
    await page.get_by_label("Attach").set_input_files(file)
    await page.get_by_label("Message").fill(MARKUP + "x" * 200)
    await button(page, "Send").click()
    await page.get_by_label("Reason").fill(MARKUP)
    await expect(page.locator(".said.agent:visible p")).to_have_text(SHOWN)
    await world.send("talk", session=MARKUP.replace("\u202e", ""), headers={"Greentic-Env": MARKUP})
    (run,) = await console.runs(1)
    for path in ("", "/inbox", "/runs", f"/runs/{run['run_id']}", "/overview?health=1"):
        if path:
            await page.goto(console.url + path)
        await expect(page.locator("main")).to_contain_text(SHOWN)
        assert (path, await page.locator("main img, main i").count(), await fits(page)) == (path, 0, True)
    assert (await console.get(f"/v1/runs/{run['run_id']}")).json["events"][0]["attachments"][0][
        "media_type"
    ] == "text/markdown"


async def test_a_page_says_when_redis_is_away_and_comes_back(own_world, own_console, browser):
    await own_world.start()
    await own_console.turn("clerk")
    page = await browser(own_console)
    await page.get_by_label("Amount").fill("70")
    own_world.redis_server.stop()
    await expect(page.locator("#trouble")).to_contain_text("Redis can't be reached")
    await button(page, "Approve with changes").click()
    await expect(page.get_by_role("article").get_by_role("alert")).to_contain_text("Redis can't be reached")
    other = await page.context.new_page()
    await other.goto(f"{own_console.url}/runs")
    await expect(other.get_by_role("heading", name="A server is away")).to_be_visible()
    own_world.redis_server.start()
    await expect(other.get_by_role("heading", name="Runs", exact=True)).to_be_visible()
    await expect(page.locator("#trouble")).to_be_hidden()
    await button(page, "Approve with changes").click()
    await until(lambda: own_world.effects("refund"))
    assert [effect["amount"] for effect in own_world.effects("refund")] == [70]
