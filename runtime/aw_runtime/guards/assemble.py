"""Makes an agent's guardrails and redactor from its settings."""

import difflib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from aw_runtime.core.features import GuardrailRef
from aw_runtime.core.messages import ModelAnswer
from aw_runtime.engine.parts import Guardrail
from aw_runtime.engine.resources import check_hooks
from aw_runtime.engine.tool_types import ToolContext
from aw_runtime.engine.usercode import check_parameters
from aw_runtime.guards.redactor import KINDS
from aw_runtime.guards.stock import PREFIX, STOCK, Check, checks_of

Find = Callable[[str, str], Any]
"""Looks up a user's object, given its name and the setting that names it. Raises ValueError."""
_HOOKS = ("on_user_message", "after_model")


class Hooks(NamedTuple):
    inbound: list[Guardrail]
    outbound: list[Guardrail]
    warnings: list[str]


def guardrail_hooks(ref: GuardrailRef, find: Find) -> Hooks:
    inbound: list[Callable[..., Any]]
    outbound: list[Callable[..., Any]]
    if ref.cap_id in STOCK:
        checks, warnings = checks_of(ref.cap_id, ref.config), []
        inbound = [partial(_on_user_message, check) for check in checks]
        outbound = [partial(_after_model, check) for check in checks if STOCK[ref.cap_id].outbound]
    else:
        own = _own_guardrail(ref.cap_id, find)
        warnings = check_hooks(own, "guardrails", _HOOKS) + [
            f"guardrails: {ref.cap_id}.{hook} isn't called for a guardrail; put it in an object under `middleware`"
            for hook in ("before_model", "after_tool")
            if hasattr(own, hook)
        ]
        inbound, outbound = ([getattr(own, hook)] if hasattr(own, hook) else [] for hook in _HOOKS)
    guardrail = partial(Guardrail, ref.cap_id, enforced=ref.mode == "enforce", config=ref.config)
    return Hooks([*map(guardrail, inbound)], [*map(guardrail, outbound)], warnings)


def _own_guardrail(cap_id: str, find: Find) -> object:
    try:
        return find(cap_id, "guardrails")
    except ValueError:
        names = [name.removeprefix(PREFIX) for name in STOCK]
        nearest = difflib.get_close_matches(cap_id.rpartition("/")[2], names, 1)
        if not nearest and all(map(str.isidentifier, cap_id.split("."))):
            raise
    advice = f"did you mean `{PREFIX}{nearest[0]}`? If not," if nearest else f"besides {', '.join(STOCK)},"
    raise ValueError(
        f"guardrails: `{cap_id}` is not one that aw-serve has; {advice} write an object with "
        "on_user_message(text, ctx) or after_model(answer, ctx) in tools.py, and give its name as the cap_id"
    )


async def _on_user_message(check: Check, text: str, _: ToolContext) -> str | None:
    return check(text)


async def _after_model(check: Check, answer: ModelAnswer, _: ToolContext) -> None:
    answer.text = check(answer.text) or answer.text


def redacting_function(name: str, find: Find) -> Callable[[str], Any]:
    try:
        function: Callable[[str], Any] = find(name, "redact")
    except ValueError as error:
        raise ValueError(f"{error}; the built-in kinds are {', '.join(KINDS)}") from None
    check_parameters(function, f"redact: `{name}`", "text")
    return function
