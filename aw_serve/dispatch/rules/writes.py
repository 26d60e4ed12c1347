"""Whether a dispatch may have written. This decides `retryable`, and whether its dead letter needs `--force`."""

from dataclasses import dataclass, replace

from aw_bridge.protocol.letters import Letter
from aw_runtime.core.state import State


@dataclass(frozen=True, slots=True)
class Writes:
    """What is known of a dispatch's writes. True if there may be any. Values are joined with `|`, and only grow."""

    begun: int = 0
    """The most writes that any journal of its run has shown."""
    unknown: bool = False
    """Some copy of the dispatch may have written, with no journal that we can read."""

    def __bool__(self) -> bool:
        return self.unknown or self.begun > 0

    def __or__(self, other: "Writes") -> "Writes":
        return Writes(max(self.begun, other.begun), self.unknown or other.unknown)

    def beyond(self, state: State) -> bool:
        """Whether there may be writes that this run doesn't show. The run may then make none, lest it repeat one."""
        return self.unknown or self.begun > state.writes


UNTOUCHED, MAYBE = Writes(), Writes(unknown=True)


def writes_of(state: State) -> Writes:
    return Writes(state.writes)


def is_retryable(transient: bool, writes: Writes) -> bool:
    return transient and not writes


def marked(letter: Letter | None, writes: Writes) -> Letter | None:
    return letter and replace(letter, wrote=bool(writes))
