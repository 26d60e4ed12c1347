"""The runs that wait for a person, and the conversations that they are part of."""

from dataclasses import dataclass

from aw_ledger.errors import LedgerDamaged
from aw_ledger.ledger import Ledger
from aw_ledger.run_lists import Place
from aw_runtime.core.codec import Unreadable, decode_turn
from aw_runtime.core.history import Transcript
from aw_serve.queries.runs import Filter, Run, list_parks, still_parked
from aw_serve.sessions.names import tag_of

_TURNS_SEARCHED = 50


@dataclass(slots=True)
class Inbox:
    runs: list[Run]
    total: int
    """The number of waiting runs. Beyond this page, it may include a few that no longer wait."""
    next: Place | None


async def read_inbox(ledger: Ledger, wanted: Filter, count: int, after: Place | None = None) -> Inbox:
    """Return a page of the runs that wait for a person, oldest first."""
    everything = [park for park in await list_parks(ledger, wanted.among) if park.for_person]
    parks = [park for park in everything if not after or Place(*park[:2]) > after]
    runs, passed = await still_parked(
        ledger, parks, lambda run: wanted.matches(run) and needs_person(run), count
    )
    return Inbox(
        runs,
        len(everything) - passed + len(runs),
        Place(*parks[passed - 1][:2]) if passed < len(parks) else None,
    )


def needs_person(run: Run) -> bool:
    """Whether the run waits for a person. An unreadable parked run does, since someone must cancel it."""
    return run.phase == "parked" and not (run.state and run.state.park and run.state.park.reason == "waiting")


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
