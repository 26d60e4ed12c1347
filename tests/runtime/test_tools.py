"""Any callable works as its author meant, or the message says what to write."""

from __future__ import annotations

from contextlib import asynccontextmanager
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from aw_runtime import ToolContext, ToolError, tool
from tests.runtime.kit import Chat, call, calls

if TYPE_CHECKING:
    from decimal import Decimal

read = tool(effect="read")


def scaled(factor: int, n: int, unit: str = "") -> Decimal:
    """Scale it."""
    return f"{factor * n}{unit}"


def logged(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Doubler:
    """Scale it."""

    factor = 2

    async def __call__(self, n: int):
        return str(self.factor * n)

    def plain(self, n: int):
        """Scale it."""
        return str(self.factor * n)

    @read
    async def method(self, n: int, ctx: ToolContext):
        """Scale it."""
        return str(self.factor * n) + ctx.tenant.removeprefix("default")

    @read
    @logged
    async def decorated(self, n: int, /):
        """Scale it."""
        return str(self.factor * n)

    @classmethod
    @read
    def class_above(cls, n: int):
        """Scale it."""
        return str(cls.factor * n)

    @read
    @classmethod
    def class_below(cls, n: int):
        """Scale it."""
        return str(cls.factor * n)

    @read
    @staticmethod
    def static(n: int):
        """Scale it."""
        return str(2 * n)


CALLABLES = {
    **{
        name: getattr(Doubler(), name)
        for name in ("method", "decorated", "class_above", "class_below", "static")
    },
    "from the class": Doubler.class_below,
    "bound": read(Doubler().plain),
    "object": read(Doubler()),
    "partial": read(partial(scaled, 2, unit="")),
}


@pytest.mark.parametrize("kind", CALLABLES)
async def test_each_kind_of_callable_can_be_a_tool(kind):
    name = {"from the class": "class_below", "bound": "plain", "object": "Doubler", "partial": "scaled"}
    chat = Chat([calls(call(name.get(kind, kind), n=21)), "ok"], [CALLABLES[kind]])
    await chat.send("go")
    (schema,) = chat.model.requests[0].tools
    assert (chat.results, list(schema.parameters["properties"]), schema.description) == (
        ["42"],
        ["n"],
        "Scale it.",
    )


async def test_a_method_is_still_a_method_and_so_is_its_rule():
    class Till:
        def __init__(self, limit):
            self.limit = limit

        def is_large(self, args, ctx):
            return args["amount"] > self.limit

        @tool(effect="write", approval=is_large)
        def pay(self, amount: int):
            return self.limit - amount

    assert (Till(9).pay(4), Till.pay(Till(9), 4)) == (5, 5)
    script = [calls(call("pay", amount=50)), "ok"]
    ends = [(await Chat(script, [Till(limit).pay]).send("go")).stop_reason for limit in (10, 100)]
    assert ends == ["approval_required", "end_turn"]
    with pytest.raises(TypeError, match="`pay` is a method; make an instance"):
        Chat(script, [Till.pay])


async def test_a_type_may_be_local_and_a_validator_may_fail():
    def known(sku):
        if sku == "old":
            raise ToolError("that one is no longer sold")
        return {"a": "A"}[sku]

    class Line(BaseModel):
        sku: Annotated[str, AfterValidator(known)]

    @tool(effect="read")
    def price(line: Line):
        return line.sku

    chat = Chat([calls(*(call("price", line={"sku": sku}) for sku in ("a", "b", "old"))), "ok"], [price])
    assert (await chat.send("go")).success
    assert chat.results == [
        "A",
        '{"error":"bad arguments: KeyError"}',
        '{"error":"that one is no longer sold"}',
    ]


def test_a_tool_that_cant_work_is_refused_with_advice():
    def hidden(amount: Decimal): ...

    with pytest.raises(TypeError, match="`amount` uses `Decimal`; define or import that above the tool"):
        read(hidden)
    with pytest.raises(TypeError, match=r"put @functools\.wraps"):
        read(lambda *args, **kwargs: None)


@pytest.mark.parametrize(
    "doc",
    [
        "Find it.\n\nArgs:\n    n: The number,\n        in full.\n\nReturns:\n    Cents.\n\nImportant: never guess.",
        "Find it.\n\nParameters\n----------\nn : int\n    The number,\n    in full.\n\n"
        "Returns\n-------\nint\n    Cents.\n\nNotes\n-----\nImportant: never guess.",
        "Find it.\n\nImportant: never guess.\n\n:param n: The number,\n    in full.\n:returns: Cents.",
    ],
    ids=["google", "numpy", "sphinx"],
)
def test_all_of_a_docstring_reaches_the_model_once(doc):
    def find(n: int): ...

    find.__doc__ = doc
    schema = read(find).schema
    assert [part in schema.description for part in ("Find it.", "Cents.", "never guess", "in full")] == [
        1,
        1,
        1,
        0,
    ]
    assert schema.parameters["properties"]["n"]["description"] == "The number,\nin full."


def test_a_function_may_have_a_parameter_called_cls():
    def fares(cls: str): ...

    assert list(read(fares).schema.parameters["properties"]) == ["cls"]


@pytest.mark.parametrize(
    "doc",
    [
        "Args:\n        n: How many,\n            at most.\n    ",
        "\n    Args:\n        n (int): How many,\n            at most.\n    ",
        "Arguments:\n        n: How many, at most.\n\n    Returns:\n        A sum.\n    ",
        "\n    Parameters\n    ----------\n    n : int\n        How many, at most.\n    ",
        "Parameters\n    ----------\n    n : int\n        How many, at most.\n    ",
        ":param n: How many,\n        at most.\n    ",
        "\n    :param n: How many,\n        at most.\n    :type n: int\n    ",
        "@param n: How many,\n        at most.\n    ",
    ],
)
def test_a_docstring_with_no_summary_describes_the_parameters(doc):
    def count(n: int): ...

    count.__doc__ = doc
    schema = read(count).schema
    assert schema.parameters["properties"]["n"]["description"].split() == ["How", "many,", "at", "most."]
    assert "most" not in schema.description


def forgets_to_await(function):
    @wraps(function)
    async def wrapper():
        return function()

    return wrapper


def enveloped(function):
    return wraps(function)(lambda: {"ok": True, "result": function()})


async def yields_later():
    yield


def yields():
    yield


async def awaits():
    return "paid"


def breaks_halfway():
    return (1 / n for n in (1, 0))


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    "function",
    [
        *(wrap(inner) for wrap in (logged, forgets_to_await, enveloped) for inner in (yields, yields_later)),
        asynccontextmanager(yields_later),
        enveloped(awaits),
        lambda: yields_later(),
        breaks_halfway,
    ],
)
async def test_a_write_whose_code_has_not_run_to_its_end_is_not_done(function):
    pay = tool(effect="write")(function)
    result = await Chat([calls(call(pay.schema.name)), "ok"], [pay]).send("go")
    assert result.stop_reason == "needs_reconciliation"


@pytest.mark.parametrize(
    ("function", "result"),
    [
        (forgets_to_await(awaits), "paid"),
        (logged(forgets_to_await(awaits)), "paid"),
        (wraps(yields)(lambda: list(yields())), "[null]"),
        (lambda: (n for n in (1, 2)), "[1,2]"),
    ],
)
async def test_a_returned_coroutine_is_awaited_and_an_iterator_is_read(function, result):
    pay = tool(effect="write")(function)
    await (chat := Chat([calls(call(pay.schema.name)), "ok"], [pay])).send("go")
    assert chat.results == [result]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("wrap", [lambda work: [work], lambda work: {"data": {"results": (work,)}}])
async def test_a_write_whose_result_holds_work_that_never_ran_is_not_done(wrap):
    async def one():
        pass

    @tool(effect="write")
    async def pay():
        return wrap(one())

    result = await Chat([calls(call("pay")), "Paid."], tools=[pay]).send("go")
    assert result.stop_reason == "needs_reconciliation"
