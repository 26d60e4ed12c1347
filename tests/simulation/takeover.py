"""Makes the clock, randomness, threads and the environment the simulator's, for the rest of this Python process.

That covers the libraries as well as the product. Call `take_over` before importing either.
"""

import asyncio
import gc
import os
import random
import socket
import ssl
import threading
import time
from collections import UserDict
from functools import cache

from tests.simulation.scheduler import Task

_THREAD_SECONDS = 0.002


def take_over(scheduler, seed):
    time.time = lambda: scheduler.current.wall_time()
    time.time_ns = lambda: round(time.time() * 1e6) * 1000
    time.monotonic = lambda: scheduler.now

    random.seed(seed)
    os.urandom = random._urandom = random.Random(f"{seed} urandom").randbytes

    def start(thread):
        """A thread's work is done all at once, a little later."""
        scheduler.current.call_later(random.uniform(0, _THREAD_SECONDS), thread.run)

    threading.Thread.start = start

    class Environ(UserDict):
        data = property(lambda _: scheduler.current.environ, lambda *_: None)

    os.environ, os.getpid = Environ(), lambda: scheduler.current.pid
    socket.gethostname = lambda: "simulated"
    asyncio.Task = Task
    gc.collect = lambda: 0  # A replica that loads a pack would walk the memory of every simulated process.
    _adapt_libraries()


def _adapt_libraries():
    import aiohappyeyeballs
    from anyio._backends._asyncio import CancelScope

    async def address_for_socket(addr_infos, **_):
        return addr_infos[0][4]

    aiohappyeyeballs.start_connection = address_for_socket
    # anyio cancels a set of these, which must have the same order in each run.
    CancelScope.__hash__ = lambda _: 0
    ssl.create_default_context = cache(ssl.create_default_context)  # Each replica that starts would load one.
