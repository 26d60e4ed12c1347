"""The record's tables. A change to them needs a migration in `migrations/versions/`."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    column,
    table,
    text,
)

metadata = MetaData()
FAILED = text("ended AND outcome <> 'ok'")
WAITED = text("waited IS NOT NULL")
Name = Text().with_variant(Text(collation="C"), "postgresql")
"""Text that has to sort as it does in Python."""

sessions = Table(
    "sessions",
    metadata,
    Column("session", Name, primary_key=True),
    Column("tenant", Text),
    Column("forgotten", Text, nullable=False),
    Column("erased_users", LargeBinary),
    Column("erased_at", Double),
    Column("first_at", Double),
    Column("last_at", Double, nullable=False),
    Index("sessions_by_time", "last_at", "session"),
    Index("sessions_by_tenant", "tenant", "last_at", "session"),
)
"""A row for each session, under its name in the ledger. `forgotten` is the position of its last forget.

`erased_users` is JSON, with the position of each forget that took only one user's turns. The last was at `erased_at`.
"""

runs = Table(
    "runs",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("id", Name, nullable=False, unique=True),
    Column("session", Name, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("env", Text, nullable=False),
    Column("session_key", Text, nullable=False),
    Column("user_key", Text),
    Column("user_digest", Text),
    Column("position", Name, nullable=False),
    Column("started", Double, nullable=False),
    Column("last_at", Double, nullable=False),
    Column("progress", Integer, nullable=False),
    Column("ended", Boolean, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("tool_failed", Boolean, nullable=False),
    Column("waited", Double),
    Column("model_calls", Integer, nullable=False),
    Column("tokens_in", BigInteger, nullable=False),
    Column("tokens_out", BigInteger, nullable=False),
    Column("cost_usd", Double),
    Column("unpriced", Boolean, nullable=False),
    Column("agent", Text, nullable=False),
    Column("version", Text),
    Column("seconds", Double, nullable=False),
    Column("asked", Boolean, nullable=False),
    Column("overruled", Boolean, nullable=False),
    Column("transferred", Boolean, nullable=False),
    Column("about", LargeBinary, nullable=False),
    Column("journal", LargeBinary, nullable=False),
    Index("runs_by_time", "started", "id"),
    Index("runs_by_session", "session", "started"),
    Index("runs_by_tenant", "tenant", "started", "id"),
    Index("runs_by_session_key", "session_key"),
    Index("runs_by_user", "user_key", "started"),
    Index("runs_by_user_digest", "user_digest", "started"),
    Index("runs_by_outcome", "outcome", "started"),
    Index("runs_that_failed", "started", "id", postgresql_where=FAILED, sqlite_where=FAILED),
    Index("runs_that_waited", "started", "id", postgresql_where=WAITED, sqlite_where=WAITED),
    Index("runs_by_tool_failure", "tool_failed", "started"),
)
"""`journal` is packed as in the ledger, and refers to `shared`.

`about` is JSON, with the texts that a list of sessions shows. `waited` is the seconds for which it has been parked.
`agent` and `version` are those that it began with. It `asked` for approval, and was `overruled` by a denial or an edit.
"""

run_labels = Table(
    "run_labels",
    metadata,
    Column("run", BigInteger, primary_key=True),
    Column("label", Text, primary_key=True),
    Index("run_labels_by_label", "label", "run"),
)
"""Each run's agents and versions, by `rows.label_of`."""

feedback = Table(
    "feedback",
    metadata,
    Column("run", Name, primary_key=True),
    Column("by_key", Text, primary_key=True),
    Column("position", Name, nullable=False),
    Column("score", Double, nullable=False),
    Column("about", LargeBinary, nullable=False),
)
"""Each person's latest score for a run. `about` is JSON, with `by` and `comment`."""

shared = Table(
    "shared",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("data", LargeBinary, nullable=False),
    Column("used_at", Double, nullable=False),
)
"""Agents' settings and their tools' schemas. `used_at` may be a day behind."""

turns = Table(
    "turns",
    metadata,
    Column("session", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("at", BigInteger, nullable=False),
    Column("position", Name, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("turns_in_order", "session", "at"),
    Index("turns_by_time", "at"),
)
"""Each session's history, as the ledger stores it."""

lasting = Table(
    "lasting",
    metadata,
    Column("session", Text, primary_key=True),
    Column("dispatch", Text, primary_key=True),
    Column("run", Text, nullable=False),
    Column("at", Double, nullable=False),
    Index("lasting_by_time", "at"),
)
"""The dispatches whose duplicates must run nothing. They have no text, so they outlast a forget."""

memories = Table(
    "memories",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("forgotten", Text, nullable=False),
    Column("at", BigInteger, nullable=False),
    Column("items", LargeBinary, nullable=False),
    Index("memories_by_time", "at"),
)
"""Sessions' notes, and sessions' and users' facts, as JSON."""

run_words = table("run_words", column("rowid"), column("words"))
"""Each run's words, under its `number`. This is an FTS5 table in SQLite, and has a tsvector in PostgreSQL."""
