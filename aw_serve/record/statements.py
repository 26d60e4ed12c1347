"""The statements that writing, erasing and reading have in common."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Table, delete, select
from sqlalchemy.dialects import postgresql, sqlite

from aw_ledger.packing import expand, references_in, with_parts
from aw_serve.record.schema import memories, run_labels, run_words, runs, sessions, shared

BATCH = 500
"""The most rows that one statement names, or that one call to `remove_old` deletes from a table."""


def upsert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    return postgresql.insert(table) if connection.dialect.name == "postgresql" else sqlite.insert(table)


def add_missing(connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
    if rows:
        connection.execute(upsert(connection, table).on_conflict_do_nothing(), rows)


def lock_sessions(connection: Connection, names: Iterable[str], now: float) -> dict[str, Row[Any]]:
    """All lock in the same order, so that no two writers deadlock."""
    names, locked = sorted(names), dict[str, Row[Any]]()
    for batch in (names[first : first + BATCH] for first in range(0, len(names), BATCH)):
        add_missing(
            connection, sessions, [{"session": name, "forgotten": "", "last_at": now} for name in batch]
        )
        query = select(sessions).where(sessions.c.session.in_(batch)).order_by(sessions.c.session)
        locked |= {row.session: row for row in connection.execute(query.with_for_update())}
    return locked


def delete_runs(connection: Connection, numbers: list[int]) -> int:
    for first in range(0, len(numbers), BATCH):
        for table, name in ((run_words, "rowid"), (run_labels, "run"), (runs, "number")):
            connection.execute(delete(table).where(table.c[name].in_(numbers[first : first + BATCH])))
    return len(numbers)


def is_memory(owner: str, kind: str) -> ColumnElement[bool]:
    return (memories.c.owner == owner) & (memories.c.kind == kind)


def lock_memory(connection: Connection, owner: str, kind: str) -> Any:
    add_missing(
        connection, memories, [{"owner": owner, "kind": kind, "forgotten": "", "at": 0, "items": b"{}"}]
    )
    query = select(memories.c.forgotten, memories.c.at, memories.c["items"].label("stored"))
    return connection.execute(query.where(is_memory(owner, kind)).with_for_update()).one()


def unpack(connection: Connection, stored: Sequence[bytes]) -> list[bytes]:
    """The journals as they were written."""
    journals = [*map(expand, stored)]
    digests = {digest for journal in journals for digest in references_in(journal)}
    query = select(shared.c.digest, shared.c.data).where(shared.c.digest.in_(digests))
    parts: dict[str, bytes] = dict(connection.execute(query).all()) if digests else {}
    return [with_parts(journal, parts) for journal in journals]
