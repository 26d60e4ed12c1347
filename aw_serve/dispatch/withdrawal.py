"""Ends the parked run that a side turn has withdrawn."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from aw_ledger.records import Ticket
from aw_runtime.core.side_turn import WITHDRAWN
from aw_runtime.core.state import State
from aw_serve.dispatch.commit import Committer
from aw_serve.sessions.control import Control
from aw_serve.sessions.names import digest
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.timers import RunTimer


@asynccontextmanager
async def withdrawing(
    store: SessionStore, committer: Committer, ticket: Ticket, side: State
) -> AsyncIterator[None]:
    """This goes around the side turn's commit.

    The parked run is marked as cancelled first, so that no approval can pay once the user may have been told.
    Closing it takes the lease, and so comes afterwards. A timer does that if this replica dies in between.
    """
    assert side.cancelled_run
    run_id, cancel = side.cancelled_run, replace(ticket, dispatch=digest(f"withdraw {ticket.dispatch}"))
    timer = RunTimer.of("cancelled", side.start, time.time() + store.lease_seconds)
    await store.retry.call(partial(store.timers.arm, [timer]))
    await store.retry.call(partial(store.ledger.cancel, cancel, only=run_id, why=WITHDRAWN))
    yield
    await Control(store, committer.close_run).cancel(cancel, run_id, WITHDRAWN)
    store.timers.disarm([timer])
