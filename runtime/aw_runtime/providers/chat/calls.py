"""Assembles tool calls from a stream's deltas, however a server numbers, names and repeats them."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from aw_runtime.core.values import is_json


@dataclass(slots=True)
class PartialCall:
    """A tool call as far as it has arrived, or one delta of a call."""

    index: Any
    id: str = ""
    name: str = ""
    args: str = ""
    extra: Any = None
    named_again: bool = False
    """The name came again after the arguments were complete. That is a repeat, unless more arguments follow."""

    @property
    def complete(self) -> bool:
        return is_json(self.args)

    @property
    def blank(self) -> bool:
        """Whether this is no call at all. Some servers, such as Snowflake's, fill in every field of an answer."""
        return not self.name.strip() and self.args.strip() in ("", "{}", "null")

    @property
    def cut_short(self) -> bool:
        """Whether the arguments are the start of valid JSON, but not all of it."""
        try:
            from_json(self.args, allow_partial=True)
        except ValueError:
            return False
        return not self.complete


def read_delta(delta: dict[str, Any]) -> PartialCall:
    function = delta.get("function") or {}
    args = function.get("arguments")
    text = args if isinstance(args, str) else "" if args is None else json.dumps(args)
    return PartialCall(
        delta.get("index"),
        str(delta.get("id") or ""),
        function.get("name") or "",
        text,
        delta.get("extra_content"),
    )


def add_delta(calls: list[PartialCall], delta: PartialCall) -> None:
    """Merge a delta into the call that it continues, or add it as a new call."""
    numbered = [call for call in calls if delta.index in (call.index, None)]
    named = [call for call in numbered if delta.id and call.id == delta.id]
    call = (named or numbered)[-1] if numbered else None
    if call is None and calls and not (delta.id or delta.name) and not calls[-1].complete:
        call = calls[-1]  # Some servers number the deltas, not the calls.
    if call and call.named_again and delta.args.lstrip().startswith("{"):
        delta.name = delta.name or call.name
    if call is None or _begins_another(call, delta):
        calls.append(delta)
        return
    call.id, call.extra = call.id or delta.id, call.extra or delta.extra
    if delta.name != call.name:
        call.name += delta.name
    if not delta.args:
        call.named_again |= bool(delta.name and call.complete)
        return
    if call.args == "{}" or (delta.name and delta.args.startswith(call.args) and delta.complete):
        call.args = delta.args  # The earlier arguments were a placeholder, or are being sent again.
    elif not (delta.args in ("{}", call.args) and call.complete):
        call.args += delta.args


def _begins_another(call: PartialCall, delta: PartialCall) -> bool:
    if not (delta.name and call.name):
        return False
    opens = delta.args.lstrip().startswith("{")
    if delta.id and call.id and delta.id != call.id:
        return delta.name != call.name or opens or not call.args or call.complete
    if delta.name != call.name:
        return bool(call.args) or not call.id
    if delta.id:
        return opens and call.args not in ("{}", delta.args) and delta.args != "{}" and call.complete
    return opens and not call.id and call.complete


def without_repeats(calls: list[PartialCall], streamed: bool) -> list[PartialCall]:
    """Drop calls that repeat another call, or that only announced it.

    When in doubt, two calls count as one, since the extra call might run a write with default arguments.
    """
    kept: list[PartialCall] = []
    for call in calls:
        same = [other for other in kept if other.name == call.name]
        if call.id and any((other.id, other.args) == (call.id, call.args) for other in same):
            continue
        if streamed and call.args:
            heads = [o for o in same if not o.args and (o.index == call.index or (o.id and o.id == call.id))]
            call.extra = call.extra or next((head.extra for head in heads if head.extra), None)
            kept = [other for other in kept if not any(other is head for head in heads)]
        kept.append(call)
    return kept
