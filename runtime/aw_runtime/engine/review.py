"""Looks at a batch's open calls with today's tools: before a person is asked about them, and after a park or crash."""

from contextlib import suppress
from typing import Any

from aw_runtime.core.events import Review, Reviewed
from aw_runtime.core.state import PendingCall, State
from aw_runtime.engine.calls import needs_approval
from aw_runtime.engine.hooks import hook_failed
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.tool_step import arguments_for, refusal
from aw_runtime.engine.tool_types import ToolError
from aw_runtime.engine.tools import Tool


async def review(state: State, resources: Resources, *, ask_rules: bool) -> Reviewed | None:
    """None if the journal already has what a person would be shown. Raises Stop if an approval rule fails."""
    calls: list[tuple[PendingCall, Tool, dict[str, Any]]] = []
    doubtful: set[str] = set()
    for pending in state.batch:
        if pending.outcome or pending.intended or pending.checked.agent or refusal(pending, resources):
            continue
        tool, call = resources.toolkit.tools[pending.checked.call.name], pending.checked.call
        with suppress(ToolError):  # The tool no longer takes the arguments, and says so when it is called.
            args = tool.arguments(pending.args)
            if pending.approved:
                unseen = pending.checked.args not in (None, args)  # The tool has gained a parameter.
            else:
                asks = ask_rules and not pending.needs_approval
                unseen = asks and await _rule_says_so(pending, tool, state, resources.deps)
            calls.append((pending, tool, args))
            doubtful.update([call.id] * unseen)
    reviews = {}
    for pending, tool, args in calls if doubtful or state.unapproved else ():
        checked, waits = pending.checked, pending.checked.call.id in doubtful
        schema = tool.schema.parameters if waits or pending in state.unapproved else checked.schema
        if (schema or pending.has_effect) and (waits or (args, schema) != (checked.args, checked.schema)):
            reviews[checked.call.id] = Review(args, waits, schema)
    return Reviewed(calls=reviews) if reviews else None


async def _rule_says_so(pending: PendingCall, tool: Tool, state: State, deps: Any) -> bool:
    parsed = tool.parse(arguments_for(pending.checked, tool))
    try:
        return await needs_approval(tool, pending.checked.call, parsed, state, deps)
    except Exception as error:
        raise hook_failed(error) from None
