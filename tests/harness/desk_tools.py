"""A support desk's tools. Each logs its call to $LAB/effects, and the final reply says what the model was shown."""

import asyncio
import json
import os
from pathlib import Path

from aw_runtime import ToolContext, Wait, tool

LAB = Path(os.environ.get("LAB", "."))


async def act(name, ctx, **more):
    line = {"tool": name, "phase": "start", "pid": os.getpid(), "text": ctx.input.get("user_text"), **more}
    with open(LAB / "effects", "a") as log:
        log.write(json.dumps(line | {"run": ctx.run_id, "token": ctx.wait_token}) + "\n")
    if (order := ctx.input.get(name)) == "raise":
        raise ConnectionError(f"POST /jobs/{ctx.wait_token} failed")
    while order and not (LAB / order).exists():
        await asyncio.sleep(0.02)


@tool(effect="read")
async def find(ctx: ToolContext):
    await act("find", ctx)
    return "found"


@tool(effect="write", approval=lambda args, ctx: args["amount"] > 100)
async def refund(ctx: ToolContext, amount: float):
    await act("refund", ctx, amount=amount, by=ctx.approval and ctx.approval.by)
    return {"refunded": True}


@tool(effect="write")
async def export(ctx: ToolContext):
    await act("export", ctx)
    return Wait(timeout=ctx.input.get("timeout", 600))


@tool(effect="read")
async def sleep(ctx: ToolContext):
    return Wait(timeout=ctx.input.get("nap", ctx.input.get("timeout", 600)))


@tool(effect="read")
async def docs(query: str):
    return [{"source": "a.md", "text": "A passage."}]


class Mirror:
    def __init__(self):
        self.shown = {}

    async def before_model(self, request, ctx):
        self.shown[ctx.run_id] = [f"{message.role}: {message.content}" for message in request.messages]
        if "model" in ctx.input:
            await act("model", ctx)

    async def after_model(self, answer, ctx):
        shown = self.shown.pop(ctx.run_id)
        if not answer.tool_calls:
            answer.text = json.dumps({"asked": [line[:600] for line in shown if '{"asked"' not in line]})


mirror = Mirror()
