"""The support desk's tools, with a lifespan, a hook that isn't safe to apply twice, and a read with arguments."""

import uuid
from contextlib import asynccontextmanager

from pydantic import BaseModel, Field

from aw_runtime import ToolContext, in_eval, tool

from .desk import LAB, act, sleep  # noqa: F401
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


class Booking(BaseModel):
    amount: int
    reference: str = Field(default_factory=lambda: uuid.uuid4().hex)


@tool(effect="write")
async def book(ctx: ToolContext, booking: Booking, percent: int = 10):
    await act("book", ctx)
