"""The agent's tools. The model sees each one's signature and docstring."""

from decimal import Decimal

from aw_runtime import ToolError, tool

PAID = {"A-1001": Decimal(120)}  # In the place of your shop's database


@tool(effect="read")
async def find_order(order_id: str) -> dict[str, Decimal]:
    """Look an order up by the id on its receipt."""
    if order_id not in PAID:
        raise ToolError("There is no such order.")
    return {"paid": PAID[order_id]}


# A `write` is never run twice, even after a crash. A refund of over 100 waits for a person.
@tool(effect="write", approval=lambda args, ctx: args["amount"] > 100)
async def refund(order_id: str, amount: Decimal) -> dict[str, Decimal]:
    """Refund part or all of an order."""
    if not 0 < amount <= PAID.get(order_id, 0):
        raise ToolError("That order has not paid so much.")
    PAID[order_id] -= amount
    return {"refunded": amount}
