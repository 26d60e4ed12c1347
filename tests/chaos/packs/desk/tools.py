from aw_runtime import Approval, ToolContext, tool
from tests.chaos.tools import has_written, pay, recite, write

__all__ = ["pay", "recite"]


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
