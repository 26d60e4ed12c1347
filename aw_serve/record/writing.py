"""Adds to the record. A write never goes backwards, and brings back nothing that was forgotten."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import to_json
from sqlalchemy import Connection, Double, Row, bindparam, case, cast, insert, select, update
from sqlalchemy.dialects import postgresql

from aw_digits import loads
from aw_ledger.limits import DAY
from aw_ledger.packing import compress, pack
from aw_serve.record.erasing import drop_deleted_words, erase_session
from aw_serve.record.quotes import journal_without_quotes, turn_without_quotes
from aw_serve.record.schema import lasting, memories, run_labels, run_words, runs, sessions, shared, turns
from aw_serve.record.statements import (
    BATCH,
    add_missing,
    delete_runs,
    is_memory,
    lock_memory,
    lock_sessions,
    upsert,
)
from aw_serve.record.values import Memory, RunRow, SessionUpdate, Turn


def write(connection: Connection, updates: Sequence[SessionUpdate], now: float) -> None:
    """There must be only one update for each session."""
    stored = lock_sessions(connection, [each.session for each in updates], now)
    rows: list[RunRow] = []
    new_turns: list[dict[str, Any]] = []
    kept: list[Memory] = []
    for each in updates:
        session = stored[each.session]
        if each.forgotten > session.forgotten and erase_session(
            connection, each.session, each.forgotten, now
        ):
            drop_deleted_words(connection)
        each = replace(each, turns=[*_after_last_known(connection, each), *each.turns])
        each = _without_erased_users(each, session) if session.erased_users else each
        mark = max(each.forgotten, session.forgotten)
        rows += [row for row in each.runs if row.columns["position"] >= mark]
        new_turns += [
            turn._asdict() | {"session": each.session, "data": compress(turn.data)}
            for turn in each.turns
            if turn.position >= mark
        ]
        kept += each.memories if each.forgotten == mark else ()
    for first in range(0, len(rows), BATCH):
        _write_runs(connection, rows[first : first + BATCH], now)
    add_missing(connection, turns, new_turns)
    _write_lasting(connection, updates)
    for memory in sorted(kept, key=lambda memory: memory[:3]):
        _write_memory(connection, memory)


def _without_erased_users(late: SessionUpdate, session: Row[Any]) -> SessionUpdate:
    """The update may have been read from the ledger before a user's turns were erased there."""
    marks, erased_at = json.loads(session.erased_users), session.erased_at
    erased = {
        row.columns["id"]
        for row in late.runs
        if row.columns["position"] < marks.get(row.columns["user_digest"], "")
    }
    rows = [
        replace(row, journal=journal_without_quotes(row.journal))
        if row.columns["started"] < erased_at
        else row
        for row in late.runs
        if row.columns["id"] not in erased
    ]
    later = {row.columns["id"] for row in rows if row.columns["started"] >= erased_at}
    kept = [
        turn if turn.id in later else turn._replace(data=turn_without_quotes(turn.data))
        for turn in late.turns
        if turn.id not in erased and turn.position >= marks.get(loads(turn.data).get("user"), "")
    ]
    return replace(late, runs=rows, turns=kept)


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
        new = (statement := upsert(connection, lasting)).excluded
        later = statement.on_conflict_do_update(
            index_elements=lasting.primary_key,
            set_={"run": new.run, "at": new.at},
            where=new.at > lasting.c.at,
        )
        connection.execute(later, rows)


def _write_runs(connection: Connection, rows: list[RunRow], now: float) -> None:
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
    delete_runs(connection, [stored[row.columns["id"]].number for row in rows if row.columns["id"] in stored])
    packed = [pack(row.journal, row.shared) for row in rows]
    _write_shared(connection, {digest: part for each in packed for digest, part in each.parts.items()}, now)
    inserted = connection.execute(
        insert(runs).returning(runs.c.id, runs.c.number),
        [row.columns | {"journal": each.journal} for row, each in zip(rows, packed, strict=True)],
    )
    numbers: dict[str, int] = dict(inserted.all())
    labels = [{"run": numbers[row.columns["id"]], "label": label} for row in rows for label in row.labels]
    connection.execute(insert(run_labels), labels)
    words: Any = bindparam("text")
    if connection.dialect.name == "postgresql":
        words = cast(words, postgresql.TSVECTOR)
    texts = [{"number": numbers[row.columns["id"]], "text": " ".join(row.words)} for row in rows]
    connection.execute(insert(run_words).values(rowid=bindparam("number"), words=words), texts)
    _note_times(connection, rows)


def _note_times(connection: Connection, rows: list[RunRow]) -> None:
    """A session that has had only a forget has the forget's time, which its first run replaces."""
    is_new = sessions.c.first_at.is_(None)
    first_at, last_at = bindparam("began", type_=Double), bindparam("at", type_=Double)
    connection.execute(
        update(sessions)
        .where(sessions.c.session == bindparam("name"))
        .values(
            tenant=bindparam("owner"),
            first_at=case((is_new | (sessions.c.first_at > first_at), first_at), else_=sessions.c.first_at),
            last_at=case((is_new | (sessions.c.last_at < last_at), last_at), else_=sessions.c.last_at),
        ),
        [
            {"name": run["session"], "owner": run["tenant"], "began": run["started"], "at": run["last_at"]}
            for run in (row.columns for row in rows)
        ],
    )


def _write_shared(connection: Connection, parts: dict[str, bytes], now: float) -> None:
    """Every writer needs the same rows, so a row is changed, and locked, only once a day."""
    is_due = shared.c.digest.in_(parts) & (shared.c.used_at < now - DAY)
    connection.execute(update(shared).where(is_due).values(used_at=now))
    add_missing(
        connection, shared, [{"digest": key, "data": parts[key], "used_at": now} for key in sorted(parts)]
    )


def _write_memory(connection: Connection, memory: Memory) -> None:
    row, items = lock_memory(connection, memory.owner, memory.kind), memory.items
    if memory.at > row.at:
        if memory.kind == "facts":
            items = {fact: saved for fact, saved in items.items() if saved >= row.forgotten}
        else:  # A note is never dropped, except by a forget.
            items = json.loads(row.stored) | items
        changes = {"at": memory.at, "items": to_json(items)}
        connection.execute(update(memories).where(is_memory(memory.owner, memory.kind)).values(changes))
