"""Adds to the record, and erases from it. A write never goes backwards, and brings back nothing that was forgotten."""

import json
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_json
from sqlalchemy import (
    ColumnElement,
    Connection,
    Table,
    bindparam,
    cast,
    delete,
    insert,
    select,
    tuple_,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite

from aw_serve.record.schema import lasting, memories, run_agents, run_words, runs, sessions, turns
from aw_serve.record.values import Memory, RunRow, SessionUpdate, Turn

BATCH = 500
"""The most rows that one statement names, or that one call to `remove_old` deletes from a table."""


def write(connection: Connection, updates: Sequence[SessionUpdate], now: float) -> None:
    """There must be only one update for each session."""
    marks = _lock_sessions(connection, [each.session for each in updates], now)
    rows: list[RunRow] = []
    new_turns: list[dict[str, Any]] = []
    kept: list[Memory] = []
    for each in updates:
        if each.forgotten > marks[each.session]:
            _erase_session(connection, each.session, each.forgotten, now)
        mark = max(each.forgotten, marks[each.session])
        rows += [row for row in each.runs if row.columns["position"] >= mark]
        new_turns += [
            turn._asdict() | {"session": each.session, "data": zlib.compress(turn.data, 3)}
            for turn in (*_after_last_known(connection, each), *each.turns)
            if turn.position >= mark
        ]
        kept += each.memories if each.forgotten == mark else ()
    for first in range(0, len(rows), BATCH):
        _write_runs(connection, rows[first : first + BATCH])
    _add_missing(connection, turns, new_turns)
    _write_lasting(connection, updates)
    for memory in sorted(kept, key=lambda memory: memory[:3]):
        _write_memory(connection, memory)


def forget_session(connection: Connection, session: str, position: str, now: float) -> int:
    """Erase what was requested before the position. Returns how many runs and turns that was."""
    position = max(position, _lock_sessions(connection, [session], now)[session])
    return _erase_session(connection, session, position, now)


def forget_facts(connection: Connection, owner: str, position: str) -> int:
    """Erase the facts that were saved before the position. Returns how many that was."""
    row = _lock_memory(connection, owner, "facts")
    before, position = json.loads(row.stored), max(position, row.forgotten)
    after = {fact: saved for fact, saved in before.items() if saved >= position}
    changes = {"forgotten": position, "items": to_json(after)}
    connection.execute(update(memories).where(_is_memory(owner, "facts")).values(changes))
    return len(before) - len(after)


def remove_old(connection: Connection, before: float, marks_before: float) -> bool:
    """Remove a batch of old rows. A forget's mark goes by `marks_before`. Returns whether there may be more."""
    old_runs = select(runs.c.number).where(runs.c.started < before, runs.c.last_at < before).limit(BATCH)
    counts = [_delete_runs(connection, [*connection.scalars(old_runs)])]
    is_old_memory = memories.c.at < int(before * 1e6)
    has_a_mark = is_old_memory & (memories.c.forgotten != "") & (memories.c["items"] != b"{}")
    connection.execute(update(memories).where(has_a_mark).values({"items": b"{}"}))
    for table, is_old in (
        (turns, turns.c.at < int(before * 1e6)),
        (lasting, lasting.c.at < before),
        (memories, is_old_memory & (memories.c.forgotten < f"{int(marks_before * 1e9):019}")),
        (sessions, (sessions.c.last_at < before) & (sessions.c.forgotten == "")),
        (sessions, sessions.c.last_at < marks_before),
    ):
        batch = select(*table.primary_key).where(is_old).limit(BATCH)
        # `is_old` is asked again, since a row may have been written while this waited for its lock.
        counts.append(
            connection.execute(delete(table).where(tuple_(*table.primary_key).in_(batch), is_old)).rowcount
        )
    return BATCH in counts


def _insert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    return postgresql.insert(table) if connection.dialect.name == "postgresql" else sqlite.insert(table)


def _add_missing(connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
    if rows:
        connection.execute(_insert(connection, table).on_conflict_do_nothing(), rows)


def _after_last_known(connection: Connection, update: SessionUpdate) -> list[Turn]:
    """A turn that comes before one which the record has was removed for its age, and stays out."""
    if not (history := update.history):
        return []
    known = {*connection.scalars(select(turns.c.id).where(turns.c.session == update.session))}
    return history[max((number + 1 for number, turn in enumerate(history) if turn.id in known), default=0) :]


def _write_lasting(connection: Connection, updates: Sequence[SessionUpdate]) -> None:
    """A dead letter's retry gives its dispatch a later run."""
    rows = [{"session": each.session} | row._asdict() for each in updates for row in each.lasting]
    if rows:
        new = (statement := _insert(connection, lasting)).excluded
        later = statement.on_conflict_do_update(
            index_elements=lasting.primary_key,
            set_={"run": new.run, "at": new.at},
            where=new.at > lasting.c.at,
        )
        connection.execute(later, rows)


def _lock_sessions(connection: Connection, names: Iterable[str], now: float) -> dict[str, str]:
    """Returns each session's last forget. All lock in the same order, so that no two writers deadlock."""
    names = sorted(names)
    _add_missing(connection, sessions, [{"session": name, "forgotten": "", "last_at": now} for name in names])
    query = select(sessions.c.session, sessions.c.forgotten).where(sessions.c.session.in_(names))
    return dict(connection.execute(query.order_by(sessions.c.session).with_for_update()).all())


def _erase_session(connection: Connection, session: str, position: str, now: float) -> int:
    earlier = select(runs.c.number).where(runs.c.session == session, runs.c.position < position)
    count = _delete_runs(connection, [*connection.scalars(earlier)])
    if (
        count and connection.dialect.name == "sqlite"
    ):  # FTS5 keeps deleted words until its index is rewritten.
        connection.exec_driver_sql("INSERT INTO run_words (run_words) VALUES ('optimize')")
    count += connection.execute(
        delete(turns).where(turns.c.session == session, turns.c.position < position)
    ).rowcount
    this = sessions.c.session == session
    if connection.execute(
        update(sessions).where(this, sessions.c.forgotten < position).values(forgotten=position, last_at=now)
    ).rowcount:
        connection.execute(delete(memories).where(memories.c.owner == session))
    return count


def _delete_runs(connection: Connection, numbers: list[int]) -> int:
    for first in range(0, len(numbers), BATCH):
        for table, name in ((run_words, "rowid"), (run_agents, "run"), (runs, "number")):
            connection.execute(delete(table).where(table.c[name].in_(numbers[first : first + BATCH])))
    return len(numbers)


def _write_runs(connection: Connection, rows: list[RunRow]) -> None:
    """A run that has ended stays as it is. A parked one is replaced by a row that has got further."""
    query = select(runs.c.id, runs.c.number, runs.c.ended, runs.c.progress)
    stored = {
        old.id: old
        for old in connection.execute(query.where(runs.c.id.in_([row.columns["id"] for row in rows])))
    }

    def is_newer(new: dict[str, Any]) -> bool:
        old = stored.get(new["id"])
        return not old or (not old.ended and (new["progress"], new["ended"]) > (old.progress, False))

    if not (rows := [row for row in rows if is_newer(row.columns)]):
        return
    _delete_runs(
        connection, [stored[row.columns["id"]].number for row in rows if row.columns["id"] in stored]
    )
    inserted = connection.execute(
        insert(runs).returning(runs.c.id, runs.c.number), [row.columns for row in rows]
    )
    numbers: dict[str, int] = dict(inserted.all())
    agents = [{"run": numbers[row.columns["id"]], "agent_key": key} for row in rows for key in row.agents]
    connection.execute(insert(run_agents), agents)
    words: Any = bindparam("text")
    if connection.dialect.name == "postgresql":
        words = cast(words, postgresql.TSVECTOR)
    texts = [{"number": numbers[row.columns["id"]], "text": " ".join(row.words)} for row in rows]
    connection.execute(insert(run_words).values(rowid=bindparam("number"), words=words), texts)
    latest = {
        row.columns["session"]: row.columns for row in sorted(rows, key=lambda row: row.columns["last_at"])
    }
    is_later = sessions.c.tenant.is_(None) | (sessions.c.last_at < bindparam("at"))
    connection.execute(
        update(sessions)
        .where(sessions.c.session == bindparam("name"), is_later)
        .values(tenant=bindparam("owner"), last_at=bindparam("at")),
        [{"name": name, "owner": run["tenant"], "at": run["last_at"]} for name, run in latest.items()],
    )


def _is_memory(owner: str, kind: str) -> ColumnElement[bool]:
    return (memories.c.owner == owner) & (memories.c.kind == kind)


def _lock_memory(connection: Connection, owner: str, kind: str) -> Any:
    _add_missing(
        connection, memories, [{"owner": owner, "kind": kind, "forgotten": "", "at": 0, "items": b"{}"}]
    )
    query = select(memories.c.forgotten, memories.c.at, memories.c["items"].label("stored"))
    return connection.execute(query.where(_is_memory(owner, kind)).with_for_update()).one()


def _write_memory(connection: Connection, memory: Memory) -> None:
    row, items = _lock_memory(connection, memory.owner, memory.kind), memory.items
    if memory.at > row.at:
        if memory.kind == "facts":
            items = {fact: saved for fact, saved in items.items() if saved >= row.forgotten}
        else:  # A note is never dropped, except by a forget.
            items = json.loads(row.stored) | items
        changes = {"at": memory.at, "items": to_json(items)}
        connection.execute(update(memories).where(_is_memory(memory.owner, memory.kind)).values(changes))
