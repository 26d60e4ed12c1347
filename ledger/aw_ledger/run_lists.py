"""The lists by which runs are found. An entry may outlast its run, so a reader checks each against the journal.

Each list is a sorted set of labels, whose scores say when they may be dropped. A label is `RUN TENANT SESSION/AGENT/`.
In `parked` it goes on with `p` or `w` and the park's time, so that each park has its own,
and then `/TOOLS/GROUPS/ASKER`.
"""

import time
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple
from urllib.parse import quote, unquote

from aw_ledger.limits import DAY, Lifetimes
from aw_ledger.scripts import Scripts, text_of

MAX_LISTED = 100_000
"""In each list but `parked`, which loses none."""
_LONGEST_PARK_SECONDS = 400 * DAY
_ADDED_AT_ONCE, _READ_AT_ONCE = 2000, 5000
_LABEL_BYTES = 100

ListName = Literal["runs", "running", "parked", "with_human"]
"""`with_human` has sessions, each under its name in the place of a run's id."""


class Entry(NamedTuple):
    at: float
    """When the run started or, in `parked`, when it parked: in seconds since the epoch, to the millisecond."""
    run_id: str
    tenant: str
    session: str
    """Eight hexadecimal digits that stand for the session's id."""
    agent: str = ""
    """Empty in a label that an early release stored, which ends after SESSION. Its `at` is only approximate."""
    for_person: bool = True
    """False for a park that only waits for a call's result, or for its customer."""
    tools: tuple[str, ...] = ()
    """The tools that a park is about. Empty in a label that an earlier release stored."""
    groups: tuple[str, ...] = ()
    """The groups whose members may decide on a park. Empty if any approver may."""
    askers: tuple[str, ...] = ()
    """The agent that asks, in a team's park."""


class Among(NamedTuple):
    """Which entries are wanted. Whatever is empty matches all, and an entry with no agent matches any agent."""

    tenants: Collection[str] = ()
    session: str = ""
    agent: str = ""


class Place(NamedTuple):
    """A place in a list, which is read newest first."""

    at: float
    run_id: str


class Stretch(NamedTuple):
    """The entries that matched, among those up to `end`."""

    entries: list[Entry]
    end: Place
    last: bool


TOP = Place(float("inf"), "")


class RunLists:
    """No command can read a ledger that isn't `durable`, so nothing is added to its lists."""

    def __init__(self, scripts: Scripts, lifetimes: Lifetimes, durable: bool) -> None:
        self._scripts, self._lifetimes, self._durable = scripts, lifetimes, durable

    async def add(self, name: ListName, entries: Sequence[Entry], until: float = 0) -> None:
        """A park's entry lasts a session's lifetime, and at least `until` then. Others last as runs do."""
        if not self._durable:
            return
        now, parks = time.time(), name == "parked"
        is_queue = parks or name == "with_human"  # People find their work by these, so no entry may be lost.
        life = self._lifetimes.sessions if is_queue else self._lifetimes.ended_runs
        for first in range(0, len(entries), _ADDED_AT_ONCE):
            scored: list[str] = []
            for entry in entries[first : first + _ADDED_AT_ONCE]:
                # A run that was resumed long after its start is listed as a new one, to last as its journal does.
                at = max(entry.at, until - life) if parks or entry.at > now - life / 10 else now
                scored += repr(at), _label(name, entry)
            await self._scripts.run(
                "list_add",
                {"list": self._key(name)},
                self._scripts.traffic(len(scored) * _LABEL_BYTES // 2, replicate=is_queue),
                entries=scored,
                oldest=repr(now - life),
                most=None if parks else MAX_LISTED,
                milliseconds=int((life + _LONGEST_PARK_SECONDS if parks else life) * 1000),
            )

    async def remove(self, name: ListName, entries: Sequence[Entry]) -> None:
        await self._scripts.command("ZREM", self._key(name), *(_label(name, entry) for entry in entries))

    async def read(self, name: ListName, among: Among, after: Place, count: int) -> Stretch:
        """A call looks at some thousands at most, so it may give fewer than `count` and not be the last."""
        answer = await self._scripts.run(
            "list_read",
            {"list": self._key(name)},
            "large",
            min(count, _READ_AT_ONCE) * _LABEL_BYTES,
            after=repr(after.at),
            after_run=after.run_id,
            count=count,
            most=_READ_AT_ONCE,
            session=f" {among.session}" if among.session else None,
            agent=f"/{_quoted(among.agent)}/" if among.agent else None,
            tenants=[f" {tenant} " for tenant in among.tenants],
        )
        if last := text_of(answer.get("last_label")):
            after = Place(float(answer["last_score"]), last.partition(" ")[0])
        return Stretch([_entry(*found) for found in answer["found"]], after, "is_end" in answer)

    def _key(self, name: ListName) -> str:
        return f"{self._scripts.prefix}:{name}"


def _quoted(agent: str) -> str:
    return quote(agent, safe="", errors="replace")


def _label(name: ListName, entry: Entry) -> str:
    label = f"{entry.run_id} {entry.tenant} {entry.session}"
    if not entry.agent:
        return label
    park = f"{'p' if entry.for_person else 'w'}{entry.at:.3f}" if name == "parked" else ""
    names = (
        "".join(f"/{','.join(map(_quoted, each))}" for each in (entry.tools, entry.groups, entry.askers))
        if entry.tools or entry.askers
        else ""
    )
    return f"{label}/{_quoted(entry.agent)}/{park}{names}"


def _entry(label: bytes, score: bytes) -> Entry:
    run_id, tenant, rest = label.decode().split(" ")
    session, agent, park, tools, groups, askers, *_ = f"{rest}/////".split("/")
    at, for_person = float(park[1:] or score), park[:1] != "w"
    return Entry(
        at, run_id, tenant, session, unquote(agent), for_person, _names(tools), _names(groups), _names(askers)
    )


def _names(text: str) -> tuple[str, ...]:
    return tuple(map(unquote, text.split(","))) if text else ()
