"""The inbox of a busy desk, in Chromium."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from tests.console.test_approving import card_of
from tests.console.test_pages import PHONE, button, fits
from tests.harness import desk
from tests.harness.support import ANN, open_support, paying
from tests.harness.waiting import until


@pytest.fixture(autouse=True)
def support(world, console):
    open_support(
        world, twice=desk.agent(150, 9000), both=paying(500, 5000), pair=desk.agent(150, tools=["refund"])
    )


async def test_a_card_whose_run_parks_again_past_the_first_page_still_waits(world, console, browser):
    await world.start()
    await world.ask("clerk", "first", refund="raise")
    await asyncio.gather(*(world.ask("clerk") for _ in range(22)))
    page, other = await browser(console), await browser(console)
    await button(card_of(page, "first"), "Approve").click()
    for each in (page, other):
        await button(card_of(each, "first"), "Show it").click()
        await expect(button(card_of(each, "first"), "It happened")).to_be_enabled()
    await asyncio.gather(
        *(each.wait_for_event("requestfinished", lambda sent: "after=" in sent.url) for each in (page, other))
    )
    for each in (page, other):
        await expect(button(card_of(each, "first"), "It happened")).to_be_enabled()
        await expect(each.get_by_text("No longer waiting")).to_have_count(0)


async def test_each_card_shows_its_own_decision(world, console, browser):
    await world.start()
    await world.ask("twice", session="s")
    page = await browser(console, user="approver")
    await button(page, "Approve").click()
    await desk.decide(world, await desk.parked(world, "s", 2), approve=False, by="op")
    await expect(page.get_by_text("Completed")).to_be_visible()
    await expect(page.get_by_role("heading", name="Approved by approver")).to_be_visible()
    await expect(page.get_by_text("Denied by op")).to_have_count(0)


@pytest.mark.parametrize("has_record", [False, True])
async def test_a_customer_is_found_by_id_words_agent_tool_or_whose_it_is_to_decide(
    world, console, browser, has_record
):
    if has_record:
        world.configure(database_url=f"sqlite:///{world.folder}/record.db")
        console = await console.another()
    await world.start()
    await asyncio.gather(*(world.ask("clerk", user_id=f"other{n}") for n in range(24)))
    await world.ask("large", "My espresso machine leaks", session="chat-9", user_id="cy")
    page = await browser(console)
    await expect(page.get_by_text("25 waiting")).to_be_visible()
    for query in ("q=+cy+", "q=chat-9", "q=espresso", "agent=large", "tool=payout"):
        await page.goto(f"{console.url}/inbox?{query}")
        await expect(page.get_by_text("1 found")).to_be_visible()
        await expect(
            page.get_by_role("link", name=re.compile("Customer cy|Conversation chat-9"))
        ).to_have_count(2)
    await page.get_by_role("link", name="Clear").click()
    await page.get_by_label("Mine to decide").check()
    await page.get_by_label("Search").press("Enter")
    await expect(page.get_by_text("24 found")).to_be_visible()


async def test_nested_arguments_are_a_form_that_marks_the_field_at_fault(world, console, browser):
    await world.start()
    await world.ask("shipper")
    page = await browser(console, **PHONE)
    kilos = page.get_by_label("Lines 1 \u203a Kilos")
    await expect(page.get_by_label("On", exact=True)).to_have_attribute("type", "date")
    await expect(page.get_by_label("To \u203a Floor")).to_have_value("1")
    for typed, said in (("2 kg", "must be a number such as 12"), ("99", "Kilos was refused")):
        await kilos.fill(typed)
        await button(page, "Approve with changes").click()
        await expect(kilos).to_have_accessible_description(re.compile(said))
        await expect(kilos).to_be_focused()
    await kilos.fill(".5")
    await page.get_by_label("To \u203a Note").fill("")
    await page.get_by_label("Remove Lines 2").check()
    await page.get_by_label("On", exact=True).fill("2030-03-04")
    assert await fits(page)
    await button(page, "Approve with changes").click()
    (shipped,) = await until(lambda: world.effects("ship"))
    assert (shipped["to"], shipped["lines"], shipped["on"]) == (
        {"street": "Elm Street", "floor": 1, "note": None},
        [{"sku": "tea", "kilos": 0.5}],
        "2030-03-04",
    )


async def test_an_edit_that_the_tool_rejects_does_not_read_as_paid(world, console, browser):
    world.configure(console_users=grouped(console))
    await world.start()
    await world.ask("medium")
    page = await browser(await console.another(), user="approver")
    await page.get_by_label("Amount").fill("666")
    await button(page, "Approve with changes").click()
    await expect(page.get_by_text("was approved, but it failed: The bank refuses")).to_be_visible()
    await expect(page.get_by_text("Completed", exact=True)).to_have_count(0)


def grouped(console):
    """Put the approver in finance."""
    text = console.users_file.read_text().replace(
        '"role": "approver"', '"role": "approver", "groups": ["finance"]'
    )
    console.users_file.write_text(text)
    return console.users_file


async def test_the_button_says_what_is_denied_and_an_old_form_edits_no_other_call(world, console, browser):
    grouped(console)
    console = await console.another()
    await world.start()
    parked = await world.ask("both")
    page, old = (
        await browser(console, user="approver"),
        await browser(console, user="approver", java_script_enabled=False),
    )
    await page.get_by_role("checkbox", name="Payout").last.uncheck()
    await expect(button(page, "Approve 1, deny 1")).to_be_visible()
    await world.resume(parked, approve=True, **ANN)
    await button(old, "Approve").click()
    await until(lambda: len(world.effects("payout")) == 2)
    assert [effect["amount"] for effect in world.effects("payout")] == [500, 5000]


async def test_a_small_budget_is_a_plain_number_and_each_link_fits_a_thumb(world, console, browser):
    priced = desk.agent("find", "find", budgets={"max_cost_usd": 0.00005})
    priced["pricing"] = {"input_per_mtok": 10, "output_per_mtok": 10}
    open_support(world, priced=priced)
    await world.start()
    await world.ask("priced", user_id="cy")
    page = await browser(console, **PHONE)
    await expect(page.get_by_label("More US dollars to allow")).to_have_value("0.00005")
    controls = page.locator(":is(a:not(.skip), button, summary):visible")
    small = await controls.evaluate_all(
        "all => all.filter((each) => each.offsetHeight < 44).map((each) => each.textContent)"
    )
    assert (small, await fits(page)) == ([], True)
