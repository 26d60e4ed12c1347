"""What a turn needs and a journal can't hold: tools, hooks, a model and `deps`."""

import difflib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from aw_runtime.core.messages import Model, ModelAnswer
from aw_runtime.core.spec import AgentSpec
from aw_runtime.engine.pricing import cost_usd
from aw_runtime.engine.tools import Tool, as_tool
from aw_runtime.engine.usercode import check_parameters

HOOKS = {"on_user_message": "text", "before_model": "request", "after_model": "answer"}


@dataclass(frozen=True, slots=True)
class Toolkit:
    """An agent's code, checked."""

    tools: dict[str, Tool]
    on_user_message: list[Callable[..., Any]]
    before_model: list[Callable[..., Any]]
    after_model: list[Callable[..., Any]]
    warnings: list[str]

    @classmethod
    def build(cls, spec: AgentSpec, tools: Iterable[Tool], middleware: Iterable[object]) -> "Toolkit":
        tools = [as_tool(tool, getattr(tool, "__name__", type(tool).__name__)) for tool in tools]
        middleware = list(middleware)
        for name, count in Counter(tool.schema.name for tool in tools).items():
            if count > 1:
                raise ValueError(f"tools: two are called {name}; remove or rename one")
        warnings = []
        if spec.llm and spec.llm.fallbacks and (spec.llm.timeout or 0) >= spec.limits.timeout:
            warnings.append("llm.timeout: it leaves the fallbacks no time; make it less than limits.timeout")
        for item in middleware:
            if isinstance(item, type):
                raise TypeError(f"middleware: {item.__name__} is a class; give an instance of it")
            misspelt = _misspelt_hooks(item)
            warnings += misspelt
            if not any(hasattr(item, hook) for hook in HOOKS):
                advice = f"middleware: give {type(item).__name__} one of the methods {', '.join(HOOKS)}"
                raise TypeError(misspelt[0] if misspelt else advice)
            for hook, given in HOOKS.items():
                if hasattr(item, hook):
                    check_parameters(getattr(item, hook), f"middleware: {hook}", given, "ctx")
        for llm in spec.llm.chain if spec.llm else [None]:
            if cost_usd(spec, llm, ModelAnswer()) is None and spec.budgets and spec.budgets.max_cost_usd:
                whose = f"the fallback {llm.model}'s" if llm and llm is not spec.llm else "this model's"
                raise ValueError(f"budgets.max_cost_usd: {whose} price is not known; add `pricing`")
        hooks = {hook: [getattr(item, hook) for item in middleware if hasattr(item, hook)] for hook in HOOKS}
        return cls({tool.schema.name: tool for tool in tools}, **hooks, warnings=warnings)


def _misspelt_hooks(item: object) -> list[str]:
    absent = [hook for hook in HOOKS if not hasattr(item, hook)]
    return [
        f"middleware: {type(item).__name__}.{name} is not a hook, and is never called; did you mean `{nearest}`?"
        for name in dir(item)
        if not name.startswith("_")
        for nearest in difflib.get_close_matches(name.lower(), HOOKS, 1, 0.7)
        if nearest in absent and callable(getattr(item, name, None))
    ]


@dataclass(frozen=True, slots=True)
class Resources:
    toolkit: Toolkit
    model: Model
    deps: Any = None
    fallbacks: Sequence[Model] = ()
    """One for each of the agent's, or none if `model` stands in for them all."""
