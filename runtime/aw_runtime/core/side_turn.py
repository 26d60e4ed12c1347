"""A turn that is answered while another run of its session stays parked."""

from typing import Any

from aw_runtime.core.batch import batch_trail
from aw_runtime.core.events import Beside
from aw_runtime.core.messages import Message
from aw_runtime.core.state import State
from aw_runtime.core.values import as_text

ONLY_READS = (
    "blocked: an earlier request is still waiting, so for now only tools that read may run, and none may wait"
)
WITHDRAWN = "the user withdrew the request"
_YOURS_TO_CONFIRM = "It is waiting for you to confirm this, with the chat's buttons and not by a message:"
_SHOWN = 2000
_WHY = {
    "budget_exceeded": "It has used up its budget, and is waiting for someone to allow more.",
    "approval_required": "It is waiting for a person to approve this, which has not happened yet:",
    "needs_reconciliation": "This may or may not have happened, and is waiting for a person to check:",
    "waiting": "It is waiting for the result of:",
}


def beside(parked: State) -> Beside:
    """The parked run as one exchange: what the user asked, and where that stands."""
    assert parked.park
    calls = [p.shown for p in parked.waiting] or parked.park.shown_calls
    is_users = parked.park.reason == "approval_required" and not parked.park.is_for_staff
    lines = [
        f"I haven't finished that request. {_YOURS_TO_CONFIRM if is_users else _WHY[parked.park.reason]}"
    ]
    lines += [f"- {call['name']}({as_text(call['args'])[:_SHOWN]})" for call in calls]
    done = [entry for entry in parked.trail + batch_trail(parked) if entry["kind"] == "tool_call"]
    if done:
        lines.append("My calls for it so far:")
        lines += map(_call_line, done[-10:])
    lines.append(
        "It will carry on by itself. Meanwhile I can answer questions and look things up, but change nothing."
    )
    if may_withdraw := not parked.in_doubt:  # Only a person may end a run whose write is in doubt.
        lines.append("If you no longer want it, I can withdraw it.")
    messages = (
        Message("user", parked.top.messages[0].content or "(A message with no text.)"),
        Message("assistant", "\n".join(lines)),
    )
    return Beside(parked.start.run_id, messages, tuple(parked.call_ids), parked.handed, may_withdraw)


def _call_line(entry: dict[str, Any]) -> str:
    """A line about a finished call. The results of a sub-agent's tools are for that agent alone."""
    call = f"- {entry['name']}({as_text(entry['args'])[:_SHOWN]})"
    if "parent_call_id" in entry:
        return f"{call}, made by {entry['agent']}"
    return f"{call} gave {as_text(entry['result'])[:_SHOWN]}"
