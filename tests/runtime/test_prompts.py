"""What a model was given is rebuilt exactly from the journal and the history, and is stored only once."""

import json
from dataclasses import asdict, replace

import pytest

from aw_runtime.core.codec import decode_journal, decode_turn, encode_event, encode_turn
from aw_runtime.core.messages import Message
from aw_runtime.core.prompts import model_calls, rebuild
from tests.runtime.kit import ADD, Chat, TeamChat, add, call, calls, member
from tests.runtime.test_overflow import PAGE, chat_with


class Meddler:
    async def before_model(self, request, ctx):
        request.system_prompt += " Today is Monday."
        request.messages[0].content += " (seen by ann@example.com)"
        request.messages.insert(0, Message("user", "A note from a hook."))
        request.messages.insert(1, Message("assistant", "Noted."))
        request.tools = [replace(request.tools[0], description="Sums."), *request.tools[2:]]


def team():
    aide, expert = (
        member("aide", ADD, "Four.", tools=[add]),
        member("expert", "Yes.", system_prompt="Be expert."),
    )
    script = calls(call("ask_aide", task="Add.")), calls(call("transfer_to_expert"))
    chat = TeamChat(lead := member("lead", *script, tools=[aide], handoffs=[expert]))
    chat.model = lead.model
    aide.model.requests = expert.model.requests = lead.model.requests
    return chat


CHATS = {
    "plain": lambda: Chat([ADD, "Four."], system_prompt="Be brief."),
    "a short history": lambda: Chat([ADD, "Four."], limits={"max_history_turns": 1}),
    "a summary": lambda: Chat(["Yes."], limits={"max_history_turns": 2, "compact_at_tokens": 1000}),
    "hooks": lambda: Chat([ADD, ADD, "Four."], middleware=[Meddler()]),
    "results that are cut": lambda: chat_with(calls(*[PAGE] * 4), calls(call("page", size=1))),
    "facts": lambda: Chat(
        [calls(call("save_memory", fact="Likes tea.")), "Yes."], memory={"long_term": True}
    ),
    "a refusal": lambda: Chat([ADD, {"text": "No.", "stop": "refusal"}]),
    "a team": team,
}


def stored(chat):
    return b"".join(map(encode_event, chat._journal))


def prompts_of(chat):
    events, turns = decode_journal(stored(chat)), [decode_turn(encode_turn(turn)) for turn in chat._turns]
    return [rebuild(given, events[:place], turns[: given.turns]) for place, given in model_calls(events)]


def as_json(request):
    def fields(item):
        return {name: value for name, value in asdict(item).items() if value is not None}

    given = {"messages": [*map(fields, request.messages)], "tools": [*map(fields, request.tools)]}
    return json.loads(json.dumps({"system_prompt": request.system_prompt, **given}))


@pytest.mark.parametrize("name", CHATS)
async def test_each_call_is_rebuilt_as_the_model_got_it(name):
    chat = CHATS[name]()
    for number in range(5):
        chat.model.requests.clear()
        await chat.send(f"Some tea, number {number}?")
        assert prompts_of(chat) == [as_json(request) for request in chat.model.requests if request.step >= 0]


async def test_a_resumed_run_shows_the_side_turn_only_in_its_later_calls():
    chat = Chat([calls(call("refund", amount=150)), "Paid."])
    parked = await chat.send("Refund it.")
    await chat.send("Any news?")
    await chat.resume(parked.parked["id"], approve=True)
    assert prompts_of(chat) == [as_json(chat.model.requests[place]) for place in (0, -1)]


async def test_a_journal_has_each_schema_and_each_hooks_message_once_and_no_earlier_turn():
    chat = CHATS["hooks"]()
    for text in ("The first.", "The second.", "The third."):
        await chat.send(text)
    assert [
        stored(chat).count(text) for text in (b"Add two numbers", b"A note from a hook", b"The second")
    ] == [1, 1, 0]


async def test_what_a_hook_adds_is_redacted_in_the_journal():
    chat = Chat(["Yes."], middleware=[Meddler()], redact=["email"])
    await chat.send("Hello")
    assert ("ann@example.com" in str(chat.model.shown()), b"ann@example.com" in stored(chat)) == (True, False)
