"""Reads a callable's parameters and docstring: what to tell the model, and how to call it with the answer."""

import inspect
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from decimal import Decimal
from functools import partial
from textwrap import indent
from types import AsyncGeneratorType, CoroutineType, SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic_core import to_jsonable_python

from aw_digits import read_float, write
from aw_runtime.core.arguments import merged, with_defaults
from aw_runtime.engine import usercode
from aw_runtime.engine.tool_types import ToolContext, ToolError

_PARAMETER_NOTES = re.compile(
    r"^(Args|Arguments|Parameters|Params):[ \t]*\n(\s*\n|[ \t]+.*\n?)*"  # Google's style
    r"|^Parameters\n-{3,}\n((?!.+\n-{3,}$).*\n|.*\Z)*"  # NumPy's
    r"|^[:@](param|type) .*\n?([ \t]+.*\n?)*",  # Sphinx's and Epydoc's
    re.MULTILINE,
)
_VALUE_ERRORS = ("multiple_of", "less_than", "greater_than", "decimal_max", "decimal_whole")
_UNFINISHED: tuple[type, ...] = (AsyncGeneratorType, CoroutineType)
"""A result of one of these types stands for code that has yet to run."""
_UNENTERED: tuple[type, ...] = (Iterator, AsyncIterator, AbstractContextManager, AbstractAsyncContextManager)
"""A result of these types is unfinished too, if it comes from a decorator around a function that yields."""


class Signature:
    """A tool's parameters. `scope` has the names that were local where the tool was made, for its annotations."""

    def __init__(self, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        self._function, source = function, _source_of(function)
        self.name: str = getattr(source, "__name__", type(source).__name__)
        code = source if inspect.isroutine(source) or inspect.isclass(source) else type(source).__call__
        if _yields(code):
            raise TypeError(f"the tool {self.name} must return its result, not yield it")
        self._unfinished = _UNFINISHED + _UNENTERED * _yields(inspect.unwrap(code))
        own = vars(function).get("__doc__") if isinstance(function, partial) else None
        doc = own or (inspect.getdoc(code) if code.__doc__ else inspect.getdoc(source)) or ""
        self.description, notes = _read_docstring(inspect.cleandoc(doc))
        self._names: dict[str, str] = {}
        self._contexts: list[str] = []
        self._positional: list[str] = []
        fields = self._read_parameters(code, notes, scope)
        config = ConfigDict(extra="forbid", allow_inf_nan=False)
        try:
            model = create_model(self.name, __config__=config, **fields)
            self.parameters = model.model_json_schema()
        except PydanticUserError as error:
            problem = str(error).partition(". ")[0].splitlines()[0]
            raise TypeError(
                f"the parameters of the tool {self.name} must have JSON types: {problem}"
            ) from None
        adapter = TypeAdapter(model)
        self._validator, self._takes_decimal = adapter.validator, _has_decimal(adapter.core_schema)

    def parse(self, args: dict[str, Any]) -> dict[str, Any]:
        try:
            with usercode.no_exit():
                parsed = self._validate(args)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:10])
            raise ToolError(f"bad arguments: {'; '.join(faults)}") from None
        except ToolError:
            raise
        except Exception as error:  # From a validator
            raise ToolError(f"bad arguments: {type(error).__name__}") from None
        return {self._names[key]: value for key, value in vars(parsed).items()}

    def _validate(self, args: dict[str, Any]) -> Any:
        """Validate arguments as JSON.

        Pydantic's parser rounds numbers, so a Decimal's value is checked in a second pass.
        """
        text, has_digits = write(args)
        if not (has_digits and self._takes_decimal):
            return self._validator.validate_json(text)
        try:
            self._validator.validate_json(text)
        except ValidationError as error:
            if not all(fault["type"].startswith(_VALUE_ERRORS) for fault in error.errors()):
                raise
        return self._validator.validate_python(json.loads(text, parse_float=_exact), strict=False)

    def fill_defaults(self, args: dict[str, Any]) -> dict[str, Any]:
        """The arguments with their defaults, in JSON that `parse` reads back as the same values. Raises ToolError."""
        parsed, full = self.parse(args), dict(args)
        by_schema = with_defaults(args, self.parameters, self.parameters)
        for name, value in parsed.items():
            forms = [by_schema[name]] if name in by_schema else []
            with suppress(Exception), usercode.no_exit():  # The value has no JSON form.
                dumped = to_jsonable_python(value, by_alias=True, round_trip=True)
                # A validator may have changed what was written, as from dollars to cents. Then that is kept.
                forms = [dumped, merged(dumped, args.get(name, dumped)), *forms]
            for form in forms:
                if self._reads_back(full | {name: form}, name, value):
                    full[name] = args[name] if name in args and args[name] == form else form
                    break
        return full

    def _reads_back(self, args: dict[str, Any], name: str, value: Any) -> bool:
        try:
            return bool(self.parse(args)[name] == value)
        except Exception:  # A type of the user's may refuse to be compared.
            return False

    async def invoke(self, args: dict[str, Any], context: Callable[[], ToolContext], _: object) -> Any:
        named = args | dict.fromkeys(self._contexts, context() if self._contexts else None)
        positional = [*map(named.pop, self._positional)]
        result = await usercode.call(self._function, *positional, **named)
        if kind := _unfinished_in(result, self._unfinished):
            raise TypeError(f"the tool {self.name} returned an unfinished {kind.__name__}, not its result")
        with usercode.no_exit():  # An iterator's error is the tool's.
            return list(result) if isinstance(result, Iterator) else result

    def invoker_of(self, check: Callable[..., Any], scope: Mapping[str, Any]) -> Callable[..., Any]:
        """Like `invoke`, for another function that takes the tool's arguments."""
        other, own = Signature(check, scope), sorted(self._names.values())
        if sorted(other._names.values()) != own:
            raise TypeError(
                f"the check of the tool {self.name} must have its parameters: {', '.join(own) or 'none'}"
            )
        return other.invoke

    def _read_parameters(self, code: Any, notes: dict[str, str], scope: Mapping[str, Any]) -> dict[str, Any]:
        try:
            parameters = inspect.signature(self._function).parameters
        except ValueError:
            raise TypeError(
                f"{self.name} doesn't say what its parameters are; call it from a function"
            ) from None
        fields: dict[str, Any] = {}
        for name, parameter in parameters.items():
            if name in _given_by_partial(self._function):
                continue  # The tool's author chose this value, and the model may not.
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(
                    f"the tool {self.name} may have only named parameters, not {parameter}; "
                    "if it is a decorator's wrapper, put @functools.wraps on that"
                )
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(name)
            hint = self._hint(parameter, code, scope)
            if _is_context(hint):
                self._contexts.append(name)
                continue
            # Fields go by alias, so that a parameter may be called `json`, `schema` or `_id`.
            self._names[key := f"field_{len(fields)}"] = name
            field = Field(alias=name, description=notes[name]) if name in notes else Field(alias=name)
            fields[key] = (
                Annotated[hint, field],
                ... if parameter.default is parameter.empty else parameter.default,
            )
        return fields

    def _hint(self, parameter: inspect.Parameter, code: Any, scope: Mapping[str, Any]) -> Any:
        name = parameter.name
        if parameter.annotation is parameter.empty:
            if name in ("ctx", "context"):
                raise TypeError(
                    f"in the tool {self.name}, write `{name}: ToolContext`, or give it another type"
                )
            return Any
        module = getattr(inspect.unwrap(code), "__globals__", None) or vars(
            inspect.getmodule(code) or inspect
        )
        holder = SimpleNamespace(__annotations__={name: parameter.annotation})
        try:
            return get_type_hints(holder, {"ToolContext": ToolContext, **module}, scope, include_extras=True)[
                name
            ]
        except NameError as error:
            raise TypeError(
                f"in the tool {self.name}, the type of `{name}` uses `{error.name}`; "
                "define or import that above the tool, and not under TYPE_CHECKING"
            ) from None


def _exact(text: str) -> float | Decimal:
    """A Decimal if no float has the number's value, so that `int | Decimal` isn't given a rounded int."""
    return read_float(text) if Decimal(text) == Decimal(repr(float(text))) else Decimal(text)


def _unfinished_in(result: Any, kinds: tuple[type, ...]) -> type | None:
    """The type of any unfinished work in a result, at any depth, since a decorator may have wrapped the result."""
    parts, seen = [result], set()
    for part in parts:  # The list grows as it is read.
        if isinstance(part, dict | list | tuple):
            if id(part) not in seen:
                seen.add(id(part))
                parts += part.values() if isinstance(part, dict) else part
        elif isinstance(part, kinds):
            return type(part)
    return None


def takes_self(function: Any) -> bool:
    """Whether a function is a method that is not yet bound."""
    if not inspect.isfunction(function):
        return isinstance(function, classmethod)
    first = next(iter(inspect.signature(function).parameters.values()), None)
    if first is None or first.name not in ("self", "cls"):
        return False
    in_class = function.__qualname__.split(".")[-2:-1] not in ([], ["<locals>"])
    return in_class or (first.name == "self" and first.annotation is first.empty)


def _yields(code: Any) -> bool:
    return inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code)


def _has_decimal(schema: Any) -> bool:
    """Whether a core schema of pydantic's has a Decimal at any depth."""
    if isinstance(schema, dict):
        return schema.get("type") == "decimal" or _has_decimal([*schema.values()])
    return isinstance(schema, list | tuple) and any(map(_has_decimal, schema))


def _source_of(function: Any) -> Any:
    return _source_of(function.func) if isinstance(function, partial) else function


def _given_by_partial(function: Any) -> set[str]:
    return {*function.keywords, *_given_by_partial(function.func)} if isinstance(function, partial) else set()


def _is_context(hint: Any) -> bool:
    hint = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    return bool(hint is ToolContext or hint == ToolContext | None)


def _read_docstring(doc: str) -> tuple[str, dict[str, str]]:
    """A docstring without its parameters' notes, and those notes by name."""
    import docstring_parser

    first, _, rest = doc.partition("\n")
    if _PARAMETER_NOTES.match(f"{first}\n") and re.match(r"\n*[^\s:@]", rest):
        doc = f"{first}\n{indent(rest, '    ')}"  # Cleaning took the indent of the notes for the docstring's own.
    # The parser cleans it again, which after an empty first line changes nothing.
    notes = {p.arg_name: p.description for p in docstring_parser.parse(f"\n{doc}").params if p.description}
    return (_PARAMETER_NOTES.sub("", doc) if notes else doc).strip(), notes
