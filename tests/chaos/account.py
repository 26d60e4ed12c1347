"""Tells what happened in a session that failed a check, for whoever has to trace it."""

import json
import time
from datetime import UTC, datetime

from tests.chaos.seen import code_of, output_of


def account_of(session, record, replicas, faults):
    """With the replicas' log lines and the faults of that time, all in order."""
    lines = [(effect["at"], f"WRITE {json.dumps(effect)}") for effect in record.effects]
    for request in record.requests:
        deadline = f" deadline {request.deadline_ms}" * bool(request.deadline_ms)
        lines.append(
            (request.sent_at, f"{request.id} {request.what} x{request.copies}{deadline} {request.input}")
        )
        said = [*map(_brief, request.answers), *(f"(kept: {_brief(body)})" for body in request.outcomes)]
        lines.append((request.answered_at or request.sent_at, f"{request.id} -> " + "\n\t\t".join(said)))
    offset, ids = time.time() - time.monotonic(), {request.id for request in record.requests}
    runs = {output_of(body).get("run_id") for body in record.bodies()} - {None}
    for name, logged in replicas.items():
        for line in logged:
            if line.get("correlation_id") in ids or line.get("run_id") in runs:
                shown = (
                    line.get(field) for field in ("correlation_id", "outcome", "delivery", "ms", "detail")
                )
                at = datetime.fromisoformat(line["timestamp"]).timestamp() - offset
                lines.append((at, f"    {name}: {line['event']} {' '.join(str(s) for s in shown if s)}"))
    first, last = min(lines)[0] - 5, max(lines)[0]
    lines += [(at, f"FAULT {words}") for at, words in faults if first < at < last][:20]
    told = (
        f"{datetime.fromtimestamp(at + offset, UTC):%T.%f}"[:-3] + f" {text}" for at, text in sorted(lines)
    )
    return "\n".join([f"{session.tenant} {session.id}", *told, *map(_heard, record.streamed)])


def _heard(event):
    run_id = event.get("body", {"output": event})["output"]["run_id"]
    return f"    the listener heard {event['type']} of {run_id} {event.get('text', '')}"


def _brief(body):
    output = output_of(body)
    steps = [
        entry["name"] + "!" * (entry["kind"] != "tool_call")
        for entry in output.get("trail", ())
        if "name" in entry
    ]
    rest = {
        name: value
        for name, value in output.items()
        if name not in ("trail", "usage", "terminated_by") and value
    }
    error = body.get("error") or {}
    return f"{code_of(body)} {error.get('message', '')}{' (retryable)' * error.get('retryable', 0)} {steps} {rest}"
