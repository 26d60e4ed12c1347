"""Says what a run or a session is doing."""

import asyncio
from contextlib import suppress
from typing import Any

from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_runtime.core.codec import LaterRecord, Unreadable, decode_state, decode_turn
from aw_runtime.core.history import is_with_human
from aw_runtime.core.result import park_of
from aw_runtime.core.state import State
from aw_runtime.core.tokens import is_own_token, read_token
from aw_serve.sessions.names import tag_of
from aw_serve.sessions.stores import Stores


async def run_state(ledger: Ledger, run_id: str) -> State | None:
    """None if the run has no journal that can be read."""
    try:
        return decode_state(await ledger.journal(tag_of(run_id), run_id))
    except (Unreadable, LedgerDamaged):
        return None


async def proves_token(ledger: Ledger, token: str) -> bool:
    """Whether a run made the wait token. The run's secret is in its journal before any tool has a token."""
    if not (named := read_token(token)):
        return False
    if await _has_made(ledger, named.run_id, token):
        return True
    with suppress(LedgerDamaged):
        await ledger.status(tag_of(named.run_id), sure=True)
    return await _has_made(ledger, named.run_id, token)


async def _has_made(ledger: Ledger, run_id: str, token: str) -> bool:
    try:
        return is_own_token(decode_state(await ledger.journal(tag_of(run_id), run_id)), token)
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
    """A parked run that can't be read has no `parked`. A parked run whose journal has expired is over."""
    status = await ledger.status(session)
    run = status.run
    if run and run.park:
        try:
            if journal := await ledger.journal(session, run.id):
                return {"state": "parked", "run_id": run.id, "parked": park_of(decode_state(journal))}
        except (Unreadable, LedgerDamaged):
            return {"state": "parked", "run_id": run.id, "parked": None}
    if run and not run.park and (status.leased or run.progress):
        return {"state": "running", "run_id": run.id, "parked": None}
    return {"state": "idle", "run_id": None, "parked": None}


async def is_with_a_person(stores: Stores, session: str) -> bool:
    try:
        return is_with_human([*map(decode_turn, (await stores.history_page(session, 10**12, 2))[1])])
    except (Unreadable, LedgerDamaged):
        return False


async def has_served(ledger: Ledger, session: str, dispatch: str, position: str | None) -> bool:
    """Whether the dispatch has the open run or a final result: for the message at `position`, if that is given."""
    run = (await ledger.status(session)).run
    if run and run.progress and run.dispatch == dispatch and position in (None, run.position):
        return True
    stored = await ledger.result(session, dispatch)
    return bool(stored and position in (None, stored.position))


async def forgotten_at(ledger: Ledger, session: str, position: str) -> str | None:
    """The position of a forget that came after the given position, as far as the ledger can say at once."""
    with suppress(LedgerUnavailable, LedgerDamaged, LaterFormat, TimeoutError):
        async with asyncio.timeout(0.5):
            forgotten = (await ledger.status(session)).forgotten
            return forgotten if position < forgotten else None
    return None
