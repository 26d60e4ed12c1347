"""What runs after a decision is what the approver was shown, and nothing that they denied."""

import uuid
from dataclasses import replace
from datetime import date
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr, create_model

from aw_runtime import InvalidResume, ToolContext, Wait, tool
from aw_runtime.core.codec import decode_journal, encode_event
from aw_runtime.core.replay import first_divergence
from tests.runtime.kit import Chat, TeamChat, call, calls, member, refund

BOTH = calls(call("refund", amount=150), call("add", a=1, b=1), call("refund", amount=90))


def redeploy(chat, new):
    """As a reload of the pack does."""
    for agent in chat._team.values():
        agent._toolkit.tools[new.schema.name] = new


def replays(chat):
    return first_divergence(decode_journal(b"".join(map(encode_event, chat._journal)))) is None


def wire(default=5, approval=True):
    @tool(effect="write", approval=approval)
    async def wire(ctx: ToolContext, to: str, amount: int = default):
        ctx.deps.append((to, amount))

    return wire


@pytest.mark.parametrize(
    ("approve", "paid"),
    [
        (True, [150, 90]),
        (False, []),
        ({"c1": False}, []),
        ({"c1": False, "c3": True}, [90]),
        ({"c1": True}, [150, 90]),
        ({"c1": True, "c3": False}, [150]),
    ],
)
async def test_a_denial_stops_the_batchs_other_effects_unless_they_are_named(approve, paid):
    chat = Chat([BOTH, "done"])
    parked = (await chat.send("go")).parked
    assert parked["also"] == [{"call_id": "c3", "name": "refund", "args": {"amount": 90, "then": ""}}]
    result = await chat.resume(parked["id"], approve=approve, reason="fraud")
    assert (result.response, chat.refunds, chat.results[1], replays(chat)) == ("done", paid, "2", True)
    assert ("fraud" in chat.results[2]) == (90 not in paid)


@pytest.mark.parametrize("approve", [{"c3": True}, {"c1": True, "c2": True}, {"c1": True, "c3": "yes"}])
async def test_a_decision_names_each_call_that_waits_and_no_read(approve):
    chat = Chat([BOTH, "done"])
    with pytest.raises(InvalidResume, match="c1"):
        await chat.resume((await chat.send("go")).parked["id"], approve=approve)


async def test_a_denial_stops_a_task_for_a_sub_agent():
    aide = member("aide", calls(call("refund", amount=90)), "paid", tools=[refund])
    batch = calls(call("refund", amount=150), call("ask_aide", task="Pay 90."))
    chat = TeamChat(member("lead", batch, "done", tools=[refund, aide]))
    parked = (await chat.send("go")).parked
    assert [other["name"] for other in parked["also"]] == ["ask_aide"]
    assert (await chat.resume(parked["id"], approve=False)).response == "done"
    assert (chat.refunds, replays(chat)) == ([], True)


@pytest.mark.parametrize(("approve", "paid"), [(True, [150, 90]), (False, [])])
async def test_a_sub_agents_denial_stops_the_effects_that_its_caller_had_planned(approve, paid):
    aide = member("aide", calls(call("refund", amount=150)), "over", tools=[refund])
    batch = calls(call("ask_aide", task="Pay 150."), call("refund", amount=90))
    chat = TeamChat(member("lead", batch, "done", tools=[refund, aide]))
    parked = (await chat.send("go")).parked
    assert [other["args"]["amount"] for other in parked["also"]] == [90]
    assert (await chat.resume(parked["id"], approve=approve)).response == "done"
    assert (chat.refunds, replays(chat)) == (paid, True)


@pytest.mark.parametrize("edit", [None, {"c1": {"to": "bob"}}])
async def test_a_default_is_shown_and_is_what_the_tool_gets_though_it_changes_during_the_park(edit):
    chat = Chat([calls(call("wire", to="bob")), "done"], [wire(5)])
    parked = (await chat.send("go")).parked
    assert parked["calls"][0]["args"] == {"to": "bob", "amount": 5}
    redeploy(chat, wire(5000))
    await chat.resume(parked["id"], approve=True, edit=edit)
    assert (chat.refunds, replays(chat)) == ([("bob", 5)], True)


async def test_calls_beside_an_approval_keep_the_defaults_that_were_shown():
    batch = calls(call("refund", amount=150), call("wire", to="bob"))
    chat = Chat([batch, "done"], [refund, wire(5, approval=False)])
    parked = (await chat.send("go")).parked
    redeploy(chat, wire(5000, approval=False))
    await chat.resume(parked["id"], approve=True)
    assert chat.refunds == [150, ("bob", 5)]


async def test_a_parameter_that_the_tool_gains_during_the_park_is_put_to_the_approver():
    @tool(effect="write", approval=True)
    async def with_a_fee(ctx: ToolContext, to: str, amount: int = 5, fee: int = 900):
        ctx.deps.append((to, amount, fee))

    chat = Chat([calls(call("wire", to="bob")), "done"], [wire(5)])
    parked = (await chat.send("go")).parked
    redeploy(chat, replace(with_a_fee, schema=replace(with_a_fee.schema, name="wire")))
    again = (await chat.resume(parked["id"], approve=True)).parked
    assert (again["calls"][0]["args"], chat.refunds) == ({"to": "bob", "amount": 5, "fee": 900}, [])
    await chat.resume(again["id"], approve=True)
    assert (chat.refunds, replays(chat)) == ([("bob", 5, 900)], True)


async def test_a_call_that_has_come_to_need_approval_parks():
    batch = calls(call("refund", amount=150), call("wire", to="bob"))
    chat = Chat([batch, "done"], [refund, wire(approval=False)])
    parked = (await chat.send("go")).parked
    redeploy(chat, wire(approval=lambda args, ctx: args["amount"] > 1))
    again = (await chat.resume(parked["id"], approve=True)).parked
    assert ([made["name"] for made in again["calls"]], chat.refunds) == (["wire"], [])
    await chat.resume(again["id"], approve=True)
    assert (chat.refunds, replays(chat)) == ([150, ("bob", 5)], True)


async def test_approval_rules_are_asked_again_after_a_wait():
    @tool(effect="read")
    async def nap():
        return Wait(timeout=60)

    chat = Chat([calls(call("nap"), call("wire", to="bob")), "done"], [nap, wire(approval=False)])
    await chat.send("go")
    redeploy(chat, wire(approval=True))
    assert ((await chat.time_out()).stop_reason, chat.refunds) == ("approval_required", [])


class Money(BaseModel):
    amount: int
    currency: str = "USD"
    note: str | None = "none"


class Line(BaseModel):
    sku: str
    count: int = 1


def approving(annotation, *default):
    """A tool with one parameter, which keeps what it is given."""

    async def pay(ctx: ToolContext, value):
        ctx.deps.append(value)

    pay.__annotations__["value"], pay.__defaults__ = annotation, default
    return tool(effect="write", approval=True)(pay)


@pytest.mark.parametrize(
    ("annotation", "written", "shown", "got"),
    [
        (int, "7", 7, 7),
        (date, "2026-01-02", "2026-01-02", date(2026, 1, 2)),
        (Money, {"amount": 1, "odd": 2}, {"amount": 1, "currency": "USD", "note": "none"}, Money(amount=1)),
        (list[Line], [{"sku": "a"}], [{"sku": "a", "count": 1}], [Line(sku="a")]),
        (Annotated[int, AfterValidator(lambda dollars: dollars * 100)], 7, 7, 700),
        (SecretStr, "hunter2", "hunter2", SecretStr("hunter2")),
    ],
    ids=["coerced", "date", "nested", "list", "validator", "secret"],
)
async def test_showing_the_arguments_changes_nothing_that_the_tool_gets(annotation, written, shown, got):
    chat = Chat([calls(call("pay", value=written)), "done"], [approving(annotation)])
    parked = (await chat.send("go")).parked
    await chat.resume(parked["id"], approve=True)
    assert (parked["calls"][0]["args"], chat.refunds) == ({"value": shown}, [got])


@pytest.mark.filterwarnings("ignore:Default value")
@pytest.mark.parametrize("default", [None, object()], ids=["outside its type", "not JSON"])
async def test_a_default_that_couldnt_be_sent_is_still_what_the_tool_gets(default):
    chat = Chat([calls(call("pay")), "done"], [approving(str, default)])
    result = await chat.resume((await chat.send("go")).parked["id"], approve=True)
    assert (result.response, chat.refunds) == ("done", [default])


async def test_a_default_that_is_made_anew_is_made_once_and_other_fields_stay_unset():
    class Changes(BaseModel):
        reference: str = Field(default_factory=lambda: uuid.uuid4().hex)
        name: str | None = None
        email: str | None = None

    chat = Chat([calls(call("pay", value={"name": "Ann"})), "done"], [approving(Changes)])
    parked = (await chat.send("go")).parked
    await chat.resume(parked["id"], approve=True)
    reference = parked["calls"][0]["args"]["value"]["reference"]
    assert chat.refunds[0].model_dump(exclude_unset=True) == {"name": "Ann", "reference": reference}


async def test_a_tool_that_has_only_a_schema_is_sent_the_defaults_that_were_shown():
    sent = []

    async def invoke(args, *_):
        sent.append(args)

    inner = {"type": "object", "properties": {"currency": {"type": "string", "default": "JPY"}}}
    fields = {
        "amount": {"default": 5},
        "note": {"type": "string", "default": None},
        "in": {"$ref": "#/$defs/in"},
    }
    schema = replace(wire().schema, parameters={"properties": fields, "$defs": {"in": inner}})
    remote = replace(wire(), schema=schema, parse=dict, invoke=invoke, fill_defaults=None)
    chat = Chat([calls(call("wire", **{"in": {}})), "done"], [remote])
    parked = (await chat.send("go")).parked
    await chat.resume(parked["id"], approve=True)
    assert sent == [parked["calls"][0]["args"]] == [{"in": {"currency": "JPY"}, "amount": 5}]


YEN = {"amount": 9000, "currency": "JPY"}


@pytest.mark.parametrize(
    ("annotation", "written", "edit", "got"),
    [
        (Money, YEN, {"amount": 8000}, Money(amount=8000, currency="JPY")),
        (Money, YEN, {"note": None}, Money(**YEN, note=None)),
        (Money | None, YEN, None, None),
        (Money | None, None, {"amount": 1}, Money(amount=1)),
        (dict[str, Money], {"a": YEN}, {"a": {"amount": 1}}, {"a": Money(amount=1, currency="JPY")}),
        (dict[str, int], {"a": 1}, {"b": 2}, {"a": 1, "b": 2}),
        (list[Line], [{"sku": "a", "count": 2}], [{"sku": "b"}], [Line(sku="b")]),
    ],
)
async def test_an_edit_is_merged_at_every_depth(annotation, written, edit, got):
    chat = Chat([calls(call("pay", value=written)), "done"], [approving(annotation)])
    parked = (await chat.send("go")).parked
    result = await chat.resume(parked["id"], approve=True, edit={"c1": {"value": edit}})
    assert (result.response, chat.refunds, replays(chat)) == ("done", [got], True)


async def test_an_edit_of_a_default_object_keeps_its_other_fields():
    chat = Chat([calls(call("pay")), "done"], [approving(Money, Money(**YEN))])
    await chat.resume(
        (await chat.send("go")).parked["id"], approve=True, edit={"c1": {"value": {"note": "a"}}}
    )
    assert chat.refunds == [Money(**YEN, note="a")]


@pytest.mark.parametrize(
    ("annotation", "written", "edit", "named"),
    [
        (Money, YEN, {"amont": 1}, "`value.amont`"),
        (Money, YEN | {"amont": 2}, {"amont": 1}, "`value.amont`"),
        (Money | Line, YEN, {"count": 2}, "`value.count`"),
        (dict[str, Money], {"a": YEN}, {"a": {"amont": 1}}, "`value.a.amont`"),
        (list[Line], [], [{"sku": "a", "cont": 2}], "`value.0.cont`"),
        (Money, YEN, {"currency": None}, "currency"),
    ],
)
async def test_an_edit_that_the_tool_wouldnt_get_is_refused(annotation, written, edit, named):
    chat = Chat([calls(call("pay", value=written)), "done"], [approving(annotation)])
    parked = (await chat.send("go")).parked
    with pytest.raises(InvalidResume, match=named):
        await chat.resume(parked["id"], approve=True, edit={"c1": {"value": edit}})
    assert chat.refunds == []


def transfer(default, kind):
    """A tool whose nested `amount` has that default, beside something that makes its arguments hard to write out."""
    cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]
    fields = {
        "a null outside its type": {"amount": (int, default), "memo": (str, None)},
        "a validator beside it": {"amount": (int, default), "fee": (cents, 0)},
        "a validator that the default skips": {"amount": (cents, default)},
    }[kind]
    return approving(list[create_model("Transfer", to=(str, ...), **fields)])


@pytest.mark.parametrize(
    "kind", ["a null outside its type", "a validator beside it", "a validator that the default skips"]
)
async def test_no_default_that_changes_during_the_park_is_paid_unseen(kind):
    chat = Chat([calls(call("pay", value=[{"to": "bob"}])), "done"], [transfer(5, kind)])
    parked = (await chat.send("go")).parked
    assert parked["calls"][0]["args"]["value"][0]["amount"] == 5
    redeploy(chat, transfer(5000, kind))
    if again := (await chat.resume(parked["id"], approve=True)).parked:
        assert chat.refunds == []
        await chat.resume((parked := again)["id"], approve=True)
    assert (chat.refunds[0][0].amount, replays(chat)) == (
        parked["calls"][0]["args"]["value"][0]["amount"],
        True,
    )


async def test_a_parameter_that_another_call_of_the_batch_gains_is_put_to_the_approver():
    @tool(effect="write")
    async def before(to: str):
        pass

    batch = calls(call("refund", amount=150), call("wire", to="bob"))
    chat = Chat([batch, "done"], [refund, replace(before, schema=replace(before.schema, name="wire"))])
    parked = (await chat.send("go")).parked
    redeploy(chat, wire(5000, approval=False))
    again = (await chat.resume(parked["id"], approve=True)).parked
    assert (again["calls"][0]["args"], chat.refunds) == ({"to": "bob", "amount": 5000}, [])


async def test_a_set_that_is_written_out_in_another_order_is_approved_once():
    chat = Chat([calls(call("pay", value=[7, 15])), "done"], [approving(set[int])])
    result = await chat.resume((await chat.send("go")).parked["id"], approve=True)
    assert (result.response, chat.refunds) == ("done", [{7, 15}])
