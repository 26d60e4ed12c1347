"""Reads one run, session or owner from the record."""

import json

from sqlalchemy import Connection, func, select

from aw_ledger.packing import expand
from aw_serve.record.schema import lasting, memories, runs, sessions, turns
from aw_serve.record.statements import unpack
from aw_serve.record.values import KeptRun, KeptSession, Memory, Standing

_MOST_LASTING = 10_000


def run(connection: Connection, run_id: str) -> KeptRun | None:
    query = select(runs.c.started, runs.c.position, runs.c.journal).where(runs.c.id == run_id)
    row = connection.execute(query).first()
    return KeptRun(run_id, row.started, row.position, unpack(connection, [row.journal])[0]) if row else None


def run_ids(connection: Connection, session: str) -> set[str]:
    return {*connection.scalars(select(runs.c.id).where(runs.c.session == session))}


def standing(connection: Connection, session: str, run_id: str) -> Standing:
    query = select(sessions.c.forgotten, sessions.c.erased_users, runs.c.progress, runs.c.ended)
    query = query.outerjoin_from(sessions, runs, runs.c.id == run_id).where(sessions.c.session == session)
    if not (row := connection.execute(query).first()):
        return Standing()
    return Standing(row.forgotten, row.progress or 0, bool(row.ended), json.loads(row.erased_users or "{}"))


def sessions_of(connection: Connection, user: str, before: str) -> set[str]:
    """The sessions in which the user made a request before that position."""
    query = select(runs.c.session).where(runs.c.user_digest == user, runs.c.position < before)
    return {*connection.scalars(query.distinct())}


def users_of(connection: Connection, session: str) -> set[str]:
    """The empty string stands for the runs that named no user."""
    query = select(runs.c.user_digest).where(runs.c.session == session)
    return {user or "" for user in connection.scalars(query.distinct())}


def session(connection: Connection, name: str, most_turns: int) -> KeptSession:
    forgotten = connection.scalar(select(sessions.c.forgotten).where(sessions.c.session == name))
    if forgotten is None:
        return KeptSession()
    first, last_turns = history_page(connection, name, 10**12, most_turns)
    query = select(lasting.c.dispatch, lasting.c.run).where(lasting.c.session == name)
    dispatches = connection.execute(query.order_by(lasting.c.at.desc()).limit(_MOST_LASTING))
    notes = memory(connection, name, "notes").items
    return KeptSession(forgotten, last_turns, first - 1, notes, dict(dispatches.all()))


def history_page(connection: Connection, name: str, before: int, count: int) -> tuple[int, list[bytes]]:
    """As `Ledger.history_page`."""
    last = min(before - 1, connection.scalar(select(func.count()).where(turns.c.session == name)) or 0)
    skipped = max(0, last - count)
    query = select(turns.c.data).where(turns.c.session == name).order_by(turns.c.at, turns.c.id)
    return skipped + 1, [*map(expand, connection.scalars(query.offset(skipped).limit(last - skipped)))]


def memory(connection: Connection, owner: str, kind: str) -> Memory:
    query = select(memories.c.at, memories.c["items"]).where(
        memories.c.owner == owner, memories.c.kind == kind
    )
    at, items = connection.execute(query).first() or (0, "{}")
    return Memory(owner, kind, at, json.loads(items))


def forgotten_users(connection: Connection) -> dict[str, str]:
    """The position of each user's last forget, by the owner of their facts."""
    query = select(memories.c.owner, memories.c.forgotten).where(memories.c.forgotten != "")
    return dict(connection.execute(query).all())
