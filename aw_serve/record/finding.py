"""Lists runs and sessions, newest first."""

import json
import zlib
from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection, Integer, cast, false, func, literal_column, select, tuple_
from sqlalchemy.dialects import postgresql

from aw_serve.record.rows import key_of
from aw_serve.record.schema import run_agents, run_words, runs, sessions
from aw_serve.record.values import KeptRun, Search, SessionRow
from aw_serve.record.words import words_of

After = tuple[float, str] | None
"""The time and id of the previous page's last row."""


def find_runs(connection: Connection, search: Search, count: int, after: After) -> list[KeptRun]:
    query = select(runs.c.id, runs.c.started, runs.c.position, runs.c.journal).where(
        *_conditions(connection, search)
    )
    if after:
        query = query.where(tuple_(runs.c.started, runs.c.id) < after)
    rows = connection.execute(query.order_by(runs.c.started.desc(), runs.c.id.desc()).limit(count))
    return [KeptRun(row.id, row.started, row.position, zlib.decompress(row.journal)) for row in rows]


def find_sessions(connection: Connection, search: Search, count: int, after: After) -> list[SessionRow]:
    """The sessions that have a run which matches."""
    matches = select(runs.c.number).where(
        runs.c.session == sessions.c.session, *_conditions(connection, search)
    )
    query = select(sessions.c.session, sessions.c.last_at).where(matches.exists())
    if search.tenants:
        query = query.where(sessions.c.tenant.in_(search.tenants))
    if after:
        query = query.where(tuple_(sessions.c.last_at, sessions.c.session) < after)
    page = connection.execute(
        query.order_by(sessions.c.last_at.desc(), sessions.c.session.desc()).limit(count)
    ).all()
    sums = _sums(connection, [row.session for row in page])
    return [_session_row(row.session, row.last_at, sums[row.session]) for row in page if row.session in sums]


def _sums(connection: Connection, names: list[str]) -> dict[str, Any]:
    other = runs.alias()
    about = select(other.c.about).where(other.c.session == runs.c.session).limit(1)
    query = select(
        runs.c.session,
        func.max(runs.c.tenant).label("tenant"),
        func.max(runs.c.env).label("env"),
        func.count().label("turns"),
        func.sum(runs.c.cost_usd).label("cost_usd"),
        func.max(cast(runs.c.unpriced, Integer)).label("unpriced"),
        about.order_by(other.c.started).scalar_subquery().label("first"),
        about.order_by(other.c.started.desc()).scalar_subquery().label("last"),
    )
    return {
        row.session: row
        for row in connection.execute(query.where(runs.c.session.in_(names)).group_by(runs.c.session))
    }


def _session_row(name: str, last_at: float, sums: Any) -> SessionRow:
    first, last = json.loads(sums.first), json.loads(sums.last)
    return SessionRow(
        session=name,
        session_id=first["session_id"],
        tenant=sums.tenant,
        env=sums.env,
        user_id=last["user_id"] or first["user_id"],
        agent=last["agent"],
        title=first["title"],
        last_at=last_at,
        turns=sums.turns,
        cost_usd=sums.cost_usd and round(sums.cost_usd, 9),
        lacks_a_cost=bool(sums.unpriced),
    )


def _conditions(connection: Connection, search: Search) -> Iterator[ColumnElement[bool]]:
    if "\0" in "".join((*search.tenants, search.env, search.outcome)):
        yield false()  # No stored name has one, and PostgreSQL would refuse it.
        return
    if search.tenants:
        yield runs.c.tenant.in_(search.tenants)
    for column, wanted in (
        (runs.c.env, search.env),
        (runs.c.session, search.session),
        (runs.c.session_key, search.session_id and key_of(search.session_id)),
        (runs.c.user_key, search.user_id and key_of(search.user_id)),
    ):
        if wanted:
            yield column == wanted
    if search.ended is not None:
        yield runs.c.ended == search.ended
    if search.since is not None:
        yield runs.c.started >= search.since
    if search.until is not None:
        yield runs.c.started < search.until
    if search.agent:
        yield runs.c.number.in_(
            select(run_agents.c.run).where(run_agents.c.agent_key == key_of(search.agent))
        )
    if search.outcome:
        yield _has_outcome(search.outcome)
    if search.words:
        yield _has_words(connection, words_of(search.words))


def _has_outcome(outcome: str) -> ColumnElement[bool]:
    if outcome == "tool_failed":
        return runs.c.tool_failed.is_(True)
    return runs.c.ended & (runs.c.outcome != "ok") if outcome == "failed" else runs.c.outcome == outcome


def _has_words(connection: Connection, words: list[str]) -> ColumnElement[bool]:
    """A word has only letters and digits, so quoting it is enough to make it text."""
    if not words:
        return false()
    if connection.dialect.name == "postgresql":
        match = run_words.c.words.op("@@")(
            cast(" & ".join(f"'{word}'" for word in words), postgresql.TSQUERY)
        )
    else:
        match = literal_column("run_words").op("MATCH")(" ".join(f'"{word}"' for word in words))
    return runs.c.number.in_(select(run_words.c.rowid).where(match))
