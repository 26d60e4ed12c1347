"""Puts tool calls together from their pieces, whichever way a server numbers, names and repeats them."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from aw_runtime.core.values import is_json


@dataclass(slots=True)
class Call:
    index: Any
    id: str = ""
    name: str = ""
    args: str = ""
    extra: Any = None
    named_again: bool = False
    """Its name came after its arguments were whole: a repeat, unless more arguments follow."""

    @property
    def whole(self) -> bool:
        return is_json(self.args)

    @property
    def blank(self) -> bool:
        """Some servers, such as Snowflake's, fill in every field of an answer, even with no call."""
        return not self.name.strip() and self.args.strip() in ("", "{}", "null")

    @property
    def cut_short(self) -> bool:
        """Its arguments are the start of some JSON."""
        try:
            from_json(self.args, allow_partial=True)
        except ValueError:
            return False
        return not self.whole


def read_piece(piece: dict[str, Any]) -> Call:
    function = piece.get("function") or {}
    args = function.get("arguments")
    text = args if isinstance(args, str) else "" if args is None else json.dumps(args)
    return Call(
        piece.get("index"),
        str(piece.get("id") or ""),
        function.get("name") or "",
        text,
        piece.get("extra_content"),
    )


def add_piece(calls: list[Call], piece: Call) -> None:
    numbered = [call for call in calls if piece.index in (call.index, None)]
    named = [call for call in numbered if piece.id and call.id == piece.id]
    call = (named or numbered)[-1] if numbered else None
    if call is None and calls and not (piece.id or piece.name) and not calls[-1].whole:
        call = calls[-1]  # Some number the pieces, not the calls.
    if call and call.named_again and piece.args.lstrip().startswith("{"):
        piece.name = piece.name or call.name
    if call is None or _begins_another(call, piece):
        calls.append(piece)
        return
    call.id, call.extra = call.id or piece.id, call.extra or piece.extra
    if piece.name != call.name:
        call.name += piece.name
    if not piece.args:
        call.named_again |= bool(piece.name and call.whole)
        return
    if call.args == "{}" or (piece.name and piece.args.startswith(call.args) and piece.whole):
        call.args = piece.args  # What came before was a placeholder, or is sent again.
    elif not (piece.args in ("{}", call.args) and call.whole):
        call.args += piece.args


def _begins_another(call: Call, piece: Call) -> bool:
    if not (piece.name and call.name):
        return False
    opens = piece.args.lstrip().startswith("{")
    if piece.id and call.id and piece.id != call.id:
        return piece.name != call.name or opens or not call.args or call.whole
    if piece.name != call.name:
        return bool(call.args) or not call.id
    if piece.id:
        return opens and call.args not in ("{}", piece.args) and piece.args != "{}" and call.whole
    return opens and not call.id and call.whole


def without_echoes(calls: list[Call], streamed: bool) -> list[Call]:
    """Where two may be one call, they are taken for one: the other might be a write, with default arguments."""
    kept: list[Call] = []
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
