"""Makes one tool call, and says what came of it."""

import asyncio
import time
from functools import partial
from typing import Any, Literal

from aw_runtime.core.events import CheckedCall, ToolEnded, ToolLost, Waiting
from aw_runtime.core.resume import Fit
from aw_runtime.core.side_turn import ONLY_READS
from aw_runtime.core.state import PendingCall, State
from aw_runtime.core.tokens import without_tokens
from aw_runtime.core.values import clean, salvage
from aw_runtime.engine import usercode
from aw_runtime.engine.context import tool_context
from aw_runtime.engine.faults import describe, text_of
from aw_runtime.engine.redaction import redact_detail
from aw_runtime.engine.resources import Resources, Toolkit
from aw_runtime.engine.results import screen_end
from aw_runtime.engine.timers import Timeout
from aw_runtime.engine.tool_types import ToolError, UnsureError, Wait
from aw_runtime.engine.tools import Tool

_UNSURE = (
    "The action may have happened all the same. Find out before you try again: another call to this tool in this turn "
    "will wait for a person's approval."
)


def fits(state: State, toolkit: Toolkit) -> dict[str, Fit]:
    """For each call that has yet to end, by id."""
    return {p.checked.call.id: _fit(p, toolkit) for p in state.batch if not p.outcome}


def _fit(pending: PendingCall, toolkit: Toolkit) -> Fit:
    tool, fault = toolkit.tools.get(pending.checked.call.name), None
    if tool is None:
        return Fit(fault="the agent no longer has that tool")
    if _refuses(tool, pending.checked.call.args):
        fault = "the tool no longer takes those arguments"
    if not _same_effect(pending, tool):
        fault = f"the tool's effect was `{pending.checked.effect}`, and is now `{tool.effect}`"
    return Fit(tuple(tool.schema.parameters.get("properties", ())), fault, partial(_refuses, tool))


def _refuses(tool: Tool, args: dict[str, Any]) -> str | None:
    try:
        tool.parse(args)
    except ToolError as error:
        return clean(text_of(error))
    return None


def _same_effect(pending: PendingCall, tool: Tool) -> bool:
    return tool.agent == pending.checked.agent and tool.effect == (
        "idempotent" if pending.intent and pending.intent.idempotent else pending.checked.effect
    )


def refusal(pending: PendingCall, resources: Resources) -> ToolEnded | None:
    """The result of a call that can't be made."""
    call = pending.checked.call
    error, tool = pending.checked.error, resources.toolkit.tools.get(call.name)
    if not error and not (tool and _same_effect(pending, tool)):
        error = "not run: the tool was changed or removed after this call was planned"
    status: Literal["blocked", "error"] = (
        "blocked" if pending.checked.cut or pending.checked.blocked else "error"
    )
    return ToolEnded(call_id=call.id, status=status, result=error) if error else None


async def call_tool(
    checked: CheckedCall, state: State, resources: Resources
) -> ToolEnded | ToolLost | Waiting:
    """Raises Stop if a hook or a redaction fails. That then has the call's end, without its result."""
    call, limits, toolkit = checked.call, state.spec.limits, resources.toolkit
    tool = toolkit.tools[call.name]
    event: ToolEnded | ToolLost | Waiting
    began, loop = time.monotonic(), asyncio.get_running_loop()
    may_have_acted = [True]
    try:
        with Timeout(loop, loop.time() + limits.tool_timeout) as timer:
            deps = resources.memory if call.name in toolkit.memory_tools else resources.deps
            context = partial(tool_context, state, deps, call)
            result = await tool.invoke(tool.parse(call.args), context, may_have_acted.append)
        if not isinstance(result, Wait):
            with usercode.no_exit:
                event = ToolEnded(call_id=call.id, result=salvage(result))
        elif state.start.beside:
            event = ToolEnded(call_id=call.id, status="blocked", result=ONLY_READS)
        else:
            event = Waiting(call_id=call.id, timeout=result.timeout)
    except ToolError as error:
        unsure = isinstance(error, UnsureError) and checked.effect == "write"
        text = without_tokens(clean(text_of(error)))
        event = ToolEnded(call_id=call.id, status="error", result=text, unsure=unsure or None)
    except Exception as error:
        if timer.expired:
            shown = detail = f"timed out after {limits.tool_timeout:g} s"
        else:
            shown, detail = type(error).__name__, describe(error)
        detail = await redact_detail(detail, toolkit.redactor) if toolkit.redactor else detail
        if checked.effect == "write" and may_have_acted[-1]:
            event = ToolLost(call_id=call.id, detail=detail)
        else:
            event = ToolEnded(call_id=call.id, status="error", result=shown, detail=detail)
    event.duration_ms = int((time.monotonic() - began) * 1000)
    if isinstance(event, ToolEnded) and event.status != "blocked" and not event.detail:
        await screen_end(event, call, state, resources)
        if event.unsure:
            event.result += f"\n{_UNSURE}"
    return event
