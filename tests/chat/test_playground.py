"""The playground and the example shop, in a browser."""

import asyncio
import io
import re
import signal
import sys
from pathlib import Path

from PIL import Image
from playwright.async_api import expect

from aw_serve.local_servers import free_port
from tests.chat.conftest import open_shop, scripted
from tests.console.test_pages import PHONE, button
from tests.harness.replica import Replica
from tests.harness.waiting import until

SHOP = Path(__file__).parents[2] / "examples" / "shop" / "shop.py"


def picture():
    Image.new("RGB", (40, 30), "red").save(made := io.BytesIO(), "PNG")
    return {"name": "kettle.png", "mimeType": "image/png", "buffer": made.getvalue()}


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await button(page, "Send").click()


async def drawn(page):
    return re.sub(
        r' (title|style|aria-disabled|data-after)="[^"]*"|(?<=>)\s+',
        "",
        await page.locator("#chat").inner_html(),
    )


async def test_a_reload_at_any_moment_of_a_turn_ends_with_the_same_page(world, console, model, browser):
    await world.replicas[0].terminate()
    steady = await browser(console, "/playground?agent=dictated&session=s")
    page = await browser(console, "/playground?agent=dictated&session=s")

    async def reload_shows(*texts):
        await page.reload()
        await expect(page.locator("#chat .said:visible > :is(p, .prose)")).to_have_text(texts)

    await page.get_by_label("Attach").set_input_files(picture())
    await say(page, "Refund it.")
    await until(world.queued)
    await reload_shows("Refund it.")
    await world.start()
    answer = await model.asked()
    await reload_shows("Refund it.")
    await answer.say("Let me ")
    await expect(page.get_by_text("Let me")).to_be_visible()
    await reload_shows("Refund it.", "Let me")
    await answer.end("**look**.", "find")
    await (answer := await model.asked()).say("No")
    await reload_shows("Refund it.", "Let me look.", "No")
    answer.cut()
    await (await model.asked()).end("One moment.", "refund", amount=150)
    await expect(button(page, "Approve")).to_be_visible()
    await reload_shows("Refund it.", "Let me look.", "One moment.")
    await button(page, "Approve").click()
    answer = await model.asked()
    await page.goto(f"{console.url}/runs")
    await page.go_back()
    await answer.end("Refunded.")
    for each in (page, steady):
        await expect(each.get_by_role("link", name="See the run")).to_be_visible()
        await expect(each.locator("#chat .said:visible > :is(p, .prose)")).to_have_text(
            ["Refund it.", "Let me look.", "One moment.", "Refunded."]
        )
    live = await drawn(steady)
    assert await drawn(page) == live
    await page.reload()
    await expect(page.get_by_role("img", name="kettle.png")).to_have_js_property("naturalWidth", 40)
    assert (await drawn(page), len(world.effects("refund")), len(model.requests)) == (live, 1, 4)


async def test_a_callers_chat_hears_each_outcome_and_shows_every_turn_in_the_order_asked(
    world, console, browser
):
    page = await browser(console, "/playground?agent=clerk&session=s", "caller")
    for approve in (True, False):
        await say(page, "Refund it.")
        await expect(page.get_by_text("This request is waiting for approval.")).to_be_visible()
        await world.ask("plain", "Any news?", session="s")
        park = (await world.operate("status", "s")).output["parked"]
        await world.operate("resume", "s", park_id=park["id"], approve=approve, by="sam")
        await expect(page.get_by_text("This request is waiting for approval.")).to_be_hidden()
    await world.ask("broken", "Fail.", session="s")
    await world.send("slow", "Wait.", session="s")
    await expect(page.get_by_text("slow is at work")).to_be_visible()
    await world.operate("cancel", "s")
    for _ in range(2):
        await expect(page.locator(".said.user p")).to_have_text(
            [*["Refund it.", "Any news?"] * 2, "Fail.", "Wait."]
        )
        await expect(page.locator(".decided")).to_have_text(["Approved by sam", "Denied by sam"])
        await expect(page.locator(".call summary", has_text="refund")).to_have_text(
            ["refund", "refund · denied"]
        )
        await expect(page.locator("#turns .notice")).to_contain_text(["invoke_failed", "cancelled"])
        await expect(page.get_by_text("One moment.")).to_have_count(2)
        await page.reload()


async def test_the_inbox_a_run_and_the_list_lead_back_to_a_conversation(console, browser):
    page = await browser(console, "/playground?agent=clerk")
    await say(page, "Refund my kettle.")
    await expect(button(page, "Approve")).to_be_visible()
    for path, link in (
        ("/inbox", None),
        ("/runs", "Refund my kettle."),
        ("/playground", "Refund my kettle."),
    ):
        await page.goto(console.url + path)
        if link:
            await page.get_by_role("link", name=link).click()
        if path != "/playground":
            await page.get_by_role("link", name="Open in the playground").first.click()
        await expect(page.locator("#agent-title")).to_have_text("clerk")
        await expect(page.locator("#turns .said.user:visible p")).to_have_text("Refund my kettle.")


async def test_a_message_that_isnt_sent_or_is_refused_stays_in_the_box_with_its_files(
    world, console, browser
):
    page = await browser(console, "/playground?agent=plain")
    await expect(page.get_by_text("How can I help?")).to_be_visible()
    await page.get_by_label("Attach").set_input_files(
        {"name": "a.exe", "mimeType": "application/x-msdownload", "buffer": b"\0\1"}
    )
    for offline, why in ((True, "can't be reached"), (False, "doesn't take")):
        await page.context.set_offline(offline)
        await say(page, "Hello?")
        await expect(page.locator("#unsent")).to_contain_text(why)
        await expect(page.get_by_label("Message")).to_have_value("Hello?")
        assert await page.get_by_label("Attach").evaluate("(input) => input.files[0].name") == "a.exe"
    await page.reload()
    await button(page, "Send").click()
    await expect(page.locator("#turns .said > :is(p, .prose)")).to_have_text(["Hello?", "Hello there."])


async def test_markdown_is_rendered_whole_with_no_html_and_no_fetch_and_a_long_chat_says_so(
    world, model, browser
):
    text = (
        "| a |\n|--:|\n| **b** |\n\n![leak](https://evil.example/x.png) <img src=x> [go](javascript:alert(1))\n\n"
        + "word " * 6000
        + "END"
    )
    async with (console := open_shop(world, model, writer=scripted(text))).http:
        await asyncio.gather(console.start(), world.start())
        for number in range(51):
            await world.ask("writer" if number == 50 else "plain", f"number {number}", session="s")
        page = await browser(console, "/playground?session=s", **PHONE)
        reply = page.locator(".prose").last
        await expect(reply.locator("td strong")).to_have_text("b")
        await expect(reply.get_by_role("link")).to_have_text(["leak"])
        await expect(reply).to_contain_text(re.compile(r"<img src=x>.*END", re.S))
        await expect(page.locator("#compose")).to_be_in_viewport(ratio=1)
        await page.get_by_role("link", name="Show earlier turns").click()
        await expect(page.locator(".said.user")).to_have_count(51)
        await expect(page.get_by_role("link", name="Show earlier turns")).to_be_hidden()


async def test_a_fault_shows_once_until_it_is_mended_and_an_unknown_agent_or_no_redis_is_said(
    own_world, model, browser
):
    async with (console := open_shop(own_world, model)).http:
        await asyncio.gather(console.start(), own_world.start(reload="on", warm_packs="*"))
        good = (file := own_world.folder / "packs" / "own" / "plain.json").read_text()
        file.write_text('{"no_such_key": 1}')
        page = await browser(console, "/playground?agent=plain")
        await expect(page.get_by_text("An edit was refused")).to_be_visible()
        await expect(page.get_by_text("no_such_key")).to_have_count(1)
        file.write_text(good)
        await expect(page.get_by_text("no_such_key")).to_have_count(0)
        await page.goto(f"{console.url}/playground?agent=nobody")
        await expect(page.get_by_role("heading", name="No such agent")).to_be_visible()
        await expect(page.get_by_label("Message")).to_have_count(0)
        await page.goto(f"{console.url}/playground?agent=plain")
        own_world.redis_server.stop()
        await expect(page.locator("#trouble")).to_contain_text("Redis can't be reached")


async def test_the_example_shops_chat_has_an_approval_a_confirmation_and_a_person(browser, tmp_path):
    settings = {"SHOP_PORT": "0", "AW_SERVE_CONSOLE": f"127.0.0.1:{free_port()}"}
    shop = Replica(settings, tmp_path / "shop.log", command=[sys.executable, SHOP])
    try:
        page, desk = await browser(), await browser()
        await desk.goto((await until(lambda: re.search(r"http://\S+/sign-in\S+", shop.text)))[0])
        await page.goto(re.search(r"is at (\S+)", shop.text)[1])
        await say(page, "My kettle is broken.")
        await expect(page.get_by_text("Found your order, of 120.")).to_be_visible()
        await page.reload()
        await expect(page.get_by_text("waiting for approval")).to_be_visible()
        await desk.get_by_role("link", name="Inbox").click()
        await button(desk, "Approve").click()
        await expect(page.get_by_text("I have done what I can")).to_be_visible()
        await page.get_by_label("Topic").select_option("delivery")
        await say(page, "I have moved.")
        await button(page, "Confirm").click()
        await expect(page.get_by_text("It will go to 1 Harbour Street, Oslo.")).to_be_visible()

        await desk.get_by_role("link", name=re.compile("Conversation [0-9a-f]")).click()
        await button(desk, "Take over").click()
        await expect(page.get_by_text("One of our team has joined.")).to_be_visible()
        await say(page, "Are you a person?")
        await expect(desk.get_by_text("Are you a person?")).to_be_visible()
        await desk.get_by_label("Your answer").fill("I am.")
        await button(desk, "Send").click()
        await expect(page.get_by_text("I am.", exact=True)).to_be_visible()
        await button(desk, "Hand back to the agent").click()
        await expect(page.get_by_text("Our assistant is back.")).to_be_visible()
        await expect(page.locator(".status")).to_have_count(0)
        live = await page.locator("#log").inner_html()
        await page.reload()
        await expect(page.locator("#log")).to_have_js_property("innerHTML", live)
    finally:
        shop.signal(signal.SIGTERM)
        await shop.exited()
