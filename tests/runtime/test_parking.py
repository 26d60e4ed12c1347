import asyncio

import pytest

from aw_mock.dialects import history_fault
from aw_runtime import InvalidResume, tool
from aw_runtime.core.codec import encode_event
from aw_runtime.core.fold import fold
from aw_runtime.core.plan import plan
from aw_runtime.core.replay import first_divergence
from tests.runtime.kit import ADD, Chat, call, calls

USED = ADD | {"tokens_in": 30, "tokens_out": 3}
PRICES = {"input_per_mtok": 1000, "output_per_mtok": 10_000}


def budget(result):
    return tuple(result.parked[key] for key in ("budget", "limit", "observed"))


async def test_a_step_budget_parks_and_is_extended():
    chat = Chat([ADD, "4"], budgets={"max_steps": 1})
    parked = await chat.send("go")
    assert (parked.stop_reason, budget(parked), chat.kinds[-2]) == (
        "budget_exceeded",
        ("steps", 1, 1),
        "turn.parked",
    )
    before = list(chat._journal)
    with pytest.raises(InvalidResume, match="steps, tokens"):
        await chat.resume(parked.parked["id"], extend={"stepz": 2})
    assert chat._journal == before
    result = await chat.resume(parked.parked["id"], extend={"steps": 2})
    assert (result.response, result.iterations, len(result.trail)) == ("4", 2, 4)
    assert first_divergence(chat._journal) is None


@pytest.mark.parametrize(
    ("budgets", "expected"),
    [
        ({"max_tokens": 20}, ("tokens", 20, 33)),
        ({"max_cost_usd": 0.06}, ("cost_usd", 0.06, 0.06)),
        ({"max_steps": 1, "max_tokens": 1, "max_cost_usd": 0.01}, ("steps", 1, 1)),
        ({"max_tokens": 1, "max_cost_usd": 0.01}, ("tokens", 1, 33)),
    ],
)
async def test_budgets_are_checked_in_order_after_the_tools_have_run(budgets, expected):
    parked = await Chat([USED, "4"], budgets=budgets, pricing=PRICES).send("go")
    assert (budget(parked), parked.tool_calls_count) == (expected, 1)


async def test_wall_time_is_recorded_time_and_parked_time_doesnt_count():
    chat = Chat([ADD, "4"], budgets={"max_steps": 1, "max_wall_time_seconds": 45})
    await chat.resume((await chat.send("go")).parked["id"], extend={"steps": 1})
    events = chat._journal[: [event.type for event in chat._journal].index("resumed") + 1]
    events[-1].at += 3600
    assert type(plan(fold(events))).__name__ == "CallModel"
    events[0].at -= 50
    assert plan(fold(events)).details["budget"] == "wall_time_seconds"


async def test_prices_come_from_the_list_and_a_cost_budget_needs_one():
    script = [{"text": "ok", "tokens_in": 100_000, "tokens_out": 10_000}]
    result = await Chat(script, llm={"provider": "openai", "model": "gpt-4o-mini"}).send("go")
    assert result.cost_usd == pytest.approx(0.021)
    unknown = {"provider": "openai", "model": "home-made"}
    assert (await Chat(script, llm=unknown).send("go")).cost_usd is None
    with pytest.raises(ValueError, match="add `pricing`"):
        Chat(script, llm=unknown, budgets={"max_cost_usd": 1})


BATCH = calls(call("refund", amount=5), call("refund", amount=500), call("refund", amount="600"))


async def test_approval_is_decided_before_any_of_the_batch_runs():
    chat = Chat([BATCH, "done"])
    parked = await chat.send("go")
    assert (parked.stop_reason, chat.refunds) == ("approval_required", [])
    assert [made["call_id"] for made in parked.parked["calls"]] == ["c2", "c3"]
    result = await chat.resume(
        parked.parked["id"], approve={"c1": True, "c2": False, "c3": True}, reason="too much"
    )
    assert (result.success, chat.refunds, result.tool_calls_count) == (True, [5, 600], 2)
    assert result.trail[2] == {"kind": "tool_call_blocked", "name": "refund", "reason": "denied: too much"}
    assert chat.results[1] == '{"error":"denied: too much"}'


async def test_a_stale_approval_cant_approve_a_later_call():
    @tool(effect="write", approval=True)
    def delete():
        return "gone"

    chat = Chat([calls(call("delete")), calls(call("delete")), "done"], [delete])
    first = (await chat.send("go")).parked["id"]
    assert (await chat.resume(first, approve=True)).parked["id"] != first
    with pytest.raises(InvalidResume, match="Nothing is parked"):
        await chat.resume(first, approve=True)


@pytest.mark.parametrize(
    ("script", "answer"),
    [
        *(
            (BATCH, {"approve": bad})
            for bad in (None, "yes", 1, {"c2": True}, {"c4": True, "c2": True, "c3": True})
        ),
        (BATCH, {"approve": {"c2": "no", "c3": "no"}}),
        (BATCH, {"extend": {"steps": 1}}),
        *(
            (ADD, {"extend": bad})
            for bad in ({}, {"steps": 0}, {"steps": 1.5}, {"steps": True}, {"cost_usd": 1e999})
        ),
        *(
            (calls(call("refund", amount=1, then="other")), {"resolve": bad})
            for bad in ({}, {"retry": False}, {"retry": 1}, {"retry": True, "result": 1})
        ),
    ],
)
async def test_input_that_doesnt_fit_the_park_changes_nothing(script, answer):
    chat = Chat([script], budgets={"max_steps": 1})
    park_id = (await chat.send("go")).parked["id"]
    before = list(map(encode_event, chat._journal))
    with pytest.raises(InvalidResume):
        await chat.resume(park_id, **answer)
    assert list(map(encode_event, chat._journal)) == before


async def test_under_cancel_a_new_message_ends_an_approval_park_and_names_it():
    chat = Chat([BATCH, "done"], on_text_while_parked="cancel")
    first = await chat.send("first")
    assert ((await chat.send("second")).cancelled_run, first.cancelled_run) == (first.run_id, None)
    assert (chat.history[0].content, chat.refunds, history_fault(chat.history)) == ("first", [], None)
    assert chat.results == ['{"error":"not run: the turn ended first"}'] * 3


@pytest.mark.parametrize(
    ("then", "limits"),
    [("other", {}), ("exit", {}), ("hang", {"tool_timeout": 0.1})],
)
async def test_a_write_with_an_unknown_outcome_parks_until_a_person_says(then, limits):
    chat = Chat([calls(call("refund", amount=1, then=then)), "done"], limits=limits)
    parked = await chat.send("go")
    assert (parked.stop_reason, parked.parked["call"]["name"]) == ("needs_reconciliation", "refund")
    assert await chat.send("hello?") == parked
    again = await chat.resume(parked.parked["id"], resolve={"retry": True})
    assert (again.stop_reason, chat.refunds) == ("needs_reconciliation", [1, 1])
    result = await chat.resume(again.parked["id"], resolve={"result": {"refunded": 1}})
    assert (result.response, chat.refunds, chat.results) == ("done", [1, 1], ['{"refunded":1}'])
    assert first_divergence(chat._journal) is None


@pytest.mark.parametrize("then", ["finish", "hang"])
async def test_only_its_own_timeout_bounds_a_write(then):
    @tool(effect="write")
    async def slow():
        await (asyncio.sleep(0.3) if then == "finish" else asyncio.Event().wait())
        return "paid"

    result = await Chat(
        [calls(call("slow")), "done"], [slow], limits={"timeout": 0.1, "tool_timeout": 2}
    ).send("go")
    if then == "finish":
        assert (result.stop_reason, result.trail[1]["result"]) == ("timeout", "paid")
    else:
        assert (result.stop_reason, result.detail) == ("needs_reconciliation", "timed out after 2 s")
