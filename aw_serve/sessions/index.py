"""Keeps the lists by which runs are found."""

import math
import zlib
from collections.abc import Iterable

from aw_ledger.ledger import Ledger
from aw_ledger.run_lists import Entry, ListName
from aw_runtime.core.events import Event, Parked, Started
from aw_runtime.core.parks import expiry_of
from aw_runtime.core.state import State
from aw_serve.sessions.names import tag_of
from aw_serve.sessions.retry import LedgerRetry

ParkEntry = tuple[Entry, float]
"""A park's entry, and until when it is needed."""


def session_mark(session_id: str) -> str:
    """Narrows a search of the lists to a session, without putting the session's id there."""
    return f"{zlib.crc32(session_id.encode()):08x}"


def _held(session: str, tenant: str, at: float) -> Entry:
    return Entry(round(at, 3), session, tenant, session[:8], "-")


def entry_of(start: Started, park: Parked | None = None) -> Entry:
    mark, agent = session_mark(start.session_id), start.spec.agent_id
    if not park:
        return Entry(round(start.at, 3), start.run_id, start.tenant, mark, agent)
    tools = tuple(dict.fromkeys(call["name"] for call in park.shown_calls))
    askers = (park.details["agent"],) if "agent" in park.details else ()
    of_staff = [rule.groups if rule else () for rule in park.rules if not rule or rule.by == "staff"]
    groups = tuple(dict.fromkeys(name for each in of_staff for name in each)) if all(of_staff) else ()
    return Entry(
        round(park.began, 3),
        start.run_id,
        start.tenant,
        mark,
        agent,
        park.is_for_staff,
        tools,
        groups,
        askers,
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
        parks = {entry_of(start, event) for event in events if isinstance(event, Parked)}
        parks |= {entry._replace(tools=(), askers=()) for entry in parks}  # As an earlier release listed them
        if parks := parks - ({entry_of(start, but)} if but else set()):
            self._unparked += [entry_of(start)._replace(agent=""), *sorted(parks)]

    async def note_who_has(self, state: State) -> None:
        """Keep the list of the sessions that a person has. Call this before the turn's commit."""
        start = state.start
        if state.is_with_human:
            await self._lists.add("with_human", [_held(tag_of(start.run_id), start.tenant, state.last_at)])
        elif start.act:
            await self.release(tag_of(start.run_id), start.tenant)

    async def release(self, session: str, tenant: str) -> None:
        await self._lists.remove("with_human", [_held(session, tenant, 0)])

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
