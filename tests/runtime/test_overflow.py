"""Results that overflow the context together are shortened, and the turn goes on."""

import pytest

from aw_runtime import Agent, ContextTooLong, tool
from aw_runtime.core.codec import decode_turn, encode_turn
from tests.runtime.kit import Chat, Spy, TeamChat, call, calls, member

PAGE = call("page", size=9000)


class Small(Spy):
    refusals = 0

    async def complete(self, request, on_text):
        if sum(len(message.content) for message in request.messages) > 12_000:
            self.refusals += 1
            raise ContextTooLong("too long")
        return await super().complete(request, on_text)

    @property
    def results(self):
        return [content for role, content in self.shown() if role == "tool"]


@tool(effect="write")
def page(size: int):
    return f"start {'x' * size} end"


def chat_with(*script):
    return Chat(Small([*script, "ok"]), [page])


@pytest.mark.parametrize("steps", [[calls(*[PAGE] * 4)], [calls(PAGE)] * 4], ids=["together", "one by one"])
async def test_each_result_keeps_its_start_and_end_and_the_record_keeps_it_whole(steps):
    chat = chat_with(*steps, *[calls(call("page", size=1))] * 5)
    done = await chat.send("go")
    assert (done.response, done.tool_calls_count, chat.model.refusals) == ("ok", 9, 2)
    for shown, kept in zip(chat.model.results[:4], chat.results, strict=False):
        assert (shown[:5], "[cut" in shown, shown[-3:], len(kept)) == ("start", True, "end", 9010)
        assert len(shown) > 2000


async def test_later_turns_remember_the_conversation_and_get_their_own_results_whole():
    chat = chat_with(calls(*[PAGE] * 4))
    for text in ("I am Ada", "again"):
        assert (await chat.send(text)).response == "ok"
        chat._turns[:] = [decode_turn(encode_turn(turn)) for turn in chat._turns]
    assert chat.model.shown()[0] == ("user", "I am Ada")
    later = chat_with(calls(call("page", size=3000)))
    later._turns = chat._turns
    await later.send("and now?")
    assert (later.model.shown()[0][1], len(later.model.results[-1]), later.model.refusals) == (
        "I am Ada",
        3010,
        0,
    )


async def test_the_last_turns_result_is_shortened_before_this_turns():
    chat = chat_with(calls(PAGE))
    await chat.send("one")
    await chat.send("two")
    assert [len(result) > 9000 for result in chat.model.results] == [False, True]


async def test_a_sub_agent_shortens_its_own_results_and_not_its_callers_history():
    aide = Agent(agent_id="aide", model=Small([calls(*[PAGE] * 4), "Read."]), tools=[page])
    lead = member("lead", calls(call("ask_aide", task="Read.")), "ok", tools=[aide])
    chat = TeamChat(lead)
    for text in ("one", "two"):
        await chat.send(text)
    assert (chat.results, lead.model.shown()[0]) == (["Read."] * 2, ("user", "one"))
