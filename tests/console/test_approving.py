"""What is sent is what the approver saw and meant, in Chromium."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.console.test_pages import PHONE, button
from tests.harness import desk
from tests.harness.waiting import until

TALL = {"viewport": {"width": 1280, "height": 1400}}
EITHER_WAY = pytest.mark.parametrize("script", [True, False], ids=["script", "no script"])


async def middle(locator):
    box = await locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def without_scroll_anchoring(page):
    await page.evaluate(
        "document.documentElement.style.overflowAnchor = document.body.style.overflowAnchor = 'none'"
    )


def card_of(page, text):
    return page.get_by_role("article").filter(has=page.get_by_text(text, exact=True))


def paid(world):
    return [(effect["text"], effect["amount"]) for effect in world.effects("refund")]


@EITHER_WAY
async def test_every_edit_outlasts_a_look_at_the_run(world, console, browser, script):
    both = desk.agent(150)
    both["llm"]["script"][0]["tool_calls"].append({"name": "refund", "args": {"amount": 200}})
    desk.open_desk(world, both=both)
    await world.start()
    route, park = (await console.turn("both", "gone by then")).park
    await console.turn("both", "ann")
    page = await browser(console, java_script_enabled=script)
    card = card_of(page, "ann")
    await card.get_by_label("Amount").first.fill("80")
    await card.get_by_role("checkbox").last.uncheck()
    await card.get_by_label("Reason").fill("Half of it")
    await card.get_by_role("link", name="See the run").click()
    await expect(page.get_by_role("heading", name="Timeline")).to_be_visible()
    await console.post(route, park | {"approve": False})
    await page.go_back()
    await expect(card.get_by_label("Reason")).to_have_value("Half of it")
    await button(card, "Approve 1 with changes, deny 1" if script else "Approve").click()
    assert await until(lambda: paid(world)) == [("ann", 80)]


async def test_an_edit_follows_its_request_to_the_runs_page_but_not_to_the_next_user(world, console, browser):
    await world.start()
    await console.turn("clerk")
    page = await browser(console)
    await page.get_by_label("Amount").fill("80")
    await page.get_by_role("link", name="See the run").click()
    await page.wait_for_url("**/runs/*")
    await expect(page.get_by_label("Amount")).to_have_value("80", timeout=5000)
    await button(page, "Sign out").click()
    await expect(page.get_by_label("Token")).to_be_visible()
    assert await page.evaluate("sessionStorage.length") == 0


@EITHER_WAY
async def test_an_edit_never_comes_back_on_the_runs_next_request(world, console, browser, script):
    desk.open_desk(world, twice=desk.agent(150, 9000))
    await world.start()
    route, park = (await console.turn("twice")).park
    page = await browser(console, java_script_enabled=script)
    await page.get_by_label("Amount").fill("80")
    await page.get_by_role("link", name="See the run").click()
    await expect(page.get_by_role("heading", name="Timeline")).to_be_visible()
    await console.post(route, park | {"approve": True})
    await page.go_back()
    await expect(page.get_by_label("Amount")).to_have_value("9000")


@EITHER_WAY
async def test_the_runs_next_request_is_shown_only_when_asked_for(world, console, browser, script):
    desk.open_desk(world, twice=desk.agent(150, 9000))
    await world.start()
    link = "/inbox/" + (await console.turn("twice")).json["output"]["run_id"]
    page = await browser(console, "/inbox" if script else link, java_script_enabled=script)
    point = await middle(button(page, "Approve"))
    for pause in (0.7, 2.5, 0):  # The second pause outlasts a refresh.
        await page.mouse.click(*point)
        await asyncio.sleep(pause)
    await expect(page.get_by_role("heading", name="Approved by operator")).to_be_visible(timeout=10_000)
    assert paid(world) == [("hi", 150)]
    await button(page, "Show it").click()
    await expect(page.get_by_label("Amount")).to_have_value("9000")
    await button(page, "Approve").click()
    await until(lambda: paid(world) == [("hi", 150), ("hi", 9000)])


async def test_a_late_decision_is_not_answered_with_the_next_requests_form(world, console):
    desk.open_desk(world, twice=desk.agent(150, 9000))
    await world.start()
    route, park = (await console.turn("twice")).park
    await console.post(route, park | {"approve": True})
    page = route.replace("/v1/runs", "/inbox").removesuffix("/resume")
    late = await console.request("POST", page, data=park | {"choice": "approve"})
    assert (late.status, "Show it" in late.text, 'value="approve"' in late.text) == (409, True, False)


async def test_a_card_that_leaves_above_the_screen_moves_nothing_on_it(world, console, browser):
    await world.start()
    parks = [(await console.turn("clerk", text)).park for text in ("ann", "bob", "cy", "di", "ed")]
    page = await browser(console, **PHONE)
    await without_scroll_anchoring(page)
    approve = button(card_of(page, "cy"), "Approve")
    await approve.evaluate("button => button.scrollIntoView({block: 'center'})")
    point = await middle(approve)
    await console.post(parks[0][0], parks[0][1] | {"approve": False})
    await expect(card_of(page, "ann")).to_have_count(0)
    assert await middle(approve) == pytest.approx(point, abs=1.5)
    await page.touchscreen.tap(*point)
    assert await until(lambda: paid(world)) == [("cy", 150)]


async def test_a_card_on_the_screen_keeps_its_room_while_another_would_take_it(world, console, browser):
    await world.start()
    parks = [(await console.turn("clerk", text)).park for text in ("ann", "bob", "cy", *"vwxyz")]
    page = await browser(console, **TALL)
    await without_scroll_anchoring(page)
    approve = button(card_of(page, "cy"), "Approve")
    point = await middle(approve)
    await button(card_of(page, "ann"), "Approve").click()
    await expect(card_of(page, "ann")).to_contain_text("Approved by operator")
    await page.evaluate("document.activeElement.blur()")
    await page.mouse.move(0, 0)
    for route, park in (parks[1], parks[-1]):
        await console.post(route, park | {"approve": False})
    await expect(card_of(page, "z")).to_have_count(0)
    assert await middle(approve) == pytest.approx(point, abs=1.5)


async def test_a_button_that_has_just_moved_takes_no_click(world, console, browser):
    desk.open_desk(world, patient=desk.agent(150, on_text_while_parked="side_turn"))
    await world.start()
    for name in ("ann", "bob"):
        await console.turn("patient", name, session=name)
    page = await browser(console, **TALL)
    await page.evaluate(
        """() => new MutationObserver((_, observer) => {
          if (!document.body.innerText.includes("Any news?")) return;
          observer.disconnect();
          const approve = [...document.querySelectorAll("[value=approve]")].at(-1);
          window.taken = approve.dispatchEvent(new MouseEvent("click", {bubbles: true, cancelable: true, detail: 1}));
        }).observe(document.body, {childList: true, subtree: true})"""
    )
    await console.turn("talk", "Any news?" + "\nPlease." * 12, session="ann")
    await expect(page.locator(".said.user").filter(has_text="Any news?")).to_be_visible()
    assert await page.evaluate("window.taken") is False
    await button(card_of(page, "bob"), "Approve").click()
    assert await until(lambda: paid(world)) == [("bob", 150)]


@pytest.mark.parametrize(("choice", "amounts"), [("Approve", [150, 90]), ("Deny all", [])])
async def test_a_card_shows_the_other_calls_that_its_decision_lets_run(
    world, console, browser, choice, amounts
):
    both = desk.agent(150)
    both["llm"]["script"][0]["tool_calls"].append({"name": "refund", "args": {"amount": 90}})
    desk.open_desk(world, both=both)
    await world.start()
    await console.turn("both", "ann")
    page = await browser(console)
    other = card_of(page, "ann").get_by_label("Amount").last
    await expect(other).to_have_value("90")
    await expect(other).not_to_be_editable()

    await button(page, choice).click()
    await expect(page.get_by_role("heading", name="by ")).to_be_visible()
    await world.drained()
    assert paid(world) == [("ann", amount) for amount in amounts]
