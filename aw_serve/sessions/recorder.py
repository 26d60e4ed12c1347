"""Copies runs from the ledger to the record, in batches and off any turn's path."""

import asyncio
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import anyio
import structlog

from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_ledger.unrecorded import Owing, Snapshot, Taken
from aw_runtime.engine.faults import locate
from aw_serve.record.values import Memory, RecordUnavailable, SessionUpdate
from aw_serve.sessions.updates import update_for

if TYPE_CHECKING:
    from aw_serve.record.database import Record

log = structlog.get_logger()
BATCH = 100
"""Sessions."""
POLL_SECONDS, RETRY_SECONDS, LOG_SECONDS, TIDY_SECONDS = 0.25, 1, 10, 3600
FINISH_SECONDS = 5


class Recorder:
    def __init__(self, ledger: Ledger, record: "Record") -> None:
        self.owing = Owing([], 0, 0)
        """The whole fleet's, when this replica last looked."""
        self.fault = ""
        """Why the last batch wasn't written."""
        self._ledger, self._unrecorded, self.record = ledger, ledger.unrecorded, record
        self._logged_at, self._writing = -float("inf"), asyncio.Lock()

    async def run(self, keep_days: float) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self._keep_tidy, keep_days)
            while True:
                is_full = await self.write_batch() == BATCH
                await asyncio.sleep(RETRY_SECONDS if self.fault else 0 if is_full else POLL_SECONDS)

    async def finish(self) -> None:
        """What this leaves in Redis is written by the next replica."""
        log.info("finishing the record")
        if not self._ledger.durable:
            await self._finish_in_memory()
            return
        with anyio.move_on_after(FINISH_SECONDS):
            while await self.write_batch():
                pass

    async def _finish_in_memory(self) -> None:
        """A ledger in memory has no next replica, so this tries again while the database is away."""
        # A turn that still waits for NATS has yet to list its session.
        await self._unrecorded.add(await self._unrecorded.sessions_with_runs())
        with anyio.move_on_after(FINISH_SECONDS):
            while (written := await self.write_batch()) or self.owing.sessions:
                await asyncio.sleep(0 if written else POLL_SECONDS)
        if lost := len(await self._unrecorded.sessions_with_runs()):
            log.error("runs are lost: the database lacks them, and the ledger is in memory", sessions=lost)

    async def write_batch(self) -> int:
        """Waits for any batch that is being written. Returns how many sessions it has written itself."""
        try:
            async with self._writing:
                self.owing = await self._unrecorded.exchange(BATCH, self._ledger.lifetimes.lease)
                return await self._write(self.owing.taken) if self.owing.taken else 0
        except (LedgerUnavailable, LedgerDamaged):
            return 0  # What was taken is listed again after a lease.

    async def _write(self, taken: Sequence[Taken]) -> int:
        # A session that can't be read now, as when its shard is away, stays taken, and so holds up no other.
        sessions = [*dict.fromkeys(each.session for each in taken)]
        try:
            read = await asyncio.gather(*map(self._read_if_possible, sessions))
            found = {pair[0].session: pair for pair in read if pair}
            await self.record.write([update for _, update in found.values()])
        except RecordUnavailable as error:
            self._note(error)
            await self._unrecorded.exchange(returned=taken)
            return 0
        self.fault = ""
        owes_more = await asyncio.gather(
            *(self._unrecorded.clear(snapshot) for snapshot, _ in found.values())
        )
        unfinished = {session for session, more in zip(found, owes_more, strict=True) if more}
        self.owing = await self._unrecorded.exchange(
            done=[each for each in taken if each.session in found and each.session not in unfinished],
            returned=[each for each in taken if each.session in unfinished],
        )
        return len(found)

    async def copy(self, session: str) -> Snapshot:
        """Write one session now, unless it has nothing for the record."""
        snapshot = await self._unrecorded.snapshot(session, sure=False)
        if snapshot.runs or snapshot.history or snapshot.notes or snapshot.forgotten:
            snapshot, update = await self._read(session)
            await self.record.write([update])
        return snapshot

    async def _read_if_possible(self, session: str) -> tuple[Snapshot, SessionUpdate] | None:
        try:
            return await self._read(session)
        except RecordUnavailable:
            raise
        except (LedgerUnavailable, LaterFormat):
            pass
        except Exception as error:  # Otherwise one session would stop each replica that took it.
            log.error("a session can't be recorded", session=session, error=locate(error))
        return None

    async def _read(self, session: str) -> tuple[Snapshot, SessionUpdate]:
        update, owners = update_for(snapshot := await self._unrecorded.snapshot(session))
        for owner in sorted(owners):
            facts = await self._ledger.notebook.facts(owner)
            if facts.changed_at is None and facts.saved:
                kept = await self.record.memory(owner, "facts")
                await self._ledger.notebook.load_facts(owner, kept.items, kept.at)
                facts = await self._ledger.notebook.facts(owner)
            if facts.changed_at is not None:
                update.memories.append(Memory(owner, "facts", facts.changed_at, facts.saved))
        return snapshot, update

    async def _keep_tidy(self, keep_days: float) -> None:
        """List the sessions from before there was a record, and then remove old rows every so often."""
        listed = False
        while True:
            try:
                listed = listed or await self._list_earlier_sessions()
                while await self.record.remove_old(keep_days):
                    await asyncio.sleep(POLL_SECONDS)
                await asyncio.sleep(TIDY_SECONDS)
            except (RecordUnavailable, LedgerUnavailable, LedgerDamaged):
                await asyncio.sleep(LOG_SECONDS)

    async def _list_earlier_sessions(self) -> bool:
        if not await self._unrecorded.all_are_listed():
            await self._unrecorded.list_all()
        return True

    def _note(self, error: RecordUnavailable) -> None:
        self.fault = str(error)
        if time.monotonic() > self._logged_at + LOG_SECONDS:
            self._logged_at = time.monotonic()
            log.error("the database can't be written, so the ledger keeps what is owed", error=self.fault)
