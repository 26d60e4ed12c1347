"""Checks a resume's input against the park that it names, and a completion's against its call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from aw_digits import dumps
from aw_runtime.core.approvals import Decider, person_key, why_not
from aw_runtime.core.arguments import Arguments, merged, unknown_key
from aw_runtime.core.events import CheckedCall, Completed, Edited, Resumed
from aw_runtime.core.keys import user_id_of, user_in, user_of
from aw_runtime.core.state import PendingCall, State
from aw_runtime.core.tokens import is_own_token, read_token, without_tokens
from aw_runtime.core.values import as_text, clean, cut, parse_json

_BUDGETS: dict[str, tuple[type[float], ...]] = {
    "steps": (int,),
    "tokens": (int,),
    "cost_usd": (int, float),
    "wall_time_seconds": (int, float),
}
_OWN_FIELDS = (
    "session_id",
    "park_id",
    "approve",
    "reason",
    "extend",
    "resolve",
    "edit",
    "groups",
    "also_known_as",
    "as_customer",
)
_EDITS = ("args", "arguments", "edit")
_ARGUMENTS = (*_EDITS, "edits", "params", "parameters")
_MAX_BY, _MAX_NAMES = 256, 100
NOTHING_WAITS = "Nothing is waiting for that token."
NOTHING_PARKED = "Nothing is parked under that park_id in this session."


class InvalidResume(ValueError):
    """Nothing is parked under that id, or the input doesn't fit the park. Nothing was changed."""


class NotQualified(InvalidResume):
    """The decision is someone else's to make."""


@dataclass(frozen=True, slots=True)
class Fit:
    """Whether today's version of a tool can still make a pending call. `fault` says why not."""

    schema: dict[str, Any] | None = None
    fault: str | None = None
    arguments: Callable[[Arguments], Arguments] = field(default=dict, repr=False)
    """Turns edited arguments into what the tool would get. Raises ValueError if the tool wouldn't take them."""


def check_resume(state: State | None, given: Any, fits: Mapping[str, Fit] | None = None) -> Resumed:
    """Turn a resume's input into its event, or raise InvalidResume. `fits` is by call id."""
    if not (state and state.park and isinstance(given, Mapping) and given.get("park_id") == state.park.id):
        raise InvalidResume(NOTHING_PARKED)
    if state.park.reason == "waiting":
        raise InvalidResume("The run is waiting for a call's result, which only aw.complete gives.")
    event = (
        Edited(park_id=state.park.id, edit={})
        if given.get("edit") not in (None, {})
        else Resumed(park_id=state.park.id)
    )
    if (reason := given.get("reason")) is not None:
        if not isinstance(reason, str):
            raise InvalidResume("`reason` must be a string.")
        event.reason = clean(reason)
    waiting, fits = [call["call_id"] for call in state.park.shown_calls], fits or {}
    if (by := given.get("by")) is not None:
        event.by = as_text(cut(by, _MAX_BY * 8))[:_MAX_BY]
    event.decider = decider_of(state, given)
    if not event.decider.is_staff:
        event.reason = None  # It would reach the model past the guardrails that a message has to pass.
    other = other_fields(given, event)
    shown = [call["args"] for call in (*state.park.shown_calls, *state.park.details.get("also", ()))]
    for call_id in waiting:
        _refuse_edits(other, state.pending(call_id).checked, fits.get(call_id, Fit()), shown)
    event.other = cut(other, state.spec.limits.max_tool_output_chars) if other else None
    if state.park.reason != "approval_required" and (refusal := why_not(None, event.decider)):
        raise NotQualified(refusal)
    match state.park.reason:
        case "budget_exceeded":
            event.extend = _extension(given.get("extend"))
        case "approval_required":
            others = [pending.checked.call.id for pending in state.other_effects]
            event.approve = _verdicts(
                given.get("approve"), _theirs(state, event.decider, given.get("approve")), others
            )
        case "needs_reconciliation":
            match given.get("resolve"):
                case {"result": result, **rest} if not rest:
                    event.result = cut(result, state.spec.limits.max_tool_output_chars)
                case {"retry": True, **rest} if not rest:
                    event.retry = True
                case _:
                    raise InvalidResume('`resolve` must be {"result": ...} or {"retry": true}.')
    if isinstance(event, Edited):
        event.edit = _read_edits(given["edit"], event.approve)
        for call_id, changes in event.edit.items():
            pending = state.pending(call_id)
            event.written[call_id] = merged(pending.checked.call.args, changes)
            event.args[call_id] = _edited(pending, changes, fits.get(call_id, Fit()))
    for call_id in waiting:
        to_run = event.retry or event.approve.get(call_id)
        if to_run and (fault := fits.get(call_id, Fit()).fault):
            name = state.pending(call_id).checked.call.name
            raise InvalidResume(f"The call to {name} can't be made: {fault}. The run is still parked.")
    return event


def decider_of(state: State, given: Mapping[str, Any]) -> Decider:
    """Who decides, on the sender's word. Unless `as_customer` says, they are the customer if `by` names the user."""
    start, by, as_customer = state.start, given.get("by"), given.get("as_customer")
    lists = {name: given.get(name) or [] for name in ("groups", "also_known_as")}
    for name, value in lists.items():
        if not (isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)):
            raise InvalidResume(f"`{name}` must be a list of strings.")
    names = [name for name in (as_text(by) if by else "", *lists["also_known_as"]) if name.strip()][
        :_MAX_NAMES
    ]
    keys, user_id = tuple(dict.fromkeys(map(person_key, names))), user_id_of(start.input)
    is_user = (user_id and person_key(user_id) in keys) or user_in(start) in {
        user_of(start.tenant, start.env, {"user_id": n}) for n in names
    }
    asked = bool(is_user or (start.requester and {*start.requester.people} & {*keys}))
    needed = {name for pending in state.batch if (rule := pending.checked.approval) for name in rule.groups}
    groups = tuple(
        clean(name[:_MAX_BY]) for name in sorted(lists["groups"], key=lambda name: name not in needed)
    )
    is_customer = bool(is_user or by == "customer") if as_customer is None else as_customer is True
    return Decider(keys, groups[:_MAX_NAMES], asked, is_customer, is_staff=as_customer is not True)


def _theirs(state: State, decider: Decider, approve: Any) -> list[str]:
    """The calls that the person decides on. The others stay parked, and may not be named."""
    refusals = {pending.checked.call.id: pending.why_not_by(decider) for pending in state.unapproved}
    theirs = [call_id for call_id, refusal in refusals.items() if not refusal]
    for call_id, refusal in refusals.items():
        if refusal and (not theirs or (isinstance(approve, Mapping) and call_id in approve)):
            raise NotQualified(refusal)
    return theirs


def other_fields(given: Mapping[str, Any], event: Resumed) -> dict[str, Any]:
    """The fields of a resume's input for which the event has no field of its own."""
    own = (*_OWN_FIELDS, "by") if event.by is not None and event.by == given["by"] else _OWN_FIELDS
    return {name: value for name, value in given.items() if name not in own}


def check_completion(state: State | None, given: Any) -> Completed:
    token = given.get("token") if isinstance(given, Mapping) else None
    named = read_token(token)
    if not (state and state.park and named and is_own_token(state, token)):
        raise InvalidResume(NOTHING_WAITS)
    if not any(p and p.checked.call.id == named.call_id for p in (*state.waiting, state.in_doubt)):
        raise InvalidResume(NOTHING_WAITS)
    limit, error = state.spec.limits.max_tool_output_chars, given.get("error")
    if error is None and "result" in given:
        result = parse_json(without_tokens(dumps(cut(given["result"], limit)).decode()))
        return Completed(call_id=named.call_id, result=result)
    if error is None or given.get("result") is not None:
        raise InvalidResume("Give either `result` or `error`.")
    return Completed(call_id=named.call_id, error=without_tokens(as_text(cut(error, limit))))


def _read_edits(edit: Any, approved: dict[str, bool]) -> dict[str, Arguments]:
    if not (isinstance(edit, Mapping) and all(isinstance(changes, Mapping) for changes in edit.values())):
        raise InvalidResume('`edit` must be like {"CALL_ID": {"ARGUMENT": VALUE}}.')
    try:  # A NaN mustn't become null, which a tool may take to mean all.
        edits: dict[str, dict[str, Any]] = parse_json(dumps(edit).decode())
    except ValueError:
        raise InvalidResume("`edit` must be plain JSON, with no NaN or infinity.") from None
    for call_id in edits:
        if not approved.get(call_id):
            ids = ", ".join(name for name, verdict in approved.items() if verdict) or "none"
            raise InvalidResume(f"`edit` may name only calls that this resume approves: {ids}.")
    return {call_id: changes for call_id, changes in edits.items() if changes}


def _edited(pending: PendingCall, changes: Arguments, fit: Fit) -> Arguments:
    """The call's arguments with an edit, as its tool will get them."""
    from aw_runtime.core.output import misfit

    name, schema = pending.checked.call.name, fit.schema or pending.checked.schema or {}
    args = merged(pending.args, changes)
    unknown = unknown_key(changes, args, schema, schema)
    # What the model wrote was taken by the tool, though the schema may be stricter.
    fault = None if misfit(pending.args, schema) else misfit(args, schema)
    if not (unknown or fault):
        try:
            args = fit.arguments(args)
        except ValueError as error:
            fault = str(error)
        unknown = unknown_key(changes, args, schema, schema)
    if unknown is not None:
        raise InvalidResume(f"`edit`: {name} has no argument `{unknown[:200]}`.")
    if fault:
        raise InvalidResume(f"`edit` doesn't fit {name}: {fault}. The run is still parked.")
    return dict(args)


def _refuse_edits(other: Mapping[str, Any], checked: CheckedCall, fit: Fit, shown: list[Any]) -> None:
    """Refuse a field that looks like an edit and isn't one: its sender would believe that the call had changed."""
    schemas = filter(None, (checked.schema, fit.schema))
    parameters = (*checked.call.args, *(name for schema in schemas for name in schema.get("properties", ())))
    taken = {_normalised(name) for name in (*_EDITS, *parameters)}
    for name, value in other.items():
        if (_normalised(name) in taken and name != "by") or _holds_edit(name, value, checked, shown):
            raise InvalidResume(
                f"A resume can't have `{clean(name)[:64]}`, since that wouldn't change the call. "
                'To change an argument, approve with "edit": {"CALL_ID": {"ARGUMENT": VALUE}}.'
            )


def _holds_edit(name: str, value: Any, checked: CheckedCall, shown: list[Any]) -> bool:
    """Whether a value holds the call's arguments with changes, as when a form sends a park's `calls` back."""
    if isinstance(value, list):
        return any(_holds_edit(name, item, checked, shown) for item in value)
    if not isinstance(value, Mapping):
        return False
    if name == checked.call.id or _normalised(name) in _ARGUMENTS:
        given = {key: item for key, item in value.items() if key in checked.shown_args}
        if not any(given.items() <= args.items() for args in shown):
            return True
    return any(_holds_edit(key, item, checked, shown) for key, item in value.items())


def _normalised(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold())) or name


def _extension(extend: Any) -> dict[str, int | float]:
    if not isinstance(extend, Mapping) or not extend or not extend.keys() <= _BUDGETS.keys():
        raise InvalidResume(f"`extend` must hold amounts under these names only: {', '.join(_BUDGETS)}.")
    for name, amount in extend.items():
        if isinstance(amount, bool) or not isinstance(amount, _BUDGETS[name]) or not 0 < amount < 1e15:
            kind = "number" if float in _BUDGETS[name] else "whole number"
            raise InvalidResume(f"`extend.{name}` must be a positive {kind}.")
    return {name: amount if type(amount) is int else float(amount) for name, amount in extend.items()}


def _verdicts(approve: Any, waiting: list[str], others: list[str]) -> dict[str, bool]:
    """A verdict for each call that is `waiting`, and False for each of the `others` that is not to run."""
    if isinstance(approve, bool):
        approve = dict.fromkeys(waiting, approve)
    complete = isinstance(approve, Mapping) and {*waiting} <= approve.keys() <= {*waiting, *others}
    if not (complete and all(isinstance(verdict, bool) for verdict in approve.values())):
        optional = f" It may also name: {', '.join(others)}." if others else ""
        raise InvalidResume(
            f"`approve` must be true, false, or either of those for each of: {', '.join(waiting)}.{optional}"
        )
    verdicts = {call_id: approve[call_id] for call_id in waiting}
    return verdicts | {
        call_id: False for call_id in others if not approve.get(call_id, all(verdicts.values()))
    }
