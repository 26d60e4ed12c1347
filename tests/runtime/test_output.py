"""An agent with an `output_schema` gives data that fits it, however its turn ends."""

from typing import Annotated

import pytest
from pydantic import Field

from aw_runtime import InvalidResume, ToolContext, Wait, tool
from aw_runtime.core.output import read_output
from tests.runtime.kit import Chat, TeamChat, call, calls, member

CENTS = {"multipleOf": 0.01}
SCHEMA = {"type": "object", "properties": {"paid": {"type": "number"}}, "required": ["paid"]}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("schema", "text", "fits"),
    [
        *(
            (CENTS, text, True)
            for text in ("19.99", "0.07", "-4.35", "7", "99999999999999.99", "1e300", "true")
        ),
        *((CENTS, text, False) for text in ("19.995", "19.990000000000000001", "1e-300")),
        ({"multipleOf": 3}, "9" * 30, True),
        ({"multipleOf": 3.0}, "9" * 29 + "8", False),
        (DRAFT_7 | CENTS | {"items": {"$ref": "#"}}, "[[19.99]]", True),
        (DRAFT_7 | {"format": "uuid"}, '"soon"', False),
        ({"format": "date"}, "5", True),
        ({"format": "our-own"}, '"next Friday"', True),
    ],
)
def test_which_replies_fit_an_output_schema(schema, text, fits):
    assert (read_output(text, schema)[1] is None) == fits


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("date-time", "2026-01-02T10:00:00.5+01:00", "2026-01-02 10:00"),
        ("time", "10:00:00Z", "25:00:00Z"),
        ("duration", "P1DT2H", "2 hours"),
        ("email", "ann+x@shop.example", "ann @ the shop"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://shop.example/a?b=c", "shop.example/a"),
        ("hostname", "shop.example", "-shop.example"),
        ("ipv4", "192.0.2.1", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "2001:db8"),
    ],
)
def test_a_format_is_enforced(name, right, wrong):
    faults = [read_output(f'"{text}"', {"format": name})[1] for text in (right, wrong, "next Friday")]
    assert (faults[0], name in faults[1], name in faults[2]) == (None, True, True)


async def test_an_edit_is_held_to_its_schemas_formats():
    @tool(effect="write", approval=True)
    def book(
        price: Annotated[float, Field(multiple_of=0.01)],
        day: Annotated[str, Field(json_schema_extra={"format": "date"})],
    ):
        return price

    chat = Chat([calls(call("book", price=1, day="2026-01-02")), "ok"], [book])
    park = (await chat.send("go")).parked["id"]
    with pytest.raises(InvalidResume, match="is not a 'date', such as"):
        await chat.resume(park, approve=True, edit={"c1": {"day": "next Friday"}})
    await chat.resume(park, approve=True, edit={"c1": {"price": 19.99}})
    assert chat.results[0].startswith("19.99")


@tool(effect="write", ends_turn=True)
def pay(ctx: ToolContext, result: object = None):
    ctx.deps.append(ctx.wait_token)
    return Wait(60) if result is None else result


@pytest.mark.parametrize(
    ("schema", "result", "data"),
    [
        (SCHEMA, {"paid": 5}, {"paid": 5}),
        (SCHEMA, '{"paid": 5}', {"paid": 5}),
        ({"type": "string"}, "5", "5"),
    ],
)
async def test_a_last_tools_result_that_fits_is_the_data(schema, result, data):
    done = await Chat([calls(call("pay", result=result))], [pay], output_schema=schema).send("go")
    assert (done.success, done.data, done.iterations) == (True, data, 1)


@pytest.mark.parametrize("guardrails", [[], ["greentic:guardrail/profanity"]])
@pytest.mark.parametrize(
    ("answers", "reason", "data"), [(['{"paid": 5}'], "end_turn", {"paid": 5}), ([], "invalid_output", None)]
)
async def test_after_a_last_result_that_doesnt_fit_the_model_gives_the_data_with_no_tools(
    guardrails, answers, reason, data
):
    twice = calls(call("pay", result="Paid."), call("pay", result="Paid again."))
    chat = Chat([twice, twice, *answers], [pay], output_schema=SCHEMA, guardrails=guardrails)
    done = await chat.send("go")
    assert (done.stop_reason, done.data, len(chat.refunds)) == (reason, data, 1)
    assert (chat.model.requests[1].tools, ("tool", "Paid.") in chat.model.shown(1)) == ([], True)


async def test_a_waiting_tools_result_may_be_the_data():
    chat = Chat([calls(call("pay"))], [pay], output_schema=SCHEMA)
    await chat.send("go")
    assert (await chat.complete(chat.refunds[0], {"paid": 5})).data == {"paid": 5}


async def test_a_sub_agents_last_tool_leaves_its_caller_its_tools():
    aide = member(
        "aide", calls(call("pay", result="Paid.")), '{"paid": 5}', tools=[pay], output_schema=SCHEMA
    )
    lead = member("lead", calls(call("ask_aide", task="Pay.")), "ok", tools=[aide])
    await (chat := TeamChat(lead)).send("go")
    assert (chat.results, len(lead.model.requests[-1].tools)) == (['{"paid":5}'], 1)


@pytest.mark.parametrize(("words", "iterations"), [('{"paid": 0}', 1), ("Bye.", 2), (None, 2)])
async def test_a_conversation_ends_with_data(words, iterations):
    script = [calls(call("end_conversation", final_message=words)), '{"paid": 0}']
    done = await Chat(script, output_schema=SCHEMA, conversational=True).send("Bye.")
    assert (done.stop_reason, done.data, done.iterations) == ("conversation_ended", {"paid": 0}, iterations)


async def test_an_opening_message_that_fits_is_the_data():
    assert (await Chat(["no"], output_schema=SCHEMA, opening_message='{"paid": 0}').send("")).data == {
        "paid": 0
    }
