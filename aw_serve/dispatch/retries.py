"""Whether the retry of a dead letter may run. It has its request's identity, but may come days later."""

import time
from dataclasses import replace

from pydantic_core import from_json

from aw_bridge.protocol.retries import Retry
from aw_ledger.ledger import Ledger
from aw_ledger.records import RETRY_SECONDS, time_of
from aw_runtime.core.events import Beside, Stopped
from aw_serve.dispatch.decide import CloseOther, Decision, Start
from aw_serve.dispatch.identity import Dispatch
from aw_serve.dispatch.responses import run_id_in
from aw_serve.dispatch.verdicts import FORGOTTEN, NEVER_CAME_BACK, Refuse, RepeatPark
from aw_serve.sessions.queries import run_state

NEEDS_FORCE = "needs_force"
REPLICA_STOPPED = "the replica stopped, and the request won't be delivered again"
"""Only core mode stops a run so now. Letters of earlier releases may follow such a run."""
_PARKED = "Another request in this conversation is waiting. Retry this one once that has ended."


def is_recent(ledger: Ledger, dispatch: Dispatch) -> bool:
    """No result that was stored since the request was first sent can have expired."""
    return time.time() < time_of(dispatch.origin) + ledger.lifetimes.results


async def reopen(ledger: Ledger, dispatch: Dispatch, retry: Retry) -> None:
    """Let the request run again if the letter's own message ended in a failure. Any other copy's outcome stands."""
    stored = await ledger.result(dispatch.session, dispatch.id)
    if not stored or stored.position != retry.position or dispatch.resumes:
        return
    state = await run_state(ledger, run_id) if (run_id := run_id_in(stored.body)) else None
    code = from_json(stored.body).get("error", {}).get("code")
    failed = code in ("invoke_failed", "timeout") or (
        state and state.detail in (NEVER_CAME_BACK, REPLICA_STOPPED)
    )
    if failed and (retry.force or (state and not state.writes)):
        await ledger.watch(dispatch.session, dispatch.id)
        await ledger.reopen(dispatch.session, dispatch.id, retry.position)


async def refusal_of(ledger: Ledger, dispatch: Dispatch, retry: Retry) -> Refuse | None:
    """Asked under the session's lease, so the dispatch has no result, and no other copy can begin meanwhile."""
    if dispatch.origin < (await ledger.status(dispatch.session, sure=True)).forgotten:
        return Refuse("cancelled", FORGOTTEN)
    if time.time() >= time_of(dispatch.origin) + RETRY_SECONDS:
        old = "The request is too old to tell whether its conversation has been erased since."
        return Refuse("cancelled", old)
    ended_at = await ledger.ended_at(dispatch.session, dispatch.id)
    if retry.force or ended_at in ("", retry.position):
        return None
    if ended_at:
        return Refuse(NEEDS_FORCE, "another copy of it has run, and that result has expired")
    if ledger.durable and is_recent(ledger, dispatch):
        return None
    return Refuse(NEEDS_FORCE, "the ledger no longer knows whether another copy of it has run")


def keeping_letter(decision: Decision) -> Decision:
    """A retry that is turned away for now gets a retryable refusal, so that its letter isn't removed.

    Beside a parked run it could write nothing, and an old request mustn't cancel a newer one.
    """
    match decision:
        case RepeatPark() | Start(beside=Beside()) | CloseOther(event=Stopped(superseded_by=str())):
            return Refuse("session_busy", _PARKED, retryable=True)
        case Refuse(code="agent_not_found"):
            return replace(decision, retryable=True)
    return decision
