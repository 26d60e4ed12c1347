"""What a replica does while the ledger is away."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import structlog

from aw_ledger.ledger import LeaseLost, LedgerUnavailable

log = structlog.get_logger()
T = TypeVar("T")
RETRY_SECONDS = 0.2
LAST_CHANCE_SECONDS = 5
BACKGROUND_SECONDS = 600


class Patience:
    def __init__(self, *, wait: bool, on_error: Callable[[], None] = lambda: None) -> None:
        self.waits = wait
        self.closing = False
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        self._round: asyncio.Event | None = None
        self.failed_at = self._logged_at = -1e9
        self._background: set[asyncio.Task[None]] = set()

    async def insist(self, call: Callable[[], Awaitable[T]], *, always: bool = False) -> T:
        """Retry until cancelled. Raises LedgerUnavailable under `proceed`, and soon after closing begins."""
        give_up_at = None
        while True:
            try:
                return await call()
            except LedgerUnavailable as error:
                self.note(error)
                if self.closing:
                    give_up_at = give_up_at or self._loop.time() + LAST_CHANCE_SECONDS
                if not (self.waits or always) or (give_up_at and self._loop.time() > give_up_at):
                    raise
            await self.next_round()

    @property
    def retrying(self) -> bool:
        return self._round is not None

    async def next_round(self) -> None:
        """All that failed retry together, in the order in which they failed, so that none overtakes."""
        if self._round is None:
            self._round = asyncio.Event()
            self._loop.call_later(RETRY_SECONDS, self._start_round)
        await self._round.wait()

    def note(self, error: LedgerUnavailable) -> None:
        self._on_error()
        self.failed_at = self._loop.time()
        if self._loop.time() > self._logged_at + 10:
            self._logged_at = self._loop.time()
            log.error("the ledger is away", error=str(error), policy="wait" if self.waits else "proceed")

    def later(self, call: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        """Go on trying after the caller has been answered."""

        async def persist() -> None:
            with suppress(LedgerUnavailable, LeaseLost, TimeoutError):
                await asyncio.wait_for(self.insist(call, always=True), BACKGROUND_SECONDS)

        task = self._loop.create_task(persist())
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def aclose(self) -> None:
        if self._background:
            for task in (await asyncio.wait(self._background, timeout=1))[1]:
                task.cancel()

    def _start_round(self) -> None:
        assert self._round
        self._round.set()
        self._round = None
