"""The conversations that a person has, or that wait for one."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass

from aw_ledger.run_lists import Among, Entry
from aw_serve.queries.kept import turns_of_session
from aw_serve.queries.runs import Run, read_whole_list
from aw_serve.sessions.queries import is_with_a_person
from aw_serve.sessions.stores import Stores

_TURNS_READ = 10


@dataclass(frozen=True, slots=True)
class Held:
    """`runs` are the conversation's last, oldest first."""

    runs: list[Run]

    @property
    def person(self) -> str | None:
        """The member of staff who last acted."""
        acts = (run.state.start.act for run in reversed(self.runs) if run.state)
        return act.by if (act := next(filter(None, acts), None)) and act.kind != "hand_back" else None

    @property
    def is_answered(self) -> bool:
        act = (state := self.runs[-1].state) and state.start.act
        return bool(act and act.kind == "say")

    @property
    def last_message(self) -> Run:
        return next(
            (run for run in reversed(self.runs) if run.state and not run.state.start.act), self.runs[-1]
        )


async def read_queue(
    stores: Stores, tenants: Collection[str], count: int, skip: int = 0
) -> tuple[list[Held], int]:
    """The held conversations with the oldest last turns, the unanswered first, and how many are listed."""
    entries = await read_whole_list(stores.ledger, "with_human", Among(tenants))
    found = await asyncio.gather(*(_held(stores, entry) for entry in entries[skip : skip + count]))
    return sorted(filter(None, found), key=lambda held: held.is_answered), len(entries) - found.count(None)


async def _held(stores: Stores, entry: Entry) -> Held | None:
    if not await is_with_a_person(stores, entry.run_id):
        return None
    turns, _ = await turns_of_session(stores, entry.run_id, _TURNS_READ)
    return Held(runs) if (runs := [turn for turn in turns if isinstance(turn, Run) and turn.state]) else None
