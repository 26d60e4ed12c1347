"""A tool's `check` settles its write when that is in doubt."""

import asyncio

import pytest

from aw_runtime import ToolContext, tool
from tests.runtime.kit import Chat, call, calls
from tests.runtime.test_approved_calls import replays


def chat_with(find, fails=True, **settings):
    async def check(ctx: ToolContext, amount: int):
        ctx.deps.append(("check", amount, ctx.idempotency_key))
        return await find()

    @tool(effect="write", check=check)
    async def pay(ctx: ToolContext, amount: int):
        ctx.deps.append(("pay", amount, ctx.idempotency_key))
        if fails:
            raise ConnectionError

    return Chat([calls(call("pay", amount=5)), "done"], tools=[pay], **settings)


def giving(value):
    async def find():
        if isinstance(value, Exception):
            raise value
        return value

    return find


@pytest.mark.parametrize(
    ("found", "result"), [({"paid": "a@b.com"}, '{"paid":"[REDACTED_EMAIL]"}'), (0, "0"), (False, "false")]
)
async def test_what_the_check_finds_is_the_calls_result(found, result):
    chat = chat_with(giving(found), redact=["email"])
    assert (await chat.send("go")).response == "done"
    paid, checked = chat.refunds
    assert (checked, chat.results, replays(chat)) == (("check", *paid[1:]), [result], True)


@pytest.mark.parametrize(
    ("find", "said"),
    [
        (giving(None), "The tool's check found nothing."),
        (giving(KeyError("a secret")), "The tool's check raised KeyError."),
        (lambda: asyncio.Event().wait(), "The tool's check timed out."),
    ],
)
async def test_a_check_that_finds_nothing_leaves_it_to_a_person(find, said):
    chat = chat_with(find, limits={"tool_timeout": 0.2})
    parked = (await chat.send("go")).parked
    assert (parked["call"]["name"], parked["check"]) == ("pay", said)
    again = (await chat.resume(parked["id"], resolve={"retry": True})).parked
    assert [step for step, *_ in chat.refunds] == ["pay", "check", "pay", "check"]
    assert (await chat.resume(again["id"], resolve={"result": "paid"})).response == "done"
    assert replays(chat)


async def test_a_write_that_returned_is_not_checked():
    chat = chat_with(giving("found"), fails=False)
    await chat.send("go")
    assert [step for step, *_ in chat.refunds] == ["pay"]


async def test_a_method_may_be_the_check_of_a_method():
    class Bank:
        async def find(self, amount: int):
            return f"{type(self).__name__} has paid {amount}"

        @tool(effect="write", check=find)
        async def pay(self, amount: int):
            raise ConnectionError

    chat = Chat([calls(call("pay", amount=5)), "done"], tools=[Bank().pay])
    await chat.send("go")
    assert chat.results == ["Bank has paid 5"]


@pytest.mark.parametrize(
    ("effect", "check"), [("read", lambda amount: 1), ("write", "find"), ("write", lambda total: 1)]
)
def test_a_check_that_could_never_be_called_is_refused_where_it_is_written(effect, check):
    with pytest.raises(TypeError, match="check"):

        @tool(effect=effect, check=check)
        def pay(amount: int): ...
