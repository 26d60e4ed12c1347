"""Checks a resume's input against the park that it names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aw_runtime.core.events import CheckedCall, Resumed
from aw_runtime.core.state import State
from aw_runtime.core.values import clean, cut

_BUDGETS: dict[str, tuple[type, ...]] = {
    "steps": (int,),
    "tokens": (int,),
    "cost_usd": (int, float),
    "wall_time_seconds": (int, float),
}
_OWN_FIELDS = ("session_id", "park_id", "approve", "reason", "extend", "resolve")
_EDITS = ("args", "arguments", "edit")
_ARGUMENTS = (*_EDITS, "edits", "params", "parameters")
NOTHING_PARKED = "Nothing is parked under that park_id in this session."


class InvalidResume(ValueError):
    """Nothing is parked under that id, or the input doesn't fit the park. Nothing was changed."""


@dataclass(frozen=True, slots=True)
class Fit:
    """How a pending call fits its tool as that is today."""

    parameters: tuple[str, ...] = ()
    fault: str | None = None


def check_resume(state: State | None, given: Any, fits: Mapping[str, Fit] | None = None) -> Resumed:
    """`fits` is by call id."""
    if not (state and state.park and isinstance(given, Mapping) and given.get("park_id") == state.park.id):
        raise InvalidResume(NOTHING_PARKED)
    event = Resumed(park_id=state.park.id)
    if (reason := given.get("reason")) is not None:
        if not isinstance(reason, str):
            raise InvalidResume("`reason` must be a string.")
        event.reason = clean(reason)
    details, fits = state.park.details, fits or {}
    waiting = [
        call["call_id"] for call in ([details["call"]] if "call" in details else details.get("calls", ()))
    ]
    other = {name: value for name, value in given.items() if name not in _OWN_FIELDS}
    shown = [state.pending(call_id).checked.call.args for call_id in waiting]
    for call_id in waiting:
        _refuse_edits(other, state.pending(call_id).checked, fits.get(call_id, Fit()), shown)
    event.other = cut(other, state.start.spec.limits.max_tool_output_chars) if other else None
    match state.park.reason:
        case "budget_exceeded":
            event.extend = _extension(given.get("extend"))
        case "approval_required":
            event.approve = _verdicts(given.get("approve"), waiting)
        case "needs_reconciliation":
            match given.get("resolve"):
                case {"result": result, **rest} if not rest:
                    event.result = cut(result, state.start.spec.limits.max_tool_output_chars)
                case {"retry": True, **rest} if not rest:
                    event.retry = True
                case _:
                    raise InvalidResume('`resolve` must be {"result": ...} or {"retry": true}.')
    for call_id in waiting:
        to_run = event.retry or (event.approve or {}).get(call_id)
        if to_run and (fault := fits.get(call_id, Fit()).fault):
            name = state.pending(call_id).checked.call.name
            raise InvalidResume(f"The call to {name} can't be made: {fault}. The run is still parked.")
    return event


def _refuse_edits(other: Mapping[str, Any], checked: CheckedCall, fit: Fit, shown: list[Any]) -> None:
    """Its sender would believe that the call had been changed."""
    parameters = (*checked.call.args, *(checked.schema or {}).get("properties", ()), *fit.parameters)
    taken = {_plain(name) for name in (*_EDITS, *parameters)}
    for name, value in other.items():
        if (_plain(name) in taken and name != "by") or _holds_edit(name, value, checked, shown):
            raise InvalidResume(
                f"A resume can't change a call's arguments, so it can't have `{clean(name)[:64]}`. "
                "Leave that out, or deny the call and give what you want as the `reason`."
            )


def _holds_edit(name: str, value: Any, checked: CheckedCall, shown: list[Any]) -> bool:
    """Whether it has the call's arguments somewhere inside, changed: as in a park's `calls` sent back by a form."""
    if isinstance(value, list):
        return any(_holds_edit(name, item, checked, shown) for item in value)
    if not isinstance(value, Mapping):
        return False
    if name == checked.call.id or _plain(name) in _ARGUMENTS:
        given = {key: item for key, item in value.items() if key in checked.call.args}
        if not any(given.items() <= args.items() for args in shown):
            return True
    return any(_holds_edit(key, item, checked, shown) for key, item in value.items())


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold())) or name


def _extension(extend: Any) -> dict[str, int | float]:
    if not isinstance(extend, Mapping) or not extend or not extend.keys() <= _BUDGETS.keys():
        raise InvalidResume(f"`extend` must hold amounts under these names only: {', '.join(_BUDGETS)}.")
    for name, amount in extend.items():
        if type(amount) not in _BUDGETS[name] or not 0 < amount < 1e15:
            kind = "number" if float in _BUDGETS[name] else "whole number"
            raise InvalidResume(f"`extend.{name}` must be a positive {kind}.")
    return dict(extend)


def _verdicts(approve: Any, waiting: list[str]) -> dict[str, bool]:
    if isinstance(approve, bool):
        return dict.fromkeys(waiting, approve)
    complete = isinstance(approve, Mapping) and approve.keys() == set(waiting)
    if complete and all(isinstance(verdict, bool) for verdict in approve.values()):
        return {call_id: approve[call_id] for call_id in waiting}
    raise InvalidResume(
        f"`approve` must be true, false, or either of those for each of: {', '.join(waiting)}."
    )
