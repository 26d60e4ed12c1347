"""A person takes a conversation over, answers in it, and hands it back."""

import pytest

from tests.runtime.kit import Chat, TeamChat, call, calls, member

TRANSFER = calls(call("transfer_to_human", summary="Wants a person."))


async def test_no_model_is_called_while_a_person_has_it_and_afterwards_the_model_sees_all():
    chat = Chat([TRANSFER], human_handoff=True)
    assert (await chat.send("A person, please")).stop_reason == "with_human"
    stored = await chat.send("Hello?")
    assert (stored.response, stored.stop_reason, len(chat.model.requests)) == ("", "with_human", 1)
    await chat.say("Sam here.", by="sam")
    await chat.send("Thanks")
    await chat.hand_back(by="sam")
    await chat.send("And now?")
    assert [text for _, text in chat.model.shown()][4:] == [
        "Hello?",
        "(A member of our staff has the conversation, and wrote the next reply.)",
        "Sam here.",
        "Thanks",
        "(Our member of staff has handed the conversation back to you.)",
        "Understood.",
        "And now?",
    ]


async def test_the_tool_is_offered_only_with_human_handoff_and_never_to_a_sub_agent():
    aide = member("aide", "ok", human_handoff=True)
    lead = member("lead", calls(call("ask_aide", task="Do it.")), "done", tools=[aide], human_handoff=True)
    await TeamChat(lead).send("go")
    await (plain := Chat(["ok"])).send("go")
    offered = [
        [each.name for each in model.requests[0].tools] for model in (lead.model, aide.model, plain.model)
    ]
    assert ["transfer_to_human" in names for names in offered] == [True, False, False]


async def test_nobody_speaks_in_a_conversation_that_has_not_been_taken_over():
    chat = Chat(["Hello."], redact=["email"])
    await chat.send("hi")
    for act in (lambda: chat.say("Sam here.", by="sam"), lambda: chat.hand_back(by="sam")):
        with pytest.raises(ValueError, match="Take it over first"):
            await act()
    with pytest.raises(ValueError, match="`by`"):
        await chat.take_over(by=" ")
    await chat.take_over(by="sam")
    await chat.say("Write to a@b.com", by="sam")
    assert chat.history[-1].content == "Write to [REDACTED_EMAIL]"


async def test_a_message_to_a_person_does_not_end_the_run_that_is_parked():
    chat = Chat([calls(call("refund", amount=150)), "Refunded."])
    parked = (await chat.send("Refund it")).parked
    await chat.take_over(by="sam")
    assert (await chat.send("Any news?")).stop_reason == "with_human"
    assert ((await chat.resume(parked["id"], approve=True)).response, chat.refunds) == ("Refunded.", [150])
    assert (await chat.send("Thanks")).stop_reason == "with_human"


async def test_a_sub_agent_works_after_a_takeover():
    chat = TeamChat(
        member("lead", calls(call("ask_aide", task="Do it.")), "done", tools=[member("aide", "ok")])
    )
    await chat.take_over(by="sam")
    await chat.hand_back(by="sam")
    await chat.send("go")
    assert chat.results == ["ok"]


async def test_a_transfer_needs_no_answer_that_fits_the_output_schema():
    chat = Chat([TRANSFER, "no JSON"], human_handoff=True, output_schema={"type": "object"})
    assert ((await chat.send("go")).stop_reason, len(chat.model.requests)) == ("with_human", 1)
