"""The desk's tools, and some for chats."""

import hashlib

from aw_runtime import ToolContext, ToolError, tool

from .desk import act, export, find, mirror, refund, sleep  # noqa: F401


@tool(effect="read", shown=True)
async def track(ctx: ToolContext, parcel: str):
    return {"parcel": parcel, "of": ctx.user_id}


@tool(effect="write")
async def act_as(ctx: ToolContext):
    """Logs a digest of the secret, and then lets it slip as its input says."""
    token = ctx.secrets.get("TOKEN", "")
    await act("act_as", ctx, digest=hashlib.sha256(token.encode()).hexdigest(), printed=repr(ctx))
    if ctx.input.get("slip") == "error":
        raise ToolError(f"GET /me?t={token} failed")
    if ctx.input.get("slip") == "exception":
        raise KeyError(token)
    return {"used": f"Bearer {token}", token: [token]}
