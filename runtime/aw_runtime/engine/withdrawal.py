"""The `withdraw_request` tool, with which a side turn's model ends the run that is parked."""

from dataclasses import replace
from functools import cache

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


@cache
def _tool() -> Tool:
    """The tool only reads. Whoever runs the side turn finds the call in the journal, and ends the parked run."""
    return replace(tool(effect="read")(withdraw_request), withdraws=True)


def with_withdrawal(resources: Resources, state: State) -> Resources:
    """Add the tool to a side turn, but not to its sub-agents. An agent's own tool of that name takes its place."""
    if not (state.start.beside and state.start.beside.may_withdraw) or state.callers:
        return resources
    tools = resources.toolkit.tools
    tools = tools | {_tool().schema.name: tools.get(_tool().schema.name, _tool())}
    return replace(resources, toolkit=replace(resources.toolkit, tools=tools))
