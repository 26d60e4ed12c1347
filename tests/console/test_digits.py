"""Digits outlast a park, a crash and each way to edit a call."""

import json

import pytest
from playwright.async_api import expect

from tests.console.test_pages import button
from tests.harness.console import Console
from tests.harness.waiting import until

LONG, EDITED = "1.234567890123456789", "99999999999999.99"
AGENT = f"""
tools: [pay]
llm:
  provider: mock
  script: [{{tool_calls: [{{name: pay, args: {{amount: {LONG}, rate: {EDITED}, fees: [19.90]}}}}]}}, Done.]
"""
TOOLS = """
import json, os
from decimal import Decimal
from pathlib import Path
from aw_runtime import ToolContext, tool

@tool(effect="idempotent", approval=lambda args, ctx: ctx.input["user_text"] != "Now.")
def pay(ctx: ToolContext, amount: Decimal, rate: float, fees: list[Decimal], reference: str | int | None = None):
    log = Path(os.environ["LAB"], "effects")
    first = not log.exists()
    got = [str(amount), str(fees[0]), reference]
    with log.open("a") as file:
        print(json.dumps({"tool": "pay", "phase": "start", "got": got, "key": ctx.idempotency_key}), file=file)
    if first and "crash" in ctx.input:
        os._exit(1)
"""
AS_EDITED = [EDITED, "10.00", "4412e12"]


@pytest.fixture
async def till(world):
    (folder := world.folder / "packs").mkdir()
    (folder / "till.yaml").write_text(AGENT)
    (folder / "tools.py").write_text(TOOLS)
    world.configure(packs=folder)
    await world.start()
    console = Console(world)
    async with console.http:
        yield console


def got(world):
    return [effect["got"] for effect in world.effects("pay")]


async def test_a_number_keeps_its_digits_after_a_crash(world, till):
    await world.send("till", "Now.", crash=True)
    await until(lambda: got(world))
    await world.start()
    await until(lambda: len(got(world)) == 2)
    assert got(world) == [[LONG, "19.90", None]] * 2
    assert len({effect["key"] for effect in world.effects("pay")}) == 1


async def test_a_number_keeps_its_digits_over_nats_and_http_and_in_the_commands(world, till):
    await till.start()
    answers = [await till.turn("till") for _ in range(5)]
    outputs = [json.loads(answer.text, parse_float=str)["output"] for answer in answers]
    parks, runs = ([output[name] for output in outputs] for name in ("parked", "run_id"))
    shown = {"amount": LONG, "rate": EDITED, "fees": ["19.90"], "reference": None}
    assert parks[0]["calls"][0]["args"] == shown
    assert f'"rate":{EDITED}' in (await till.get(f"/v1/runs/{runs[0]}")).text
    assert f'"rate": {EDITED}' in (await world.cli("runs", "show", runs[0]))[1]

    edit = (
        f'"approve": true, "edit": {{"c1": {{"amount": {EDITED}, "fees": [10.00], "reference": "4412e12"}}}}'
    )
    given = f'{{"session_id": "{parks[0]["session_id"]}", "park_id": "{parks[0]["id"]}", {edit}}}'
    body = f'{{"target": "-", "operation": "aw.resume", "input": {given}}}'
    await world.nc.publish(f"{world.root}.request.v1", body.encode())
    await until(lambda: got(world))
    await till.post(f"/v1/runs/{runs[1]}/resume", data=f'{{"park_id": "{parks[1]["id"]}", {edit}}}')
    flags = f"--edit amount={EDITED} --edit fees=[10.00] --edit reference=4412e12"
    await world.cli("runs", "resume", runs[2], "--approve", *flags.split())
    typed = f"e\n{EDITED}\n\n[10.00]\n4412e12\n"
    await world.cli("chat", "till", "--session", parks[3]["session_id"], stdin=typed)
    await world.cli("runs", "resume", runs[4], "--approve")
    assert got(world) == [*[AS_EDITED] * 4, [LONG, "19.90", None]]


async def test_a_number_keeps_its_digits_in_the_browser(world, till, browser):
    await till.start()
    page = await browser(till, "/playground?agent=till")
    await page.get_by_label("Message").fill("Pay.")
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("Amount")).to_have_value(LONG)
    await expect(page.get_by_label("Rate")).to_have_value(EDITED)
    await page.get_by_label("Amount").fill(EDITED)
    await page.get_by_label("Fees").fill("[10.00]")
    await page.get_by_label("Reference").fill("4412e12")
    await button(page, "Approve with changes").click()
    assert await until(lambda: got(world)) == [AS_EDITED]
    await page.get_by_label("Message").fill("Now.")
    await button(page, "Send").click()
    await expect(page.locator("details.call pre").last).to_contain_text(f'"amount": {LONG}')
