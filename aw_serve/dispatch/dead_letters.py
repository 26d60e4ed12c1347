"""Stores requests' dead letters, and asks the ledger what their retries need to know."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.outcomes import Reply
from aw_bridge.protocol.requests import without_secrets
from aw_bridge.protocol.retries import Retry
from aw_bridge.worker.outbox import Outbox
from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_serve.dispatch.redaction import redact_letter
from aw_serve.dispatch.rules import letters
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.responses import error_in, run_id_in
from aw_serve.dispatch.rules.verdicts import MAX_CRASHES, NEVER_CAME_BACK, Refuse
from aw_serve.dispatch.work import Work
from aw_serve.notifications.queues import Notifications
from aw_serve.packs.catalog import Catalog
from aw_serve.sessions.names import digest
from aw_serve.sessions.queries import run_state
from aw_serve.telemetry.metrics import Metrics

_LEDGER_SECONDS = 0.5
_LEDGER_FAULTS = (LedgerUnavailable, LedgerDamaged, LaterFormat, TimeoutError)


class DeadLetterKeeper:
    def __init__(
        self, ledger: Ledger, outbox: Outbox, catalog: Catalog, notifications: Notifications, metrics: Metrics
    ) -> None:
        self._notifications = notifications
        self._ledger, self._outbox, self._catalog, self._metrics = ledger, outbox, catalog, metrics

    async def letter_for(self, dispatch: Dispatch, work: Work, reply: Reply, run_id: str) -> Letter | None:
        """None if the request leaves no letter, or has been forgotten, since a letter would keep its text."""
        letter = letters.letter_for(dispatch, reply, run_id)
        if not letter or (letter.reason == "failed" and await self._was_cancelled(reply, run_id)):
            return None
        forgotten = bool(dispatch.request.retry and dispatch.request.fault)
        with suppress(*_LEDGER_FAULTS):
            async with asyncio.timeout(_LEDGER_SECONDS):
                forgotten = dispatch.origin < (await self._ledger.status(dispatch.session)).forgotten
                recent = _is_recent(self._ledger, dispatch)
                if not forgotten and letters.can_watch(
                    dispatch, recent=recent, may_be_elsewhere=work.may_be_elsewhere
                ):
                    await self._ledger.letters.watch(dispatch.session, dispatch.id)
        return (
            None
            if forgotten
            else replace(letter, session_id=dispatch.session_id, session=dispatch.session, user=reply.user)
        )

    async def _was_cancelled(self, reply: Reply, run_id: str) -> bool:
        """A run also ends `cancelled` if it is closed while its message is on the way back from a dead replica."""
        if error_in(reply.body)["code"] != "cancelled":
            return False
        with suppress(*_LEDGER_FAULTS):
            async with asyncio.timeout(_LEDGER_SECONDS):
                state = await run_state(self._ledger, run_id)
                return not (state and state.detail == NEVER_CAME_BACK)
        return False  # A letter too many does less harm than a request that is lost.

    async def store(self, dispatch: Dispatch, work: Work, letter: Letter) -> bool:
        """Returns whether the letter is stored whole."""
        frame = work.frame
        if dispatch.source.has_sender:
            # A pack's code may be why the request keeps coming back, and a crash here would be counted nowhere.
            run_code = letter.reason != "crashed" and work.deliveries <= MAX_CRASHES
            frame = replace(frame, body=(sent := without_secrets(frame.body)))
            letter, frame = await redact_letter(
                self._catalog, letter, dispatch.request, frame, run_code=run_code
            )
            letter = replace(letter, redacted=frame.body != sent)
        self._metrics.count_letter(letter)
        request, id_ = dispatch.request, dispatch.position
        stored = await self._outbox.store_letter(
            letter, request, frame, id_, possible=dispatch.source.redelivers
        )
        await self._notifications.add_letter(
            digest(id_), request.tenant, request.env, letter.reason, letter.run_id
        )
        return stored


async def reopen_for_retry(ledger: Ledger, dispatch: Dispatch, retry: Retry) -> None:
    """Let the request run again if the letter's own message ended in a failure. Any other copy's outcome stands."""
    stored = await ledger.result(dispatch.session, dispatch.id)
    if not stored or stored.position != retry.position or dispatch.resumes:
        return
    state = await run_state(ledger, run_id) if (run_id := run_id_in(stored.body)) else None
    if letters.reopens(retry, stored, state):
        await ledger.letters.watch(dispatch.session, dispatch.id)
        await ledger.letters.reopen(dispatch.session, dispatch.id, retry.position)


async def refusal_of_retry(ledger: Ledger, dispatch: Dispatch, retry: Retry) -> Refuse | None:
    """To be asked under the session's lease, when the dispatch has no result and no other copy can begin."""
    facts = letters.RetryFacts(
        forgotten=(await ledger.status(dispatch.session, sure=True)).forgotten,
        ended_at=await ledger.letters.ended_at(dispatch.session, dispatch.id),
        knows_all=ledger.durable and _is_recent(ledger, dispatch),
        wall_now=time.time(),
    )
    return letters.refusal_of_retry(dispatch, retry, facts)


def _is_recent(ledger: Ledger, dispatch: Dispatch) -> bool:
    return letters.is_recent(dispatch, time.time(), ledger.lifetimes.results)
