"""Virtual time, shared by simulated processes. Each process is an asyncio event loop, and one thread runs them all."""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque

EPOCH = 1_800_000_000
"""The wall clock at virtual time 0."""
TICK = 10e-6
"""What one pass over the runnable processes takes, so that time passes even while some process spins."""


class Task(asyncio.Task):
    """Hashes by its order of creation, not its address, so that a set of tasks has the same order in each run."""

    _numbers = itertools.count()

    def __new__(cls, *args, **kwargs):
        task = super().__new__(cls)
        task.number = next(cls._numbers)
        return task

    def __hash__(self):
        return self.number


class Handle:
    __slots__ = ("args", "callback", "context")

    def __init__(self, callback, args, context):
        self.callback, self.args, self.context = callback, args, context or contextvars.copy_context()

    def cancel(self):
        self.callback = self.args = self.context = None

    def cancelled(self):
        return self.callback is None


class Scheduler:
    def __init__(self):
        self.now = 1000.0
        self.timers, self.numbers, self.runnable = [], itertools.count(), {}
        self.errors = []
        """What escaped from callbacks and tasks."""
        self.pids = itertools.count(1)
        self.main = self.current = Process(self, "main")

    def run(self, work):
        """Run the coroutine in the main process, and return its result."""
        task, timers = self.main.create_task(work), self.timers
        try:
            while not task.done():
                self.now = self.now + TICK if self.runnable else max(self.now, timers[0][0])
                while timers and timers[0][0] <= self.now:
                    _, _, process, handle = heapq.heappop(timers)
                    if handle.callback:
                        process.enqueue(handle)
                runnable, self.runnable = self.runnable, {}
                for process in runnable:
                    self.current = process
                    asyncio._set_running_loop(process)
                    process.run_ready()
        finally:
            self.current = self.main
            asyncio._set_running_loop(None)
        return task.result()


class Process(asyncio.AbstractEventLoop):
    """`skew` is how far its wall clock is ahead, in seconds. `place` names the machine that it runs on."""

    def __init__(self, scheduler, name, *, network=None, place=None, skew=0, environ=None):
        self.scheduler, self.name, self.network, self.place, self.skew = scheduler, name, network, place, skew
        self.pid, self.environ, self.log = next(scheduler.pids), environ or {}, []
        self.signal_handlers, self.connections = {}, {}
        self._ready, self._stalled, self._dead, self._task_factory = deque(), False, False, None

    def wall_time(self):
        return EPOCH + self.scheduler.now + self.skew

    def enqueue(self, handle):
        if not self._dead:
            self._ready.append(handle)
            self.scheduler.runnable[self] = None

    def run_ready(self):
        ready = self._ready
        for _ in range(0 if self._stalled or self._dead else len(ready)):
            handle = ready.popleft()
            if handle.callback:
                try:
                    handle.context.run(handle.callback, *handle.args)
                except Exception as error:
                    self.call_exception_handler({"message": "a callback failed", "exception": error})

    def stall(self):
        self._stalled = True

    def resume(self):
        self._stalled = False
        self.scheduler.runnable[self] = None

    def kill(self):
        """Its tasks are kept, since collecting one would run its `finally` blocks, as no killed process does."""
        self._dead, self._tasks = True, asyncio.all_tasks(self)
        _killed.append(self)
        self.disconnect()

    def disconnect(self):
        for connection in [*self.connections]:
            connection.close()

    # The event loop's interface

    def time(self):
        return self.scheduler.now

    def call_soon(self, callback, *args, context=None):
        self.enqueue(handle := Handle(callback, args, context))
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.scheduler.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle, scheduler = Handle(callback, args, context), self.scheduler
        if when < scheduler.now + 1e9:
            heapq.heappush(scheduler.timers, (when, next(scheduler.numbers), self, handle))
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        options = {name: value for name, value in options.items() if value is not None}
        return (
            self._task_factory(self, coro, **options)
            if self._task_factory
            else Task(coro, loop=self, **options)
        )

    def get_task_factory(self):
        return self._task_factory

    def set_task_factory(self, factory):
        self._task_factory = factory

    async def run_in_executor(self, _, function, *args):
        return function(*args)

    async def create_connection(self, protocol_factory, host=None, port=None, *, sock=None, **_):
        return await self.network.connect(self, port or sock[1], protocol_factory)

    async def create_server(self, protocol_factory, host=None, port=None, **_):
        return self.network.listen(self, protocol_factory)

    def add_signal_handler(self, number, callback):
        self.signal_handlers[number] = callback

    def remove_signal_handler(self, number):
        del self.signal_handlers[number]

    def call_exception_handler(self, context):
        if not self._dead:
            self.scheduler.errors.append(f"{self.name}: {context['message']}: {context.get('exception')!r}")

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False


_killed = []
