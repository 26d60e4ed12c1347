"""What the packs share. Each write is logged as it begins, with the machine's monotonic clock."""

import asyncio
import json
import os
import re
import time

from aw_runtime import ToolContext, tool

NAP_SECONDS = 0.5
SECRET = re.compile(r"secret-\w+")
"""Each user's message is one, and so are a saved fact and an attachment."""


async def write(ctx, name, **more):
    effect = {"write": name, "dispatch": ctx.input["dispatch"], "run": ctx.run_id, "at": time.monotonic()}
    effect["agent"] = ctx.agent
    with open(os.environ["LAB"] + "/effects", "a") as effects:
        effects.write(json.dumps(effect | more) + "\n")
    await asyncio.sleep(0.04)


def has_written(ctx, name):
    with open(os.environ["LAB"] + "/effects") as effects:
        return json.dumps({"write": name, "dispatch": ctx.input["dispatch"]})[:-1] + "," in effects.read()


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
        """By event loop and run, since simulated replicas share this module."""

    async def before_model(self, request, ctx):
        asked = " ".join(message.content for message in request.messages if message.role == "user")
        self.shown[asyncio.get_running_loop(), ctx.run_id] = asked

    async def after_model(self, answer, ctx):
        shown = self.shown.pop((asyncio.get_running_loop(), ctx.run_id), "")
        answer.text = answer.text and " ".join(["Shown:", *SECRET.findall(f"{shown} {answer.text}")])


recite = Recite()
