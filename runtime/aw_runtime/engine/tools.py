"""The `@tool` decorator, and the Tool that it makes."""

import inspect
import re
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from aw_runtime.core.approvals import Approval
from aw_runtime.core.arguments import Arguments, with_defaults
from aw_runtime.core.messages import ToolSchema
from aw_runtime.core.spec import Effect
from aw_runtime.engine import usercode
from aw_runtime.engine.signatures import Signature, takes_self
from aw_runtime.engine.tool_types import ToolContext, ToolError

MAX_NAME = 64
_UNFIT = re.compile(r"[^A-Za-z0-9_-]")

ApprovalRule = (
    bool | Approval | Callable[[dict[str, Any], ToolContext], bool | Approval | Awaitable[bool | Approval]]
)
Invoke = Callable[[dict[str, Any], Callable[[], ToolContext], Callable[[bool], None]], Awaitable[Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Tool:
    """What `@tool` makes of a function. Calling it calls the function."""

    schema: ToolSchema
    effect: Effect
    parse: Callable[[dict[str, Any]], dict[str, Any]]
    """Turns a model's arguments into the tool's, or raises ToolError."""
    invoke: Invoke
    """Runs the tool with parsed arguments, a maker of its context, and a callback to say if it may have acted yet."""
    function: Callable[..., Any]
    approval: ApprovalRule = False
    ends_turn: bool = False
    shown: bool = False
    check: Invoke | None = None
    """Finds out whether a write has happened. It gives the call's result, or None."""
    transfers: bool = False
    """A call to the tool gives the conversation to a person."""
    agent: str | None = None
    """The agent that the tool asks, or `hands_off` to. Such a tool is never invoked."""
    hands_off: bool = False
    withdraws: bool = False
    """A call to the tool ends the run that is parked beside a side turn."""
    fill_defaults: Callable[[Arguments], Arguments] | None = None
    """Gives a function's arguments with their defaults, in JSON. A tool that runs elsewhere has only its schema."""

    def arguments(self, args: Arguments) -> Arguments:
        """The arguments as the tool will get them, defaults included, in JSON. Raises ToolError."""
        if self.fill_defaults:
            return self.fill_defaults(args)
        self.parse(args)
        full: Arguments = with_defaults(args, self.schema.parameters, self.schema.parameters)
        try:
            self.parse(full)
        except ToolError:
            return args  # The schema refuses a default of its own.
        return full

    @property
    def only_reads(self) -> bool:
        return self.effect == "read" and not self.hands_off

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class MethodTool:
    """What `@tool` makes of a method. Taken from an instance, it is a Tool."""

    def __init__(self, method: Any, make: Callable[..., Tool], rule: ApprovalRule, check: Any) -> None:
        self._method, self._make, self._parts = method, make, (rule, check)
        self.__name__ = method.__name__

    def __get__(self, instance: Any, owner: type | None = None) -> "Tool | MethodTool":
        if instance is None and not isinstance(self._method, classmethod):
            return self
        parts = (
            part.__get__(instance, owner) if callable(part) and takes_self(part) else part
            for part in self._parts
        )
        return self._make(self._method.__get__(instance, owner), *parts)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)


def as_tool(found: Any, name: str) -> Tool:
    """Return `found` as a Tool, or raise a TypeError that says what to write."""
    if inspect.ismethod(found) and isinstance(found.__func__, MethodTool):  # @classmethod, above @tool
        found = found.__func__.__get__(found.__self__)
    if isinstance(found, MethodTool):
        raise TypeError(
            f"tools: `{name}` is a method; make an instance, and name `INSTANCE.{found.__name__}`"
        )
    if not isinstance(found, Tool):
        raise TypeError(
            f"tools: `{name}` is not a tool; put @tool(effect=...) on it, above any other decorator"
        )
    return found


def tool(
    _function: None = None,
    /,
    *,
    effect: Effect | None = None,
    approval: ApprovalRule = False,
    ends_turn: bool = False,
    shown: bool = False,
    check: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], Tool]:
    """Make a function, a method or any other callable a tool. Its schema comes from its signature and docstring.

    `effect` is required. After a crash a `read` or `idempotent` tool runs again; a `write` never does
    unless a person says so. With `ends_turn`, the tool's result is the reply. With `shown`, a customer's own
    chat gets the call's arguments and result. `check` has the tool's parameters, and is called if its write is in
    doubt: it returns the call's result if the write has happened, and otherwise None.
    """
    if _function is not None or effect is None or effect not in get_args(Effect):
        raise TypeError('say what the tool does: @tool(effect="read"), "idempotent" or "write"')

    if check is not None and (effect != "write" or not callable(check)):
        raise TypeError('`check` is a function, for a tool with effect="write"')
    if not isinstance(approval, bool | Approval):
        usercode.check_parameters(
            approval, "an approval rule", *["self"] * takes_self(approval), "args", "ctx"
        )

    def make(
        scope: Mapping[str, Any], function: Callable[..., Any], approval: ApprovalRule, check: Any
    ) -> Tool:
        signature = Signature(function, scope)
        return Tool(
            schema=ToolSchema(provider_name(signature.name), signature.description, signature.parameters),
            effect=effect,
            parse=signature.parse,
            invoke=signature.invoke,
            fill_defaults=signature.fill_defaults,
            function=function,
            approval=approval,
            ends_turn=ends_turn,
            shown=shown,
            check=check and signature.invoker_of(check, scope),
        )

    def decorate(function: Any) -> Any:
        scope = dict(sys._getframe(1).f_locals)
        if takes_self(function):
            return MethodTool(function, partial(make, scope), approval, check)
        return make(
            scope, function.__func__ if isinstance(function, staticmethod) else function, approval, check
        )

    return decorate


def provider_name(name: str) -> str:
    """The nearest name that providers accept."""
    return _UNFIT.sub("_", name)[:MAX_NAME] or "_"
