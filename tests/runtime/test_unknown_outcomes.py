"""An idempotent call keeps its key until one attempt has a known outcome."""

import asyncio

import pytest

from aw_runtime import ToolContext, ToolError, Wait, tool
from aw_runtime.core.codec import decode_turn, encode_turn
from aw_runtime.engine.tool_types import UnsureError
from tests.runtime.kit import Chat, TeamChat, call, calls, member

PUT = calls(call("put", amount=5))


def putter(*outcomes):
    left = [*outcomes]

    @tool(effect="idempotent")
    async def put(ctx: ToolContext, amount: float, currency: str = "USD"):
        ctx.deps.append(ctx.idempotency_key)
        outcome = left.pop(0) if left else "ok"
        if outcome == "hang":
            await asyncio.Event().wait()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return put


def pattern(keys):
    """A letter for each key, such as `aab`."""
    return "".join("abcdef"[[*dict.fromkeys(keys)].index(key)] for key in keys)


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ([], "abc"),
        ([ToolError("declined")], "abc"),
        ([ConnectionResetError()], "aab"),
        ([ConnectionResetError(), KeyError()], "aaa"),
        (["hang"], "aab"),
        ([UnsureError("the server's handler failed")], "aab"),
        (["ok", ConnectionResetError()], "abb"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("script", [[PUT] * 3, [calls(*PUT["tool_calls"] * 3)]], ids=["steps", "one batch"])
async def test_the_same_call_keeps_its_key_while_its_outcome_is_unknown(script, outcomes, expected):
    chat = Chat([*script, "done"], [putter(*outcomes)], limits={"tool_timeout": 0.2})
    await chat.send("go")
    assert pattern(chat.refunds) == expected


@pytest.mark.parametrize(
    ("again", "expected"),
    [
        ({"amount": 5.0}, "aa"),
        ({"amount": "5"}, "aa"),
        ({"currency": "USD", "amount": 5}, "aa"),
        ({"amount": 6}, "ab"),
    ],
)
async def test_a_call_is_the_same_if_the_tool_gets_the_same_arguments(again, expected):
    chat = Chat([PUT, calls(call("put", **again)), "done"], [putter(OSError())])
    await chat.send("go")
    assert pattern(chat.refunds) == expected


@pytest.mark.parametrize("outcome", [OSError(), "hang"], ids=["it raises", "its turn times out"])
async def test_an_unsettled_call_keeps_its_key_in_a_later_turn(outcome):
    chat = Chat([PUT, "done"], [putter(outcome)], limits={"timeout": 1})
    await chat.send("pay")
    script, chat.model._script = chat.model._script, chat.model._script[1:]
    await chat.send("a turn with no call")
    chat._turns[:] = [decode_turn(encode_turn(turn)) for turn in chat._turns]
    chat.model._script = script
    await chat.send("try again")
    await chat.send("pay a second time")
    assert pattern(chat.refunds) == "aab"


async def test_a_wait_that_times_out_has_no_known_outcome():
    chat = Chat([PUT, PUT, "done"], [putter(Wait(timeout=60))])
    await chat.send("go")
    await chat.time_out()
    assert pattern(chat.refunds) == "aa"


async def test_a_caller_that_repeats_its_sub_agents_call_has_that_calls_key():
    put = putter(OSError())
    aide = member("aide", PUT, "It failed.", tools=[put])
    chat = TeamChat(member("lead", calls(call("ask_aide", task="Pay.")), PUT, "done", tools=[put, aide]))
    await chat.send("go")
    assert pattern(chat.refunds) == "aa"


async def test_a_write_that_may_have_happened_needs_approval_in_a_later_turn_until_it_is_settled():
    outcomes = [UnsureError("the server's handler failed")]

    @tool(effect="write")
    async def put(ctx: ToolContext, amount: float):
        ctx.deps.append(ctx.idempotency_key)
        if outcomes:
            raise outcomes.pop()

    chat = Chat([PUT, "done"], [put])
    await chat.send("pay")
    parked = (await chat.send("try again")).parked
    assert ("may have happened" in parked["calls"][0]["warning"], len(chat.refunds)) == (True, 1)
    await chat.resume(parked["id"], approve=True)
    assert ((await chat.send("pay a second time")).response, pattern(chat.refunds)) == ("done", "aab")
