"""The Vercel AI SDK's own client, against a console."""

import asyncio
from base64 import b64encode

import pytest

from tests.chat.conftest import token_for
from tests.harness.console import token_of
from tests.harness.waiting import until

NOTE = {
    "type": "file",
    "mediaType": "text/plain",
    "filename": "a.txt",
    "url": f"data:text/plain;base64,{b64encode(b'A note.').decode()}",
}
LOAD = "fetch(`${api}/${encodeURIComponent(id)}`, {headers: {Authorization: `Bearer ${token}`}})"
LOAD += ".then((response) => response.json())"


async def open_chat(node, console, agent, token=None, chat="a/b c", **options):
    api, token = f"{console.url}/v1/ai-sdk/{agent}", token or token_of("caller")
    await node(
        "chat = new Chat({api, token, id, ...options}); 0", api=api, token=token, id=chat, options=options
    )


async def send(node, text="hi", **more):
    return await node("chat.sendMessage(message).then(() => chat.messages)", message={"text": text, **more})


def brief(message):
    return [
        part.get("text") or " ".join(filter(None, (part["type"], part.get("state"))))
        for part in message["parts"]
    ]


async def test_a_chat_streams_calls_tools_parks_and_ends_and_reads_the_same_after_a_reload(
    world, console, node
):
    await open_chat(node, console, "clerk")
    asked, answer = await send(node, "Refund it.")
    tools = ["tool-track output-available", "tool-find output-available"]
    assert brief(answer) == [
        "Let me look.",
        *tools,
        "One moment.",
        "This request is waiting for approval.",
        "data-park",
    ]
    assert (answer["parts"][1]["input"], answer["parts"][2]["output"]) == ({"parcel": "P1"}, "found")
    assert (await node("chat.status"), await node(LOAD)) == ("ready", [asked, answer])
    assert await node("chat.resumeStream().then(() => chat.messages)") == [asked, answer]

    park = answer["parts"][-1]["data"]
    assert (park["reason"], park["calls"][0]["args"]) == ("approval_required", {"amount": 150})
    await console.post(f"/v1/runs/{answer['id']}/resume", {"park_id": park["id"], "approve": True})
    loaded = await node(LOAD)
    assert brief(loaded[1]) == [
        "Let me look.",
        *tools,
        "One moment.",
        "tool-refund output-available",
        "Refunded.",
    ]
    assert await node("chat.regenerate().then(() => chat.messages)") == loaded
    assert (len(world.effects("refund")), len(world.effects("find"))) == (1, 1)
    await node("ai.validateUIMessages({messages: chat.messages})")


async def test_a_reload_in_mid_answer_picks_the_answer_up(console, model, node):
    await open_chat(node, console, "dictated")
    await node("void chat.sendMessage({text: 'hi', files: [note]})", note=NOTE)
    await (answer := await model.asked()).say("One, ")
    await until(lambda: node("chat.lastMessage.parts[0]?.text === 'One, '"))
    await node("chat.stop()")
    messages = await node(LOAD)
    assert [message["role"] for message in messages] == ["user"]
    await open_chat(node, console, "dictated", messages=messages)
    await node("void (resumed = chat.resumeStream())")
    await until(lambda: node("chat.lastMessage.parts[0]?.text === 'One, '"))
    await answer.end("two.")
    assert brief((await node("resumed.then(() => chat.messages)"))[1]) == ["One, two."]
    assert (await node(LOAD))[0]["parts"] == [NOTE, {"type": "text", "text": "hi"}]
    assert "A note." in str(model.requests)


async def test_an_abandoned_answer_is_marked_as_withdrawn(console, model, node):
    await open_chat(node, console, "dictated")
    await node("void (sent = chat.sendMessage({text: 'hi'}))")
    await (answer := await model.asked()).say("Yes")
    await until(lambda: node("chat.lastMessage.parts[0]?.text === 'Yes'"))
    answer.cut()
    await (await model.asked()).end("No.")
    parts = await node("sent.then(() => chat.lastMessage.parts)")
    assert [(part["text"], part.get("providerMetadata")) for part in parts] == [
        ("Yes", {"aw": {"withdrawn": True}}),
        ("No.", None),
    ]


async def test_sources_errors_and_refusals_are_in_the_sdks_own_form(console, node):
    await open_chat(node, console, "librarian")
    assert (await send(node, "refund"))[1]["parts"][1] == {
        "type": "source-document",
        "sourceId": "1",
        "mediaType": "text/markdown",
        "title": "Refunds",
        "filename": "refunds.md",
    }
    await send(node, "changed", messageId=await node("chat.messages[0].id"))
    assert await node("chat.error.message") == "A message that has been sent can't be edited. Send a new one."
    for agent, token, error in (
        ("broken", None, "A tool failed, so the agent stopped."),
        ("nobody", None, "There is no agent called 'nobody'."),
        ("plain", "wrong", "That token isn't known."),
    ):
        await open_chat(node, console, agent, token, chat=agent)
        await send(node)
        assert await node("[chat.status, chat.error.message]") == ["error", error]


@pytest.mark.parametrize("body", [{"input": {"user_id": "bob"}}, {"history": [{"user": "a", "reply": "b"}]}])
async def test_a_customer_sees_only_what_is_shown_and_sets_nothing(console, node, body):
    await open_chat(node, console, "clerk", token_for("ann"), body=body)
    await send(node)
    assert "A customer can't give" in await node("chat.error.message")
    await open_chat(node, console, "clerk", token_for("ann"))
    _, track, find, *_, park = (messages := await send(node))[1]["parts"]
    assert (track["output"], find["input"], find["output"]) == ({"parcel": "P1", "of": "ann"}, {}, None)
    assert (park["data"]["calls"], await node(LOAD)) == ([{"call_id": "c3", "name": "refund"}], messages)


def posted(id_, **more):
    return {
        "id": "c",
        "messages": [{"id": id_, "role": "user", "parts": [{"type": "text", "text": "hi"}]}],
        **more,
    }


async def test_a_retry_in_mid_turn_is_ended_as_the_first_attempt_is(console, model):
    async with console.open("POST", "/v1/ai-sdk/dictated", json=posted("m")) as first:
        await (answer := await model.asked()).say("Hel")
        async with console.open("POST", "/v1/ai-sdk/dictated", json=posted("m")) as second:
            await answer.end("lo", "refund", amount=150)
            texts = [await first.text(), await second.text()]
    assert [("data-park" in text, text.endswith("data: [DONE]\n\n")) for text in texts] == [(True, True)] * 2


async def test_a_reloaded_chat_has_no_call_left_open_and_no_id_that_would_run_its_message_again(
    world, console
):
    request = await world.send("clerk", session="c", id="", find="gate")
    await world.running("find")
    await world.operate("cancel", "c")
    await world.answer(request)
    asked, answer = (await console.get("/v1/ai-sdk/clerk/c")).json
    assert [part["state"] for part in answer["parts"] if part["type"] == "tool-find"] == ["output-error"]
    again = await console.post("/v1/ai-sdk/clerk", posted(asked["id"], trigger="regenerate-message"))
    assert (again.status, len(world.effects("find"))) == (409, 1)


async def test_a_message_that_was_sent_again_after_a_failure_is_loaded_once(console, model):
    loading = asyncio.create_task(console.turn("dictated", session="other"))  # That may take over a second.
    await (await model.asked()).end("Loaded.")
    await loading
    await asyncio.gather(console.post("/v1/ai-sdk/dictated", posted("m", timeout=2)), model.asked())
    again = asyncio.create_task(console.post("/v1/ai-sdk/dictated", posted("m")))
    await (await model.asked()).end("Hello.")
    await again
    assert [brief(message) for message in (await console.get("/v1/ai-sdk/dictated/c")).json] == [
        ["hi"],
        ["Hello."],
    ]
