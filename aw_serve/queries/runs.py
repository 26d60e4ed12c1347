"""Reads runs, one by one and in lists."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_ledger.ledger import Ledger
from aw_ledger.run_lists import TOP, Among, Entry, ListName, Place
from aw_runtime.core.codec import Unreadable, decode_run
from aw_runtime.core.events import Event
from aw_runtime.core.keys import user_id_of
from aw_runtime.core.result import park_of, usage_of, versions_of
from aw_runtime.core.state import State
from aw_serve.queries.costs import Cost, cost_of
from aw_serve.queries.steps import shown_event
from aw_serve.queries.text import when
from aw_serve.record.rows import has_tool_failure
from aw_serve.sessions.index import session_mark
from aw_serve.sessions.names import RUN_ID, tag_of

Phase = Literal["running", "parked", "ended"]
_MAX_CHECKED = 1000
"""The most list entries that one page may skip because their runs have expired or changed state."""


@dataclass(slots=True)
class Run:
    """A run as readers see it.

    `state` is None until the run's first tool call or its end, and when `fault` says why the journal can't be read.
    """

    id: str
    phase: Phase
    tenant: str = ""
    env: str = ""
    agent: str = ""
    started: float | None = None
    state: State | None = None
    events: list[Event] = field(default_factory=list)
    fault: str = ""
    has_no_replica: bool = False
    """Its replica died before it had stored anything. It begins again when its request is delivered again."""

    @property
    def lost(self) -> bool:
        """The record last knew the run as parked, and Redis has lost it since. It can't be resumed."""
        return self.phase == "ended" and bool(self.state and self.state.park)

    @property
    def status(self) -> str:
        if self.lost:
            return "lost"
        return "unreadable" if self.fault else status_of(self.state) if self.state else "running"

    @property
    def cost(self) -> Cost:
        return cost_of(self.events)

    @property
    def user_id(self) -> str | None:
        return user_id_of(self.state.start.input) if self.state else None

    @property
    def tool_failed(self) -> bool:
        return has_tool_failure(self.events)

    @property
    def agents(self) -> set[str]:
        """The agents that have taken part in the run."""
        route = self.state.start.route if self.state else ()
        return {
            self.agent,
            *(
                spec.agent_id
                for spec in (*route, *filter(None, (getattr(e, "spec", None) for e in self.events)))
            ),
        }

    def drop_input(self) -> None:
        """No list shows more of the input than its user, and a page of large inputs would fill the memory."""
        if self.state:
            self.state.start.input = {"user_id": self.user_id}

    def summary(self) -> dict[str, Any]:
        known = {"started": self.started and when(self.started), "agent": self.agent}
        known |= {"tenant": self.tenant, "env": self.env}
        found: dict[str, Any] = {"run_id": self.id, **{name: value for name, value in known.items() if value}}
        found |= {"state": self.phase, "status": self.status}
        if state := self.state:
            start = state.start
            found |= {"session_id": start.session_id, "usage": usage_of(state) | self.cost.fields()}
            found |= versions_of(state)
            found["parked"] = None if self.lost else park_of(state)
            found |= {"beside": start.beside.run_id} if start.beside else {}
            found |= {"handled_by": state.top.spec.agent_id} if start.spec.colleagues else {}
        return found

    def shown_events(self) -> list[dict[str, Any]]:
        return [*map(shown_event, self.events)]


@dataclass(frozen=True, slots=True)
class Filter:
    """Which runs to list. An empty field matches every run."""

    tenants: Collection[str] = ()
    phase: Phase | None = None
    agent: str = ""
    session: str = ""
    env: str = ""

    @property
    def among(self) -> Among:
        return Among(
            self.tenants,
            self.session and session_mark(self.session),
            "" if self.phase == "running" else self.agent,
        )

    def matches(self, run: Run) -> bool:
        """Check the fields that `among` can't. The ledger has already matched the tenant and the session's mark."""
        return (
            self.phase in (None, run.phase)
            and (not self.agent or self.agent in run.agents)
            and self.env in ("", run.env)
            and (not run.state or self.session in ("", run.state.start.session_id))
        )


def status_of(state: State) -> str:
    if state.park:
        return f"parked: {state.park.reason}"
    if state.phase != "ended" or not state.ending:
        return "running"
    return "completed" if state.ending.reason == "end_turn" else state.ending.refusal or state.ending.reason


async def read_run(ledger: Ledger, run_id: str, entry: Entry | None = None) -> Run | None:
    """Read a run. Its list `entry` supplies the details if the journal is missing or unreadable."""
    if not RUN_ID.fullmatch(run_id):
        return None
    run = await _from_journal(ledger, run_id)
    if run and run.state:
        return run
    try:
        status = await ledger.status(tag_of(run_id))
    except (LedgerDamaged, LaterFormat) as error:
        return Run(run_id, "ended", entry.tenant if entry else "", fault=str(error))
    is_open = status.run and status.run.id == run_id
    if not run and not (is_open and status.leased):
        return await _from_journal(ledger, run_id)  # The run may have ended just now.
    run = run or Run(run_id, "running")
    run.phase = "ended" if not (is_open and status.run) else "parked" if status.run.park else "running"
    run.tenant, _, run.env = status.scope.partition(" ")
    if entry:
        run.tenant, run.agent, run.started = entry.tenant, entry.agent, entry.at
    return run


async def _read_listed(ledger: Ledger, entry: Entry, likely: Phase) -> Run | None:
    """Read a listed run. If its shard is down, return a placeholder, so that other shards' runs still show."""
    try:
        if (run := await read_run(ledger, entry.run_id, entry)) and run.state:
            run.drop_input()
        return run
    except LedgerUnavailable as error:
        if not error.partial:
            raise
        fault = "its part of Redis is away"
        return Run(entry.run_id, likely, entry.tenant, agent=entry.agent, started=entry.at, fault=fault)


async def _from_journal(ledger: Ledger, run_id: str) -> Run | None:
    try:
        journal = await ledger.journal(tag_of(run_id), run_id)
    except LedgerDamaged as error:
        return Run(run_id, "ended", fault=str(error))
    return run_in(run_id, journal) if journal else None


def run_in(run_id: str, journal: bytes) -> Run:
    try:
        events, state = decode_run(journal)
    except Unreadable as error:
        return Run(run_id, "ended", fault=str(error))
    start = state.start
    phase: Phase = "parked" if state.park else "ended" if state.phase == "ended" else "running"
    return Run(run_id, phase, start.tenant, start.env, start.spec.agent_id, start.at, state, events)


async def list_runs(
    ledger: Ledger, wanted: Filter, count: int, after: Place = TOP
) -> tuple[list[Run], Place | None]:
    """Return a page of runs, newest first, and where the next page starts. A short page may not be the last."""
    runs: list[Run] = []
    name: ListName = "running" if wanted.phase == "running" else "runs"
    checked, last = 0, wanted.phase == "parked"
    while not last:
        if len(runs) == count or checked >= _MAX_CHECKED:
            return runs, after
        entries, after, last = await ledger.lists.read(name, wanted.among, after, count - len(runs))
        found = await asyncio.gather(
            *(_read_listed(ledger, entry, wanted.phase or "ended") for entry in entries)
        )
        listed = {run.id for run in runs}  # A run has two entries if an earlier release listed it too.
        runs += {
            run.id: run for run in found if run and wanted.matches(run) and run.id not in listed
        }.values()
        checked += len(entries)
    if wanted.phase in ("running", "ended"):
        return runs, None
    # A parked run can outlive its entry in `runs`, so the list of parks is read too.
    parks = [park for park in reversed(await list_parks(ledger, wanted.among)) if Place(*park[:2]) < after]
    parked, passed = await still_parked(ledger, parks, wanted.matches, count - len(runs))
    runs += [run for run in parked if all(run.id != other.id for other in runs)]
    return runs, None if passed == len(parks) else Place(*parks[passed - 1][:2]) if passed else after


async def list_parks(ledger: Ledger, among: Among) -> list[Entry]:
    """Return the entries of the list of parks, oldest first. Some of their runs may no longer be parked."""
    return await read_whole_list(ledger, "parked", among)


async def read_whole_list(ledger: Ledger, name: ListName, among: Among) -> list[Entry]:
    found: list[Entry] = []
    after, last = TOP, False
    while not last:
        entries, after, last = await ledger.lists.read(name, among, after, 10**6)
        found += entries
    return sorted(found)


async def still_parked(
    ledger: Ledger, parks: Sequence[Entry], matches: Callable[[Run], bool], count: int
) -> tuple[list[Run], int]:
    """Return up to `count` runs that are still in these parks, and how many parks were checked to find them."""
    runs: dict[str, Run] = {}
    passed = 0
    while passed < min(len(parks), count + _MAX_CHECKED) and len(runs) < count:
        batch = parks[passed : passed + count - len(runs)]
        found = await asyncio.gather(*(_read_listed(ledger, park, "parked") for park in batch))
        for park, run in zip(batch, found, strict=True):
            if run and matches(run) and _is_in_park(run, park):
                runs[run.id] = run
        passed += len(batch)
    return [*runs.values()], passed


def _is_in_park(run: Run, park: Entry) -> bool:
    if run.state and run.state.park and park.agent:
        return round(run.state.park.began, 3) == park.at
    return run.phase == "parked"


async def count_parked(ledger: Ledger, tenants: Collection[str]) -> int:
    async def is_parked(run_id: str) -> bool:
        try:
            run = (await ledger.status(tag_of(run_id))).run
        except (LedgerDamaged, LaterFormat):
            return False
        return bool(run and run.id == run_id and run.park)

    ids, count = sorted({park.run_id for park in await list_parks(ledger, Among(tenants))}), 0
    for first in range(0, len(ids), 500):
        count += sum(await asyncio.gather(*map(is_parked, ids[first : first + 500])))
    return count
