from aw_runtime import ToolContext, Wait, tool
from tests.chaos.tools import NAP_SECONDS, look, pay, recite, write

__all__ = ["look", "pay", "recite"]


@tool(effect="write", approval=True)
async def refund(ctx: ToolContext, amount: int):
    await write(ctx, "refund", amount=amount, by=ctx.approval and ctx.approval.by)


@tool(effect="write")
async def export(ctx: ToolContext):
    await write(ctx, "export", token=ctx.wait_token)
    return Wait(timeout=86400)


@tool(effect="read")
async def nap():
    return Wait(timeout=NAP_SECONDS)
