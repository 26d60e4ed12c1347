"""Calls users' functions, so that neither blocking nor exiting in one harms other turns."""

import asyncio
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from anyio import CapacityLimiter, to_thread


class Interrupted(Exception):
    """User code raised SystemExit, or a cancellation that nobody asked for."""


async def in_thread(function: Callable[[], Any]) -> Any:
    """Run in a thread that is free at once, and that is left behind on cancellation."""
    return await to_thread.run_sync(function, abandon_on_cancel=True, limiter=CapacityLimiter(math.inf))


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        result = await in_thread(partial(function, *args, **kwargs))
        return await result if inspect.isawaitable(result) else result
    except (asyncio.CancelledError, SystemExit) as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        raise Interrupted(type(error).__name__) from error
