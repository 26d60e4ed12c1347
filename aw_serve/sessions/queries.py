"""Finds runs, and says what a session is doing."""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_ledger.records import Index
from aw_runtime.core.codec import LaterRecord, Unreadable, decode_state
from aw_runtime.core.events import Started
from aw_runtime.core.result import result_of
from aw_runtime.core.state import State
from aw_runtime.core.tokens import is_own_token, read_token
from aw_runtime.engine.expiry import expiry_of
from aw_serve.sessions.names import tag_of
from aw_serve.sessions.retry import LedgerRetry

_PAGE = 500


def _mark(session_id: str) -> str:
    """Narrows a search of the index to a session, without putting the session's id there."""
    return f"{zlib.crc32(session_id.encode()):08x}"


def _label(start: Started) -> str:
    return f"{start.run_id} {start.tenant} {_mark(start.session_id)}"


class RunIndex:
    """The best-effort lists of runs. It writes in batches, so that a turn pays no round trip for them."""

    def __init__(self, ledger: Ledger, retry: LedgerRetry) -> None:
        self._ledger, self._retry = ledger, retry
        self._runs: dict[str, float] = {}
        self._unparked: list[str] = []

    def add(self, start: Started) -> None:
        self._runs[_label(start)] = time.time()

    async def add_parked(self, state: State, session_seconds: float) -> None:
        """At once, so that a crash just after the commit can't hide the park. A long park is listed as a later one."""
        listed_at = max(state.last_at, expiry_of(state) - session_seconds + 60)
        await self._retry.try_once(self._ledger.index("parked", {_label(state.start): listed_at}))

    def remove_parked(self, start: Started) -> None:
        self._unparked.append(_label(start))
        self.add(start)

    async def write(self) -> None:
        runs, unparked, self._runs, self._unparked = self._runs, self._unparked, {}, []
        if runs:
            await self._retry.try_once(self._ledger.index("runs", runs))
        if unparked:
            await self._retry.try_once(self._ledger.unindex("parked", unparked))


async def listed_runs(
    ledger: Ledger, index: Index, tenant: str | None = None, session_id: str | None = None
) -> AsyncIterator[str]:
    """Run ids, newest first. Those from `parked` have been checked to be parked still."""
    skip, mark = 0, session_id and _mark(session_id)
    while labels := await ledger.indexed(index, skip, _PAGE):
        skip += len(labels)
        fields = (label.split(" ") for label in labels)
        ids = [
            run_id for run_id, owner, marked in fields if tenant in (None, owner) and mark in (None, marked)
        ]
        if index == "parked":
            parked = await asyncio.gather(*(_is_parked(ledger, run_id) for run_id in ids))
            ids = [run_id for run_id, still in zip(ids, parked, strict=True) if still]
        for run_id in ids:
            yield run_id


async def _is_parked(ledger: Ledger, run_id: str) -> bool:
    try:
        run = (await ledger.status(tag_of(run_id))).run
    except (LedgerDamaged, LaterFormat):
        return False
    return bool(run and run.id == run_id and run.park)


async def run_state(ledger: Ledger, run_id: str) -> State | None:
    """None if the run has no journal that can be read."""
    try:
        return decode_state(await ledger.journal(tag_of(run_id), run_id))
    except (Unreadable, LedgerDamaged):
        return None


async def proves_token(ledger: Ledger, token: str) -> bool:
    """Whether a run made it. Its secret is in the journal before any tool has it."""
    if not (named := read_token(token)):
        return False
    try:
        return is_own_token(decode_state(await ledger.journal(tag_of(named.run_id), named.run_id)), token)
    except LaterRecord as error:
        raise LaterFormat(str(error)) from None
    except (Unreadable, LedgerDamaged):
        return False


async def check_format(ledger: Ledger, session: str) -> None:
    """Raise LaterFormat if the session or its open run is for a later release to change."""
    try:
        if (run := (await ledger.status(session)).run) and run.progress:
            decode_state(await ledger.journal(session, run.id))
    except LaterRecord as error:
        raise LaterFormat(str(error)) from None
    except (Unreadable, LedgerDamaged):
        pass


async def session_status(ledger: Ledger, session: str) -> dict[str, Any]:
    """A parked run that can't be read has no `parked`. One whose journal has expired is over."""
    status = await ledger.status(session)
    run = status.run
    if run and run.park:
        try:
            if journal := await ledger.journal(session, run.id):
                state = decode_state(journal)
                return {
                    "state": "parked",
                    "run_id": run.id,
                    "parked": result_of(state).parked if state.park else None,
                }
        except (Unreadable, LedgerDamaged):
            return {"state": "parked", "run_id": run.id, "parked": None}
    if run and not run.park and (status.leased or run.progress):
        return {"state": "running", "run_id": run.id, "parked": None}
    return {"state": "idle", "run_id": None, "parked": None}


async def is_forgotten(ledger: Ledger, session: str, position: str) -> bool:
    """Whether a forget came after that position, as far as can be told at once."""
    with suppress(LedgerUnavailable, LedgerDamaged, LaterFormat, TimeoutError):
        async with asyncio.timeout(0.5):
            return position < (await ledger.status(session)).forgotten
    return False
