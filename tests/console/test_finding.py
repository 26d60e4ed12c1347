"""Conversations, customers, failures and dead letters, in Chromium."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect

from tests.console.conftest import SLOW
from tests.console.test_pages import MARKUP, PHONE, SHOWN, button, fits
from tests.harness import desk
from tests.harness.console import Console
from tests.harness.shop import Shop
from tests.harness.support import open_support

LONG = "word " * 6000 + "END"


@pytest.fixture
def shop(world):
    shop = Shop(world, f"sqlite:///{world.folder}/record.db")
    brief = {"limits": {"timeout": 1}}
    open_support(
        world,
        front=desk.agent("transfer_to_finder"),
        slow=SLOW,
        slow_model=SLOW | brief,
        slow_tool=desk.agent("find", **brief),
        hasty_tool=desk.agent("find", limits={"tool_timeout": 0.2}),
    )
    return shop


@pytest.fixture
async def console(world, shop):
    async with (console := Console(world)).http:
        await world.start()
        yield await console.start()


def link(page, name):
    return page.get_by_role("link", name=name)


async def test_a_whole_conversation_is_found_read_exported_and_erased(world, shop, console, browser):
    ask = {"session": "s", "user_id": "cy"}
    await world.ask("talk", "My kettle is broken", **ask)
    await world.ask("slow_model", MARKUP, **ask)
    for number in range(9):
        await world.ask("finder", f"turn {number}", **ask)
    await world.ask("front", LONG, **ask)
    await world.ask("talk", "Another matter", user_id="di")
    await shop.flush()
    page = await browser(console, "/conversations", **PHONE)
    await page.get_by_label("Search").fill(" kettle ")
    await page.keyboard.press("Enter")
    await expect(page.locator("tbody tr")).to_have_count(1)
    await link(page, "My kettle is broken").click()
    await expect(page.locator(".said.user > p")).to_have_text(
        ["My kettle is broken", SHOWN, *(f"turn {n}" for n in range(9)), LONG]
    )
    await expect(page.get_by_text(re.compile(r"front handed over to finder|\(timeout\)"))).to_have_count(2)
    assert await fits(page)
    await link(page, "Customer cy").click()
    async with page.expect_download() as download:
        await link(page, "Export").click()
    exported = (await (await download.value).path()).read_text()
    assert ("kettle" in exported, "Another matter" in exported) == (True, False)
    await page.get_by_text("Erase", exact=True).click()
    await button(page, "Yes, erase it all").click()
    await expect(page.get_by_text("Erased:")).to_be_visible()
    await link(page, "Conversations").click()
    await expect(page.locator("tbody tr")).to_have_text([re.compile("Another matter")])


async def test_a_person_finds_a_conversation_in_the_queue_and_answers_from_the_keyboard(
    world, console, browser
):
    page = await browser(console, user="approver")
    await world.ask("greeter", "A person, please", session="s")
    await link(page, "1 with a person").click()
    await expect(page.get_by_text("Waiting for a person")).to_be_visible()
    await link(page, "A person, please").press("Enter")
    await expect(page.get_by_text("Wants a person.")).to_be_visible()
    await page.get_by_label("Your answer").fill(MARKUP)
    await world.ask("greeter", "Hello?", session="s")
    await expect(page.get_by_text("Hello?")).to_be_visible()
    await page.keyboard.press("Enter")
    await expect(page.locator(".said.person p")).to_have_text(SHOWN)
    await button(page, "Hand back to the agent").press("Enter")
    await expect(button(page, "Take over")).to_be_visible()
    await page.goto(f"{console.url}/conversations/waiting")
    await expect(page.get_by_text("Nobody is waiting")).to_be_visible()


async def test_failures_are_charted_and_listed_and_each_names_its_limit_and_step(
    world, shop, console, browser
):
    causes = {
        "limits.timeout (1 s) ran out at model call 1": world.ask("slow_model", "one"),
        "limits.timeout (1 s) ran out at the call to find": world.ask("slow_tool", "two", find="gate"),
        "the request's deadline came at model call 1": world.send(
            "slow", "three", fields={"deadline_ms": 1500}
        ),
        "(limits.tool_timeout)": world.ask("hasty_tool", "four", find="gate"),
        "ConnectionError": world.ask("finder", "five", find="raise"),
    }
    await asyncio.gather(*causes.values(), *(world.ask("talk") for _ in range(3)))
    await shop.recorded()
    page = await browser(console, "/overview")
    texts = dict(zip(("one", "two", "three", "four", "five"), causes, strict=True))
    for listed, names in (
        ("3 runs have failed today", ["one", "two", "three"]),
        ("A tool failed", ["four", "five"]),
    ):
        await link(page, "Overview").click()
        await link(page, listed).click()
        await expect(page.locator("tbody tr")).to_have_count(len(names))
        await expect(page.locator("tbody")).not_to_contain_text("Completed")
        for name in names:
            await page.get_by_role("link", name=name, exact=True).click()
            await expect(page.locator("#summary")).to_contain_text(texts[name])
            await page.go_back()
    await link(page, "five").click()
    await page.locator(".timeline summary").filter(has_text="Model").last.click()
    await link(page, "What the model was given").last.click()
    await expect(page.get_by_role("heading", name="Model call 2 of 2")).to_be_visible()
    await expect(page.get_by_text("five", exact=True)).to_be_visible()


async def test_the_filters_find_a_run_after_a_handoff_and_keep_envs_apart(world, shop, console, browser):
    await world.ask("front", "handed over")
    await world.ask("finder", "in staging", headers={"Greentic-Env": "staging"})
    await world.ask("talk", "neither")
    await shop.recorded()
    page = await browser(console, "/runs")
    for field, typed, found in [
        ("Agent", " finder ", ["in staging", "handed over"]),
        ("Env", "staging", ["in staging"]),
    ]:
        await page.get_by_label(field, exact=True).fill(typed)
        await page.keyboard.press("Enter")
        await expect(page.locator("td.message a")).to_have_text(found)
    await expect(page.get_by_text("default / staging")).to_be_visible()


async def test_a_live_run_shows_its_message_outlasts_its_replica_and_says_that_a_cancel_was_taken(
    world, console, browser
):
    await world.send("small", "Pay me", model="model", payout="gate")
    replica = await world.running("model")
    page = await browser(console, "/runs")
    await link(page, "Pay me").click()
    await expect(page.get_by_role("heading", name="small")).to_be_visible()
    await expect(page.get_by_text("Pay me")).to_be_visible()
    replica.kill()
    await expect(page.get_by_text("Its replica stopped")).to_be_visible()
    world.open_gate("model")
    await world.start()
    await world.running("payout")
    await expect(page.get_by_role("heading", name="Timeline")).to_be_visible()
    await page.get_by_text("Cancel the run").click()
    await button(page, "Yes, cancel it").click()
    await expect(page.get_by_text("The cancel has been taken.")).to_be_visible()
    world.open_gate()
    await expect(page.locator("#summary .badge")).to_have_text("Cancelled")


async def test_each_dead_letter_can_be_read_reached_and_dismissed(world, console, browser):
    for number in range(23):
        await world.send("talk", f"message {number}", session=f"s{number}", fields={"deadline_ms": 0})
        await world.drained()
    page = await browser(console, "/dead-letters")
    await link(page, "Older").click()
    await expect(page.locator(".letter")).to_have_count(3)
    await expect(page.locator(".letter").last).to_contain_text(
        re.compile("talk.*Conversation s0.*message 0", re.S)
    )
    await page.get_by_label("Dismiss no. 1").click()
    await button(page, "Yes, dismiss it").locator("visible=true").click()
    await expect(page.locator(".letter")).to_have_count(2)
    assert (len(await world.dead_letters()), world.effects()) == (22, [])


async def test_a_retry_says_what_became_of_its_letter(world, console, browser):
    await world.send("small", fields={"deadline_ms": 0})
    await world.drained()
    await world.ask(None)
    page, stale = await browser(console, "/dead-letters"), await browser(console, "/dead-letters")
    await button(page, "Retry no. 1").dblclick()
    await expect(page.get_by_text("It was answered, so the letter has been removed.")).to_be_visible()
    await button(stale, "Retry no. 1").click()
    await expect(stale.get_by_text("This sent nothing.")).to_be_visible()
    await link(page, "Dead letters").click()
    await button(page, "Retry no. 2").click()
    await expect(page.get_by_text("The request is still invalid")).to_be_visible()
    assert len(world.effects("payout")) == 1


@pytest.mark.long
async def test_a_retry_that_outlasts_the_page_says_that_the_letter_stays(world, console, browser):
    await world.send("slow", fields={"deadline_ms": 0})
    await world.drained()
    page = await browser(console, "/dead-letters")
    await button(page, "Retry no. 1").click(timeout=60_000)
    await expect(page.get_by_text("Its turn hasn't ended yet, so the letter stays")).to_be_visible()


async def test_signing_in_and_out_works_from_any_tab_and_beside_another_console(world, console, browser):
    page, second = await browser(console), await console.another()
    other, stale = await page.context.new_page(), await page.context.new_page()
    await stale.goto(console.url)
    await other.goto(second.url)
    await other.get_by_label("Token").fill("awc_secret_of_viewer")
    await other.keyboard.press("Enter")
    await expect(other.locator(".who")).to_have_text("viewer")
    await page.reload()
    for each in (page, stale):
        await button(each, "Sign out").click()
        await expect(each.get_by_label("Token")).to_be_visible()

    users = json.loads(console.users_file.read_text())
    del users["users"]["viewer"]
    console.users_file.write_text(json.dumps(users))
    await expect(link(other, "Sign in again")).to_be_visible()
    await expect(other.get_by_text("Bearer")).to_have_count(0)
