"""`plan` names a run's next action.

It does no I/O and reads no clock, so recovery, handover, resume and replay are all the same thing:
fold the journal and carry on.
"""

from dataclasses import dataclass
from typing import Any

from aw_runtime.core.events import Ended, Parked, ParkReason, Stopped
from aw_runtime.core.keys import may_repeat
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import PendingCall, State

OVER_BUDGET = "This request has used up its budget."


@dataclass(slots=True)
class Admit:
    """Put the user's message, or a sub-agent's task, to the guardrails and the hooks."""


@dataclass(slots=True)
class Retrieve:
    """Search the agent's knowledge, and the user's facts."""


@dataclass(slots=True)
class GuardReply:
    """Put a tool's result, which is to be the reply, to the guardrails."""


@dataclass(slots=True)
class Compact:
    """Have the model summarise older turns."""


@dataclass(slots=True)
class CallModel:
    pass


@dataclass(slots=True)
class CallAgent:
    """Hand off, or give a sub-agent its task, or else take its answer."""

    pending: PendingCall


@dataclass(slots=True)
class RunTools:
    """Run some reads together, or one call that has an effect."""

    calls: list[PendingCall]


# A Parked, Stopped or Ended event is an action too: record it.
Action = Admit | Retrieve | GuardReply | Compact | CallModel | CallAgent | RunTools | Parked | Stopped | Ended


def plan(state: State) -> Action | None:
    """The next action, or None if the run is parked or over."""
    if state.phase == "ended" or state.park:
        return None
    if state.ending:
        return Ended(reason=state.ending.reason, reply=state.ending.reply if state.completed else "")
    if state.admitting:
        return Admit()
    if state.retrieving:
        return Retrieve()
    if state.pending_reply:
        return GuardReply()
    if not state.batch:
        return _over_budget(state) or (Compact() if state.compacting else CallModel())
    if doubted := state.in_doubt:
        return _park(
            state,
            "needs_reconciliation",
            {"call": doubted.shown} | ({"check": doubted.check} if doubted.check else {}),
        )
    left = [pending for pending in state.batch if not pending.outcome]
    if left[0].answer:
        return CallAgent(left[0])
    if waiting := state.waiting:
        wave = [p for p in left if p.wave == waiting[0].wave and p.waits_until is None]
        return RunTools(wave) if wave else _park(state, "waiting", {"call": waiting[0].shown})
    if unapproved := state.unapproved:
        details: dict[str, Any] = {"calls": [_for_approver(state, p) | _who_approves(p) for p in unapproved]}
        if names := [name for call in details["calls"] for name in call.get("approved_by", ())]:
            details["approved_by"] = [*dict.fromkeys(names)]
        if others := state.other_effects:
            details["also"] = [pending.shown for pending in others]
        return _park(state, "approval_required", details)
    if left[0].checked.agent:
        return CallAgent(left[0])
    return RunTools([pending for pending in left if pending.wave == left[0].wave])


def _who_approves(pending: PendingCall) -> dict[str, Any]:
    if not (rule := pending.checked.approval):
        return {}
    approval = {"groups": [*rule.groups], "count": rule.count, "by": rule.by}
    return {"approval": approval} | (
        {"approved_by": [each.by for each in pending.counted]} if pending.counted else {}
    )


def _for_approver(state: State, pending: PendingCall) -> dict[str, Any]:
    repeats = pending.checked.effect == "write" and may_repeat(state, pending.checked.call)
    if not repeats and pending.checked.call.name not in state.unsure:
        return pending.shown
    if pending.checked.call.name in state.called_by_failed_agent:
        return pending.shown | {
            "warning": "A sub-agent called this tool and then failed, so this may repeat its call."
        }
    return pending.shown | {
        "warning": "An earlier call to this tool reported an error, and may have happened."
    }


def _over_budget(state: State) -> Parked | Stopped | None:
    for holder in state.everyone:
        if (budgets := holder.spec.budgets) is None:
            continue
        for name, used in state.used.items():
            limit, observed = getattr(budgets, f"max_{name}"), round(used - holder.since.get(name, 0), 9)
            if limit is None or observed < (limit := round(limit + holder.extensions.get(name, 0), 9)):
                continue
            if state.start.beside:
                detail = f"a side turn can't park, and it has used its budget of {name}"
                return Stopped(reason="token_budget_exceeded", message=OVER_BUDGET, detail=detail)
            details = {"budget": name, "limit": limit, "observed": observed}
            return _park(state, "budget_exceeded", details, holder.spec)
    return None


def _park(
    state: State, reason: ParkReason, details: dict[str, Any], whose: AgentSpec | None = None
) -> Parked:
    if state.start.spec.colleagues:
        details["agent"] = (whose or state.spec).agent_id
    if again := state.park_to_repeat:  # Whoever else has the request before them can still answer it.
        return Parked(id=again.id, reason=reason, details=details, since=again.began)
    return Parked(id=f"{state.start.run_id}-p{state.parks + 1}", reason=reason, details=details)
