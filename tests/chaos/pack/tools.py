import asyncio
import json
import os

from aw_runtime import ToolContext, tool

EFFECTS = os.open(os.environ["LAB"] + "/effects", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


@tool(effect="read")
async def look():
    await asyncio.sleep(0.01)


@tool(effect="write")
async def pay(ctx: ToolContext, step: int):
    effect = {"dispatch": ctx.input["user_text"], "step": step, "session": ctx.session_id}
    os.write(EFFECTS, json.dumps(effect).encode() + b"\n")
    await asyncio.sleep(0.01)


class CountTurns:
    """Makes the reply the turn's number in its session, by the history that the model saw."""

    def __init__(self):
        self.turns = {}

    async def before_model(self, request, ctx):
        self.turns[ctx.run_id] = sum(message.role == "user" for message in request.messages)

    async def after_model(self, answer, ctx):
        answer.text = answer.text and str(self.turns.pop(ctx.run_id))


count_turns = CountTurns()
