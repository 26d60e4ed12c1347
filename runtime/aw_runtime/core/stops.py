"""The ways to end a turn from outside its plan."""

from dataclasses import replace

from aw_runtime.core.events import Stopped, ToolEnded


class Stop(Exception):
    """Raised inside a turn to end it. `after` is the end of a call that was made all the same."""

    def __init__(self, event: Stopped, after: ToolEnded | None = None) -> None:
        super().__init__(event.message)
        self.event, self.after = event, after


def cancelled(detail: str | None = None) -> Stopped:
    return Stopped(reason="cancelled", message="The request was cancelled.", transient=True, detail=detail)


def interrupted() -> Stopped:
    return Stopped(
        reason="cancelled", message="A new message came.", detail="by a new message", interrupted=True
    )


def timed_out(detail: str | None = None) -> Stopped:
    return Stopped(reason="timeout", message="The agent ran out of time.", transient=True, detail=detail)


def superseded(dispatch: str) -> Stopped:
    """Ends a parked run for a new message. `dispatch` is that message's id."""
    return replace(cancelled("a new message came"), superseded_by=dispatch)
