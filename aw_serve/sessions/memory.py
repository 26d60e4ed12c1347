"""What a run remembers, in the ledger."""

import time
from functools import partial

from aw_ledger.notes import FORGET_SECONDS, Notebook
from aw_ledger.records import time_of
from aw_runtime.core.events import Started
from aw_runtime.engine.parts import Fact
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.retry import LedgerRetry


def owner_of(user: str) -> str:
    """No session has such a name."""
    return f"user.{user}"


class RunMemory:
    def __init__(self, notebook: Notebook, retry: LedgerRetry, lease: Lease, start: Started) -> None:
        self._notebook, self._call, self._ticket, self._run = notebook, retry.call, lease.ticket, lease.run
        self._owner = owner_of(start.user) if start.user else lease.ticket.session
        self._asked_at = start.position or lease.run.position

    async def remember(self, key: str, value: str) -> bool:
        return await self._call(
            partial(self._notebook.remember, self._ticket, self._run.position, key, value)
        )

    async def recall(self, key: str) -> str | None:
        return await self._call(partial(self._notebook.recall, self._ticket.session, key))

    async def change_facts(self, drop: list[str], save: str | None) -> None:
        """Nothing changes for a request so old that a forget since then may no longer be known."""
        if time.time() < time_of(self._asked_at) + FORGET_SECONDS:
            await self._call(partial(self._notebook.change_facts, self._owner, self._asked_at, drop, save))

    async def facts(self) -> list[Fact]:
        facts = await self._call(partial(self._notebook.facts, self._owner))
        return [Fact(text, time.strftime("%Y-%m-%d", time.gmtime(time_of(at)))) for text, at in facts.items()]
