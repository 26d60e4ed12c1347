"""Calls users' functions, so that neither blocking nor exiting in one harms other turns."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any


class Interrupted(Exception):
    """User code raised SystemExit, or a cancellation that nobody asked for."""


async def in_thread(function: Callable[[], Any]) -> Any:
    """Run in a thread of its own: it never queues, and one that hangs doesn't keep the process alive."""
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function())
        except StopIteration as error:  # An asyncio future refuses it, and would never finish.
            outcome.set_exception(Interrupted(repr(error)))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return await asyncio.wrap_future(outcome)


def check_parameters(function: Callable[..., Any], what: str, *names: str) -> None:
    """Refuse now what would fail in a turn."""
    try:
        inspect.signature(function).bind(*names)
    except TypeError:
        raise TypeError(f"{what} must be a function of ({', '.join(names)})") from None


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
