from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aw_runtime import Approval, ToolContext, ToolError, Wait, tool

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


def who_approves(args: dict[str, float], ctx: ToolContext) -> Approval | bool:
    return Approval(groups=["finance"], count=2) if args["amount"] > 1000 else args["amount"] > 100


async def find_refund(ctx: ToolContext, order_id: str, amount: float) -> dict[str, float] | None:
    """If a crash leaves a refund in doubt, this settles it, and nobody has to look."""
    return {"refunded": amount} if ctx.idempotency_key in ctx.deps.refunds else None


@tool(effect="write", approval=who_approves, check=find_refund, shown=True)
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


@tool(effect="idempotent", approval=Approval(by="customer"), shown=True)
async def change_address(ctx: ToolContext, order_id: str, address: str) -> dict[str, str]:
    """Send an order to another address."""
    ctx.deps.addresses[order_id] = address
    return {"address": address}
