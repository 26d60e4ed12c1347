"""`@tool`, and what a tool is given."""

import inspect
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic_core import to_json

from aw_runtime.core.messages import ToolSchema
from aw_runtime.core.spec import Effect
from aw_runtime.engine import usercode

MAX_NAME = 64


@dataclass(slots=True, kw_only=True)
class ToolContext:
    """Given to middleware, to approval rules, and to a tool that has a parameter of this type."""

    tenant: str = "default"
    env: str = "default"
    session_id: str = ""
    run_id: str = ""
    input: Any = None
    deps: Any = None
    idempotency_key: str = ""


class ToolError(Exception):
    """Raised by a tool to say that nothing happened. Its text goes to the model."""


Approval = bool | Callable[[dict[str, Any], ToolContext], bool | Awaitable[bool]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Tool:
    """What `@tool` makes of a function. Calling it calls the function."""

    schema: ToolSchema
    effect: Effect
    parse: Callable[[dict[str, Any]], dict[str, Any]]
    """Turns a model's arguments into the tool's, or raises ToolError."""
    invoke: Callable[[dict[str, Any], ToolContext], Awaitable[Any]]
    function: Callable[..., Any]
    approval: Approval = False
    ends_turn: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def tool(
    _function: None = None,
    /,
    *,
    effect: Effect | None = None,
    approval: Approval = False,
    ends_turn: bool = False,
) -> Callable[[Callable[..., Any]], Tool]:
    """Make a function a tool. Its schema comes from its signature and docstring.

    `effect` is required. After a crash a `read` or `idempotent` tool runs again; a `write` never does
    unless a person says so. With `ends_turn`, the tool's result is the reply.
    """
    if _function is not None or effect is None or effect not in get_args(Effect):
        raise TypeError('say what the tool does: @tool(effect="read"), "idempotent" or "write"')

    if not isinstance(approval, bool):
        usercode.check_parameters(approval, "an approval rule", "args", "ctx")

    def decorate(function: Callable[..., Any]) -> Tool:
        schema, parse, context_name = _read_signature(function)

        def invoke(args: dict[str, Any], context: ToolContext) -> Awaitable[Any]:
            return usercode.call(function, **args, **({context_name: context} if context_name else {}))

        return Tool(
            schema=schema,
            effect=effect,
            parse=parse,
            invoke=invoke,
            function=function,
            approval=approval,
            ends_turn=ends_turn,
        )

    return decorate


def _read_signature(
    function: Callable[..., Any],
) -> tuple[ToolSchema, Callable[[dict[str, Any]], dict[str, Any]], str | None]:
    import docstring_parser

    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"the tool {function.__name__} must return its result, not yield it")
    doc = docstring_parser.parse(inspect.getdoc(function) or "")
    notes = {param.arg_name: param.description for param in doc.params}
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    names: dict[str, str] = {}
    context_name = None
    for name, parameter in inspect.signature(function).parameters.items():
        hint = hints.get(name, Any)
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"the tool {function.__name__} may have only named parameters, not {parameter}")
        if hint is ToolContext or hint == ToolContext | None:
            context_name = name
            continue
        if name in ("ctx", "context") and name not in hints:
            raise TypeError(
                f"in the tool {function.__name__}, write `{name}: ToolContext`, or give it another type"
            )
        # Fields go by alias, so that a parameter may be called `json`, `schema` or `_id`.
        names[key := f"field_{len(fields)}"] = name
        field = Field(alias=name, description=notes[name]) if notes.get(name) else Field(alias=name)
        fields[key] = (
            Annotated[hint, field],
            ... if parameter.default is parameter.empty else parameter.default,
        )
    config = ConfigDict(extra="forbid", allow_inf_nan=False)
    try:
        arguments = create_model(function.__name__, __config__=config, **fields)
        parameters = arguments.model_json_schema()
    except PydanticUserError as error:
        problem = str(error).partition(". ")[0].splitlines()[0]
        raise TypeError(
            f"the parameters of the tool {function.__name__} must have JSON types: {problem}"
        ) from None

    def parse(args: dict[str, Any]) -> dict[str, Any]:
        try:
            with usercode.no_exit():
                parsed = arguments.model_validate_json(to_json(args))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:10])
            raise ToolError(f"bad arguments: {'; '.join(faults)}") from None
        except Exception as error:  # From a validator
            raise ToolError(f"bad arguments: {type(error).__name__}") from None
        return {names[key]: value for key, value in vars(parsed).items()}

    description = (doc.description or "").strip()
    schema = ToolSchema(provider_name(function.__name__), description, parameters)
    return schema, parse, context_name


def provider_name(name: str) -> str:
    """The nearest name that providers accept."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:MAX_NAME] or "_"
