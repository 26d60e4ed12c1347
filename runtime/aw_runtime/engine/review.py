"""Checks a batch's open calls against today's tools: before a person is asked, and after a park or a crash."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from aw_runtime.core.approvals import Approval
from aw_runtime.core.arguments import merged
from aw_runtime.core.events import Review, Reviewed
from aw_runtime.core.state import PendingCall, State
from aw_runtime.engine.calls import needs_approval
from aw_runtime.engine.hooks import hook_failed
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.tool_step import arguments_for, refusal
from aw_runtime.engine.tool_types import ToolError
from aw_runtime.engine.tools import Tool


async def review(state: State, resources: Resources, *, ask_rules: bool) -> Reviewed | None:
    """The changes to show a person, or None if the journal has them all. Raises Stop if an approval rule fails."""
    reviews: dict[str, Review] = {}
    for pending in state.batch:
        if pending.outcome or pending.intended or pending.checked.agent or refusal(pending, resources):
            continue
        checked, tool = pending.checked, resources.toolkit.tools[pending.checked.call.name]
        with suppress(ToolError):  # The tool no longer takes the arguments, and says so when it is called.
            args = tool.arguments(pending.args)
            shown = None if checked.defaults_hidden else checked.args
            args = merged(args, shown or {})
            today = replace(checked, args=args, schema=tool.schema.parameters, defaults_hidden=False)
            # The tool has gained a parameter, or a default that couldn't be fixed has changed.
            waits = shown is not None and today.shown_args != checked.shown_args
            rule = checked.approval
            if ask_rules:
                needed = await _rule_needs_approval(pending, tool, state, resources.deps)
                waits |= bool(needed) and not pending.needs_approval
                # What was asked of approvers stands if the rule has lapsed, but not if they have changed the call.
                if needed or pending.edited:
                    rule = needed if isinstance(needed, Approval) else None
            waits |= bool(checked.approval and checked.approval.by == "customer" and rule != checked.approval)
            unshown = shown is None and (pending.has_effect or pending.needs_approval)
            if waits or unshown or rule != checked.approval:
                reviews[checked.call.id] = Review(args, waits, today.schema, rule)
    asks = state.unapproved or any(
        each.waits or each.approval != state.pending(id_).checked.approval for id_, each in reviews.items()
    )
    return Reviewed(calls=reviews) if reviews and asks else None


async def _rule_needs_approval(pending: PendingCall, tool: Tool, state: State, deps: Any) -> Approval | bool:
    parsed = tool.parse(arguments_for(pending.checked, tool))
    try:
        return await needs_approval(tool, pending.checked.call, parsed, state, deps)
    except Exception as error:
        raise hook_failed(error) from None
