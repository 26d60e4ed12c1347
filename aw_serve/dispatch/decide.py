"""What a dispatch does with its session's lease. It does no I/O and reads no clock."""

from dataclasses import dataclass, field
from typing import Literal

from aw_bridge.protocol.letters import Letter
from aw_ledger.records import Run
from aw_runtime.core.codec import LaterRecord, Unreadable
from aw_runtime.core.events import Beside, Completed, Resumed, Stopped
from aw_runtime.core.messages import Attachment
from aw_runtime.core.parks import at_expiry, expiry_of
from aw_runtime.core.resume import Fit, InvalidResume, check_completion, check_resume
from aw_runtime.core.side_turn import beside
from aw_runtime.core.state import State
from aw_runtime.core.stops import cancelled, superseded, timed_out
from aw_serve.dispatch.identity import RESUMES, TIMER, Dispatch
from aw_serve.dispatch.verdicts import (
    NEVER_CAME_BACK,
    REQUESTER_LEFT,
    UNAVAILABLE,
    NothingDue,
    PassOn,
    Refuse,
    RepeatPark,
    unreadable,
)
from aw_serve.sessions.timers import deadline_of, is_overdue

MAX_CRASHES = 5
CRASHED = "The request kept crashing the service, so it was given up on."

Agent = Literal["ready", "broken", "missing"]


@dataclass(slots=True)
class Situation:
    """What the dispatch found once it had the lease."""

    run: Run
    state: State | None = None
    """None if the run has no journal yet."""
    unreadable: Unreadable | None = None
    """Why the journal or the history can't be read."""
    agent: Agent = "ready"
    """Of the run that the dispatch would carry on, or else of the one that it would start."""
    fits: dict[str, Fit] = field(default_factory=dict)
    """How a parked run's calls fit that agent's tools."""
    crashes: int = 0
    """Since the run last made progress."""
    late: bool = False
    """The dispatch has no time left."""
    files: list[Attachment] | Refuse = field(default_factory=list)
    """The attachments of the run that it would start, or why it can't have them."""
    now: float = 0
    sent_at: float = 0
    """Of the dispatch's message. Both are in seconds since the epoch."""

    @property
    def keeps_crashing(self) -> bool:
        """It is given up on. Its pack and attachments are left alone, since either may be the cause."""
        return self.crashes >= MAX_CRASHES


@dataclass(slots=True)
class Start:
    files: list[Attachment] = field(default_factory=list)
    beside: Beside | None = None
    """Set for a side turn."""


@dataclass(frozen=True, slots=True)
class Recover:
    """Carry on its own unfinished run."""

    state: State


@dataclass(frozen=True, slots=True)
class Resume:
    state: State
    event: Resumed | Completed


@dataclass(frozen=True, slots=True)
class CloseOther:
    """End the run that is in the way, then ask for the lease again."""

    event: Stopped
    letter: Letter | None = None


@dataclass(frozen=True, slots=True)
class Discard:
    """The unfinished run can't be read. Close it, so that the session can go on, and refuse."""

    refusal: Refuse


Decision = Start | Recover | Resume | CloseOther | Discard | Refuse | RepeatPark | PassOn | NothingDue


def carries_on(dispatch: Dispatch, run: Run) -> bool:
    """Whether the dispatch is for the session's open run, and not for a new one."""
    if run.park:
        request = dispatch.request
        return request.input.kind == "wait" if request.operation == TIMER else request.operation in RESUMES
    return run.progress > 0 and run.dispatch == dispatch.id


def only_to_close(found: Situation) -> bool:
    """Whether an unfinished run is to be ended, which needs no agent."""
    return found.late or found.run.cancel or found.keeps_crashing


def decide(dispatch: Dispatch, found: Situation) -> Decision:
    run, state = found.run, found.state
    if isinstance(found.unreadable, LaterRecord):
        return PassOn(Letter("unreadable", str(found.unreadable), run.id, wrote=carries_on(dispatch, run)))
    if found.unreadable:
        refusal = unreadable(str(found.unreadable), run.id, wrote=run.progress > 0)
        return refusal if run.park else Discard(refusal)  # Only a person may end a park.
    if not run.park and run.dispatch != dispatch.id:
        return CloseOther(cancelled(NEVER_CAME_BACK))
    if state and not run.park:
        return (
            Recover(state) if found.agent == "ready" or only_to_close(found) else _lacking(state, found.agent)
        )
    is_timer = dispatch.request.operation == TIMER
    if state and (overdue := _overdue(state, found, found.now if is_timer else found.sent_at)):
        return CloseOther(overdue)
    if is_timer:
        return _timer(dispatch, found)
    if dispatch.request.operation in RESUMES:
        return _resume(dispatch, found)
    side = beside(state) if state and state.takes_side_turns and not run.cancel else None
    if state and state.in_doubt and not side:
        return RepeatPark(state)
    if refused := refuse_agent(dispatch.request.target, found.agent):
        return refused
    if isinstance(found.files, Refuse):
        return found.files
    return CloseOther(superseded(dispatch.id)) if run.park and not side else Start(found.files, side)


def _overdue(parked: State, found: Situation, sent_at: float) -> Stopped | None:
    """Whoever comes first ends a run whose time is up. What was sent before its expiry is in time."""
    if is_overdue(parked, found.now):
        return timed_out(REQUESTER_LEFT)
    event = at_expiry(parked) if sent_at >= expiry_of(parked) else None
    return event if isinstance(event, Stopped) else None


def _timer(dispatch: Dispatch, found: Situation) -> Decision:
    if not (state := found.state):
        return NothingDue()
    if found.run.cancel and not state.in_doubt:
        return CloseOther(cancelled("it was cancelled as it parked"))
    if found.now >= deadline_of(state):
        return NothingDue(tell=state)
    event = at_expiry(state) if found.now >= expiry_of(state) and carries_on(dispatch, found.run) else None
    if not isinstance(event, Completed):
        return NothingDue()
    if found.keeps_crashing:  # Nobody could send it again, so the run has to end.
        detail = "its timer kept crashing replicas"
        letter = Letter("crashed", detail, state.start.run_id, state.writes > 0)
        return CloseOther(Stopped(reason="error", message=CRASHED, detail=detail), letter)
    return _carry_on(state, event, found)


def refuse_agent(agent_id: str, agent: Agent) -> Refuse | None:
    if agent == "missing":
        return Refuse("agent_not_found", f"There is no agent called {agent_id[:128]!r}.")
    if agent == "broken":
        return Refuse("invoke_failed", UNAVAILABLE, retryable=True, detail="its pack was refused")
    return None


def _resume(dispatch: Dispatch, found: Situation) -> Decision:
    """Whatever can be known to fail is refused here, since a resumed run's failure is final."""
    state, given, completes = found.state, dispatch.request.input, dispatch.request.operation == "aw.complete"
    try:
        event = check_completion(state, given) if completes else check_resume(state, given, found.fits)
    except InvalidResume as error:
        return Refuse("invalid_resume", str(error), remembered=False)
    assert state
    return _carry_on(state, event, found)


def _carry_on(state: State, event: Resumed | Completed, found: Situation) -> Decision:
    if found.keeps_crashing:
        return given_up(state.start.run_id, wrote=state.writes > 0)
    return Resume(state, event) if found.agent == "ready" else _lacking(state, found.agent)


def given_up(run_id: str = "", *, wrote: bool) -> Refuse:
    return Refuse("invoke_failed", CRASHED, letter=Letter("crashed", CRASHED, run_id, wrote))


def _lacking(state: State, agent: Agent) -> PassOn:
    why = "this replica lacks the run's agent" if agent == "missing" else "the run's pack won't load"
    return PassOn(
        Letter(
            "agent_missing",
            why,
            state.start.run_id,
            state.writes > 0,
            private=any(holder.spec.redact for holder in state.everyone),
        )
    )
