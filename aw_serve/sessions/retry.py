"""What a replica does while the ledger is away."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import structlog

from aw_ledger.errors import LaterFormat, LeaseLost, LedgerDamaged, LedgerUnavailable
from aw_runtime.engine.timeouts import Timeout

log = structlog.get_logger()
T = TypeVar("T")
RETRY_SECONDS = 0.2
LAST_CHANCE_SECONDS = 5
BACKGROUND_SECONDS = 600
BEST_EFFORT_SECONDS = 1
_LOG_SECONDS = 10


class LedgerRetry:
    def __init__(self, *, wait: bool, on_error: Callable[[], None] = lambda: None) -> None:
        self.waits = wait
        self._on_error = on_error
        self._clock = asyncio.get_running_loop().time
        self._giving_way_since: float | None = None
        """Set while another replica can reach the ledger and this one can't."""
        self._closing = False
        self._logged_at: dict[str, float] = {}
        self._background = anyio.create_task_group()
        self._unfinished, self._running = 0, False

    async def run(self) -> None:
        """Own the background calls, until cancelled."""
        async with self._background:
            self._running = True
            await anyio.sleep_forever()

    def close(self) -> None:
        self._closing = True

    def give_way(self, giving: bool) -> bool:
        """Returns whether that is a change."""
        if changed := giving != (self._giving_way_since is not None):
            self._giving_way_since = self._clock() if giving else None
        return changed

    @property
    def hands_back(self) -> bool:
        """Whether work that has yet to get its lease should go to another replica."""
        return self._closing or self._giving_way_since is not None

    async def call(
        self,
        attempt: Callable[[], Awaitable[T]],
        *,
        always: bool = False,
        patience: float = 0,
        on_error: Callable[[LedgerUnavailable], None] | None = None,
    ) -> T:
        """Retry until cancelled, or until soon after closing begins, which raises LedgerUnavailable.

        Unless `always`, it also raises under `proceed`, and after `patience` seconds of giving way.
        """
        give_up_at = None
        while True:
            try:
                return await attempt()
            except LedgerUnavailable as error:
                self.note(error)
                if on_error:
                    on_error(error)
                if self._closing:
                    give_up_at = give_up_at or self._clock() + LAST_CHANCE_SECONDS
                since = self._giving_way_since
                holds = self.waits and (since is None or self._clock() < since + patience)
                if not (holds or always) or (give_up_at and self._clock() > give_up_at):
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    async def call_or_hand_back(
        self, attempt: Callable[[], Awaitable[T]], *, hand_back: Callable[[], None]
    ) -> T:
        """Make a call for a running turn. Only under `proceed` does it raise LedgerUnavailable.

        The turn would record that error and go on. So under `wait`, a replica that gives up calls `hand_back`
        instead, which interrupts the turn and leaves it to another replica.
        """
        try:
            return await self.call(attempt)
        except LedgerUnavailable:
            if not self.waits:
                raise
        hand_back()
        return await asyncio.Future()  # The interruption cancels this.

    def note(self, error: LedgerUnavailable) -> None:
        self._on_error()
        self._log("the ledger is away", error=str(error), policy="wait" if self.waits else "proceed")

    def in_background(self, attempt: Callable[[], Awaitable[Any]]) -> None:
        """Go on trying after the caller has been answered. Use this only for tidying up: the call may be dropped."""

        async def persist() -> None:
            with (
                anyio.move_on_after(BACKGROUND_SECONDS),
                suppress(LedgerUnavailable, LedgerDamaged, LaterFormat, LeaseLost),
            ):
                await self.call(attempt, always=True)
            self._unfinished -= 1

        if self._running:
            self._unfinished += 1
            self._background.start_soon(persist)

    async def finish(self) -> None:
        """Give the background calls a last second."""
        with anyio.move_on_after(1):
            while self._unfinished:
                await asyncio.sleep(0.01)

    async def try_once(self, call: Awaitable[T]) -> T | None:
        """Make a best-effort call, as for an index or a count, which may be on another shard than the session."""
        try:
            async with Timeout.after(BEST_EFFORT_SECONDS):
                return await call
        except LedgerUnavailable as error:
            self.note(error)
        except LedgerDamaged:
            self._log("an index or a token count in Redis is damaged: delete its key")
        except TimeoutError:
            pass
        return None

    def _log(self, event: str, **fields: str) -> None:
        if self._clock() > self._logged_at.get(event, -_LOG_SECONDS) + _LOG_SECONDS:
            self._logged_at[event] = self._clock()
            log.error(event, **fields)
