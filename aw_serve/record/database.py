"""The way in to the record. Each call is one transaction, made in a thread, and may raise RecordUnavailable."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

import anyio
from sqlalchemy import Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import SQLAlchemyError

from aw_serve.record import erasing, finding, migrate, reading, scores, writing
from aw_serve.record.finding import After
from aw_serve.record.values import (
    Feedback,
    KeptRun,
    KeptSession,
    Memory,
    RecordUnavailable,
    Scope,
    Search,
    SessionRow,
    SessionUpdate,
    Standing,
    Trouble,
    UserUsage,
    VersionSums,
)

T = TypeVar("T")
READ_SECONDS, WRITE_SECONDS = 10, 30
_READERS, _WRITERS = 6, 2
_MARK_DAYS = 1000
"""A forget's mark is kept at least this long, so that it outlasts any backup of Redis."""
_DAY = 86_400


class Record:
    """Only a process that `may_migrate` creates the schema, or brings it up to date."""

    def __init__(self, url: str, *, may_migrate: bool) -> None:
        self._engine = _sqlite(url) if url.startswith("sqlite") else _postgresql(url)
        self._may_migrate, self._checked_at = may_migrate, -float("inf")
        self._readers, self._writers = anyio.CapacityLimiter(_READERS), anyio.CapacityLimiter(_WRITERS)

    async def aclose(self) -> None:
        self._engine.dispose()

    async def check(self) -> None:
        """Raises SchemaTooNew too."""
        await self._call(lambda _: None, self._readers, float("inf") if self._may_migrate else READ_SECONDS)

    async def write(self, updates: Sequence[SessionUpdate]) -> None:
        await self._write(writing.write, updates, time.time())

    async def forget(self, scope: Scope, position: str) -> dict[str, set[str]]:
        return await self._erase(erasing.forget, scope, position, time.time())

    async def forget_facts(self, owner: str, position: str) -> int:
        return await self._erase(erasing.forget_facts, owner, position)

    async def remove_old(self, days: float) -> bool:
        now = time.time()
        return await self._write(erasing.remove_old, now - days * _DAY, now - max(days, _MARK_DAYS) * _DAY)

    async def run(self, run_id: str) -> KeptRun | None:
        return await self._read(reading.run, run_id)

    async def run_ids(self, session: str) -> set[str]:
        return await self._read(reading.run_ids, session)

    async def sessions_of(self, user: str, before: str) -> set[str]:
        return await self._read(reading.sessions_of, user, before)

    async def users_of(self, session: str) -> set[str]:
        return await self._read(reading.users_of, session)

    async def standing(self, session: str, run_id: str) -> Standing:
        return await self._read(reading.standing, session, run_id)

    async def session(self, session: str, most_turns: int) -> KeptSession:
        return await self._read(reading.session, session, most_turns)

    async def history_page(self, session: str, before: int, count: int) -> tuple[int, list[bytes]]:
        return await self._read(reading.history_page, session, before, count)

    async def memory(self, owner: str, kind: str) -> Memory:
        return await self._read(reading.memory, owner, kind)

    async def forgotten_users(self) -> dict[str, str]:
        return await self._read(reading.forgotten_users)

    async def find_runs(self, search: Search, count: int, after: After) -> list[KeptRun]:
        return await self._read(finding.find_runs, search, count, after)

    async def find_sessions(self, search: Search, count: int, after: After) -> list[SessionRow]:
        return await self._read(finding.find_sessions, search, count, after)

    async def troubles(self, search: Search) -> list[Trouble]:
        return await self._read(finding.troubles, search)

    async def usage_by_user(self, search: Search) -> list[UserUsage]:
        return await self._read(finding.usage_by_user, search)

    async def add_feedback(self, session: str, given: Feedback) -> bool:
        return await self._write(scores.add_feedback, session, given, time.time())

    async def feedback_on(self, run_ids: Collection[str]) -> list[Feedback]:
        return await self._read(scores.feedback_on, run_ids)

    async def sums_by_version(self, search: Search) -> list[VersionSums]:
        return await self._read(scores.sums_by_version, search)

    async def _read(self, query: Callable[..., T], *args: Any) -> T:
        return await self._call(lambda connection: query(connection, *args), self._readers, READ_SECONDS)

    async def _write(self, change: Callable[..., T], *args: Any) -> T:
        return await self._call(lambda connection: change(connection, *args), self._writers, WRITE_SECONDS)

    async def _erase(self, change: Callable[..., T], *args: Any) -> T:
        """SQLite's write-ahead log has the pages as they were, so it is emptied too."""
        erased = await self._write(change, *args)
        if self._engine.dialect.name == "sqlite":
            await self._read(_empty_log)
        return erased

    async def _call(
        self, work: Callable[[Connection], T], limiter: anyio.CapacityLimiter, seconds: float
    ) -> T:
        transact = partial(self._transact, work, writes=limiter is self._writers)
        try:
            with anyio.fail_after(seconds):
                return await self._in_thread(transact, limiter)
        except TimeoutError:
            raise RecordUnavailable(f"no answer came in {seconds} s") from None

    @staticmethod
    async def _in_thread(transact: Callable[[], T], limiter: anyio.CapacityLimiter) -> T:
        return await anyio.to_thread.run_sync(transact, abandon_on_cancel=True, limiter=limiter)

    def _transact(self, work: Callable[[Connection], T], *, writes: bool) -> T:
        try:
            self._check_schema()
            with self._engine.connect().execution_options(writes=writes) as connection, connection.begin():
                return work(connection)
        except SQLAlchemyError as error:
            # The driver's first line says what went wrong. The rest may quote a row.
            cause = getattr(error, "orig", None) or error
            raise RecordUnavailable(str(cause).partition("\n")[0]) from None

    def _check_schema(self) -> None:
        """This is asked again each minute, since a later release may migrate the database at any time."""
        if time.monotonic() < self._checked_at + 60:
            return
        if self._engine.dialect.name == "sqlite":
            _find_file(str(self._engine.url.database), create=self._may_migrate)
        with self._engine.connect() as connection:
            is_current = migrate.is_current(connection)
        if not (is_current or self._may_migrate):
            raise RecordUnavailable("the database lacks this release's schema: run `aw-serve setup`")
        if not is_current:
            with self._engine.connect().execution_options(writes=True) as connection, connection.begin():
                migrate.migrate(connection)
        self._checked_at = time.monotonic()


def _empty_log(connection: Connection) -> None:
    connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").close()


def _postgresql(url: str) -> Engine:
    address = make_url(url).set(drivername="postgresql+psycopg")
    defaults = {"connect_timeout": "5", "tcp_user_timeout": f"{WRITE_SECONDS}000", "client_encoding": "utf8"}
    engine = create_engine(
        address.set(query=defaults | dict(address.query)),
        pool_size=_READERS + _WRITERS,
        max_overflow=0,
        pool_timeout=READ_SECONDS,
        pool_pre_ping=True,
    )

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        """A replica that stalls in a write mustn't keep its sessions locked."""
        if connection.get_execution_options().get("writes"):
            connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = '{WRITE_SECONDS}s'")

    return engine


def _find_file(path: str, *, create: bool) -> None:
    """SQLite would make a missing file for any command, and let anyone read it."""
    try:
        if create and not os.path.exists(path):
            os.close(os.open(path, os.O_CREAT, 0o600))
        os.stat(path)
    except OSError as error:
        advice = "" if create else "; check the path, or run `aw-serve setup`"
        raise RecordUnavailable(f"{os.path.abspath(path)}: {error.strerror}{advice}") from None


def _sqlite(url: str) -> Engine:
    engine = create_engine(
        url, connect_args={"timeout": READ_SECONDS, "isolation_level": None}, pool_size=_READERS + _WRITERS
    )

    @event.listens_for(engine, "connect")
    def connect(connection: Any, _: object) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA secure_delete = ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        """A write takes the lock at once. SQLite wouldn't wait for it once the transaction had read."""
        connection.exec_driver_sql(
            "BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN"
        )

    return engine
