"""A tool call's idempotency key, and the key under which a user's facts are kept."""

from decimal import Context, Decimal
from hashlib import blake2b
from typing import Any

from pydantic_core import to_json

from aw_digits import Number, dumps
from aw_runtime.core.events import Started
from aw_runtime.core.messages import ToolCall
from aw_runtime.core.state import PendingCall, State
from aw_runtime.core.values import clean

MAX_UNSETTLED = 200
"""How many fingerprints a session keeps. The oldest are dropped first."""


def idempotency_key(state: State, call: ToolCall) -> str:
    """A digest of the dispatch, tool, arguments and occurrence, so that it outlives the loss of the journal.

    A repeat of a call whose outcome is unknown has that call's key.
    """
    start, earlier = state.start, []
    for pending in state.batch:
        if pending.checked.call is not call:
            earlier.append(pending)
        elif pending.intent:
            return pending.intent.key
        else:
            break
    if key := state.unsettled.get(fingerprint(call)):
        return key
    own = signature(call)
    occurrence = state.call_counts.get(own, 0)
    for pending in earlier:
        occurrence += not (pending.refused or pending.in_trail) and signature(pending.checked.call) == own
    return blake2b(to_json([start.dispatch or start.run_id, occurrence]) + own, digest_size=16).hexdigest()


def leave_unsettled(state: State, pending: PendingCall) -> None:
    """Keep a call's key for any repeat of the call, until `settle`.

    An idempotent call is unsettled from when it begins, and a write from when it reports an error.
    """
    call, key = pending.checked.call, idempotency_key(state, pending.checked.call)
    names = filter(None, (fingerprint(call), pending.intent.fingerprint if pending.intent else None))
    state.unsettled = dict([*(state.unsettled | dict.fromkeys(names, key)).items()][-MAX_UNSETTLED:])


def may_repeat(state: State, call: ToolCall) -> bool:
    """Whether the session has made this very call before, with an outcome that is still unknown."""
    return fingerprint(call) in state.unsettled


def settle(state: State, pending: PendingCall) -> None:
    key = idempotency_key(state, pending.checked.call)
    state.unsettled = {name: other for name, other in state.unsettled.items() if other != key}


def fingerprint(call: ToolCall) -> str:
    return blake2b(signature(call), digest_size=12).hexdigest()


def signature(call: ToolCall) -> bytes:
    """A call's identity, which is the same for calls to one tool with equal arguments."""
    return dumps([call.name, _canonical(call.args)])


def _canonical(value: Any) -> Any:
    """Normalise arguments: a model may write 150 or 150.0, and may name the arguments in any order."""
    if isinstance(value, dict):
        return {name: _canonical(value[name]) for name in sorted(value)}
    if isinstance(value, list):
        return [*map(_canonical, value)]
    if isinstance(value, Number) and (exact := Decimal(str(value))) != Decimal(str(float(value))):
        return Number(f"{exact.normalize(Context(prec=len(str(value)))):f}")  # No float holds it.
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    return value


def user_of(tenant: str, env: str, given: Any) -> str | None:
    """A digest that identifies the input's user without revealing the id. 42 and "42" are the same user."""
    user_id = user_id_of(given)
    return user_id and blake2b(to_json([tenant, env, user_id]), digest_size=16).hexdigest()


def user_id_of(given: Any) -> str | None:
    user_id = given.get("user_id") if isinstance(given, dict) else None
    return clean(str(user_id)) if type(user_id) in (str, int) and user_id != "" else None


def user_in(start: Started) -> str | None:
    """The digest of a run's user. Before format 8, most runs had only the input."""
    return start.user or user_of(start.tenant, start.env, start.input)
