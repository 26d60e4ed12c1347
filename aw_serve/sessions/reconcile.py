"""After Redis or the database has been restored from a backup, brings each up to what the other knows."""

import asyncio
from collections import Counter
from typing import TYPE_CHECKING

from aw_ledger.errors import LaterFormat, LedgerDamaged
from aw_ledger.records import Status, Ticket
from aw_ledger.users import owner_of
from aw_serve.record.values import Scope
from aw_serve.sessions.recorder import Recorder
from aw_serve.sessions.shared_forget import forget_turns
from aw_serve.sessions.store import SessionStore

if TYPE_CHECKING:
    from aw_serve.record.database import Record

_AT_ONCE = 6


async def reconcile(store: SessionStore, record: "Record", tombstone: bytes) -> Counter[str]:
    """Returns counts: of `sessions`, those `copied`, `runs` dropped, and `forgets` and `users` erased again.

    Sessions that are `at work` or `unreadable` were left as they are.
    """
    counts, sessions = Counter[str](), await store.ledger.unrecorded.all_sessions()
    for first in range(0, len(sessions), _AT_ONCE):
        batch = sessions[first : first + _AT_ONCE]
        for found in await asyncio.gather(*(_reconcile(store, record, each, tombstone) for each in batch)):
            counts.update(found)
    for owner, position in (await record.forgotten_users()).items():
        counts["users"] += await store.ledger.notebook.erase_facts(owner, position) > 0
    for owner, position in (await store.ledger.notebook.forgotten_users()).items():
        await record.forget_facts(owner, position)
        # The sessions that were the user's alone are marked already, unless Redis has dropped them since.
        left = await record.sessions_of(user := owner.removeprefix(owner_of("")), position)
        shared = frozenset({session for session in left if await record.users_of(session) - {user, ""}})
        await record.forget(Scope(frozenset(left) - shared, user, shared), position)
    await _take_recorded_facts(store, record)
    return counts


async def _reconcile(store: SessionStore, record: "Record", session: str, tombstone: bytes) -> list[str]:
    ledger, found = store.ledger, ["sessions"]
    try:
        status = await ledger.status(session)
    except LedgerDamaged:
        status = Status(None, leased=False)  # A forget is repeated all the same, and mends the session.
    except LaterFormat:
        return [*found, "unreadable"]
    run = status.run
    standing = await record.standing(session, run.id if run else "")
    try:
        if run and standing.is_ahead_of(run.progress):
            found.append("runs" if await ledger.unrecorded.fall_behind(session, run.id) else "at work")
        if standing.forgotten > status.forgotten:
            await ledger.erase(
                Ticket(session, "restored", standing.forgotten, 1, store.new_token()), tombstone
            )
            found.append("forgets")
        for user, position in standing.erased_users.items():
            if position > status.forgotten:
                ticket = Ticket(session, "restored", position, 1, store.new_token(), user=user)
                found += ["forgets"] * bool((await forget_turns(store, ticket, tombstone, _no_notice)).runs)
        await ledger.unrecorded.fall_behind(session)
        await Recorder(ledger, record).copy(session)
        found.append("copied")
    except (LedgerDamaged, LaterFormat):
        found.append("unreadable")
    return found


async def _no_notice() -> None:
    """The run's end was told when it was first forgotten."""


async def _take_recorded_facts(store: SessionStore, record: "Record") -> None:
    """Facts that are older than the record's are dropped, and so are loaded from there when they are next read."""
    for owner in await store.ledger.notebook.owners():
        changed_at = (await store.ledger.notebook.facts(owner)).changed_at
        if changed_at is not None and changed_at < (await record.memory(owner, "facts")).at:
            await store.ledger.notebook.drop_facts(owner)
