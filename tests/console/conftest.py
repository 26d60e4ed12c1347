import shutil

import pytest

from tests.harness.console import Console, token_of
from tests.harness.desk import agent, open_desk

SLOW = {"llm": {"provider": "mock", "script": [{"text": "At last.", "delay": 600}]}}


def beside(world):
    open_desk(
        world,
        clerk=agent("find", 150),
        payer=agent(50),
        exporter=agent("export"),
        thrifty=agent("find", "find", budgets={"max_steps": 1}),
        reader=agent(attachments=True),
        slow=SLOW,
    )
    return Console(world)


@pytest.fixture
async def console(world):
    """It is running, and no replica is."""
    console = beside(world)
    async with console.http:
        yield await console.start()


@pytest.fixture
async def own_console(own_world):
    console = beside(own_world)
    async with console.http:
        yield await console.start()


@pytest.fixture
async def browser():
    """Gives a function that opens a tab, signed in. A script's error, or a request to another host, fails the test."""
    from playwright.async_api import async_playwright, expect

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("there is no Chromium on PATH")
    expect.set_options(timeout=30_000)
    faults = []

    async def tab(console=None, path="/", user="operator", **options):
        page = await (await chromium.new_context(**options)).new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
        if console:
            await page.goto(console.url + path)
            await page.get_by_label("Token").fill(token_of(user))
            await page.keyboard.press("Enter")
            await expect(page.get_by_role("button", name="Sign out")).to_be_visible()
            await page.wait_for_load_state()
        return page

    async with async_playwright() as playwright:
        chromium = await playwright.chromium.launch(executable_path=program, chromium_sandbox=False)
        yield tab
        await chromium.close()
    assert faults == []
