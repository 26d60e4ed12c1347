"""Asks the record what the ledger may not know, once a dispatch has the lease.

Redis may have dropped the session, or the dispatch's result, or have been restored from a backup. With no
record, this only answers a duplicate whose result has expired.
"""

import asyncio
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal

import structlog

from aw_ledger.errors import LaterFormat, LedgerDamaged
from aw_ledger.limits import MAX_HISTORY
from aw_ledger.records import Stored, Ticket
from aw_runtime.core.codec import LaterRecord, Unreadable, decode_state
from aw_runtime.core.keys import user_in
from aw_serve.dispatch.rules.decide import carries_on
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.letters import reopens
from aw_serve.dispatch.rules.responses import response_of, unfinished_response
from aw_serve.dispatch.rules.settle import NO_LONGER_KEPT, TOMBSTONE
from aw_serve.dispatch.work import now
from aw_serve.record.values import RecordUnavailable
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.queries import run_state
from aw_serve.sessions.recorder import Recorder
from aw_serve.sessions.store import SessionStore

if TYPE_CHECKING:
    from aw_serve.record.database import Record

log = structlog.get_logger()
LOOK_UP_SECONDS = 3
REST_SECONDS = 1
"""After a failure the database isn't asked for this long, so that look-ups can't take up every slot."""

Checked = Stored | Literal["go on", "ask again", "away"]
"""The dispatch has run before; nothing changes; the session has changed, and the lease is given up; no answer came."""


class RecordCheck:
    def __init__(self, store: SessionStore, recorder: Recorder | None) -> None:
        self._store, self._ledger, self._call = store, store.ledger, store.retry.call
        self._recorder, self._failed_at = recorder, -float("inf")

    async def check(self, dispatch: Dispatch, lease: Lease) -> Checked:
        claim = lease.claim
        goes_on = claim.run.progress > 0 and carries_on(dispatch, claim.run)
        recovers = goes_on and not claim.run.park
        if not (recorder := self._recorder):
            return "go on" if goes_on else await self._earlier_answer(dispatch, claim.earlier_run)
        if not goes_on and (dispatch.is_new_for_certain or (claim.in_step and not claim.earlier_run)):
            return "go on"
        if time.monotonic() > self._failed_at + REST_SECONDS:
            try:
                async with asyncio.timeout(min(LOOK_UP_SECONDS, dispatch.time_to_answer(now()))) as limit:
                    return await self._look_up(recorder, dispatch, lease, goes_on)
            except (RecordUnavailable, TimeoutError) as error:
                if not (limit.expired() and dispatch.is_late(now())):
                    self._failed_at = time.monotonic()
                    log.error("the database is away", error=str(error) or "it is slow")
        return "go on" if recovers else "away"  # A turn that a crash cut off doesn't wait for the database.

    async def _look_up(self, recorder: Recorder, dispatch: Dispatch, lease: Lease, goes_on: bool) -> Checked:
        claim = lease.claim
        if (goes_on and await self._drop_if_old(recorder.record, lease)) or (
            not claim.in_step and await self._load(recorder, lease)
        ):
            return "ask again"
        return "go on" if goes_on else await self._earlier_answer(dispatch, claim.earlier_run)

    async def _drop_if_old(self, record: "Record", lease: Lease) -> bool:
        """Whether the run that would go on is from a backup, and has been dropped or forgotten here too."""
        ticket, run = lease.ticket, lease.claim.run
        standing = await record.standing(ticket.session, run.id)
        if run.requested < standing.forgotten:
            status = await self._call(partial(self._ledger.status, ticket.session))
            if status.forgotten < standing.forgotten:
                await self._repeat_forget(ticket, standing.forgotten)
                return True
        state = await self._call(partial(run_state, self._ledger, run.id)) if standing.erased_users else None
        is_erased = state and run.requested < standing.erased_users.get(user_in(state.start) or "", "")
        if is_old := bool(is_erased) or standing.is_ahead_of(run.progress):
            log.warning("Redis has an old copy of a run, which is dropped", run_id=run.id)
            await self._call(
                partial(self._ledger.unrecorded.fall_behind, ticket.session, run.id, ticket.token)
            )
        return is_old

    async def _repeat_forget(self, ticket: Ticket, position: str) -> None:
        await self._call(partial(self._ledger.release, ticket, keep_place=True))
        await self._call(partial(self._ledger.erase, replace(ticket, position=position), TOMBSTONE))

    async def _load(self, recorder: Recorder, lease: Lease) -> bool:
        """Put the session in step. Returns whether that has changed it, and so has given up the lease."""
        ticket = lease.ticket
        snapshot = await self._call(partial(recorder.copy, ticket.session))
        kept = await recorder.record.session(ticket.session, MAX_HISTORY)
        if kept.forgotten > snapshot.forgotten:
            await self._repeat_forget(ticket, kept.forgotten)
            return True
        load = partial(self._ledger.unrecorded.load, ticket, snapshot.forgotten)
        loaded = await self._call(partial(load, kept.turns, kept.earlier_turns, kept.notes, kept.lasting))
        if changed := not loaded or bool(kept.turns or kept.lasting):
            await self._call(partial(self._ledger.release, ticket, keep_place=True))
        return changed

    async def _earlier_answer(self, dispatch: Dispatch, run_id: str) -> Stored | Literal["go on"]:
        """The response of the dispatch's earlier run, unless this is a dead letter's retry that is to run again."""
        if not run_id:
            return "go on"
        journal = await self._call(partial(self._ledger.journal, dispatch.session, run_id))
        try:
            journal = journal or await self._call(partial(self._store.stores.recorded_journal, run_id))
            state = decode_state(journal) if journal else None
        except LaterRecord as error:
            raise LaterFormat(str(error)) from None
        except Unreadable as error:
            raise LedgerDamaged(str(error)) from None
        body = (
            NO_LONGER_KEPT
            if not state
            else response_of(state)[1]
            if state.at_rest
            else unfinished_response(state)
        )
        stored, retry = Stored(body, ""), dispatch.request.retry
        return "go on" if retry and reopens(retry, stored, state) else stored
