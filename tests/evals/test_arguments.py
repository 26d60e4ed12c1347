"""Which arguments an eval takes for the same."""

from decimal import Decimal

import pytest
from pydantic import BaseModel

from aw_runtime import tool
from aw_serve.evals.arguments import comparable
from aw_serve.evals.cases import Call


class Line(BaseModel):
    price: Decimal


@tool(effect="write")
def refund(order: str = "1", amount: Decimal = Decimal(5), lines: tuple[Line, ...] = ()):
    """Refund."""


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ({"amount": 120}, {"amount": "120.00"}, True),
        ({"amount": "19.90"}, {"amount": 19.9}, True),
        ({"amount": "5.0"}, {}, True),
        ({"lines": [{"price": "1.50"}]}, {"lines": [{"price": 1.5}]}, True),
        ({"amount": 120}, {"amount": "120.01"}, False),
        ({"order": "007"}, {"order": "7"}, False),
        ({"amount": "lots"}, {"amount": 5}, False),
    ],
)
def test_money_is_compared_by_its_value_and_text_as_it_is_written(one, other, same):
    assert (comparable(refund, one) == comparable(refund, other)) == same
    assert Call(name="refund", args=one).matches("refund", comparable(refund, other)) == same
