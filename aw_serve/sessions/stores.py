"""Reads from both stores: the ledger has what is in progress or recent, and the record what is over."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from aw_ledger.ledger import Ledger
from aw_serve.sessions.names import tag_of

if TYPE_CHECKING:
    from aw_serve.record.database import Record


@dataclass(frozen=True, slots=True)
class Stores:
    ledger: Ledger
    record: "Record | None" = None

    async def aclose(self) -> None:
        await self.ledger.aclose()
        if self.record:
            await self.record.aclose()

    async def run_ids(self, session: str) -> set[str]:
        """The session's runs that have ended or parked, and of which either store has the journal."""
        return await self.ledger.run_ids(session) | (
            await self.record.run_ids(session) if self.record else set()
        )

    async def has_run(self, run_id: str) -> bool:
        session = tag_of(run_id)
        run = (await self.ledger.status(session)).run
        is_open = run and run.id == run_id
        return bool(
            is_open or await self.ledger.journal(session, run_id) or await self.recorded_journal(run_id)
        )

    async def recorded_journal(self, run_id: str) -> bytes:
        """Empty if the record lacks the run, or has yet to hear of a forget that the ledger knows of."""
        kept = await self.record.run(run_id) if self.record else None
        if not kept or kept.position < (await self.ledger.status(tag_of(run_id))).forgotten:
            return b""
        return kept.journal

    async def history_page(self, session: str, before: int, count: int) -> tuple[int, list[bytes]]:
        """As `Ledger.history_page`."""
        first, turns = await self.ledger.history_page(session, before, count)
        if turns or not self.record:
            return first, turns
        if (await self.ledger.status(session)).forgotten > (
            await self.record.standing(session, "")
        ).forgotten:
            return first, turns
        return await self.record.history_page(session, before, count)
