"""What a notification says. A run's is made from its journal when it is sent, so a forget leaves nothing to send."""

import json
from dataclasses import dataclass
from typing import Any

from aw_runtime.core.codec import decode_journal
from aw_runtime.core.events import Parked, Started
from aw_runtime.core.parks import iso
from aw_serve.sessions.audit import audit_records
from aw_serve.sessions.names import tag_of


@dataclass(frozen=True, slots=True)
class Notification:
    id: str
    at: float
    fields: dict[str, Any]
    line: str | None
    """For people. It has no text of a customer's or a model's. None if there is nothing for them to do."""


def of_run(name: str, journal: bytes, console: str) -> Notification | None:
    """`name` is an audit record's id. Raises Unreadable."""
    run_id, index, kind = name.split(".")
    events = decode_journal(journal)
    if not (
        record := next((fields for _, id_, fields in audit_records(events, int(index)) if id_ == name), None)
    ):
        return None
    start, event = events[0], events[int(index)]
    assert isinstance(start, Started)
    page = {"parked": f"inbox/{run_id}", "ended": f"runs/{run_id}"}.get(
        kind, f"conversations/{tag_of(run_id)}"
    )
    fields = {"type": kind, "link": f"{console}/{page}", **record} | (
        {"text": start.text} if kind == "said" else {}
    )
    line = _park_line(event, record["agent"]) if isinstance(event, Parked) else _LINES[kind].format(**record)
    return Notification(name, event.at, fields, line and f"{line} (tenant {start.tenant})")


_LINES = {
    "ended": "A run of {agent} has ended: {outcome}",
    "with_human": "A conversation with {agent} is with a person now",
    "said": "A person has answered in a conversation with {agent}",
}


def _park_line(park: Parked, agent: str) -> str | None:
    tools = ", ".join(dict.fromkeys(call["name"] for call in park.shown_calls))
    lines = {
        "approval_required": f"{agent} needs {'another approval' if park.since else 'approval'} to call {tools}",
        "needs_reconciliation": f"Someone has to check whether {agent}'s call to {tools} happened",
        "budget_exceeded": f"{agent} has run out of budget",
    }
    return lines[park.reason] if park.is_for_staff else None


def name_of_letter(id_: str, at: float, **fields: str) -> str:
    """A dead letter has no journal, so its name has all that is told of it."""
    return json.dumps([id_, at, fields])


def of_letter(name: str, console: str) -> Notification:
    id_, at, about = json.loads(name)
    fields = {"type": "dead_letter", "link": f"{console}/dead-letters", "at": iso(at), **about}
    line = f"A request has become a dead letter: {about['reason']} (tenant {about['tenant']})"
    return Notification(f"{id_}.dead_letter", at, fields | {"run_id": about["run_id"] or None}, line)
