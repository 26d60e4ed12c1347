"""The tools that depend on where a run stands: `withdraw_request` and `transfer_to_human`."""

from dataclasses import replace
from functools import cache
from itertools import compress

from aw_runtime.core.state import State
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.tools import Tool, tool


async def withdraw_request() -> str:
    """Withdraw the user's earlier request, which is still waiting, so that the rest of it is never carried out.

    Call this only when the user says that they no longer want it, or want something else in its place.
    """
    return (
        "The request is withdrawn. What it had already done stays done. "
        "You can take on a new request from the user's next message."
    )


async def transfer_to_human(summary: str) -> str:
    """Pass the conversation to a member of staff, who will answer the user from now on. This ends your turn.

    Call this when the user asks for a person, or when you can't help.

    Args:
        summary: What the user needs, and what has been done so far, for the member of staff.
    """
    return "I am passing you on to a person, who will answer here."


@cache
def _tools() -> tuple[Tool, Tool]:
    """Both only read. What they bring about follows from their calls in the journal."""
    withdraw, transfer = (
        tool(effect="read")(withdraw_request),
        tool(effect="read", ends_turn=True)(transfer_to_human),
    )
    return replace(withdraw, withdraws=True), replace(transfer, transfers=True)


def with_own_tools(resources: Resources, state: State) -> Resources:
    """A sub-agent gets neither. An agent's own tool of the same name takes the place of ours."""
    wanted = bool(state.start.beside and state.start.beside.may_withdraw), bool(state.spec.human_handoff)
    if state.callers or not any(wanted):
        return resources
    tools = resources.toolkit.tools
    ours = {each.schema.name: each for each in compress(_tools(), wanted) if each.schema.name not in tools}
    return replace(resources, toolkit=replace(resources.toolkit, tools=tools | ours))
