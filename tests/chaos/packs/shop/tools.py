from aw_runtime import Approval, ToolContext, Wait, tool
from tests.chaos.tools import NAP_SECONDS, has_written, look, pay, recite, write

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


@tool(effect="write", approval=Approval(["finance"], 2))
async def payout(ctx: ToolContext):
    await write(ctx, "payout")


async def find_wire(ctx: ToolContext):
    return has_written(ctx, "wire") or None


@tool(effect="write", check=find_wire)
async def wire(ctx: ToolContext):
    """Its link may drop once, before the write or after it."""
    if ctx.input["drops"] == "before" and not has_written(ctx, "dropped"):
        await write(ctx, "dropped")
        raise ConnectionError
    await write(ctx, "wire")
    if ctx.input["drops"] == "after":
        raise ConnectionError
