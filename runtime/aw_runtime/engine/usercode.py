"""Calls users' functions, so that code that blocks, exits or refuses to stop does no harm to other turns."""

import asyncio
import atexit
import contextvars
import gc
import inspect
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from aw_runtime.engine.timeouts import BLOCK_SECONDS, Caller, note_block

GRACE_SECONDS = 1
"""How long a cancelled function may take to clean up."""


class Interrupted(Exception):
    """User code raised what isn't an Exception: SystemExit, say, or a cancellation that nobody asked for."""


@contextmanager
def no_exit() -> Iterator[None]:
    """Raise Interrupted in place of anything that isn't an Exception."""
    try:
        yield
    except Exception:
        raise
    except BaseException as error:
        raise Interrupted(type(error).__name__) from error


def check_parameters(function: Callable[..., Any], what: str, *names: str) -> None:
    """Raise TypeError unless the function takes these arguments, so that it doesn't fail in a turn."""
    try:
        inspect.signature(function).bind(*names)
    except TypeError:
        raise TypeError(f"{what} must be a function of ({', '.join(names)})") from None


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run an async function in a task of its own, and any other function in a thread."""
    if inspect.iscoroutinefunction(function):
        result = function(*args, **kwargs)
    else:
        result = await in_thread(partial(function, *args, **kwargs))
    if inspect.isawaitable(result):
        result = await _in_task(result)
    while inspect.iscoroutine(result):  # A decorator may return its function's coroutine without awaiting it.
        result = await _in_task(result)
    return result


async def in_thread(function: Callable[[], Any]) -> Any:
    """Run a function in a new daemon thread, so that it never queues, and can't keep the process alive if it hangs."""
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            with no_exit():
                outcome.set_result(function())
        except (StopIteration, CancelledError) as error:  # An asyncio future would misread these.
            outcome.set_exception(Interrupted(repr(error)))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return await asyncio.wrap_future(outcome)


async def _in_task(work: Awaitable[Any]) -> Any:
    """Cancelling the caller cancels the work, which is abandoned unless it ends within GRACE_SECONDS."""
    loop, caller = asyncio.get_running_loop(), asyncio.current_task()
    scope = _Scope(getattr(work, "__qualname__", None), weakref.ref(caller) if caller else None)
    task = scope.create_task(None, loop, work)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        loop.call_later(GRACE_SECONDS, task.cancel)
        loop.call_later(GRACE_SECONDS + 0.1, scope.abandon)
        await asyncio.wait([task], timeout=GRACE_SECONDS + 0.2)
        raise
    if task.cancelled():
        raise Interrupted("CancelledError")
    return task.result()


def guarded_task(work: Awaitable[Any]) -> asyncio.Task[Any]:
    """Start a task in which an exit is an ordinary failure, as it is in the tasks that it starts in turn."""
    return _Scope().create_task(None, asyncio.get_running_loop(), work)


def running() -> str | None:
    """The name of the user's function that has the event loop at this moment. Any thread may ask."""
    return scope.name if (scope := _Scope.active) else None


class _Scope:
    """A call to a user's function, and the tasks that it has started."""

    active: "_Scope | None" = None

    def __init__(self, name: str | None = None, caller: Caller = None) -> None:
        self.name, self._caller = name, caller
        self._tasks: dict[asyncio.Task[Any], _Stepper] = {}

    def create_task(
        self, factory: Any, loop: asyncio.AbstractEventLoop, work: Any, **options: Any
    ) -> asyncio.Task[Any]:
        """Start a task of this scope, through the host's task `factory` if there is one."""
        stepper = _Stepper(work, self)
        run = stepper.run()
        task = factory(loop, run, **options) if factory else asyncio.Task(run, loop=loop, **options)
        self._tasks[task] = stepper
        task.add_done_callback(lambda _: self._tasks.pop(task).close_if_unstarted())
        return task

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surround the user's code from one suspension to the next, to time it and adopt the tasks that it starts.

        asyncio stops the event loop when a task exits, and only a task factory can step in before that. The host's
        factory is put back before any of the host's own tasks runs.
        """
        loop, began = asyncio.get_running_loop(), time.monotonic()
        factory = loop.get_task_factory()
        loop.set_task_factory(partial(self.create_task, factory))
        _Scope.active = self
        try:
            yield
        finally:
            _Scope.active = None
            loop.set_task_factory(factory)
            if (seconds := time.monotonic() - began) > BLOCK_SECONDS:
                note_block(seconds, self._caller)

    def abandon(self) -> None:
        """Stop the tasks that were cancelled and go on. Other tasks may be a client's, and serve other calls."""
        for task, stepper in self._tasks.items():
            if task.cancelling():
                stepper.abandoned = True
                task.cancel()


class _Stepper:
    """Drives an awaitable as `await` does, but turns an exit into Interrupted, and can stop for good."""

    def __init__(self, work: Any, scope: _Scope) -> None:
        self.abandoned = False
        self._work, self._scope, self._started = work, scope, False

    async def run(self) -> Any:
        self._started = True
        return await self

    def close_if_unstarted(self) -> None:
        if not self._started and inspect.iscoroutine(self._work):
            self._work.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        steps = self._work.__await__() if hasattr(self._work, "__await__") else self._work
        advance: Callable[[Any], Any] = steps.send
        given: Any = None
        while not self.abandoned:
            try:
                with self._scope.step():
                    awaited = advance(given)
            except StopIteration as done:
                return done.value
            except (Exception, asyncio.CancelledError):
                raise
            except BaseException as error:
                raise Interrupted(type(error).__name__) from error
            try:
                advance, given = steps.send, (yield awaited)
            except GeneratorExit:  # The task is being freed, perhaps with no event loop left.
                steps.close()
                raise
            except BaseException as error:
                advance, given = steps.throw, error
        _never_free(steps)
        raise asyncio.CancelledError


_abandoned: list[Any] = []


def _never_free(coroutine: Any) -> None:
    """Freeing a coroutine raises GeneratorExit inside it, and a loop with a bare `except` would spin on that.

    The list holds itself so that only the garbage collector could free it, and that is frozen when Python exits.
    """
    if not _abandoned:
        _abandoned.append(_abandoned)
        atexit.register(gc.freeze)
    _abandoned.append(coroutine)
