"""The ledger's best-effort records: each tenant's tokens for the day, and the indexes of runs."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable

from aw_ledger.ledger import Index, Ledger, LedgerUnavailable, Result
from aw_runtime.core.events import Started, Usage
from aw_serve.dispatch.identity import session_mark, tag_of
from aw_serve.sessions.lease import Holding
from aw_serve.sessions.retry import Patience

PERIOD = 0.25
_PAGE = 500


def _counter(start: Started) -> str:
    return f"{start.tenant}:{start.env}:{int(time.time() // 86_400)}"


def _label(start: Started) -> str:
    return f"{start.run_id} {start.tenant} {session_mark(start.session_id)}"


class Books:
    """Writes in batches, so that a turn pays no round trip for them."""

    def __init__(self, ledger: Ledger, patience: Patience) -> None:
        self._ledger, self._patience = ledger, patience
        self._tokens: Counter[str] = Counter()
        self._runs: dict[str, float] = {}
        self._unparked: list[str] = []

    def count_usage(self, start: Started, usage: Usage) -> None:
        self._tokens[_counter(start)] += usage.tokens_in + usage.tokens_out

    async def tokens_today(self, start: Started) -> int:
        counter = _counter(start)
        unwritten = self._tokens[counter]
        try:
            return unwritten + await self._patience.insist(lambda: self._ledger.tokens(counter))
        except LedgerUnavailable:
            return unwritten

    def note_run(self, start: Started) -> None:
        self._runs[_label(start)] = time.time()

    async def commit(self, holding: Holding, result: Result | None) -> None:
        """A park is listed first, so that a crash can't hide it. A capped agent's tokens count at once."""
        state = holding.state
        if state and state.park:
            await self._attempt(self._ledger.index("parked", {_label(state.start): state.park.at}))
        if state and state.start.spec.limits.daily_token_cap_per_tenant is not None:
            await self.write()
        await holding.commit(result)
        if state and state.parks and not state.park:
            self._unparked.append(_label(state.start))
            self.note_run(state.start)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PERIOD)
            await self.write()

    async def write(self) -> None:
        tokens, runs, unparked = +self._tokens, self._runs, self._unparked
        self._tokens, self._runs, self._unparked = Counter(), {}, []
        if tokens:
            await self._attempt(self._ledger.add_tokens(tokens))
        if runs:
            await self._attempt(self._ledger.index("runs", runs))
        if unparked:
            await self._attempt(self._ledger.unindex("parked", unparked))

    async def _attempt(self, call: Awaitable[None]) -> None:
        try:
            await call
        except LedgerUnavailable as error:
            self._patience.note(error)


async def listed_runs(
    ledger: Ledger, index: Index, tenant: str | None = None, session_id: str | None = None
) -> AsyncIterator[str]:
    """Run ids, newest first. Those from `parked` have been checked to be parked still."""
    skip, mark = 0, session_id and session_mark(session_id)
    while labels := await ledger.indexed(index, skip, _PAGE):
        skip += len(labels)
        fields = (label.split(" ") for label in labels)
        ids = [
            run_id for run_id, owner, marked in fields if tenant in (None, owner) and mark in (None, marked)
        ]
        if index == "parked":
            found = await asyncio.gather(*(ledger.status(tag_of(run_id)) for run_id in ids))
            ids = [
                i
                for i, status in zip(ids, found, strict=True)
                if status.run and status.run.id == i and status.run.park
            ]
        for run_id in ids:
            yield run_id
