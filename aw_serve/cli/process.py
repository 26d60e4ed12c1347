"""Runs a replica as the process's main work."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import structlog
import uvloop

from aw_runtime.engine.faults import locate

T = TypeVar("T")
_EXIT_SECONDS = 4


def run_replica(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end. A pack's code can neither exit the process nor keep it alive afterwards."""
    asyncio.set_event_loop(loop := uvloop.new_event_loop())
    main = loop.create_task(work)
    while not main.done():
        try:
            loop.run_until_complete(asyncio.shield(main))
        except (SystemExit, KeyboardInterrupt) as error:  # asyncio lets these two escape from a callback.
            structlog.get_logger().error("a pack's code tried to exit", error=locate(error))
        except Exception:
            if not main.done():
                raise
    watchdog = threading.Timer(_EXIT_SECONDS, os._exit, [int(bool(main.exception()))])
    watchdog.daemon = True
    watchdog.start()
    if left := asyncio.all_tasks(loop):
        for task in left:
            task.cancel()
        loop.run_until_complete(asyncio.wait(left, timeout=1))
    return main.result()
