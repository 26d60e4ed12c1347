"""Keeps each user's list of sessions, and says what a user's forget or export covers."""

import asyncio
from contextlib import suppress
from functools import partial

from aw_ledger.errors import LaterFormat, LedgerDamaged
from aw_ledger.ledger import Ledger
from aw_runtime.core.keys import user_in
from aw_runtime.core.spec import MAX_PARK_SECONDS
from aw_serve.record.values import Scope
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.queries import run_state
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.stores import Stores

LAST_POSITION = "9" * 19
_AT_ONCE = 20


async def list_for_users(store: SessionStore, lease: Lease) -> str:
    """To be called before a turn stores any text. Returns the position of the last forget of the ticket's user."""
    users, call, ticket = store.ledger.users, store.retry.call, lease.ticket
    if due := lease.claim.users_due:
        for user in due:
            await call(partial(users.list_session, user, ticket.session))
        await call(partial(users.note, ticket.session, due, ticket.position))
    if not ticket.user:
        return ""
    return (await call(partial(users.list_session, ticket.user, ticket.session))).forgotten


async def list_for_park(ledger: Ledger, session: str, seconds: float) -> None:
    """A park keeps its session for longer than the lists would."""
    for user in await ledger.users.of_session(session):
        await ledger.users.list_session(user, session, seconds)


async def scope_of(stores: Stores, session: str | None, user: str, before: str = LAST_POSITION) -> Scope:
    """Cover the named session, and the sessions in which the user made a request before that position."""
    whole, shared = {session} if session else set(), set[str]()
    if not user:
        return Scope(frozenset(whole), named=session or "")
    await list_earlier_sessions(stores.ledger)
    recorded = await stores.record.sessions_of(user, before) if stores.record else set()
    for each in sorted({*recorded, *await stores.ledger.users.sessions_of(user)} - whole):
        users = await _users_of(stores, each)
        if each in recorded or users.get(user, before) < before:
            (shared if users.keys() - {user, ""} else whole).add(each)
        # A forget erases Redis first. If it has been here, the record or the streams may still have the user's text.
        elif (forgotten := await _last_forget(stores.ledger, each)) and (not users or forgotten == before):
            whole.add(each)
        elif users and users.get(user, LAST_POSITION) == LAST_POSITION:  # Redis no longer knows the user.
            shared.add(each)
    return Scope(frozenset(whole), user, frozenset(shared), session or "")


async def _users_of(stores: Stores, session: str) -> dict[str, str]:
    """Each user's first position in Redis. "" stands for the messages that named no user."""
    users = dict.fromkeys(await stores.record.users_of(session) if stores.record else (), LAST_POSITION)
    with suppress(LedgerDamaged):
        users |= await stores.ledger.users.of_session(session)
        users |= {"": LAST_POSITION} if await stores.ledger.users.has_had_no_user(session) else {}
    return users


async def _last_forget(ledger: Ledger, session: str) -> str:
    try:
        return (await ledger.status(session)).forgotten
    except LedgerDamaged:
        return LAST_POSITION  # A forget mends it.


async def list_earlier_sessions(ledger: Ledger) -> None:
    """List the sessions that an earlier release left, for the users that their journals name."""
    if not ledger.durable or await ledger.users.all_are_listed():
        return
    sessions, found = await ledger.unrecorded.all_sessions(), False
    for first in range(0, len(sessions), _AT_ONCE):
        batch = sessions[first : first + _AT_ONCE]
        found |= any(await asyncio.gather(*(_list_if_earlier(ledger, session) for session in batch)))
    if sessions:  # Replicas of that release may still be at work.
        await ledger.users.mark_all_listed(for_good=not found)


async def _list_if_earlier(ledger: Ledger, session: str) -> bool:
    with suppress(LedgerDamaged, LaterFormat):
        if await ledger.users.is_from_earlier_release(session):
            run = (await ledger.status(session)).run
            for run_id in await ledger.run_ids(session) | ({run.id} if run else set()):
                if (state := await run_state(ledger, run_id)) and (user := user_in(state.start)):
                    await ledger.users.note(session, [user], f"{int(state.start.at * 1e9):019}")
                    await ledger.users.list_session(user, session, MAX_PARK_SECONDS if state.park else 0)
            return True
    return False
