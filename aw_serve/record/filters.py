"""A search as SQL."""

from collections.abc import Iterator
from typing import Any, get_args

from sqlalchemy import ColumnElement, Connection, Select, cast, false, literal_column, select
from sqlalchemy.dialects import postgresql

from aw_runtime.core.events import ParkReason
from aw_runtime.core.keys import user_of
from aw_serve.record.rows import key_of, label_of
from aw_serve.record.schema import FAILED, WAITED, run_labels, run_words, runs, sessions
from aw_serve.record.values import Search
from aw_serve.record.words import words_of


def on_sessions(search: Search) -> Iterator[ColumnElement[bool]]:
    """What a session's own row shows, if it has a run which matches."""
    if search.tenants:
        yield sessions.c.tenant.in_([tenant for tenant in search.tenants if "\0" not in tenant])
    if search.since is not None:
        yield sessions.c.last_at >= search.since - 1
    if search.until is not None:
        yield sessions.c.first_at < search.until
    yield sessions.c.first_at.is_not(None)


def on_other_tables(connection: Connection, search: Search) -> Iterator[Select[Any]]:
    """Queries for runs' numbers. A run must be in each."""
    labels = (
        search.agent and label_of("agent", search.agent),
        search.version and label_of("version", search.version),
    )
    for label in filter(None, labels):
        yield select(run_labels.c.run).where(run_labels.c.label == label)
    if search.words:
        yield select(run_words.c.rowid).where(_has_words(connection, words_of(search.words)))


def on_columns(search: Search) -> Iterator[Any]:
    if "\0" in "".join((*search.tenants, search.env, search.outcome)):
        yield false()  # No stored name has one, and PostgreSQL would refuse it.
        return
    if search.tenants:
        yield runs.c.tenant.in_(search.tenants)
    for column, wanted in (
        (runs.c.env, search.env),
        (runs.c.session, search.session),
        (runs.c.session_key, search.session_id and key_of(search.session_id)),
    ):
        if wanted:
            yield column == wanted
    if search.ended is not None:
        yield runs.c.ended if search.ended else runs.c.outcome.in_(get_args(ParkReason))  # That has an index.
    if search.since is not None:
        yield runs.c.started >= search.since
    if search.until is not None:
        yield runs.c.started < search.until
    if search.user_id:
        yield _is_of_user(search)
    if search.outcome:
        yield _has_outcome(search.outcome)


def _is_of_user(search: Search) -> ColumnElement[bool]:
    """An id that was redacted has left only its digest, which is of the tenant and env too."""
    env, given = search.env or "default", {"user_id": search.user_id}
    digests = [user_of(tenant, env, given) for tenant in search.tenants or ["default"]]
    return (runs.c.user_key == key_of(search.user_id)) | runs.c.user_digest.in_(digests)


def _has_outcome(outcome: str) -> Any:
    if outcome == "tool_failed":
        return runs.c.tool_failed.is_(True)
    return {"failed": FAILED, "waited": WAITED}.get(outcome, runs.c.outcome == outcome)


def _has_words(connection: Connection, words: list[str]) -> ColumnElement[bool]:
    """A word has only letters and digits, so quoting it is enough to make it text."""
    if not words:
        return false()
    if connection.dialect.name == "postgresql":
        return run_words.c.words.bool_op("@@")(
            cast(" & ".join(f"'{word}'" for word in words), postgresql.TSQUERY)
        )
    return literal_column("run_words").bool_op("MATCH")(" ".join(f'"{word}"' for word in words))
