"""What a dispatch does until it has its session's lease: wait here, wait in the stream, or get a verdict."""

from dataclasses import dataclass, replace

from aw_bridge.protocol.outcomes import Abandon
from aw_ledger.records import Held, Refusal, Stored, Wait
from aw_runtime.core.resume import NOTHING_WAITS
from aw_serve.dispatch.rules.due import has_time, latest_return
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.verdicts import (
    FORGOTTEN,
    LEDGER_AWAY,
    NOT_FOUND,
    OutOfTime,
    Overdue,
    PutBack,
    Refuse,
    Verdict,
    invalid_request,
)
from aw_serve.dispatch.rules.writes import MAYBE

SUSPECT_CRASHES = 2
"""A request that has crashed this many replicas is a suspect, and a replica runs one suspect at a time."""
PUT_BACK_SECONDS = 1
LIMITED_SECONDS = 10
RATE_LIMITED = Refuse(
    "rate_limited", "Too many requests are waiting. Please try again later.", transient=True
)
RECORD_AWAY = replace(LEDGER_AWAY, detail="the database is away")


@dataclass(frozen=True, slots=True, kw_only=True)
class Circumstances:
    """How things stand for a dispatch in this replica."""

    now: float = 0
    lease_seconds: float = 15
    ack_wait: float = 15
    has_slot: bool = False
    permitted: bool = True
    """The tenant's limits let the dispatch run."""
    can_set_aside: bool = False
    crowded: bool = False
    """Many requests are waiting in this replica."""
    has_room: bool = True
    """The dispatch may wait in this replica too."""


@dataclass(frozen=True, slots=True)
class AskAgain:
    """Ask the ledger again, after `pause` seconds. With `set_aside`, ask it to set the request aside."""

    pause: float = 0
    set_aside: bool = False


@dataclass(frozen=True, slots=True)
class WaitHere:
    """Wait in this replica, and poll the ledger."""


@dataclass(frozen=True, slots=True)
class Unrecorded:
    """The ledger is away, and the policy is to proceed. Run the turn with a slot, but no lease."""


def malformed(dispatch: Dispatch) -> Refuse | None:
    """The refusal of a request that needs nothing from the ledger to be refused."""
    operation = dispatch.request.operation
    if fault := dispatch.request.fault:
        return invalid_request(fault, fault)
    try:
        if dispatch.is_staff_act:
            dispatch.staff_act()
    except ValueError as error:
        return invalid_request(str(error), str(error))
    if operation == "aw.complete" and not dispatch.named_run:
        return Refuse("invalid_resume", NOTHING_WAITS)
    if operation == "aw.cancel" and dispatch.given.get("run_id") is not None and not dispatch.named_run:
        return NOT_FOUND  # Otherwise it would cancel whichever run its session has.
    return None


def when_turned_away(
    dispatch: Dispatch, answer: Stored | Held | Refusal, here: Circumstances
) -> Verdict | Wait | AskAgain:
    """For each answer of the ledger's that gives neither the lease nor a place in the queue."""
    if answer == "full" and not dispatch.source.has_sender:
        return PutBack(PUT_BACK_SECONDS)
    if answer == "full" and not here.has_slot and here.can_set_aside:
        return Wait(ready=False, ahead=1, joined=True, behind_aside=True)  # The stream always has room.
    if isinstance(answer, Held) and not dispatch.source.redelivers:
        return AskAgain(min(answer.seconds, 1))
    if (
        answer == "stale"
        and dispatch.recalled
        and (left := latest_return(dispatch, here.now)) < here.ack_wait
    ):
        # Recalling it has made it due in `ack_wait`, which is past its deadline.
        return PutBack(max(left, 0.01))
    return _verdict(answer, here.lease_seconds)


def when_queued(
    dispatch: Dispatch, wait: Wait, ready: bool, here: Circumstances
) -> Verdict | AskAgain | WaitHere:
    """For a dispatch that can't run yet. If it is `ready`, it lacks only a slot or its tenant's permission."""
    if not dispatch.source.has_sender and (wait.behind_aside or (ready and not here.permitted)):
        return PutBack(PUT_BACK_SECONDS)  # A replica has room for only so many timers.
    if here.can_set_aside and (ready or wait.behind_aside or here.crowded):
        return AskAgain(set_aside=True)
    if here.has_room:
        return WaitHere()
    if dispatch.source.sets_aside and not has_time(dispatch, here.now):
        return _overdue(dispatch) if wait.recovers else OutOfTime()
    return PutBack(
        PUT_BACK_SECONDS if here.permitted else min(LIMITED_SECONDS, latest_return(dispatch, here.now))
    )


def waits_for_ledger(dispatch: Dispatch, *, policy_waits: bool, may_have_begun: bool) -> bool:
    """A resume that may have begun waits even under `proceed`, since nothing else would carry its run on."""
    return policy_waits or (may_have_begun and dispatch.resumes and dispatch.source.redelivers)


def when_ledger_is_away(
    dispatch: Dispatch, here: Circumstances, *, waits: bool
) -> PutBack | Unrecorded | WaitHere:
    if not (dispatch.source.has_sender and here.has_room):
        return PutBack(PUT_BACK_SECONDS)
    return Unrecorded() if here.has_slot and not waits else WaitHere()


def when_record_is_away(
    dispatch: Dispatch, now: float, *, waits: bool
) -> PutBack | Unrecorded | Refuse | OutOfTime:
    """For a dispatch that needs the database. It waits in the stream, so that open conversations have the slots."""
    if not waits and dispatch.source.has_sender:
        return RECORD_AWAY if dispatch.resumes else Unrecorded()
    if not dispatch.source.redelivers:
        return RECORD_AWAY
    if not has_time(dispatch, now):
        return OutOfTime()
    pause = min(max(PUT_BACK_SECONDS, (now - dispatch.stored_at) / 4), LIMITED_SECONDS)
    return PutBack(min(pause, latest_return(dispatch, now)))


def at_cutoff(dispatch: Dispatch, answer: Stored | Held | Refusal, lease_seconds: float) -> Verdict:
    """For a dispatch whose time is up, and that can't take the lease to close a run of its own."""
    if answer == Held(0):
        return _overdue(dispatch)
    return OutOfTime() if answer == "nothing" else _verdict(answer, lease_seconds)


def poll_seconds(lease_seconds: float, *, next_in_line: bool, unmoved_for: float) -> float:
    """A poll renews the queue entry. Only the next in line has to notice another replica's commit quickly."""
    longest = min(1, lease_seconds / 3)
    return min(longest, 0.25, 0.005 + unmoved_for / 4) if next_in_line else longest


def _overdue(dispatch: Dispatch) -> Verdict:
    return Overdue() if dispatch.source.redelivers else OutOfTime(MAYBE)


def _verdict(answer: Stored | Held | Refusal, lease_seconds: float) -> Verdict:
    match answer:
        case Stored():
            return answer
        case Held(seconds):
            return PutBack(min(seconds, lease_seconds))
        case "stale":
            return Abandon()
        case "forgotten":
            return Refuse("cancelled", FORGOTTEN, remembered=False)
    return Refuse("session_busy", "Too many messages are waiting in this conversation.", transient=True)
