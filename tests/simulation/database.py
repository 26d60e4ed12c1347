"""The record, in a real SQLite file, with the faults of a database that is reached over a network."""

import asyncio
import sqlite3
from contextlib import closing

from aw_serve.record.database import Record
from aw_serve.record.values import RecordUnavailable


class Database:
    def __init__(self, folder, network, scheduler):
        self._path, self._network, self._server, self._fault = (
            folder / "record.db",
            network,
            scheduler.main,
            None,
        )
        self.url = f"sqlite:///{self._path}"
        Record._in_thread = staticmethod(self._call)

    async def suffer(self, fault, rng):
        self._fault = fault
        await asyncio.sleep(rng.uniform(0.5, 6))
        self._fault = None

    async def _call(self, transact, _limiter):
        """A transaction that has been sent is made, even if its sender has died or given up meanwhile."""
        fault, answer = self._fault, asyncio.get_running_loop().create_future()
        delay = self._network.delay() + (4 if fault == "database_slow" else 0)

        def arrive():
            try:
                if fault == "database_away" or (
                    fault == "database_read_only" and transact.keywords["writes"]
                ):
                    raise RecordUnavailable(fault)
                outcome = transact()
                if fault == "database_answers_lost":
                    raise RecordUnavailable(fault)
            except Exception as error:
                outcome = error
            answer.cancelled() or answer.set_result(outcome)

        self._server.call_later(delay, arrive)
        if isinstance(outcome := await answer, Exception):
            raise outcome
        return outcome

    def rows(self, query):
        with closing(sqlite3.connect(self._path)) as connection:
            return connection.execute(query).fetchall()
