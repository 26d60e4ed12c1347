"""People's feedback on runs, and the sums by which agents' versions are compared."""

import json
from collections.abc import Collection
from typing import Any

from pydantic_core import to_json
from sqlalchemy import Connection, Integer, cast, func, select

from aw_serve.record.filters import on_columns
from aw_serve.record.rows import key_of
from aw_serve.record.schema import feedback, runs
from aw_serve.record.statements import lock_sessions, upsert
from aw_serve.record.values import Feedback, Search, VersionSums


def add_feedback(connection: Connection, session: str, given: Feedback, now: float) -> bool:
    """False if the record lacks the run. The session's lock keeps a forget from passing in between."""
    lock_sessions(connection, {session}, now)
    if not connection.scalar(select(runs.c.number).where(runs.c.id == given.run_id)):
        return False
    row = {
        "position": given.position,
        "score": given.score,
        "about": to_json({"by": given.by, "comment": given.comment}),
    }
    later = upsert(connection, feedback).on_conflict_do_update(
        index_elements=["run", "by_key"], set_=row, where=feedback.c.position < given.position
    )
    connection.execute(later, row | {"run": given.run_id, "by_key": key_of(given.by or "")})
    return True


def feedback_on(connection: Connection, run_ids: Collection[str]) -> list[Feedback]:
    rows = connection.execute(
        select(feedback).where(feedback.c.run.in_(run_ids)).order_by(feedback.c.position)
    )
    return [Feedback(row.run, row.position, row.score, **json.loads(row.about)) for row in rows]


def sums_by_version(connection: Connection, search: Search) -> list[VersionSums]:
    def how_many(condition: Any) -> Any:
        return func.sum(cast(condition, Integer))

    versions, wanted = (runs.c.agent, runs.c.version), (runs.c.version.is_not(None), *on_columns(search))
    sums = select(
        *versions,
        func.min(runs.c.started),
        func.max(runs.c.started),
        func.count(),
        how_many(runs.c.ended & runs.c.outcome.not_in(("ok", "cancelled"))),
        *map(
            how_many,
            (runs.c.tool_failed, runs.c.asked, runs.c.overruled, runs.c.transferred, runs.c.unpriced),
        ),
        *map(func.sum, (runs.c.tokens_in, runs.c.tokens_out, runs.c.seconds, runs.c.cost_usd)),
    )
    scores = select(*versions, func.count(), func.avg(feedback.c.score)).join_from(
        feedback, runs, feedback.c.run == runs.c.id
    )
    scored = {
        tuple(row[:2]): row[2:] for row in connection.execute(scores.where(*wanted).group_by(*versions))
    }
    return [
        VersionSums._make([*row[:4], *map(int, row[4:13]), *row[13:], *scored.get(tuple(row[:2]), (0, None))])
        for row in connection.execute(sums.where(*wanted).group_by(*versions))
    ]
