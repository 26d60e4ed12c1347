"""Checks the schema's version, and brings it up to date."""

from pathlib import Path

from sqlalchemy import Connection, func, inspect, select, text

from aw_serve.record.values import SchemaTooNew

VERSION = 1
"""The last revision in `migrations/versions/`."""
_LOCK = 0x61772D7365727665


def is_current(connection: Connection) -> bool:
    """Raises SchemaTooNew."""
    if not inspect(connection).has_table("alembic_version"):
        return False
    found = connection.scalar(text("SELECT version_num FROM alembic_version")) or "0"
    if not found.isdigit() or int(found) > VERSION:
        raise SchemaTooNew(
            f"the database has schema {found}, and this release knows up to {VERSION}:"
            " upgrade aw-serve, or give it a database of its own"
        )
    return int(found) == VERSION


def migrate(connection: Connection) -> None:
    """Processes that start together take turns."""
    from alembic import command
    from alembic.config import Config

    if connection.dialect.name == "postgresql":
        connection.execute(text("SET LOCAL statement_timeout = 0"))
        connection.execute(select(func.pg_advisory_xact_lock(_LOCK)))
    if not is_current(connection):
        config = Config(attributes={"connection": connection})
        config.set_main_option(
            "script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%")
        )
        command.upgrade(config, "head")
