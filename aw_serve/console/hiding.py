"""What a customer sees of their own runs. Each field is listed, so that a new one is hidden until it is added here.

`shown` has the ids of the calls whose arguments and results the customer may see.
"""

from collections.abc import Collection, Mapping
from typing import Any

Json = dict[str, Any]
_EVENT = (
    "type",
    "run_id",
    "seq",
    "text",
    "attachments",
    "name",
    "call_id",
    "ok",
    "denied",
    "agent",
    "parent_call_id",
)
_OUTPUT = ("reply", "reply_truncated", "terminated_by", "run_id", "agent", "sources", "data", "cancelled_run")
_PARK = ("id", "session_id", "expires_at", "agent")
_TURN = ("run_id", "message_id", "at", "agent", "state", "outcome", "sources")
_ITEM = (
    "kind",
    "agent",
    "text",
    "attachments",
    "call_id",
    "name",
    "status",
    "from",
    "to",
    "code",
    "at",
    "approve",
)


def in_event(event: Json, shown: Collection[str]) -> Json:
    if "body" in event:
        return {"type": event["type"], "body": in_response(event["body"], shown)}
    return _only(event, _EVENT) | _of_call(event, shown, succeeded=event.get("ok", False))


def in_response(body: Json, shown: Collection[str]) -> Json:
    output = body.get("output") and _only(body["output"], _OUTPUT) | _park_in(body["output"], shown)
    error = {"error": _only(body["error"], ("code", "message", "retryable"))} if body.get("error") else {}
    return _only(body, ("ok", "events", "replayed")) | {"output": output} | error


def in_turn(turn: Json, shown: Collection[str]) -> Json:
    items = [
        _only(item, _ITEM) | _of_call(item, shown, succeeded=item.get("status") == "ok")
        for item in turn["items"]
    ]
    return _only(turn, _TURN) | _park_in(turn, shown) | {"items": items}


def _park_in(holder: Json, shown: Collection[str]) -> Json:
    if not (park := holder.get("parked")):
        return {}

    def call(each: Json) -> Json:
        if each.get("approval", {}).get("by") == "customer":
            return _only(each, ("call_id", "name", "args", "approval"))
        return _only(each, ("call_id", "name")) | _of_call(each, shown, succeeded=False)

    calls = {"calls": [*map(call, park["calls"])]} if "calls" in park else {}
    return {"parked": _only(park, _PARK) | calls | ({"call": call(park["call"])} if "call" in park else {})}


def _of_call(fields: Json, shown: Collection[str], *, succeeded: bool) -> Json:
    """A failed call's result is meant for the model, and may quote an approver."""
    names = ("args", "result") if succeeded else ("args",)
    return _only(fields, tuple(name for name in names if f"{fields.get('call_id')}.{name}" in shown))


def _only(fields: Mapping[str, Any], names: Collection[str]) -> Json:
    return {name: value for name, value in fields.items() if name in names}
