"""A customer confirms a call, and talks to a person, through each client."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.chat.conftest import SECRET, SHOP, token_for
from tests.chat.test_ag_ui import ASKED, open_thread, thread
from tests.chat.test_ai_sdk import LOAD, brief, open_chat, send
from tests.chat.test_playground import say
from tests.console.test_pages import button
from tests.harness.console import Console
from tests.harness.streams import kinds, listening
from tests.harness.support import AGENTS, open_support

EITHER_ANSWER = pytest.mark.parametrize("approved", [True, False])


@pytest.fixture
async def console(world):
    open_support(world)
    world.configure(SHOP_SECRET=SECRET)
    async with (console := Console(world, customers=[SHOP | {"agents": [*AGENTS]}])).http:
        await asyncio.gather(console.start(), world.start())
        yield console


def as_customer(name="cy"):
    return {"user": None, "headers": {"Authorization": f"Bearer {token_for(name)}"}}


@EITHER_ANSWER
async def test_the_ai_sdk_has_it_as_a_tool_approval_after_a_reload_too(world, console, node, approved):
    await open_chat(node, console, "mover", token_for("cy"))
    messages = await send(node)
    (part,) = messages[1]["parts"]
    assert (part["state"], part["input"], await node(LOAD)) == (
        "approval-requested",
        {"street": "Elm"},
        messages,
    )
    await open_chat(node, console, "mover", token_for("cy"), messages=messages)
    answer = {"id": part["approval"]["id"], "approved": approved}
    _, ended = await node(
        "chat.addToolApprovalResponse(answer).then(() => chat.sendMessage()).then(() => chat.messages)",
        answer=answer,
    )
    assert brief(ended)[0] == f"tool-move output-{'available' if approved else 'denied'}"
    assert (await node("chat.status"), len(world.effects("move")), brief((await node(LOAD))[1])) == (
        "ready",
        approved,
        brief(ended),
    )
    for messages in (await node("chat.messages"), await node(LOAD)):
        await node("ai.validateUIMessages({messages})", messages=messages)


@EITHER_ANSWER
async def test_ag_ui_has_it_as_an_interrupt(world, console, node, approved):
    await open_thread(node, console, "mover", ASKED, token=token_for("cy"))
    (interrupt,) = (await node("agent.go()"))[-1]["outcome"]["interrupts"]
    resume = [{"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": approved}}]
    for _ in range(2):
        assert (await node("agent.go({resume})", resume=resume))[-1]["type"] == "RUN_FINISHED"
        assert len(world.effects("move")) == approved
    assert (await thread(node))[:3] == [
        "hi",
        "move",
        "null" if approved else '{"error":"The call was denied."}',
    ]


async def test_only_that_customer_confirms_and_they_decide_nothing_else(world, console):
    route, park = (await console.post("/v1/turns", {"agent": "mover", "text": "hi"}, **as_customer())).park
    yes = park | {"approve": True}
    assert (await console.post(route, yes, "approver")).status == 403
    assert (await console.post(route, yes | {"as_customer": True}, "approver")).status == 403
    assert (await console.post(route, yes, **as_customer("di"))).status == 404
    assert (
        await console.post(route, yes | {"edit": {"c1": {"street": "Oak"}}}, **as_customer())
    ).status == 403
    assert "Nothing is waiting" in (await console.get("/inbox")).text
    assert (world.effects(), (await console.post(route, yes, **as_customer())).code) == ([], "ok")
    for agent in ("clerk", "medium"):
        route, park = (await console.post("/v1/turns", {"agent": agent, "text": "hi"}, **as_customer())).park
        assert (await console.post(route, park | {"approve": True}, **as_customer())).status == 403
    assert [effect["tool"] for effect in world.effects()] == ["move"]


async def test_the_playgrounds_user_stands_in_for_the_customer(world, console, browser):
    page = await browser(console, "/playground?agent=mover")
    await say(page, "I have moved.")
    await button(page, "Confirm").click()
    await expect(page.get_by_text("Approved by customer")).to_be_visible()


async def test_what_a_person_says_reaches_the_customers_events_and_messages(world, console, node):
    await open_chat(node, console, "greeter", token_for("cy"), chat="c")
    assert brief((await send(node))[1])[-1] == "data-with-human"
    (held,) = await console.runs(1)
    place = {
        "session": (await console.get(f"/v1/runs/{held['run_id']}")).json["session_id"],
        "tenant": "acme",
    }
    async with listening(console, "/v1/conversation/events", token=token_for("cy"), session="c") as stream:
        assert (
            await console.post("/v1/conversation/say", {"session": "c", "text": "Me."}, **as_customer())
        ).status == 403
        for _ in range(2):
            await console.post(
                "/v1/conversation/say",
                place | {"text": "Sam here."},
                "approver",
                headers={"Idempotency-Key": "k"},
            )
        await console.post("/v1/conversation/hand-back", place, "approver")
        await stream.up_to("person.handed_back")
    assert [event["text"] for event in stream.events if event["type"] == "person.said"] == ["Sam here."]
    assert ("approver" in str(stream.events), kinds(stream.events).count("input.message")) == (False, 1)
    assert brief((await node(LOAD))[-1])[0] == "Sam here."
    assert (await console.post("/v1/conversation/say", place | {"text": "Late."}, "approver")).status == 409
