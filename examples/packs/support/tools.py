from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aw_runtime import ToolContext, ToolError, Wait, tool

from .shop import Shop


@asynccontextmanager
async def lifespan() -> AsyncIterator[Shop]:
    yield Shop()


@tool(effect="read", shown=True)
async def find_order(ctx: ToolContext, order_id: str) -> dict[str, float]:
    """Look an order up.

    Args:
        order_id: As on the receipt, such as A-1001.
    """
    if order_id not in ctx.deps.totals:
        raise ToolError(f"There is no order {order_id}.")
    return {"total": ctx.deps.totals[order_id]}


@tool(effect="write", approval=lambda args, ctx: args["amount"] > 100)
async def refund(ctx: ToolContext, order_id: str, amount: float) -> dict[str, float]:
    """Refund an order, in whole or in part."""
    if not 0 < amount <= ctx.deps.totals.get(order_id, 0):
        raise ToolError("The amount must be above 0, and at most the order's total.")
    ctx.deps.refunds[ctx.idempotency_key] = (order_id, amount, ctx.approval and ctx.approval.by)
    return {"refunded": amount}


@tool(effect="idempotent")
async def await_return(ctx: ToolContext, order_id: str) -> Wait:
    """Wait for up to two weeks until the warehouse has an order's goods back."""
    ctx.deps.returns[order_id] = ctx.wait_token
    return Wait(timeout=14 * 86_400)
