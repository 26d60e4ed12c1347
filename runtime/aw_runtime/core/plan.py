"""`plan` names a run's next action.

It does no I/O and reads no clock, so recovery, handover, resume and replay are all the same thing:
fold the journal and carry on.
"""

from dataclasses import dataclass
from typing import Any

from aw_runtime.core.events import (
    Ended,
    Parked,
    ParkReason,
    Stopped,
)
from aw_runtime.core.state import PendingCall, State

OVER_BUDGET = "This request has used up its budget."


@dataclass(slots=True)
class Admit:
    """Put the user's message to the guardrails and the hooks."""


@dataclass(slots=True)
class Retrieve:
    """Search the agent's knowledge, and the user's facts."""


@dataclass(slots=True)
class GuardReply:
    """Put a tool's result, which is to be the reply, to the guardrails."""


@dataclass(slots=True)
class Compact:
    """Have the model sum up older turns."""


@dataclass(slots=True)
class CallModel:
    pass


@dataclass(slots=True)
class RunTools:
    """Either some reads, to run together, or one other call."""

    calls: list[PendingCall]


# A Parked, Stopped or Ended event is an action too: record it.
Action = Admit | Retrieve | GuardReply | Compact | CallModel | RunTools | Parked | Stopped | Ended


def plan(state: State) -> Action | None:
    """The next action, or None if the run is parked or over."""
    if state.phase == "ended" or state.park:
        return None
    if state.ending:
        return Ended(reason=state.ending.reason, reply="" if state.ending.code else state.ending.reply)
    if state.phase == "new":
        return Admit()
    if state.retrieving:
        return Retrieve()
    if state.last_word:
        return GuardReply()
    if not state.batch:
        return _over_budget(state) or (Compact() if state.compacting else CallModel())
    if doubted := state.in_doubt:
        return _park(state, "needs_reconciliation", {"call": doubted.shown})
    left = [pending for pending in state.batch if not pending.outcome]
    if waiting := state.waiting:
        wave = [p for p in left if p.wave == waiting[0].wave and p.waits_until is None]
        return RunTools(wave) if wave else _park(state, "waiting", {"call": waiting[0].shown})
    if unapproved := [p for p in left if p.needs_approval and not p.approved]:
        return _park(state, "approval_required", {"calls": [_for_approver(state, p) for p in unapproved]})
    return RunTools([pending for pending in left if pending.wave == left[0].wave])


def _for_approver(state: State, pending: PendingCall) -> dict[str, Any]:
    if pending.checked.call.name not in state.unsure:
        return pending.shown
    return pending.shown | {
        "warning": "An earlier call to this tool reported an error, and may have happened."
    }


def _over_budget(state: State) -> Parked | Stopped | None:
    budgets = state.start.spec.budgets
    if budgets is None:
        return None
    for name, limit, observed in (
        ("steps", budgets.max_steps, state.iterations),
        ("tokens", budgets.max_tokens, state.tokens_in + state.tokens_out),
        ("cost_usd", budgets.max_cost_usd, state.cost_usd or 0),
        ("wall_time_seconds", budgets.max_wall_time_seconds, round(state.elapsed, 3)),
    ):
        if limit is not None and observed >= (extended := round(limit + state.extensions.get(name, 0), 9)):
            if state.start.beside:
                detail = f"a side turn can't park, and it has used its budget of {name}"
                return Stopped(reason="token_budget_exceeded", message=OVER_BUDGET, detail=detail)
            return _park(state, "budget_exceeded", {"budget": name, "limit": extended, "observed": observed})
    return None


def _park(state: State, reason: ParkReason, details: dict[str, Any]) -> Parked:
    return Parked(id=f"{state.start.run_id}-p{state.parks + 1}", reason=reason, details=details)
