"""Tools that log each call to $LAB/effects, and do what the request's input says under their name."""

import asyncio
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from aw_runtime import ToolContext, tool

LAB = Path(os.environ.get("LAB", "."))


def note(name, phase, ctx):
    line = {"tool": name, "phase": phase, "key": ctx.idempotency_key, "pid": os.getpid()}
    with open(LAB / "effects", "a") as log:
        log.write(json.dumps(line | {"text": ctx.input.get("user_text"), "run": ctx.run_id}) + "\n")


async def leave():
    sys.exit(3)


async def never_stop(name, ctx):
    while True:
        try:
            await asyncio.sleep(0.05)
            note(name, "again", ctx)
        except:  # noqa: E722
            pass


async def act(name, ctx):
    note(name, "start", ctx)
    match order := ctx.input.get(name):
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "raise":
            raise ConnectionError(f"postgres://shop:hunter2@db failed with {os.environ.get('SHOP_API_KEY')}")
        case "interrupt":
            raise KeyboardInterrupt
        case "exit in a task":
            await asyncio.create_task(leave())
        case "exit in a callback":
            asyncio.get_running_loop().call_soon(sys.exit, 3)
        case "never stop":
            await never_stop(name, ctx)
        case "never stop in a task":
            await asyncio.gather(never_stop(name, ctx))
        case "leave a thread":
            threading.Thread(target=threading.Event().wait).start()
        case int():
            return "x" * order
        case float():
            await asyncio.sleep(order)
        case str():
            while not (LAB / order).exists():
                await asyncio.sleep(0.02)
    note(name, "end", ctx)
    return {"did": name}


@tool(effect="read")
async def look(ctx: ToolContext):
    return await act("look", ctx)


@tool(effect="idempotent")
async def put(ctx: ToolContext):
    return await act("put", ctx)


@tool(effect="write", approval=lambda args, ctx: bool(ctx.input.get("ask_first")))
async def pay(ctx: ToolContext):
    return await act("pay", ctx)


@tool(effect="read")
def block(ctx: ToolContext):
    note("block", "start", ctx)
    while not (LAB / "gate").exists():
        time.sleep(0.1)


class Mirror:
    """Makes the final reply say what the model was shown."""

    def __init__(self):
        self.shown = {}

    async def before_model(self, request, ctx):
        asked = [message.content for message in request.messages if message.role == "user"]
        self.shown[ctx.run_id] = {"asked": asked, "prompt": request.system_prompt}
        if "model" in ctx.input:
            await act("model", ctx)

    async def after_model(self, answer, ctx):
        shown = self.shown.pop(ctx.run_id)
        if not answer.tool_calls:
            answer.text = json.dumps(shown)


mirror = Mirror()
