"""The rules for a parked run, as tables."""

import pytest

from aw_runtime import ToolCall
from aw_runtime.core import events as e
from aw_runtime.core.fold import apply, fold
from aw_runtime.core.parks import AnswerWithPark, at_expiry, expires_at, on_message, overdue
from aw_runtime.core.plan import plan
from aw_runtime.core.spec import AgentSpec

EXPIRY = 100


def parked(reason, deadline=None, **settings):
    """A run that parked at time 0, and whose park expires at EXPIRY."""
    spec = AgentSpec(budgets={"max_steps": 1}, **settings)
    requester = e.Requester(waits=True, deadline=deadline)
    started = e.Started(
        run_id="r", tenant="t", env="e", session_id="s", text="go", first=True, spec=spec, requester=requester
    )
    call = e.CheckedCall(ToolCall("c", "pay", {}), "write", needs_approval=reason == "approval_required")
    rest = {
        "approval_required": [],
        "needs_reconciliation": [e.Intended(call_id="c")],
        "waiting": [e.Intended(call_id="c"), e.Waiting(call_id="c", timeout=EXPIRY)],
        "budget_exceeded": [e.Intended(call_id="c"), e.ToolEnded(call_id="c")],
    }[reason]
    state = fold([started, e.Admitted(), e.Answered(text="", usage=e.Usage(), calls=(call,)), *rest])
    park = plan(state)
    park.expires_at = expires_at(state, 0, EXPIRY)
    assert park.reason == reason
    return apply(state, park)


@pytest.mark.parametrize(
    ("reason", "setting", "cancelling", "expected"),
    [
        ("approval_required", None, False, e.Beside),
        ("approval_required", None, True, e.Stopped),
        ("approval_required", "cancel", False, e.Stopped),
        ("waiting", None, False, e.Beside),
        ("waiting", "cancel", False, e.Stopped),
        ("budget_exceeded", None, False, e.Stopped),
        ("budget_exceeded", "side_turn", False, e.Beside),
        ("needs_reconciliation", None, False, AnswerWithPark),
        ("needs_reconciliation", "cancel", False, AnswerWithPark),
        ("needs_reconciliation", "side_turn", False, e.Beside),
        ("needs_reconciliation", "side_turn", True, AnswerWithPark),
    ],
)
def test_what_a_new_message_does_to_a_parked_run(reason, setting, cancelling, expected):
    step = on_message(parked(reason, on_text_while_parked=setting), "next", cancelling=cancelling)
    assert type(step) is expected
    if expected is e.Stopped:
        assert (step.reason, step.superseded_by) == ("cancelled", "next")
    if expected is e.Beside:
        assert step.may_withdraw == (reason != "needs_reconciliation")


@pytest.mark.parametrize(
    ("reason", "deadline", "sent_at", "now", "ends_with"),
    [
        ("approval_required", None, 99, 99, None),
        ("approval_required", None, 99, 500, None),
        ("approval_required", None, 100, 100, "park_expired"),
        ("budget_exceeded", None, 100, 100, "park_expired"),
        ("needs_reconciliation", None, 100, 100, "park_expired"),
        ("waiting", None, 500, 500, None),
        ("approval_required", 50, 40, 49, None),
        ("approval_required", 50, 40, 50, "timeout"),
        ("approval_required", 50, 500, 500, "timeout"),
        ("waiting", 50, 50, 50, "timeout"),
        ("needs_reconciliation", 50, 60, 60, None),
    ],
)
def test_when_a_parked_run_is_overdue(reason, deadline, sent_at, now, ends_with):
    event = overdue(parked(reason, deadline), now, sent_at)
    assert (event and event.reason) == ends_with


def test_a_run_that_was_resumed_after_its_requesters_deadline_has_none():
    state = parked("approval_required", deadline=50)
    state.resumed_at = 60
    assert overdue(state, 70, 70) is None


def test_a_wait_that_expires_times_its_call_out():
    assert at_expiry(parked("waiting")) == e.Completed(call_id="c", timed_out=True)
