"""Runs middleware."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from aw_runtime.core.events import Stopped, Usage
from aw_runtime.core.messages import ModelRequest, ToolCall
from aw_runtime.core.state import State
from aw_runtime.core.stops import Stop
from aw_runtime.core.values import clean, salvage
from aw_runtime.engine import usercode
from aw_runtime.engine.context import tool_context
from aw_runtime.engine.faults import describe, text_of
from aw_runtime.engine.resources import Resources


class Rejected(Exception):
    """Raised by a hook to fail the turn. Its text is shown to the end user."""


async def before_model(request: ModelRequest, state: State, resources: Resources) -> ModelRequest:
    request = deepcopy(request)
    for hook in resources.toolkit.before_model:
        request = await run_hook(hook, request, state, resources)
    return request


async def after_tool(call: ToolCall, result: Any, state: State, resources: Resources) -> Any:
    """Run the `after_tool` hooks. Both `result` and the value returned are plain JSON."""
    for hook in resources.toolkit.after_tool:
        returned = await usercode.call(
            hook, deepcopy(call), result, tool_context(state, resources.deps, call)
        )
        with usercode.no_exit():
            result = salvage(result if returned is None else returned)
    return result


async def run_hook(
    hook: Callable[..., Any], value: Any, state: State, resources: Resources, config: Any = None
) -> Any:
    """Run a hook, which returns a new value, or None to keep the value that it was given and may have edited."""
    context = tool_context(state, resources.deps)
    context.config = config
    returned = await usercode.call(hook, value, context)
    if returned is not None and not isinstance(returned, type(value)):
        raise TypeError(f"{hook.__name__} must return a {type(value).__name__} or None")
    return value if returned is None else returned


def hook_failed(error: Exception, usage: Usage | None = None) -> Stop:
    if isinstance(error, Rejected):
        return Stop(
            Stopped(reason="error", message=clean(text_of(error)), detail="rejected by a hook", usage=usage)
        )
    message = f"The agent failed ({type(error).__name__})."
    return Stop(Stopped(reason="error", message=message, detail=describe(error), usage=usage))
