"""What can become of a dispatch that runs no turn."""

from dataclasses import KW_ONLY, dataclass

from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.outcomes import Abandon
from aw_ledger.records import Stored
from aw_runtime.core.state import State
from aw_serve.dispatch.rules.writes import MAYBE, UNTOUCHED, Writes

MAX_CRASHES = 5

# For the caller
CRASHED = "The request kept crashing the service, so it was given up on."
EXPIRED = "It was delivered after its deadline."
FORGOTTEN = "The conversation was erased."
NOT_IN_TIME = "The request's turn didn't come in time."
UNAVAILABLE = "The agent is unavailable right now. Please try again later."
UNFINISHED = "The request is taking longer than its deadline, and may yet take effect."
UNREADABLE = "This conversation's record can't be read."

# For the journal
NEVER_CAME_BACK = "its request never came back"
REPLICA_STOPPED = "the replica stopped, and the request won't be delivered again"


@dataclass(frozen=True, slots=True)
class Refuse:
    """Answer with an error."""

    code: str
    message: str
    _: KW_ONLY
    transient: bool = False
    """Another try may work. The response is retryable if, besides, the dispatch can't have written."""
    remembered: bool = True
    """The message's redeliveries and waiting duplicates get the same error."""
    letter: Letter | None = None
    detail: str = ""
    """For the log."""
    writes: Writes = UNTOUCHED
    """What whoever refused has found out."""


@dataclass(frozen=True, slots=True)
class RepeatPark:
    """The session has a write in doubt, and that park is the answer."""

    state: State
    requested: str
    """The position at which the parked run was requested."""


@dataclass(frozen=True, slots=True)
class PutBack:
    """The request comes again after `delay` seconds, and keeps its place in its session."""

    delay: float = 0


@dataclass(frozen=True, slots=True)
class LeftAside:
    """The request has been set aside, and keeps its place in its session."""


@dataclass(frozen=True, slots=True)
class NothingDue:
    """A timer has nothing to end. `tell` is a run with a write in doubt, whose requester can wait no longer."""

    tell: State | None = None


@dataclass(frozen=True, slots=True)
class OutOfTime:
    """The request's turn didn't come before its deadline."""

    writes: Writes = UNTOUCHED


@dataclass(frozen=True, slots=True)
class Overdue:
    """The deadline has come, and the request may have an open run that can't be closed yet. It comes again for that."""


@dataclass(frozen=True, slots=True)
class PassOn:
    """This replica can't serve the request, and another may. `letter` is for when none has, after ten minutes."""

    letter: Letter
    writes: Writes


Verdict = (
    Stored | Refuse | RepeatPark | PutBack | LeftAside | NothingDue | PassOn | OutOfTime | Overdue | Abandon
)

LEDGER_AWAY = Refuse(
    "invoke_failed", "The service can't reach its records right now. Please try again later.", transient=True
)
OVERLOADED = Refuse("overloaded", "The service is busy. Please try again.", transient=True)
ERASED = Refuse("cancelled", FORGOTTEN)
NOT_FOUND = Refuse("not_found", "There is no such run.")


def invalid_request(fault: str, detail: str) -> Refuse:
    return Refuse("invalid_request", fault, letter=Letter("invalid_request", fault), detail=detail)


def unreadable(why: str, run_id: str = "", writes: Writes = MAYBE) -> Refuse:
    return Refuse(
        "invoke_failed", UNREADABLE, letter=Letter("unreadable", why, run_id), detail=why, writes=writes
    )


def given_up(run_id: str = "", writes: Writes = UNTOUCHED) -> Refuse:
    return Refuse("invoke_failed", CRASHED, letter=Letter("crashed", CRASHED, run_id), writes=writes)


def our_own_fault(detail: str) -> Refuse:
    return Refuse(
        "invoke_failed", "The service failed.", letter=Letter("crashed", detail), detail=detail, writes=MAYBE
    )
