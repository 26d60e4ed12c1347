"""Makes one tool call, and says what came of it."""

import asyncio
import time

from aw_runtime.core.events import CheckedCall, ToolEnded, ToolLost
from aw_runtime.core.state import State
from aw_runtime.core.values import clean, cut
from aw_runtime.engine.context import tool_context
from aw_runtime.engine.faults import describe
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.tools import ToolError


def refusal(checked: CheckedCall, resources: Resources) -> ToolEnded | None:
    """The result of a call that can't be made."""
    error, tool = checked.error, resources.toolkit.tools.get(checked.call.name)
    if not error and (tool is None or tool.effect != checked.effect):
        error = "not run: the tool was changed or removed after this call was planned"
    return ToolEnded(call_id=checked.call.id, status="error", result=error) if error else None


async def call_tool(checked: CheckedCall, state: State, resources: Resources) -> ToolEnded | ToolLost:
    call, limits = checked.call, state.start.spec.limits
    tool = resources.toolkit.tools[call.name]
    event: ToolEnded | ToolLost
    began = time.monotonic()
    try:
        async with asyncio.timeout(limits.tool_timeout) as timer:
            result = await tool.invoke(tool.parse(call.args), tool_context(state, resources.deps, call))
        event = ToolEnded(call_id=call.id, result=cut(result, limits.max_tool_output_chars))
    except ToolError as error:
        text = cut(clean(str(error)), limits.max_tool_output_chars)
        event = ToolEnded(call_id=call.id, status="error", result=text)
    except Exception as error:
        if timer.expired():
            shown = detail = f"timed out after {limits.tool_timeout:g} s"
        else:
            shown, detail = type(error).__name__, describe(error)
        if checked.effect == "write":
            event = ToolLost(call_id=call.id, detail=detail)
        else:
            event = ToolEnded(call_id=call.id, status="error", result=shown, detail=detail)
    event.duration_ms = int((time.monotonic() - began) * 1000)
    return event
