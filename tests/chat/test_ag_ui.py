"""AG-UI's own client, which checks the order of the events, against a console."""

from base64 import b64encode

import pytest

from tests.chat.conftest import token_for
from tests.harness.console import token_of
from tests.harness.waiting import until

ASKED = {"id": "m1", "role": "user", "content": "hi"}


async def open_thread(node, console, agent, *messages, token=None):
    api, token = f"{console.url}/v1/ag-ui/{agent}", token or token_of("caller")
    await node(
        "agent = new Agent({api, token, id: 't', messages}); 0", api=api, token=token, messages=messages
    )


async def thread(node):
    return [m.get("content") or m["toolCalls"][0]["function"]["name"] for m in await node("agent.messages")]


async def test_a_thread_streams_calls_tools_parks_and_ends_and_a_retry_runs_nothing(world, console, node):
    await open_thread(node, console, "clerk", ASKED)
    *_, park, finished = await node("agent.go()")
    so_far = ["hi", "Let me look.", "track", '{"parcel":"P1","of":null}', "find", "found", "One moment."]
    assert await thread(node) == [*so_far, "This request is waiting for approval."]
    assert (park["name"], park["value"]["reason"], finished["type"]) == (
        "park",
        "approval_required",
        "RUN_FINISHED",
    )

    await world.operate("resume", "t", park_id=park["value"]["id"], approve=True)
    await node("agent.go()")
    assert await thread(node) == [*so_far, "refund", '{"refunded":true}', "Refunded."]
    live = await node("agent.messages")
    await open_thread(node, console, "clerk")
    await node("agent.go()")
    assert (await node("agent.messages"), len(world.effects("refund"))) == (live, 1)


async def test_an_abandoned_answer_is_taken_back_and_a_reload_picks_the_turn_up(console, model, node):
    note = {
        "type": "document",
        "source": {"type": "data", "mimeType": "text/plain", "value": b64encode(b"A note.").decode()},
    }
    await open_thread(node, console, "dictated", ASKED | {"content": [{"type": "text", "text": "hi"}, note]})
    await node("first = agent; void (sent = agent.go())")
    await (answer := await model.asked()).say("Yes")
    await until(lambda: node("agent.messages[1]?.content === 'Yes'"))
    await open_thread(node, console, "dictated")
    await node("void (reopened = agent.go())")
    await until(lambda: node("agent.messages[1]?.content === 'Yes'"))
    answer.cut()
    await (await model.asked()).end("No.")
    await node("Promise.all([sent, reopened])")
    assert (await thread(node), await node("first.messages.slice(1).map((m) => m.content)")) == (
        ["hi", "No."],
        ["No."],
    )
    assert "A note." in str(model.requests)


async def test_sources_errors_and_refusals_are_in_the_protocols_own_form(console, node):
    await open_thread(node, console, "librarian", ASKED | {"content": "refund"})
    assert (await node("agent.go()"))[-2]["value"] == [{"source": "refunds.md", "heading": "Refunds"}]
    await open_thread(node, console, "broken", ASKED | {"id": "m2"})
    assert (await node("agent.go()"))[-1] == {
        "type": "RUN_ERROR",
        "message": "A tool failed, so the agent stopped.",
        "code": "invoke_failed",
    }
    await open_thread(node, console, "plain", ASKED, token=token_for("ann"))
    with pytest.raises(RuntimeError, match=r"HTTP 403.*can't give `input`"):
        await node("agent.go({forwardedProps: {input: {user_id: 'bob'}}})")
