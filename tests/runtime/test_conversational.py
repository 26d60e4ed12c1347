import pytest

from aw_runtime import tool
from tests.runtime.kit import ADD, Chat, call, calls

BYE = call("end_conversation", final_message="Bye.")


@pytest.mark.parametrize(
    ("script", "reply", "reason"),
    [
        ([calls(BYE, text="Let me close this.")], "Bye.", "conversation_ended"),
        ([ADD, calls(call("refund", amount=1), BYE, call("refund", amount=2))], "Bye.", "conversation_ended"),
        ([calls(call("end_conversation"), text="So long.")], "So long.", "conversation_ended"),
        ([calls(call("end_conversation", final_message=None))], "", "conversation_ended"),
        ([calls(call("fail", how="tool")), ADD, calls(BYE)], "Bye.", "end_turn"),
        ([calls(BYE, stop="length"), "Sorry."], "Sorry.", "end_turn"),
    ],
)
async def test_how_a_conversation_ends(script, reply, reason):
    chat = Chat(script, conversational=True, limits={"max_iter": len(script)})
    result = await chat.send("That is all.")
    assert (result.success, result.response, result.stop_reason, chat.refunds) == (True, reply, reason, [])
    last_start = len(chat.kinds) - chat.kinds[::-1].index("model.started")
    assert "".join(event.get("text", "") for event in chat.events[last_start:]) == reply
    assert (await chat.send("One more thing.")).success


@pytest.mark.parametrize(
    ("asked", "reason"), [(True, "conversation_ended"), (False, "end_turn"), ("no", "end_turn")]
)
async def test_the_input_may_make_an_agent_conversational(asked, reason):
    result = await Chat([calls(BYE), "No such tool."], redact=["card"]).send(
        "hi", input={"conversational": asked}
    )
    assert result.stop_reason == reason


async def test_a_denied_call_keeps_a_conversation_open_and_a_side_turn_cant_end_it():
    chat = Chat(
        [calls(call("refund", amount=150)), calls(BYE)], conversational=True, on_text_while_parked="side_turn"
    )
    parked = await chat.send("Refund me.")
    assert (await chat.send("Bye then.")).stop_reason == "max_turn_requests"
    assert "end_conversation" not in [schema.name for schema in chat.model.requests[-1].tools]
    result = await chat.resume(parked.parked["id"], approve=False)
    assert (result.response, result.stop_reason) == ("Bye.", "end_turn")


async def test_an_agents_own_end_conversation_tool_wins():
    @tool(effect="read")
    def end_conversation(final_message: str):
        return "ours"

    chat = Chat([calls(BYE), "ok"], tools=[end_conversation], conversational=True)
    assert ((await chat.send("hi")).response, chat.results, len(chat.model.requests[0].tools)) == (
        "ok",
        ["ours"],
        1,
    )
