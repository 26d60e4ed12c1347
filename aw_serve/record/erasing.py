"""Erases what is forgotten, and what is old. A forget leaves a mark with no text, which keeps late writes out."""

import json
from typing import Any

from pydantic_core import to_json
from sqlalchemy import ColumnElement, Connection, Row, delete, func, select, tuple_, update

from aw_digits import loads
from aw_ledger.limits import DAY
from aw_ledger.packing import compress, expand
from aw_serve.record.quotes import journal_without_quotes, turn_without_quotes
from aw_serve.record.schema import feedback, lasting, memories, runs, sessions, shared, turns
from aw_serve.record.statements import BATCH, delete_runs, is_memory, lock_memory, lock_sessions, unpack
from aw_serve.record.values import Scope


def forget(connection: Connection, scope: Scope, position: str, now: float) -> dict[str, set[str]]:
    """Erase what was requested before the position. Returns the ids of the runs and turns, for each session."""
    erased = {}
    for name, row in lock_sessions(connection, scope.whole | scope.shared, now).items():
        if name in scope.whole:
            erased[name] = erase_session(connection, name, max(position, row.forgotten), now)
        else:
            erased[name] = _erase_turns(connection, row, scope.user, position, now)
    if any(erased.values()):
        drop_deleted_words(connection)
    return erased


def drop_deleted_words(connection: Connection) -> None:
    """SQLite's FTS5 keeps deleted words until its index is rewritten."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("INSERT INTO run_words (run_words) VALUES ('optimize')")


def erase_session(connection: Connection, session: str, position: str, now: float) -> set[str]:
    erased = _erase_runs(connection, (runs.c.session == session) & (runs.c.position < position))
    earlier = delete(turns).where(turns.c.session == session, turns.c.position < position)
    erased |= {*connection.scalars(earlier.returning(turns.c.id))}
    first_at = select(func.min(runs.c.started)).where(runs.c.session == session).scalar_subquery()
    is_unmarked = (sessions.c.session == session) & (sessions.c.forgotten < position)
    if connection.execute(
        update(sessions).where(is_unmarked).values(forgotten=position, first_at=first_at, last_at=now)
    ).rowcount:
        connection.execute(delete(memories).where(memories.c.owner == session))
    return erased


def _erase_runs(connection: Connection, condition: ColumnElement[bool]) -> set[str]:
    found: dict[str, int] = dict(connection.execute(select(runs.c.id, runs.c.number).where(condition)).all())
    connection.execute(delete(feedback).where(feedback.c.run.in_(select(runs.c.id).where(condition))))
    delete_runs(connection, [*found.values()])
    return {*found}


def _erase_turns(connection: Connection, session: Row[Any], user: str, position: str, now: float) -> set[str]:
    """Erase one user's turns, and what the other runs may quote of them."""
    in_session, marks = runs.c.session == session.session, json.loads(session.erased_users or "{}")
    erased = _erase_runs(connection, in_session & (runs.c.user_digest == user) & (runs.c.position < position))
    if not erased and marks.get(user, "") >= position:
        return erased
    for number in connection.scalars(select(runs.c.number).where(in_session)).all():
        (journal,) = unpack(
            connection, connection.scalars(select(runs.c.journal).where(runs.c.number == number)).all()
        )
        changes = {"journal": compress(journal_without_quotes(journal))}
        connection.execute(update(runs).where(runs.c.number == number).values(changes))
    for turn in connection.execute(select(turns).where(turns.c.session == session.session)).all():
        this, data = (turns.c.session == turn.session) & (turns.c.id == turn.id), expand(turn.data)
        if turn.id in erased or (loads(data).get("user") == user and turn.position < position):
            connection.execute(delete(turns).where(this))
        else:
            connection.execute(update(turns).where(this).values(data=compress(turn_without_quotes(data))))
    marked = {"erased_users": to_json(marks | {user: max(position, marks.get(user, ""))}), "erased_at": now}
    connection.execute(update(sessions).where(sessions.c.session == session.session).values(marked))
    return erased


def forget_facts(connection: Connection, owner: str, position: str) -> int:
    """Erase the facts that were saved before the position. Returns how many that was."""
    row = lock_memory(connection, owner, "facts")
    before, position = json.loads(row.stored), max(position, row.forgotten)
    after = {fact: saved for fact, saved in before.items() if saved >= position}
    changes = {"forgotten": position, "items": to_json(after)}
    connection.execute(update(memories).where(is_memory(owner, "facts")).values(changes))
    return len(before) - len(after)


def remove_old(connection: Connection, before: float, marks_before: float) -> bool:
    """Remove a batch of old rows. A forget's mark goes by `marks_before`. Returns whether there may be more."""
    old_runs = select(runs.c.number).where(runs.c.started < before, runs.c.last_at < before).limit(BATCH)
    counts = [len(_erase_runs(connection, runs.c.number.in_(connection.scalars(old_runs).all())))]
    is_old_memory = memories.c.at < int(before * 1e6)
    has_a_mark = is_old_memory & (memories.c.forgotten != "") & (memories.c["items"] != b"{}")
    connection.execute(update(memories).where(has_a_mark).values({"items": b"{}"}))
    for table, is_old in (
        (turns, turns.c.at < int(before * 1e6)),
        (shared, shared.c.used_at < before - 2 * DAY),
        (lasting, lasting.c.at < before),
        (memories, is_old_memory & (memories.c.forgotten < f"{int(marks_before * 1e9):019}")),
        (
            sessions,
            (sessions.c.last_at < before) & (sessions.c.forgotten == "") & sessions.c.erased_at.is_(None),
        ),
        (sessions, sessions.c.last_at < marks_before),
    ):
        batch = select(*table.primary_key).where(is_old).limit(BATCH)
        # `is_old` is asked again, since a row may have been written while this waited for its lock.
        counts.append(
            connection.execute(delete(table).where(tuple_(*table.primary_key).in_(batch), is_old)).rowcount
        )
    return BATCH in counts
