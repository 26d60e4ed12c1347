"""Times out a stopping console's open requests, while it can still answer them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aw_serve.console.problems import Problem


class Drain:
    def __init__(self) -> None:
        self._ended = False
        self._waits: dict[asyncio.Timeout, Callable[[], bool]] = {}

    def end(self) -> None:
        self._ended = True
        for wait, is_spared in self._waits.items():
            if not (wait.expired() or is_spared()):
                wait.reschedule(0)

    @asynccontextmanager
    async def limit(self, unless: Callable[[], bool] = lambda: False) -> AsyncIterator[None]:
        """Cancel the block when the drain ends, and raise a 504. Requests already sent to NATS carry on."""
        wait = asyncio.timeout(0 if self._ended else None)
        try:
            async with wait:
                self._waits[wait] = unless
                yield
        except TimeoutError:
            if not wait.expired():
                raise
            raise Problem(504, "The console is stopping. The request may yet be carried out.") from None
        finally:
            del self._waits[wait]
