"""A number reaches its tool with the digits that the model or the approver wrote."""

from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

from aw_runtime import Message, ToolCall, ToolContext, tool
from aw_runtime.core.codec import decode_turn, encode_turn
from aw_runtime.core.keys import signature
from aw_runtime.core.values import as_text, parse_json
from tests.runtime.kit import Chat, calls

WRITTEN = ["1.234567890123456789", "99999999999999.99", "19.90", "10.00", "0.1", "9" * 30]


class Line(BaseModel):
    model_config = ConfigDict(strict=True)

    price: Decimal
    day: date
    weight: float


@tool(effect="write", approval=lambda args, ctx: ctx.input == {"ask": True})
def pay(
    ctx: ToolContext,
    amount: Decimal | None,
    lines: list[Line],
    fees: dict[str, tuple[Annotated[Decimal, WithJsonSchema({"type": "number"})], str]],
    rate: float | str,
):
    ctx.deps.append(([amount, lines[0].price, fees["a"][0]], [rate, lines[0].weight], fees["a"][1]))


def payment(number):
    line = f'{{"price": {number}, "day": "2026-01-02", "weight": {number}}}'
    args = (
        f'{{"amount": {number}, "lines": [{line}], "fees": {{"a": [{number}, "4412e12"]}}, "rate": {number}}}'
    )
    return calls({"name": "pay", "args": args})


@pytest.mark.parametrize("ask", [False, True], ids=["at once", "approved"])
@pytest.mark.parametrize("number", WRITTEN)
async def test_a_decimal_has_its_digits_at_any_depth_and_a_float_is_a_float(number, ask):
    chat = Chat([payment(number), "ok"], [pay])
    if park := (await chat.send("go", input={"ask": ask})).parked:
        assert park["calls"][0]["args"]["amount"] == number
        await chat.resume(park["id"], approve=True)
    ((decimals, floats, reference),) = chat.refunds
    assert [*map(repr, decimals)] == [f"Decimal('{number}')"] * 3
    assert ([*map(repr, floats)], reference) == ([repr(float(number))] * 2, "4412e12")


async def test_hooks_see_floats_and_leave_the_digits_alone():
    class Cap:
        def after_model(self, answer, ctx):
            assert all(call.args["amount"] * 1.5 < 30 for call in answer.tool_calls)

    chat = Chat([payment("19.90"), "ok"], [pay], middleware=[Cap()], redact=["card"])
    await chat.send("go")
    assert str(chat.refunds[0][0][0]) == "19.90"


@pytest.mark.parametrize(
    ("written", "signed"),
    [
        ("19.90", "19.9"),
        ("150.00", "150"),
        ("1.5e2", "150"),
        ("1e22", "10000000000000000000000"),
        ("0.00000010", "1e-7"),
        ("99999999999999.990", "99999999999999.99"),
        ("99999999999999.98", "99999999999999.98"),
        ("99999999999999999.99", "99999999999999999.99"),
    ],
)
def test_a_key_goes_by_a_numbers_value(written, signed):
    assert (
        signature(ToolCall("c", "pay", parse_json(f'{{"a":{written}}}')))
        == b'["pay",{"a":%b}]' % signed.encode()
    )


def test_the_history_keeps_digits():
    args = '{"a":[19.90,1.234567890123456789,"19.90"]}'
    turn = [Message("user", "go"), Message("assistant", "", (ToolCall("c", "pay", parse_json(args)),))]
    assert as_text(decode_turn(encode_turn(turn))[1].tool_calls[0].args) == args


async def test_a_card_number_with_cents_is_still_redacted():
    chat = Chat(['{"a": 4111111111111111.00}'], output_schema={"type": "object"}, redact=["card"])
    assert (await chat.send("go")).data == {"a": "[REDACTED_CARD]"}


@pytest.mark.parametrize(
    ("hint", "written", "got"),
    [
        (int | Decimal, "99999999999999999.50", [Decimal("99999999999999999.50")]),
        (
            Annotated[Decimal, Field(multiple_of=Decimal("0.05"))],
            "99999999999999.85",
            [Decimal("99999999999999.85")],
        ),
        (Annotated[Decimal, Field(le=Decimal("99999999999999.98"))], "99999999999999.99", []),
        (Decimal | None, "4412e1234", []),
    ],
)
async def test_a_number_that_no_float_holds_arrives_exactly_or_is_refused(hint, written, got):
    @tool(effect="write")
    def refund(ctx: ToolContext, amount: hint):
        ctx.deps.append(amount)

    chat = Chat([calls({"name": "refund", "args": f'{{"amount": {written}}}'}), "ok"], tools=[refund])
    await chat.send("go")
    assert [*map(repr, chat.refunds)] == [*map(repr, got)]
