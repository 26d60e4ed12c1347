"""The lists by which runs are found. An entry may outlast its run, so a reader checks each against the journal."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, Protocol

MAX_LISTED = 100_000
"""In each list but `parked`, which loses none."""

ListName = Literal["runs", "running", "parked"]


class Entry(NamedTuple):
    at: float
    """When the run started or, in `parked`, when it parked: in seconds since the epoch, to the millisecond."""
    run_id: str
    tenant: str
    session: str
    """Eight hexadecimal digits that stand for its id."""
    agent: str = ""
    """Empty if an earlier release made the entry, whose `at` is then only near the truth."""
    for_person: bool = True
    """False for a park that only waits for a call's result."""


class Among(NamedTuple):
    """Which entries are wanted. Whatever is empty matches all, and so does an entry with no agent."""

    tenants: Collection[str] = ()
    session: str = ""
    agent: str = ""


class Place(NamedTuple):
    """In a list, newest first."""

    at: float
    run_id: str


class Stretch(NamedTuple):
    """The entries that matched, among those up to `end`."""

    entries: list[Entry]
    end: Place
    last: bool


TOP = Place(float("inf"), "")


class RunLists(Protocol):
    async def add(self, name: ListName, entries: Sequence[Entry], until: float = 0) -> None:
        """Those in `parked` last a session's lifetime, and at least `until` then. Others last as results do."""

    async def remove(self, name: ListName, entries: Sequence[Entry]) -> None: ...

    async def read(self, name: ListName, among: Among, after: Place, count: int) -> Stretch:
        """It looks at some thousands at most, so it may give fewer than `count` and not be the last."""


class NoLists:
    """For a ledger in one process's memory, which no command or console could read."""

    async def add(self, name: ListName, entries: Sequence[Entry], until: float = 0) -> None:
        pass

    async def remove(self, name: ListName, entries: Sequence[Entry]) -> None:
        pass

    async def read(self, name: ListName, among: Among, after: Place, count: int) -> Stretch:
        return Stretch([], after, True)
