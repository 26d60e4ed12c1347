from types import SimpleNamespace as Hooks

import pytest

from aw_runtime import Message, Rejected
from tests.runtime.kit import ADD, Chat, call, calls


async def test_user_message_hooks_rewrite_in_listed_order():
    hooks = [Hooks(on_user_message=lambda text, ctx, n=n: text + n) for n in "12"]
    chat = Chat(["ok"], middleware=hooks)
    await chat.send("go")
    assert chat.history[0].content == "go12"


@pytest.mark.parametrize("hook", ["on_user_message", "before_model", "after_model"])
@pytest.mark.parametrize(
    ("error", "message"),
    [(Rejected("Not here."), "Not here."), (KeyError("a secret"), "The agent failed (KeyError).")],
)
async def test_a_hook_that_raises_fails_the_turn(hook, error, message):
    async def refuse(value, ctx):
        raise error

    chat = Chat([calls(call("refund", amount=1), text="private")], middleware=[Hooks(**{hook: refuse})])
    result = await chat.send("go")
    assert (result.success, result.error, result.trail, chat.refunds, chat.history) == (
        False,
        message,
        [],
        [],
        [],
    )
    assert result.iterations == (hook == "after_model")


async def test_before_model_edits_one_call_only_and_a_hidden_tool_cant_run():
    def narrow(request, ctx):
        if request.step == 0:
            request.messages.append(Message("user", "psst"))
            request.tools = [tool for tool in request.tools if tool.name == "add"]

    chat = Chat([calls(call("refund", amount=1)), "ok"], middleware=[Hooks(before_model=narrow)])
    await chat.send("go")
    assert [len(request.tools) for request in chat.model.requests] == [1, 3]
    assert ("user", "psst") in chat.model.shown(0)
    assert ("user", "psst") not in chat.model.shown(1)
    assert chat.refunds == []


async def test_after_model_edits_text_and_calls_and_so_stops_deltas():
    def edit(answer, ctx):
        answer.text = answer.text.replace("secret", "***")
        for made in answer.tool_calls:
            made.args["b"] = 40

    chat = Chat([ADD, "a secret"], middleware=[Hooks(after_model=edit)])
    result = await chat.send("go")
    assert (result.response, chat.results) == ("a ***", ["42"])
    assert "secret" not in str([result, chat.history, chat.events])
    assert "model.delta" not in chat.kinds


async def test_a_hook_may_set_skip_push_and_follow_up():
    def coach(answer, ctx):
        if answer.text == "draft":
            answer.skip_push, answer.follow_up = True, "Do better."

    chat = Chat(["draft", "final"], middleware=[Hooks(after_model=coach)])
    assert (await chat.send("go")).response == "final"
    assert [message.content for message in chat.history] == ["go", "Do better.", "final"]


async def test_a_follow_up_comes_after_the_batchs_results():
    def coach(answer, ctx):
        answer.follow_up = "Then sum up." if answer.tool_calls else None

    chat = Chat([ADD, "ok"], middleware=[Hooks(after_model=coach)])
    await chat.send("go")
    assert chat.model.shown()[-2:] == [("tool", "4"), ("user", "Then sum up.")]


@pytest.mark.parametrize(("item", "problem"), [(Hooks, "is a class"), (print, "one of the methods")])
def test_middleware_that_would_never_run_is_refused(item, problem):
    with pytest.raises(TypeError, match=problem):
        Chat(["ok"], middleware=[item])
