"""Keeps a replica's leases and messages while code, such as an async tool that calls `time.sleep`, blocks its loop.

A thread watches the event loop. When that stops turning, the thread runs stand-ins on a loop of its own, with
connections of their own. A process that is stopped or killed takes the thread with it, and loses its leases.
"""

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

import structlog

from aw_runtime.engine import usercode
from aw_runtime.engine.faults import locate

log = structlog.get_logger()
MAX_BLOCK_SECONDS = 30
WARN_SECONDS = 1
_LINGER_SECONDS = 2
"""How long the stand-ins stay after a block, since another often follows."""

StandIn = Callable[[], Coroutine[Any, Any, None]]
"""A stand-in runs in the watchdog's thread until cancelled, and only reads what the blocked loop owns."""


class Watchdog:
    """`lease` gives the shortest time for which the replica may be silent."""

    def __init__(self, stand_ins: Sequence[StandIn], lease: Callable[[], float]) -> None:
        self._stand_ins, self._lease = stand_ins, lease
        self._turns = 0
        self._stopped = threading.Event()
        self._loop_thread = threading.get_ident()

    @property
    def _period(self) -> float:
        return min(0.25, self._lease() / 10)

    async def run(self) -> None:
        """Run until cancelled."""
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        try:
            while True:
                self._turns += 1
                await asyncio.sleep(self._period / 2)
        finally:
            self._stopped.set()

    def _watch(self) -> None:
        """Two looks in a row must find the loop where it was. A process that was stopped whole fails only one."""
        last, missed = 0, 0
        while not self._stopped.wait(self._period):
            last, missed = self._turns, missed + 1 if self._turns == last else 0
            if missed == 2:
                gave_up = asyncio.run(self._cover(since=time.monotonic() - missed * self._period))
                last, missed = self._turns, 2 if gave_up else 0  # From 2 on, this block is left alone.

    async def _cover(self, since: float) -> bool:
        """Returns False once the loop has been turning for a while, and True once it has been blocked for too long.

        `asyncio.run` then cancels the stand-ins.
        """
        self._tasks = [asyncio.create_task(self._persist(stand_in)) for stand_in in self._stand_ins]
        last, blocked_at, named = self._turns, time.monotonic(), set[str | None]()
        while not self._stopped.is_set() and time.monotonic() < blocked_at + _LINGER_SECONDS:
            await asyncio.sleep(self._period)
            if self._turns != last:
                last, since, named = self._turns, time.monotonic(), set()
                continue
            blocked_at, code = time.monotonic(), usercode.running()
            if blocked_at > since + MAX_BLOCK_SECONDS:
                log.error(
                    "the event loop is still blocked, so its leases will lapse", code=code, at=self._place()
                )
                return True
            if blocked_at > since + WARN_SECONDS and code not in named and (code or not named):
                named.add(code)
                mend = "await the slow call, or make the function a plain `def`, which runs in a thread"
                log.warning("the event loop is blocked", code=code, at=self._place(), mend=mend)
        return False

    async def _persist(self, stand_in: StandIn) -> None:
        while True:
            try:
                return await stand_in()
            except Exception as error:
                log.warning("can't stand in for the blocked event loop", error=locate(error))
            await asyncio.sleep(WARN_SECONDS)

    def _place(self) -> str | None:
        frame = sys._current_frames().get(self._loop_thread)
        return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else None
