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
)

metadata = MetaData()
Name = Text().with_variant(Text(collation="C"), "postgresql")
"""Text that has to sort as it does in Python."""

sessions = Table(
    "sessions",
    metadata,
    Column("session", Name, primary_key=True),
    Column("tenant", Text),
    Column("forgotten", Text, nullable=False),
    Column("last_at", Double, nullable=False),
    Index("sessions_by_time", "last_at", "session"),
    Index("sessions_by_tenant", "tenant", "last_at", "session"),
)
"""A row for each session, under its name in the ledger. `forgotten` is the position of its last forget."""

runs = Table(
    "runs",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("id", Name, nullable=False, unique=True),
    Column("session", Text, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("env", Text, nullable=False),
    Column("session_key", Text, nullable=False),
    Column("user_key", Text),
    Column("position", Name, nullable=False),
    Column("started", Double, nullable=False),
    Column("last_at", Double, nullable=False),
    Column("progress", Integer, nullable=False),
    Column("ended", Boolean, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("tool_failed", Boolean, nullable=False),
    Column("cost_usd", Double),
    Column("unpriced", Boolean, nullable=False),
    Column("about", LargeBinary, nullable=False),
    Column("journal", LargeBinary, nullable=False),
    Index("runs_by_time", "started", "id"),
    Index("runs_by_session", "session", "started"),
    Index("runs_by_tenant", "tenant", "started", "id"),
    Index("runs_by_session_key", "session_key"),
    Index("runs_by_user", "user_key", "started"),
    Index("runs_by_outcome", "outcome", "started"),
    Index("runs_by_tool_failure", "tool_failed", "started"),
)
"""`journal` is compressed with zlib. `about` is JSON, with the texts that a list of sessions shows."""

run_agents = Table(
    "run_agents",
    metadata,
    Column("run", BigInteger, primary_key=True),
    Column("agent_key", Text, primary_key=True),
    Index("run_agents_by_agent", "agent_key", "run"),
)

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
"""Each session's history, as the ledger stores it, but compressed."""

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
