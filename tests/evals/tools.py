"""The support desk's tools, with a lifespan, a hook that isn't safe to apply twice, and a read with arguments."""

from contextlib import asynccontextmanager

from aw_runtime import ToolContext, in_eval, tool

from .desk import LAB, act
from .support import docs, export, find, payout, refund, ship  # noqa: F401


@asynccontextmanager
async def lifespan():
    print("This is no JSON.")
    with (LAB / "lifespans").open("a") as file:
        file.write(f"{in_eval()}\n")
    yield


@tool(effect="read")
async def order(ctx: ToolContext, number: int, whole: bool = True):
    await act("order", ctx)
    return {"number": number, "mail": "cy@mail.example"}


class Wrap:
    def after_tool(self, call, result, ctx):
        return [result]

    def before_model(self, request, ctx):
        with (LAB / "hooks").open("a") as file:
            file.write(f"{in_eval()}\n")


wrap = Wrap()
