"""A call's form, made from its tool's schema."""

from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import Field

from aw_runtime import ToolCall, tool
from aw_runtime.core.events import CheckedCall
from aw_runtime.core.values import as_text
from aw_serve.cli.deciding import read_edits
from aw_serve.console.pages.arguments import fields_of, read_edit
from aw_serve.console.problems import Problem


class Speed(Enum):
    slow = "slow"
    fast = "fast"


@tool(effect="write")
def ship(
    order_id: Annotated[str, Field(description="As on the receipt.")],
    amount: float,
    items: list[str],
    speed: Speed | None = None,
    size: Literal[1, 2] = 1,
    gift: bool = False,
    note: str | None = None,
):
    pass


def form(schema=ship.schema.parameters, **args):
    args = {"order_id": "007", "amount": 12.5, "items": ["a"], "note": "one\ntwo"} | args
    return {
        field.argument: field
        for field in fields_of(CheckedCall(ToolCall("c", "ship", args), schema=schema), "c")
    }


def edit(fields, **typed):
    given = {field.name: typed.get(name, field.text).replace("\n", "\r\n") for name, field in fields.items()}
    return read_edit([*fields.values()], given)


def test_each_argument_has_the_control_that_fits_it():
    fields = form()
    assert {name: field.kind for name, field in fields.items()} == {
        "order_id": "text",
        "amount": "number",
        "items": "json",
        "note": "text",
        **dict.fromkeys(("speed", "size", "gift"), "choice"),
    }
    assert (fields["order_id"].hint, [*fields["speed"].choices]) == (
        "As on the receipt.",
        ["", "slow", "fast"],
    )


def test_only_what_was_changed_is_an_edit_and_it_has_its_type():
    assert edit(form()) == {}
    typed = {
        "order_id": "008",
        "amount": " 80.0",
        "items": "[]",
        "speed": "fast",
        "size": "2",
        "gift": "No",
        "note": "",
    }
    assert edit(form(), **typed) == {
        "order_id": "008",
        "amount": 80,
        "items": [],
        "speed": "fast",
        "size": 2,
        "gift": False,
        "note": None,
    }


@pytest.mark.parametrize("typed", ["", "1,000", "12,50", "$5", "NaN", "1e999", "true", '"5"', "9" * 400])
def test_an_amount_is_never_guessed(typed):
    with pytest.raises(Problem, match="Amount must be a number"):
        edit(form(), amount=typed)


@pytest.mark.parametrize("text", ["a\u202eb", "a\0b", "a\r\nb"])
def test_text_that_a_browser_would_hide_or_change_is_shown_escaped(text):
    fields = form(order_id=text)
    assert (fields["order_id"].text.isascii(), "\\" in fields["order_id"].text, edit(fields)) == (
        True,
        True,
        {},
    )


@pytest.mark.parametrize(
    "schema",
    [
        None,
        {
            "properties": {"amount": True, "items": {"$ref": "#/$defs/a"}},
            "$defs": {"a": {"$ref": "#/$defs/a"}},
        },
    ],
)
def test_with_no_useful_schema_the_values_say_what_they_are(schema):
    assert [field.kind for field in form(schema).values()] == ["text", "number", "json", "text"]


def test_what_the_tool_takes_for_an_argument_that_is_left_out_is_shown():
    assert {name: field.unset for name, field in form().items() if field.unset} == {
        "size": "(Default: 1)",
        "gift": "(Default: No)",
    }


@pytest.mark.parametrize("hidden", ["\u200b", "\U000e0041", "\ufeff", "\xad"])
def test_an_invisible_character_is_shown_escaped(hidden):
    fields = form(order_id=f"a{hidden}b", items=[hidden])
    assert (fields["order_id"].text.isascii(), fields["items"].text.isascii(), edit(fields)) == (
        True,
        True,
        {},
    )


def test_pressing_enter_in_a_text_changes_nothing():
    fields = form(order_id="A-1")
    assert (edit(fields, order_id="A-1\n"), edit(fields, order_id="\nA\n2\n")) == (
        {},
        {"order_id": "A\n2"},
    )


@pytest.mark.parametrize(
    ("typed", "lacks"), [('{"to": {"city": "Oslo"}}', "amount"), ('{"amount": 8, "to": {}}', "to.city")]
)
def test_a_key_that_was_deleted_is_refused_since_an_edit_would_keep_its_value(typed, lacks):
    with pytest.raises(Problem, match=f"Refund lacks `{lacks}`"):
        edit(form(refund={"amount": 9, "to": {"city": "Oslo"}}), refund=typed)


@pytest.mark.parametrize(
    ("types", "was", "typed", "read"),
    [
        (["number"], 5, "99999999999999.99", "99999999999999.99"),
        (["number"], 5, "19.90", "19.90"),
        (["number"], 5, "80.00", "80.00"),
        (["number"], 5, "1e3", "1e3"),
        (["integer"], 5, "9" * 30, "9" * 30),
        (["string", "null"], None, "4412e12", '"4412e12"'),
        (["string", "null"], None, "4412", '"4412"'),
        (["string", "integer"], 5, "4412e12", '"4412e12"'),
        (["string", "integer"], 5, "007", '"007"'),
        (["string", "integer"], 5, "12", "12"),
        (["string", "array"], ["a"], '["b"]', '["b"]'),
        ([], None, "4412e12", '"4412e12"'),
    ],
)
def test_the_form_and_the_command_read_what_was_typed_alike(types, was, typed, read):
    schema = {"properties": {"a": {"anyOf": [{"type": kind} for kind in types]}}}
    checked = CheckedCall(ToolCall("c", "pay", {"a": was}), schema=schema)
    in_form = read_edit(fields_of(checked, "c"), {"c.0": typed})
    assert as_text(in_form) == as_text(read_edits((f"a={typed}",), {"c": checked})["c"]) == f'{{"a":{read}}}'


def test_an_integer_that_is_typed_with_a_point_is_sent_without():
    assert (
        as_text(edit(form({"properties": {"amount": {"type": "integer"}}}, amount=5), amount="80.00"))
        == '{"amount":80}'
    )
