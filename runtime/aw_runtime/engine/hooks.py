"""Runs middleware."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from aw_runtime.core.events import Admitted, Stop, Stopped, Usage
from aw_runtime.core.messages import ModelRequest
from aw_runtime.core.state import State
from aw_runtime.core.values import clean
from aw_runtime.engine import usercode
from aw_runtime.engine.context import tool_context
from aw_runtime.engine.faults import describe, text_of
from aw_runtime.engine.resources import Resources


class Rejected(Exception):
    """Raised by a hook to fail the turn. Its text is shown to the end user."""


async def admit(state: State, resources: Resources) -> Admitted:
    text = state.start.text
    try:
        for hook in resources.toolkit.on_user_message:
            text = clean(await run_hook(hook, text, state, resources))
    except Exception as error:
        raise hook_failed(error) from None
    return Admitted(text=None if text == state.start.text else text)


async def before_model(request: ModelRequest, state: State, resources: Resources) -> ModelRequest:
    request = deepcopy(request)
    for hook in resources.toolkit.before_model:
        request = await run_hook(hook, request, state, resources)
    return request


async def run_hook(hook: Callable[..., Any], value: Any, state: State, resources: Resources) -> Any:
    """A hook returns a new value, or None to keep the one that it was given and may have edited."""
    returned = await usercode.call(hook, value, tool_context(state, resources.deps))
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
