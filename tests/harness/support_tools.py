"""The desk's tools, and some that need particular people."""

import json
from datetime import date

from pydantic import BaseModel, Field

from aw_runtime import Approval, ToolContext, ToolError, tool

from .desk import LAB, act, docs, export, find, mirror, refund, sleep  # noqa: F401


def who_approves(args, ctx):
    return args["amount"] > 100 and Approval(["finance"], 2 if args["amount"] > 1000 else 1)


async def find_payout(ctx: ToolContext, amount: float):
    effects = map(json.loads, (LAB / "effects").read_text().splitlines())
    is_found = any(each.get("key") == ctx.idempotency_key for each in effects) and not ctx.input.get("blind")
    return {"paid": amount} if is_found else None


@tool(effect="write", approval=who_approves, check=find_payout)
async def payout(ctx: ToolContext, amount: float):
    if amount == 666:
        raise ToolError("The bank refuses that amount.")
    await act("payout", ctx, amount=amount, key=ctx.idempotency_key, by=ctx.approval and ctx.approval.by)
    return {"paid": amount}


@tool(effect="write", approval=Approval(by="customer"))
async def move(ctx: ToolContext, street: str):
    await act("move", ctx, street=street)
    return "moved"


class Address(BaseModel):
    street: str
    floor: int = 1
    note: str | None = None


class Line(BaseModel):
    sku: str
    kilos: float = Field(gt=0, le=30)


@tool(effect="write", approval=True)
async def ship(ctx: ToolContext, to: Address, lines: list[Line], on: date):
    await act("ship", ctx, to=to.model_dump(), lines=[line.model_dump() for line in lines], on=str(on))
