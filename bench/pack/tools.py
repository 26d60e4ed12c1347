import time

from aw_runtime import ToolContext, Wait, tool


@tool(effect="read")
async def find(order: str) -> dict[str, str]:
    """Look an order up."""
    return {"status": "shipped"}


@tool(effect="write")
async def refund(order: str) -> dict[str, str]:
    """Refund an order."""
    return {"status": "refunded"}


@tool(effect="read")
async def nap(ctx: ToolContext) -> Wait:
    """Sleep until the time that the request gives."""
    return Wait(timeout=max(0, ctx.input["until"] - time.time()))
