"""Erases one user's turns from a session that others share, with whatever the other turns may quote of them."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from aw_bridge.protocol.responses import without_summary
from aw_digits import loads
from aw_ledger.ledger import Ledger
from aw_ledger.limits import MAX_HISTORY
from aw_ledger.records import Notice, Ticket
from aw_ledger.users import TurnErasure
from aw_runtime.core.codec import Unreadable, decode_turn
from aw_runtime.core.keys import user_in
from aw_runtime.core.messages import Attachment
from aw_serve.record.quotes import journal_without_quotes, turn_without_quotes
from aw_serve.sessions.queries import check_format, run_state
from aw_serve.sessions.store import SessionStore

_POLL_SECONDS = 0.05


class ErasedTurns(NamedTuple):
    runs: set[str]
    files: list[Attachment]
    """The user's attachments, but for those that another user sent too."""


async def forget_turns(
    store: SessionStore,
    ticket: Ticket,
    tombstone: bytes,
    notice: Callable[[], Awaitable[Notice | None]],
    known: Collection[str] = (),
) -> ErasedTurns:
    """Wait for the turn that is at work, or cancel it if it is the user's, and erase.

    `notice` is as for `Control.forget`. `known` has the user's runs whose turns may name no user.
    """
    ledger, call = store.ledger, store.retry.call
    await call(partial(check_format, ledger, ticket.session))
    while True:
        last_lease, stopping = await call(partial(ledger.users.reserve, ticket))
        if last_lease:
            erasure, files = await call(partial(_plan, ledger, ticket, known))
            run = (await call(partial(ledger.status, ticket.session))).run
            told = await call(notice) if run and run.id in erasure.runs else None
            if await call(partial(ledger.users.erase_turns, ticket, last_lease, erasure, tombstone, told)):
                return ErasedTurns({*erasure.runs}, files)
        elif stopping:
            store.renewer.cancel(stopping)
        await asyncio.sleep(_POLL_SECONDS)


async def _plan(
    ledger: Ledger, ticket: Ticket, known: Collection[str]
) -> tuple[TurnErasure, list[Attachment]]:
    """A record that can't be read is erased, since it may be the user's."""
    session, erased, journals, history = ticket.session, {*known}, dict[str, bytes](), []
    own_files, others_files, later = list[Attachment](), list[Attachment](), list[str]()
    run = (await ledger.status(session)).run
    for run_id in sorted(await ledger.run_ids(session) | ({run.id} if run and run.progress else set())):
        state = await run_state(ledger, run_id)
        if state and (user_in(state.start) != ticket.user or (state.start.position or "") > ticket.position):
            journals[run_id] = journal_without_quotes(await ledger.journal(session, run_id))
            others_files += state.start.attachments
            later += [state.start.position or ""] if user_in(state.start) == ticket.user else []
        else:
            erased.add(run_id)
            own_files += state.start.attachments if state else ()
    for stored in await ledger.history(session, MAX_HISTORY):
        with suppress(Unreadable):
            turn = decode_turn(stored)
            if turn.run_id in erased or (turn.user == ticket.user and turn.run_id not in journals):
                erased |= {turn.run_id} if turn.run_id else set()
                own_files += turn[0].attachments or ()
            else:
                history.append(turn_without_quotes(stored))
                others_files += turn[0].attachments or ()
    results = {
        dispatch: new
        for dispatch, body in (await ledger.users.results(session)).items()
        if (new := None if _run_of(body) in erased else without_summary(body)) != body
    }
    files = [file for file in own_files if all(file.digest != other.digest for other in others_files)]
    digests = {file.digest for file in files if file.digest}
    return TurnErasure(
        runs=erased,
        first_kept=min(later, default=None),
        attachments=digests,
        history=history,
        journals=journals,
        results=results,
    ), files


def _run_of(body: bytes) -> str | None:
    run_id: str | None = (loads(body)["output"] or {}).get("run_id")
    return run_id
