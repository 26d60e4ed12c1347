"""Lists runs and sessions, newest first, and sums what users have used."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sqlalchemy import (
    CTE,
    BigInteger,
    ColumnElement,
    Connection,
    Integer,
    Select,
    cast,
    func,
    literal_column,
    select,
    tuple_,
)

from aw_serve.record.filters import on_columns, on_other_tables, on_sessions
from aw_serve.record.schema import runs, sessions
from aw_serve.record.statements import unpack
from aw_serve.record.values import KeptRun, Search, SessionRow, Trouble, UserUsage

After = tuple[float, str] | None
"""The time and id of the previous page's last row."""
_NEWEST_RUNS, _NEWEST_SESSIONS = 6000, 800
_MANY_MATCHES, _FURTHER = 20_000, 20


def find_runs(connection: Connection, search: Search, count: int, after: After) -> list[KeptRun]:
    """Common words are found soonest among the newest runs, and rare ones by their index, so both are tried.

    A planner can't choose between the two, since it has no count of the rare words.
    """
    _plan_afresh(connection)
    columns = runs.c.number, runs.c.started, runs.c.id
    earlier = [tuple_(runs.c.started, runs.c.id) < after] if after else []
    candidates = select(*columns).where(*on_columns(search), *earlier)
    for window in _windows(connection, search, _NEWEST_RUNS):
        newest = _newest_first(candidates, runs.c.started, runs.c.id).limit(window).subquery()
        query = select(newest.c.number).where(*_probes(connection, search, newest.c.number))
        numbers = connection.scalars(_newest_first(query, newest.c.started, newest.c.id).limit(count)).all()
        if len(numbers) == count:
            break
    if len(numbers) < count and (matches := [*on_other_tables(connection, search)]):
        found = _whole(candidates.where(*map(runs.c.number.in_, matches)))
        query = _newest_first(select(found.c.number), found.c.started, found.c.id)
        numbers = connection.scalars(query.limit(count)).all()
    page = select(runs.c.id, runs.c.started, runs.c.position, runs.c.journal).where(
        runs.c.number.in_(numbers)
    )
    rows = connection.execute(_newest_first(page, runs.c.started, runs.c.id)).all()
    journals = unpack(connection, [row.journal for row in rows])
    return [
        KeptRun(row.id, row.started, row.position, journal)
        for row, journal in zip(rows, journals, strict=True)
    ]


def find_sessions(connection: Connection, search: Search, count: int, after: After) -> list[SessionRow]:
    """The sessions that have a run which matches. They are found in the same two ways as runs are."""
    _plan_afresh(connection)
    order = sessions.c.last_at, sessions.c.session
    candidates = select(*order).where(*on_sessions(search), *([tuple_(*order) < after] if after else []))
    for window in _windows(connection, search, _NEWEST_SESSIONS):
        newest = _newest_first(candidates, *order).limit(window).subquery()
        own_runs = select(runs.c.number).where(runs.c.session == newest.c.session, *on_columns(search))
        query = select(newest).where(_probe(own_runs.where(*_probes(connection, search, runs.c.number))))
        if len(page := connection.execute(_newest_first(query, *newest.c).limit(count)).all()) == count:
            break
    if len(page) < count:
        matches = map(runs.c.number.in_, on_other_tables(connection, search))
        names = select(runs.c.session).where(*on_columns(search), *matches)
        found = _whole(candidates.where(sessions.c.session.in_(names)))
        page = connection.execute(_newest_first(select(found), *found.c).limit(count)).all()
    sums = _sums(connection, [row.session for row in page])
    return [_session_row(row.session, row.last_at, sums[row.session]) for row in page if row.session in sums]


def _windows(connection: Connection, search: Search, size: int) -> Iterator[int]:
    """How many of the newest rows to look through. A word that is common, only not of late, gets a second look."""
    yield size
    if search.words:
        *_, matches = on_other_tables(connection, search)
        if connection.scalar(matches.offset(_MANY_MATCHES).limit(1)) is not None:
            yield size * _FURTHER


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


def troubles(connection: Connection, search: Search) -> list[Trouble]:
    day = (cast(runs.c.started, BigInteger) // literal_column("86400", Integer)).label("day")
    found = []
    for kind in ("failed", "tool_failed", "waited"):
        groups = [day, runs.c.outcome] if kind == "failed" else [day]
        query = select(*groups, func.count().label("runs"), func.sum(runs.c.waited).label("seconds"))
        rows = connection.execute(query.where(*on_columns(replace(search, outcome=kind))).group_by(*groups))
        found += [Trouble(row.day, getattr(row, "outcome", kind), row.runs, row.seconds or 0) for row in rows]
    return found


def usage_by_user(connection: Connection, search: Search) -> list[UserUsage]:
    """The runs that name no user are summed for each tenant."""
    sums = select(
        runs.c.tenant,
        func.max(runs.c.number).label("last"),
        func.count().label("turns"),
        func.sum(runs.c.tokens_in).label("tokens_in"),
        func.sum(runs.c.tokens_out).label("tokens_out"),
        func.sum(runs.c.cost_usd).label("cost_usd"),
        func.max(cast(runs.c.unpriced, Integer)).label("unpriced"),
    ).where(runs.c.model_calls > 0, *on_columns(search))
    groups = sums.group_by(runs.c.tenant, runs.c.user_key).subquery()
    return [
        UserUsage(
            row.tenant,
            json.loads(row.about)["user_id"],
            row.turns,
            int(row.tokens_in),
            int(row.tokens_out),
            row.cost_usd and round(row.cost_usd, 9),
            bool(row.unpriced),
        )
        for row in connection.execute(select(groups, runs.c.about).join(runs, runs.c.number == groups.c.last))
    ]


def _plan_afresh(connection: Connection) -> None:
    """The best plan depends on the values, and compiling one takes longer than running it."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off")


def _newest_first(query: Select[Any], *columns: ColumnElement[Any]) -> Select[Any]:
    return query.order_by(*(column.desc() for column in columns))


def _whole(query: Select[Any]) -> CTE:
    """Have a query planned for all its rows, whatever limit comes after it."""
    return query.cte().prefix_with("MATERIALIZED")


def _probe(query: Select[Any]) -> ColumnElement[bool]:
    """As EXISTS, but asked row by row, since no planner turns it into a join."""
    return query.limit(1).scalar_subquery().is_not(None)


def _probes(connection: Connection, search: Search, number: ColumnElement[int]) -> list[ColumnElement[bool]]:
    matches = on_other_tables(connection, search)
    if (
        connection.dialect.name == "sqlite"
    ):  # FTS5 would search again for each row, and reads a whole list once.
        return [*map(number.in_, matches)]
    return [
        _probe(match.where(match.selected_columns[0] == number).correlate(number.table)) for match in matches
    ]
