"""The first schema."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, Text, text

revision, down_revision = "1", None
FAILED = text("ended AND outcome <> 'ok'")
WAITED = text("waited IS NOT NULL")
Name = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "sessions",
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
    op.create_table(
        "runs",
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
    op.create_table(
        "run_labels",
        Column("run", BigInteger, primary_key=True),
        Column("label", Text, primary_key=True),
        Index("run_labels_by_label", "label", "run"),
    )
    op.create_table(
        "feedback",
        Column("run", Name, primary_key=True),
        Column("by_key", Text, primary_key=True),
        Column("position", Name, nullable=False),
        Column("score", Double, nullable=False),
        Column("about", LargeBinary, nullable=False),
    )
    op.create_table(
        "shared",
        Column("digest", Text, primary_key=True),
        Column("data", LargeBinary, nullable=False),
        Column("used_at", Double, nullable=False),
    )
    op.create_table(
        "turns",
        Column("session", Text, primary_key=True),
        Column("id", Text, primary_key=True),
        Column("at", BigInteger, nullable=False),
        Column("position", Name, nullable=False),
        Column("data", LargeBinary, nullable=False),
        Index("turns_in_order", "session", "at"),
        Index("turns_by_time", "at"),
    )
    op.create_table(
        "lasting",
        Column("session", Text, primary_key=True),
        Column("dispatch", Text, primary_key=True),
        Column("run", Text, nullable=False),
        Column("at", Double, nullable=False),
        Index("lasting_by_time", "at"),
    )
    op.create_table(
        "memories",
        Column("owner", Text, primary_key=True),
        Column("kind", Text, primary_key=True),
        Column("forgotten", Text, nullable=False),
        Column("at", BigInteger, nullable=False),
        Column("items", LargeBinary, nullable=False),
        Index("memories_by_time", "at"),
    )
    if op.get_bind().dialect.name == "sqlite":
        op.execute("CREATE VIRTUAL TABLE run_words USING fts5(words, tokenize = ascii, detail = none)")
    else:
        op.execute("CREATE TABLE run_words (rowid bigint PRIMARY KEY, words tsvector NOT NULL)")
        op.execute("CREATE INDEX run_words_by_word ON run_words USING gin (words)")
