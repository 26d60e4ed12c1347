"""Keeps the lists by which runs are found."""

import math
import zlib
from collections.abc import Iterable

from aw_ledger.ledger import Ledger
from aw_ledger.run_lists import Entry, ListName
from aw_runtime.core.events import Event, Parked, Started
from aw_runtime.core.parks import expiry_of
from aw_runtime.core.state import State
from aw_serve.sessions.retry import LedgerRetry

ParkEntry = tuple[Entry, float]
"""A park's entry, and until when it is needed."""


def session_mark(session_id: str) -> str:
    """Narrows a search of the lists to a session, without putting the session's id there."""
    return f"{zlib.crc32(session_id.encode()):08x}"


def entry_of(start: Started, park: Parked | None = None) -> Entry:
    at, for_person = round((park or start).at, 3), not park or park.reason != "waiting"
    return Entry(
        at, start.run_id, start.tenant, session_mark(start.session_id), start.spec.agent_id, for_person
    )


class RunIndex:
    """A park is listed before its commit, so that none is missed. The rest is best-effort, and goes in batches."""

    def __init__(self, ledger: Ledger, retry: LedgerRetry) -> None:
        self._lists, self._retry = ledger.lists, retry
        self._runs: dict[str, Started] = {}
        self._running: dict[str, Started] = {}
        self._stopped: dict[str, Started] = {}
        self._unparked: list[Entry] = []

    def begin(self, start: Started) -> None:
        self._runs[start.run_id] = start
        if not self._stopped.pop(start.run_id, None):
            self._running[start.run_id] = start

    def add(self, start: Started) -> None:
        self._runs[start.run_id] = start

    def stop_running(self, start: Started) -> None:
        """A run that ends within a batch is never in `running`."""
        if not self._running.pop(start.run_id, None):
            self._stopped[start.run_id] = start

    async def park(self, state: State) -> ParkEntry | None:
        """List a park. If the list's shard is away, this returns the entry, to be listed later."""
        until = expiry_of(state)
        park = entry_of(state.start, state.park), until + 60 if until < math.inf else 0
        return None if await self._retry.try_once(self.add_park(park)) else park

    async def add_park(self, park: ParkEntry) -> bool:
        await self._lists.add("parked", [park[0]], park[1])
        return True

    def unpark(self, start: Started, events: Iterable[Event], but: Parked | None = None) -> None:
        """Unlist each park in the journal, since a crash may have left an earlier park's entry."""
        parks = [e for e in events if isinstance(e, Parked) and not (but and e.id == but.id)]
        if parks:
            self._unparked += [entry_of(start)._replace(agent=""), *(entry_of(start, park) for park in parks)]

    async def write(self) -> None:
        runs, running, stopped = (
            [*map(entry_of, batch.values())] for batch in (self._runs, self._running, self._stopped)
        )
        unparked, self._runs, self._running, self._stopped, self._unparked = self._unparked, {}, {}, {}, []
        added: dict[ListName, list[Entry]] = {"runs": runs, "running": running}
        removed: dict[ListName, list[Entry]] = {"running": stopped, "parked": unparked}
        for change, batches in ((self._lists.add, added), (self._lists.remove, removed)):
            for name, entries in batches.items():
                if entries:
                    await self._retry.try_once(change(name, entries))
