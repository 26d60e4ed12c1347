"""What a dispatch does with its session's lease."""

from dataclasses import dataclass, field
from typing import Literal

from aw_bridge.protocol.letters import Letter
from aw_ledger.records import Run, time_of
from aw_runtime.core import parks
from aw_runtime.core.codec import LaterRecord, Unreadable
from aw_runtime.core.events import Beside, Completed, Resumed, Started, Stopped
from aw_runtime.core.messages import Attachment
from aw_runtime.core.resume import Fit, InvalidResume, check_completion, check_resume
from aw_runtime.core.staff import NOT_WITH_HUMAN, may_act
from aw_runtime.core.state import State
from aw_runtime.core.stops import cancelled, superseded, timed_out
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.requesters import waits
from aw_serve.dispatch.rules.verdicts import (
    CRASHED,
    EXPIRED,
    MAX_CRASHES,
    NEVER_CAME_BACK,
    UNAVAILABLE,
    NothingDue,
    PassOn,
    Refuse,
    RepeatPark,
    given_up,
    unreadable,
)
from aw_serve.dispatch.rules.writes import MAYBE, UNTOUCHED, marked, writes_of

Agent = Literal["ready", "broken", "missing"]


@dataclass(frozen=True, slots=True)
class Situation:
    """What the dispatch finds once it has the lease."""

    run: Run
    state: State | None = None
    """None if the run has no journal yet."""
    unreadable: Unreadable | None = None
    """Why the journal or the history can't be read."""
    agent: Agent = "ready"
    """The agent of the run that the dispatch would carry on, or else of the run that it would start."""
    fits: dict[str, Fit] = field(default_factory=dict)
    """How a parked run's calls fit that agent's tools."""
    crashes: int = 0
    """How many replicas the dispatch has crashed since its run last made progress."""
    late: bool = False
    """The dispatch has no time left."""
    files: list[Attachment] | Refuse = field(default_factory=list)
    """The attachments of the run that the dispatch would start, or why it can't have them."""
    with_human: bool = False
    """A person has the conversation."""
    wall_now: float = 0

    @property
    def keeps_crashing(self) -> bool:
        """Whether the dispatch is given up on. Its pack and attachments may be the cause, so they aren't read."""
        return self.crashes >= MAX_CRASHES

    @property
    def only_to_close(self) -> bool:
        """Whether an unfinished run is to be ended, which needs no agent."""
        return self.late or self.run.cancel is not None or self.keeps_crashing


@dataclass(frozen=True, slots=True)
class Start:
    """Open a new run."""

    files: list[Attachment] = field(default_factory=list)
    beside: Beside | None = None
    """Set for a side turn."""
    of_staff: Started | None = None
    """For a person's act, the run's first event, once `staff_acts.py` has made it."""


@dataclass(frozen=True, slots=True)
class Recover:
    """Carry on the dispatch's own unfinished run."""

    state: State


@dataclass(frozen=True, slots=True)
class Resume:
    """Carry on the parked run."""

    state: State
    event: Resumed | Completed


@dataclass(frozen=True, slots=True)
class CloseOther:
    """End the run that is in the way, and then ask for the lease again."""

    event: Stopped
    letter: Letter | None = None


@dataclass(frozen=True, slots=True)
class Discard:
    """The unfinished run can't be read. Close it, so that the session can go on, and refuse."""

    refusal: Refuse


Decision = Start | Recover | Resume | CloseOther | Discard | Refuse | RepeatPark | PassOn | NothingDue


def carries_on(dispatch: Dispatch, run: Run) -> bool:
    """Whether the dispatch would carry on the session's open run."""
    if run.park:
        return dispatch.timer.runs_a_turn if dispatch.timer else dispatch.resumes
    return run.progress > 0 and run.dispatch == dispatch.id


def decide(dispatch: Dispatch, found: Situation) -> Decision:
    run, state = found.run, found.state
    if found.unreadable:
        return _unreadable(dispatch, run, found.unreadable)
    if not run.park and run.dispatch != dispatch.id:
        return CloseOther(cancelled(NEVER_CAME_BACK))
    if state and not run.park:
        return (
            Recover(state)
            if found.agent == "ready" or found.only_to_close or state.start.act
            else _lacking(state, found.agent)
        )
    # From here on, the session has a parked run or none.
    sent_at = found.wall_now if dispatch.timer else time_of(dispatch.position)
    if state and (overdue := parks.overdue(state, found.wall_now, sent_at)):
        return CloseOther(overdue)
    if dispatch.timer:
        return _timer(dispatch, found)
    return _resume(dispatch, found) if dispatch.resumes else _message(dispatch, found)


def _unreadable(dispatch: Dispatch, run: Run, error: Unreadable) -> Decision:
    if isinstance(error, LaterRecord):
        return PassOn(
            Letter("unreadable", str(error), run.id), MAYBE if carries_on(dispatch, run) else UNTOUCHED
        )
    refusal = unreadable(str(error), run.id, MAYBE if run.progress else UNTOUCHED)
    return refusal if run.park else Discard(refusal)  # Only a person may end a park.


def _message(dispatch: Dispatch, found: Situation) -> Decision:
    run, state = found.run, found.state
    effect = state and parks.on_message(
        state,
        dispatch.id,
        cancelling=run.cancel is not None,
        with_human=found.with_human or dispatch.is_staff_act,
    )
    if state and isinstance(effect, parks.AnswerWithPark):
        return RepeatPark(state, run.requested)
    if dispatch.is_staff_act and not may_act(dispatch.staff_act(), with_human=found.with_human):
        return Refuse("invalid_request", NOT_WITH_HUMAN, remembered=False)
    if not dispatch.is_staff_act and (refused := refuse_agent(dispatch.request.target, found.agent)):
        return refused
    if isinstance(found.files, Refuse):
        return found.files
    if isinstance(effect, Beside):
        return Start(found.files, effect)
    return CloseOther(superseded(dispatch.id)) if run.park else Start(found.files)


def _timer(dispatch: Dispatch, found: Situation) -> Decision:
    if not (state := found.state):
        return NothingDue()
    if found.run.cancel is not None and not state.in_doubt:
        return CloseOther(cancelled("it was cancelled as it parked"))
    if found.wall_now >= parks.deadline_of(state):
        return NothingDue(tell=state)
    is_due = found.wall_now >= parks.expiry_of(state) and carries_on(dispatch, found.run)
    if not (is_due and isinstance(event := parks.at_expiry(state), Completed)):
        return NothingDue()
    if found.keeps_crashing:  # Nobody could send the timer again, so the run has to end.
        detail = "its timer kept crashing replicas"
        letter = marked(Letter("crashed", detail, state.start.run_id), writes_of(state))
        return CloseOther(Stopped(reason="error", message=CRASHED, detail=detail), letter)
    return _carry_on(state, event, found)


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
        return given_up(state.start.run_id, writes_of(state))
    return Resume(state, event) if found.agent == "ready" else _lacking(state, found.agent)


def _lacking(state: State, agent: Agent) -> PassOn:
    why = "this replica lacks the run's agent" if agent == "missing" else "the run's pack won't load"
    private = any(holder.spec.redact for holder in state.everyone)
    return PassOn(Letter("agent_missing", why, state.start.run_id, private=private), writes_of(state))


def refuse_agent(agent_id: str, agent: Agent) -> Refuse | None:
    if agent == "missing":
        return Refuse("agent_not_found", f"There is no agent called {agent_id[:128]!r}.")
    if agent == "broken":
        return Refuse("invoke_failed", UNAVAILABLE, transient=True, detail="its pack was refused")
    return None


def refuse_unrecorded(dispatch: Dispatch, agent: Agent) -> Refuse | None:
    """With no ledger there is no park to resume, and no way to tell whether a dead letter may run."""
    if dispatch.resumes or dispatch.is_staff_act or dispatch.request.retry:
        return Refuse("invoke_failed", UNAVAILABLE, transient=True)
    return refuse_agent(dispatch.request.target, agent)


def outlives(dispatch: Dispatch, state: State) -> bool:
    """A run whose requester waits has that requester's deadline. A resume's deadline is only for its sender."""
    return dispatch.resumes and waits(state.start)


def stop_at_once(dispatch: Dispatch, state: State, crashes: int) -> tuple[Stopped, Letter] | None:
    """For a turn that is about to run: the event that ends it instead, and its request's dead letter."""
    if dispatch.expired and not outlives(dispatch, state):
        return timed_out(EXPIRED), Letter("expired", EXPIRED, state.start.run_id)
    if crashes >= MAX_CRASHES:
        stopped = Stopped(reason="error", message=CRASHED, detail=f"{crashes} crashes with no progress")
        return stopped, Letter("crashed", CRASHED, state.start.run_id)
    return None
