"""Calls users' functions, so that nothing that one does harms other turns: blocking, exiting or refusing to stop."""

import asyncio
import contextvars
import ctypes
import inspect
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

from aw_runtime.engine.timers import BLOCK_SECONDS, note_block

GRACE_SECONDS = 1
"""How long a cancelled function may take to clean up."""


class Interrupted(Exception):
    """User code raised what isn't an Exception: SystemExit, say, or a cancellation that nobody asked for."""


class _NoExit:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if kind and not issubclass(kind, Exception):
            raise Interrupted(kind.__name__) from error


no_exit = _NoExit()
"""In a `with` block: turns all that isn't an Exception into Interrupted."""


def check_parameters(function: Callable[..., Any], what: str, *names: str) -> None:
    """Refuse now what would fail in a turn."""
    try:
        inspect.signature(function).bind(*names)
    except TypeError:
        raise TypeError(f"{what} must be a function of ({', '.join(names)})") from None


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
    return caller_of(function)(*args, **kwargs)


def caller_of(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """For a function that is to be called again and again."""
    return partial(_call_async if inspect.iscoroutinefunction(function) else _call_sync, function)


async def _call_async(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return await _finish(function(*args, **kwargs))


async def _call_sync(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = await in_thread(partial(function, *args, **kwargs))
    return await _finish(result) if inspect.isawaitable(result) else result


async def _finish(work: Awaitable[Any]) -> Any:
    """A decorator may return its function's coroutine without awaiting it."""
    result = await _in_task(work)
    return await _finish(result) if inspect.iscoroutine(result) else result


async def in_thread(function: Callable[[], Any]) -> Any:
    """Run in a thread of its own: it never queues, and one that hangs doesn't keep the process alive."""
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            with no_exit:
                outcome.set_result(function())
        except (StopIteration, CancelledError) as error:  # An asyncio future would misread these.
            outcome.set_exception(Interrupted(repr(error)))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return await asyncio.wrap_future(outcome)


async def _in_task(work: Awaitable[Any]) -> Any:
    """If the caller is cancelled, so is the work, and it is abandoned unless it ends within its grace."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    family = context.run(guard_tasks)
    family.name = getattr(work, "__qualname__", None)
    family.caller = weakref.ref(caller) if (caller := asyncio.current_task(loop)) else None
    task, ended = context.run(_make_task, loop, work), loop.create_future()
    task.add_done_callback(lambda _: None if ended.done() else ended.set_result(None))
    try:
        await ended
    except asyncio.CancelledError:
        task.cancel()
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        loop.call_later(GRACE_SECONDS, task.cancel)
        loop.call_later(GRACE_SECONDS + 0.1, _abandon, family)
        await asyncio.wait([task], timeout=GRACE_SECONDS + 0.2)
        raise
    if task.cancelled():
        raise Interrupted("CancelledError")
    return task.result()


def running() -> str | None:
    """The name of the user's function that has the event loop at this moment. Any thread may ask."""
    return family.name if (family := _Leash.stepping) else None


def guard_tasks() -> "_Family":
    """Have tasks that are made in this context fail when they exit, where asyncio would stop the event loop."""
    _family.set(family := _Family())
    if (loop := asyncio.get_running_loop()).get_task_factory() is None:
        loop.set_task_factory(_make_task)
    return family


def _make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    if (family := _family.get()) is None:
        return asyncio.Task(work, loop=loop, **options)
    leash = _Leash(work, family)
    family[task := asyncio.Task(leash.run(), loop=loop, **options)] = leash
    task.add_done_callback(lambda _: family.pop(task).drop())
    return task


def _abandon(family: "_Family") -> None:
    """Tasks that nobody cancelled are left alone: they may be a client's, and serve other calls."""
    for task, leash in family.items():
        if task.cancelling():
            leash.cut = True
            task.cancel()


class _Leash:
    """Steps an awaitable, as `await` does, until it is cut. What is cut off never runs again."""

    stepping: "_Family | None" = None

    def __init__(self, work: Any, family: "_Family") -> None:
        self.cut = False
        self._work, self._family, self._began = work, family, False

    async def run(self) -> Any:
        self._began = True
        return await self

    def drop(self) -> None:
        if not self._began and inspect.iscoroutine(self._work):
            self._work.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        steps = self._work.__await__() if hasattr(self._work, "__await__") else self._work
        step: Callable[[Any], Any] = steps.send
        given: Any = None
        while not self.cut:
            _Leash.stepping, began = self._family, time.monotonic()
            try:
                awaited = step(given)
            except StopIteration as done:
                return done.value
            except BaseException as error:
                if isinstance(error, Exception | asyncio.CancelledError) or isinstance(given, GeneratorExit):
                    raise
                raise Interrupted(type(error).__name__) from error
            finally:
                _Leash.stepping = None
                if (seconds := time.monotonic() - began) > BLOCK_SECONDS:
                    note_block(seconds, self._family.caller)
            try:
                step, given = steps.send, (yield awaited)
            except BaseException as error:
                step, given = steps.throw, error
        # Freeing it would raise GeneratorExit inside, and a bare `except` in a loop would spin on that.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(steps))
        raise asyncio.CancelledError


class _Family(dict[asyncio.Task[Any], _Leash]):
    """The unfinished tasks of one call."""

    name: str | None = None
    caller: weakref.ref[asyncio.Task[Any]] | None = None


_family: contextvars.ContextVar[_Family | None] = contextvars.ContextVar("family", default=None)
