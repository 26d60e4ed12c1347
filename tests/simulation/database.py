"""The record, in a real SQLite file, with the faults of a database that is reached over a network."""

import asyncio
import sqlite3
import zlib
from collections import Counter
from contextlib import closing

from aw_runtime.core.codec import decode_state
from aw_serve.record.database import Record
from aw_serve.record.values import RecordUnavailable
from tests.chaos.seen import output_of
from tests.chaos.tools import SECRET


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

    def check(self, records):
        """For each check, the sessions that fail it."""
        with closing(sqlite3.connect(self._path)) as connection:
            journals = {
                id_: zlib.decompress(data) for id_, data in connection.execute("SELECT id, journal FROM runs")
            }
            turns = Counter(id_ for (id_,) in connection.execute("SELECT id FROM turns"))
            texts = [zlib.decompress(data) for (data,) in connection.execute("SELECT data FROM turns")]
        stored = {*SECRET.findall(b" ".join([*journals.values(), *texts]).decode())}
        checks = {
            "ended runs that are not in the record once": lambda record: _unrecorded(record, journals, turns),
            "forgotten text in the record": lambda record: _forgotten(record) & stored,
        }
        return {name: [s for s, record in records.items() if fails(record)] for name, fails in checks.items()}


def _unrecorded(record, journals, turns):
    """A failover may drop a run with no effects, and under `proceed` a turn may store nothing."""
    if record.sent("aw.forget"):
        return False
    for request in record.requests:
        if request.only_reads or record.met_a_failover(request) or record.met_no_ledger(request):
            continue
        for run_id in {output_of(body).get("run_id") for body in request.answers if body["ok"]} - {None}:
            if (
                run_id not in journals
                or decode_state(journals[run_id]).phase != "ended"
                or turns[run_id] != 1
            ):
                return True
    return False


def _forgotten(record):
    """A copy that was sent after the forget brings its text again."""
    forgets = [each for each in record.sent("aw.forget") if each.answers and each.answers[0]["ok"]]
    if not forgets:
        return set()
    before = [each.secrets for each in record.requests if each.sent_at < forgets[0].sent_at]
    after = [each.secrets for each in record.requests if each.sent_at > forgets[0].sent_at]
    return set().union(*before) - set().union(*after)
