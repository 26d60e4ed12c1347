"""What a run remembers, in the ledger."""

import time
from contextlib import suppress
from functools import partial

import anyio

from aw_ledger.limits import FORGET_SECONDS
from aw_ledger.records import time_of
from aw_ledger.users import owner_of
from aw_runtime.engine.parts import Fact
from aw_runtime.engine.turn import Turn
from aw_serve.record.values import RecordUnavailable
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.store import SessionStore

_LOAD_SECONDS = 1


class RunMemory:
    def __init__(self, store: SessionStore, journal: RunJournal, turn: Turn) -> None:
        self._notebook, self._record, start = store.ledger.notebook, store.record, turn.state.start
        self._call = partial(store.retry.call_or_hand_back, hand_back=turn.interrupt)
        self._ticket, self._position = journal.lease.ticket, journal.run.requested
        self._owner = owner_of(start.user) if start.user else self._ticket.session
        self._asked_at = start.position or self._position

    async def remember(self, key: str, value: str) -> bool:
        return await self._call(partial(self._notebook.remember, self._ticket, self._position, key, value))

    async def recall(self, key: str) -> str | None:
        return await self._call(partial(self._notebook.recall, self._ticket.session, key))

    async def change_facts(self, drop: list[str], save: str | None) -> None:
        """Nothing changes for a request so old that a forget since then may no longer be known."""
        if time.time() < time_of(self._asked_at) + FORGET_SECONDS:
            await self._call(partial(self._notebook.change_facts, self._owner, self._asked_at, drop, save))

    async def facts(self) -> list[Fact]:
        facts = await self._call(read := partial(self._notebook.facts, self._owner))
        if self._record and facts.changed_at is None:
            # With the database away, the turn has the facts that Redis has. The record's join them later.
            kept = None
            with suppress(RecordUnavailable), anyio.move_on_after(_LOAD_SECONDS):
                kept = await self._record.memory(self._owner, "facts")
            if kept is not None:
                await self._call(partial(self._notebook.load_facts, self._owner, kept.items, kept.at))
                facts = await self._call(read)
        return [
            Fact(text, time.strftime("%Y-%m-%d", time.gmtime(time_of(at))))
            for text, at in facts.saved.items()
        ]
