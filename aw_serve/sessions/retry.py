"""What a replica does while the ledger is away."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import structlog

from aw_ledger.ledger import LeaseLost, LedgerUnavailable

log = structlog.get_logger()
T = TypeVar("T")
RETRY_SECONDS = 0.2
LAST_CHANCE_SECONDS = 5
BACKGROUND_SECONDS = 600


class LedgerRetry:
    def __init__(self, *, wait: bool, on_error: Callable[[], None] = lambda: None) -> None:
        self.waits = wait
        self.closing = False
        self._on_error = on_error
        self._clock = asyncio.get_running_loop().time
        self.failed_at = self._logged_at = -1e9
        self._background = anyio.create_task_group()
        self._unfinished = 0

    async def run(self) -> None:
        """Own the background calls, until cancelled."""
        async with self._background:
            await anyio.sleep_forever()

    async def call(self, attempt: Callable[[], Awaitable[T]], *, always: bool = False) -> T:
        """Retry until cancelled. Raises LedgerUnavailable under `proceed`, and soon after closing begins."""
        give_up_at = None
        while True:
            try:
                return await attempt()
            except LedgerUnavailable as error:
                self.note(error)
                if self.closing:
                    give_up_at = give_up_at or self._clock() + LAST_CHANCE_SECONDS
                if not (self.waits or always) or (give_up_at and self._clock() > give_up_at):
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    def note(self, error: LedgerUnavailable) -> None:
        self._on_error()
        self.failed_at = self._clock()
        if self._clock() > self._logged_at + 10:
            self._logged_at = self._clock()
            log.error("the ledger is away", error=str(error), policy="wait" if self.waits else "proceed")

    def in_background(self, attempt: Callable[[], Awaitable[Any]]) -> None:
        """Go on trying after the caller has been answered."""

        async def persist() -> None:
            with anyio.move_on_after(BACKGROUND_SECONDS), suppress(LedgerUnavailable, LeaseLost):
                await self.call(attempt, always=True)
            self._unfinished -= 1

        self._unfinished += 1
        self._background.start_soon(persist)

    async def finish(self) -> None:
        """Give the background calls a last second."""
        with anyio.move_on_after(1):
            while self._unfinished:
                await asyncio.sleep(0.01)

    async def try_once(self, call: Awaitable[T]) -> T | None:
        """For what is best-effort."""
        try:
            return await call
        except LedgerUnavailable as error:
            self.note(error)
            return None
