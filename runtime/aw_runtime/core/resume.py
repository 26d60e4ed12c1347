"""Checks a resume's input against the park that it names."""

from collections.abc import Mapping
from typing import Any

from aw_runtime.core.events import Resumed
from aw_runtime.core.state import State
from aw_runtime.core.values import clean, cut

_BUDGETS: dict[str, tuple[type, ...]] = {
    "steps": (int,),
    "tokens": (int,),
    "cost_usd": (int, float),
    "wall_time_seconds": (int, float),
}
NOTHING_PARKED = "Nothing is parked under that park_id in this session."


class InvalidResume(ValueError):
    """Nothing is parked under that id, or the input doesn't fit the park. Nothing was changed."""


def check_resume(state: State | None, given: Any) -> Resumed:
    if not (state and state.park and isinstance(given, Mapping) and given.get("park_id") == state.park.id):
        raise InvalidResume(NOTHING_PARKED)
    event = Resumed(park_id=state.park.id)
    if (reason := given.get("reason")) is not None:
        if not isinstance(reason, str):
            raise InvalidResume("`reason` must be a string.")
        event.reason = clean(reason)
    match state.park.reason:
        case "budget_exceeded":
            event.extend = _extension(given.get("extend"))
        case "approval_required":
            waiting = [call["call_id"] for call in state.park.details["calls"]]
            event.approve = _verdicts(given.get("approve"), waiting)
        case "needs_reconciliation":
            match given.get("resolve"):
                case {"result": result, **rest} if not rest:
                    event.result = cut(result, state.start.spec.limits.max_tool_output_chars)
                case {"retry": True, **rest} if not rest:
                    event.retry = True
                case _:
                    raise InvalidResume('`resolve` must be {"result": ...} or {"retry": true}.')
    return event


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
