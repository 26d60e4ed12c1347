"""What can become of a dispatch that runs no turn."""

from dataclasses import dataclass, replace

from aw_bridge.protocol.letters import Letter
from aw_bridge.worker.delivery import Abandon
from aw_ledger.records import Stored
from aw_runtime.core.state import State

EXPIRED = "It was delivered after its deadline."
UNAVAILABLE = "The agent is unavailable right now. Please try again later."
UNFINISHED = "The request is taking longer than its deadline, and may yet take effect."
UNREADABLE = "This conversation's record can't be read."
NEVER_CAME_BACK = "its request never came back"
REQUESTER_LEFT = "its requester's deadline came"
FORGOTTEN = "The conversation was erased."


@dataclass(frozen=True, slots=True)
class Refuse:
    """An error. If `remembered`, the message's redeliveries and waiting duplicates get it too."""

    code: str
    message: str
    retryable: bool = False
    remembered: bool = True
    letter: Letter | None = None
    detail: str = ""
    """For the log."""

    def after_a_write(self) -> "Refuse":
        """As it is for a request that has written, or may have."""
        return replace(self, retryable=False, letter=self.letter and replace(self.letter, wrote=True))


@dataclass(frozen=True, slots=True)
class RepeatPark:
    """The session has a write in doubt, and that park is the answer."""

    state: State


@dataclass(frozen=True, slots=True)
class PutBack:
    """It comes again after `delay` seconds, and keeps its place in its session."""

    delay: float = 0


@dataclass(frozen=True, slots=True)
class LeftAside:
    """It is set aside, and keeps its place in its session."""


@dataclass(frozen=True, slots=True)
class NothingDue:
    """For a timer. `tell` is a run with a write in doubt, whose requester can wait no longer."""

    tell: State | None = None


@dataclass(frozen=True, slots=True)
class OutOfTime:
    """Its turn didn't come in time. `maybe_ran` says that an earlier delivery may have begun it."""

    maybe_ran: bool = False


@dataclass(frozen=True, slots=True)
class Overdue:
    """Its time is up, and a run of its own may be open that can't be closed yet. It comes again to see to that."""


@dataclass(frozen=True, slots=True)
class PassOn:
    """This replica can't serve it, and another may. `letter` is for when none has, after ten minutes."""

    letter: Letter


Verdict = (
    Stored | Refuse | RepeatPark | PutBack | LeftAside | NothingDue | PassOn | OutOfTime | Overdue | Abandon
)


def unreadable(why: str, run_id: str = "", *, wrote: bool = True) -> Refuse:
    return Refuse("invoke_failed", UNREADABLE, letter=Letter("unreadable", why, run_id, wrote), detail=why)
