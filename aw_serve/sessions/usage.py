"""Each tenant's tokens for the day. The count is best-effort."""

import time
from collections import Counter

from aw_ledger.ledger import Ledger
from aw_runtime.core.events import Started, Usage
from aw_serve.sessions.retry import LedgerRetry


def _counter(start: Started) -> str:
    return f"{start.tenant}:{start.env}:{int(time.time() // 86_400)}"


class UsageCounter:
    """Writes in batches, so that a turn pays no round trip for it."""

    def __init__(self, ledger: Ledger, retry: LedgerRetry) -> None:
        self._ledger, self._retry = ledger, retry
        self._tokens: Counter[str] = Counter()

    def add(self, start: Started, usage: Usage) -> None:
        self._tokens[_counter(start)] += usage.tokens_in + usage.tokens_out

    async def tokens_today(self, start: Started) -> int:
        counter = _counter(start)
        unwritten = self._tokens[counter]
        return unwritten + (await self._retry.try_once(self._ledger.tokens(counter)) or 0)

    async def write(self) -> None:
        tokens, self._tokens = +self._tokens, Counter()
        if tokens:
            await self._retry.try_once(self._ledger.add_tokens(tokens))
