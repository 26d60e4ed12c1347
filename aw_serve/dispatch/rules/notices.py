"""What is told of a run beyond its dispatch's response. Each function gives a part of a notice's data."""

from collections.abc import Collection, Sequence
from typing import Any

from aw_bridge.protocol import requests as wire
from aw_bridge.protocol.frames import Frame, head_of
from aw_bridge.protocol.letters import Letter
from aw_digits import dumps
from aw_runtime.core.events import Event, Parked, Started
from aw_runtime.core.keys import idempotency_key, user_in
from aw_runtime.core.state import State
from aw_runtime.core.values import as_text
from aw_serve.dispatch.rules.requesters import decode_headers, ids_of, origin_of, scope_of
from aw_serve.sessions.audit import audit_records

Parts = dict[str, Any]
_SHOWN = 2000


def for_audit(events: Sequence[Event], parks_told: int) -> Parts:
    """The records for the events since the last committed park. A park that was never committed was never seen."""
    parks = [index for index, event in enumerate(events) if isinstance(event, Parked)]
    records = audit_records(events, parks[parks_told - 1] + 1 if parks_told else 0)
    return {"audit": [record for record in records if record[0] != "parked" or parks[-1] == len(events) - 1]}


def for_receivers(audit: Parts, kinds: Collection[str]) -> Parts:
    """The notifications for those audit records: each one's kind and id, its tenant, and the groups that it asks."""
    found = [
        (
            kind,
            id_,
            record["tenant"],
            [g for call in record.get("calls", ()) for g in call.get("approval", {}).get("groups", ())],
        )
        for kind, id_, record in audit["audit"]
        if kind in kinds
    ]
    return {"notify": found} if found else {}


def for_results(start: Started, id_: str, *, parked: bool) -> Parts:
    headers = [*ids_of(start), *scope_of(start.tenant, start.env), *(origin_of(start) if parked else ())]
    return {"result": {"id": id_, "headers": decode_headers(headers), "user": user_in(start)}}


def for_dead_letters(start: Started, letter: Letter) -> Parts:
    about = {"tenant": start.tenant, "env": start.env, "session_id": start.session_id, "user": user_in(start)}
    why = {"reason": letter.reason, "detail": letter.detail, "wrote": letter.wrote}
    return {"letter": {**why, "run_id": start.run_id, **about}}


def letter_of_doubt(state: State) -> Letter:
    """The letter for a run that is about to expire with a write in doubt."""
    assert state.in_doubt
    call = state.in_doubt.checked.call
    detail = (
        f"its park expired, and nobody had said whether {call.name}({as_text(call.args)[:_SHOWN]}) happened;"
        f" its idempotency key is {idempotency_key(state, call)}"
    )
    return Letter("in_doubt", detail, state.start.run_id, wrote=True)


def request_for_result(root: str, tenant: str, env: str, run_id: str) -> Frame:
    """The request in a dead letter that no message caused. To retry it only asks after the run."""
    body = dumps({"target": "-", "operation": "aw.result", "input": {"run_id": run_id}})
    return Frame(root.encode() + wire.REQUEST_SUFFIX, b"", head_of(scope_of(tenant, env)), body)


def fit_audit_record(record: dict[str, Any], room: int) -> bytes:
    if len(whole := dumps(record)) <= room:
        return whole
    calls = [{"call_id": call["call_id"], "name": call["name"]} for call in record.get("calls", ())]
    kept = {name: value for name, value in record.items() if name not in ("edit", "reason")}
    return dumps(kept | {"calls": calls, "truncated": True})
