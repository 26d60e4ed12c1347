"""The runs that wait for a person, and the conversations that they are part of."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from aw_ledger.errors import LedgerDamaged
from aw_ledger.ledger import Ledger
from aw_ledger.run_lists import Among, Entry, Place
from aw_runtime.core.codec import Unreadable, decode_turn
from aw_runtime.core.history import Transcript
from aw_runtime.core.values import as_text
from aw_serve.queries.runs import Run, list_parks, still_parked
from aw_serve.record.values import Search
from aw_serve.sessions.index import session_mark
from aw_serve.sessions.names import tag_of
from aw_serve.sessions.stores import Stores

_TURNS_SEARCHED, _MOST_FOUND = 50, 300


@dataclass(slots=True)
class Inbox:
    runs: list[Run]
    total: int
    """The number of waiting runs. Beyond this page, it may include a few that no longer wait."""
    next: Place | None
    agents: list[str]
    tools: list[str]
    """The tools that any parked run waits on, whatever the filters are."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Wanted:
    """An empty field matches every run."""

    tenants: Collection[str] = ()
    agent: str = ""
    tool: str = ""
    words: str = ""
    """Or a customer's, a session's or a run's id."""
    groups_in: Callable[[str], Collection[str]] | None = None
    """Gives the reader's groups in a tenant, to leave out what only others may decide."""

    def may_match(self, park: Entry) -> bool:
        is_theirs = not (self.groups_in and park.groups) or bool(
            {*park.groups} & {*self.groups_in(park.tenant)}
        )
        is_of_agent = self.agent in ("", park.agent, *park.askers) or not park.agent
        return (
            park.for_person
            and is_theirs
            and is_of_agent
            and (not park.tools or self.tool in ("", *park.tools))
        )

    def has_tool(self, run: Run) -> bool:
        park = run.state and run.state.park
        return not self.tool or any(call["name"] == self.tool for call in (park.shown_calls if park else ()))


async def read_inbox(
    stores: Stores,
    wanted: Wanted,
    count: int,
    after: Place | None = None,
    matches: Callable[[Run], bool] = bool,
) -> Inbox:
    """Return a page of the runs that wait for a person, oldest first."""
    listed = [park for park in await list_parks(stores.ledger, Among(wanted.tenants)) if park.for_person]
    found = [*filter(wanted.may_match, listed)]
    if wanted.words:
        found = await _search(stores, wanted, found)
    parks = [park for park in found if not after or Place(*park[:2]) > after]
    runs, passed = await still_parked(
        stores.ledger, parks, lambda run: needs_person(run) and wanted.has_tool(run) and matches(run), count
    )
    agents = sorted({name for park in listed for name in (park.agent, *park.askers) if name})
    tools = sorted({name for park in listed for name in park.tools})
    next_ = Place(*parks[passed - 1][:2]) if passed < len(parks) else None
    return Inbox(runs, len(found) - passed + len(runs), next_, agents, tools)


async def _search(stores: Stores, wanted: Wanted, parks: list[Entry]) -> list[Entry]:
    """With no database, the words are looked for only among the oldest parks."""
    words, mark = wanted.words, session_mark(wanted.words)
    if record := stores.record:
        base = Search(tenants=wanted.tenants, ended=False)
        searches = replace(base, words=words), replace(base, user_id=words)
        pages = await asyncio.gather(*(record.find_runs(search, _MOST_FOUND, None) for search in searches))
        ids = {run.id for page in pages for run in page}
    else:
        runs, _ = await still_parked(stores.ledger, parks, partial(_mentions, words.casefold()), _MOST_FOUND)
        ids = {run.id for run in runs}
    return [park for park in parks if park.run_id in ids or park.run_id == words or park.session == mark]


def _mentions(words: str, run: Run) -> bool:
    park = run.state and run.state.park
    text = (
        f"{run.user_id} {run.state.start.text} {as_text(park.details)}".casefold()
        if run.state and park
        else ""
    )
    return all(word in text for word in words.split())


def needs_person(run: Run) -> bool:
    """Whether the run waits for a person. An unreadable parked run does, since someone must cancel it."""
    return run.phase == "parked" and not (run.state and run.state.park and not run.state.park.is_for_staff)


async def turns_around(ledger: Ledger, run: Run, count: int) -> tuple[list[Transcript], list[Transcript]]:
    """Return the session's last turns before the run, and the side turns answered while it was parked."""
    if run.fault:
        return [], []
    is_open = run.phase != "ended"
    try:
        stored = await ledger.history(tag_of(run.id), 4 * count if is_open else _TURNS_SEARCHED)
        turns = [*map(decode_turn, stored)]
    except (Unreadable, LedgerDamaged):
        return [], []
    end = next((n for n, turn in enumerate(turns) if turn.run_id == run.id), len(turns) if is_open else 0)
    began = end
    while began and turns[began - 1].side and run.state and run.state.parks:
        began -= 1
    return turns[max(0, began - count) : began], turns[began:end]
