"""Which requests become dead letters, and whether a letter's retry may run."""

from dataclasses import dataclass, replace

from aw_bridge.protocol.letters import Letter
from aw_bridge.protocol.outcomes import Reply
from aw_bridge.protocol.requests import READS
from aw_bridge.protocol.retries import Retry
from aw_ledger.limits import RETRY_SECONDS
from aw_ledger.records import Stored, time_of
from aw_runtime.core.events import Beside, Stopped
from aw_runtime.core.state import State
from aw_serve.dispatch.rules.decide import CloseOther, Decision, Start
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.responses import error_in
from aw_serve.dispatch.rules.verdicts import FORGOTTEN, NEVER_CAME_BACK, REPLICA_STOPPED, Refuse, RepeatPark

NEEDS_FORCE = "needs_force"
_TOO_OLD = "The request is too old to tell whether its conversation has been erased since."


def letter_for(dispatch: Dispatch, reply: Reply, run_id: str) -> Letter | None:
    """The reply's own letter, or one for a failure that nobody awaits and that may work another time."""
    request = dispatch.request
    if reply.letter:
        # If a retry fails for now, the letter that was retried stays, and there is no need of another.
        return None if request.retry and error_in(reply.body).get("retryable") else reply.letter
    if request.awaited or request.retry or request.operation in READS or not dispatch.source.has_sender:
        return None
    error = error_in(reply.body)
    may_work_later = error.get("retryable") or error.get("cause") == "credentials"  # A key can be put right.
    if not (may_work_later and reply.to_results):
        return None
    cause = f" ({error['cause']})" if "cause" in error else ""
    return Letter("failed", f"{error['code']}{cause}: {error['message']}", run_id)


def is_recent(dispatch: Dispatch, wall_now: float, result_seconds: float) -> bool:
    """Whether the ledger would still have any result that was stored since the request was first sent."""
    return wall_now < time_of(dispatch.origin) + result_seconds


def can_watch(dispatch: Dispatch, *, recent: bool, may_be_elsewhere: bool) -> bool:
    """Whether the ledger knows of every copy of the dispatch that has ended, and so can keep track from now on."""
    request = dispatch.request
    ahead_of_all_copies = not (may_be_elsewhere or request.retry)
    return (recent or ahead_of_all_copies) and not (request.fault or dispatch.is_operation)


def reopens(retry: Retry, stored: Stored, state: State | None) -> bool:
    """Whether a retry may run although its letter's own message has a final result. `state` is that result's run."""
    cut_off = state and state.detail in (NEVER_CAME_BACK, REPLICA_STOPPED)
    failed = error_in(stored.body).get("code") in ("invoke_failed", "timeout") or cut_off
    return bool(failed and (retry.force or (state and not state.writes)))


@dataclass(frozen=True, slots=True, kw_only=True)
class RetryFacts:
    """What the ledger says of a retried dispatch that has no result."""

    wall_now: float
    forgotten: str = ""
    """The position of its session's latest forget."""
    ended_at: str | None = None
    """The position of its last final result. Empty if it has had none, and None if the ledger wasn't watching."""
    knows_all: bool = False
    """The ledger has lost no result since the request was first sent."""


def refusal_of_retry(dispatch: Dispatch, retry: Retry, facts: RetryFacts) -> Refuse | None:
    if dispatch.origin < facts.forgotten:
        code, message = "cancelled", FORGOTTEN
    elif facts.wall_now >= time_of(dispatch.origin) + RETRY_SECONDS:
        code, message = "cancelled", _TOO_OLD
    elif (
        retry.force or facts.ended_at in ("", retry.position) or (facts.ended_at is None and facts.knows_all)
    ):
        return None
    elif facts.ended_at:
        code, message = NEEDS_FORCE, "another copy of it has run, and that result has expired"
    else:
        code, message = NEEDS_FORCE, "the ledger no longer knows whether another copy of it has run"
    return Refuse(code, message, remembered=False)


def for_a_retry(decision: Decision) -> Decision:
    """A retry that is turned away for now gets a retryable refusal, so that its letter isn't removed.

    Beside a parked run it could write nothing, and an old request mustn't cancel a newer one.
    """
    match decision:
        case RepeatPark() | Start(beside=Beside()) | CloseOther(event=Stopped(superseded_by=str())):
            waiting = "Another request in this conversation is waiting. Retry this one once that has ended."
            return Refuse("session_busy", waiting, transient=True)
        case Refuse(code="agent_not_found"):
            return replace(decision, transient=True)
    return decision
