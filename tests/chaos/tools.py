"""What the packs share. Each write is logged as it begins, with the machine's monotonic clock."""

import asyncio
import json
import os
import re
import time

from aw_runtime import ToolContext, tool

NAP_SECONDS = 0.5
SECRET = re.compile(r"secret-\w+")
"""Each user's message is one, and so is a saved fact."""


async def write(ctx, name, **more):
    effect = {"write": name, "dispatch": ctx.input["dispatch"], "run": ctx.run_id, "at": time.monotonic()}
    with open(os.environ["LAB"] + "/effects", "a") as effects:
        effects.write(json.dumps(effect | more) + "\n")
    await asyncio.sleep(0.04)


@tool(effect="read")
async def look():
    await asyncio.sleep(0.01)


@tool(effect="write")
async def pay(ctx: ToolContext, step: int):
    await write(ctx, f"pay{step}")


class Recite:
    """Makes the reply a list of the secrets that the model was shown."""

    def __init__(self):
        self.shown = {}

    async def before_model(self, request, ctx):
        self.shown[ctx.run_id] = " ".join(
            message.content for message in request.messages if message.role == "user"
        )

    async def after_model(self, answer, ctx):
        shown = self.shown.pop(ctx.run_id, "")
        answer.text = answer.text and " ".join(["Shown:", *SECRET.findall(shown)])


recite = Recite()
