"""What a turn needs and a journal can't hold: tools, hooks, a model and `deps`."""

import difflib
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from aw_runtime.core.events import CheckedCall, ToolEnded
from aw_runtime.core.messages import Model, ModelAnswer
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import State
from aw_runtime.engine.parts import Fact, Guardrail, Knowledge, Memory, Query, Redactor
from aw_runtime.engine.pricing import cost_usd
from aw_runtime.engine.tools import Tool, as_tool
from aw_runtime.engine.usercode import check_parameters

HOOKS = {
    "on_user_message": ("text",),
    "before_model": ("request",),
    "after_model": ("answer",),
    "after_tool": ("call", "result"),
}


@dataclass(frozen=True, slots=True)
class Toolkit:
    """An agent's code, checked."""

    tools: dict[str, Tool]
    on_user_message: list[Callable[..., Any]]
    before_model: list[Callable[..., Any]]
    after_model: list[Callable[..., Any]]
    after_tool: list[Callable[..., Any]]
    warnings: list[str]
    inbound: Sequence[Guardrail] = ()
    outbound: Sequence[Guardrail] = ()
    redactor: Redactor | None = None
    knowledge: Knowledge | None = None
    memory_tools: frozenset[str] = frozenset()
    """The names of the built-in memory tools, whose `deps` is the memory."""
    best_facts: Callable[[Memory, Query, int], Awaitable[list[Fact]]] | None = None
    stand_in: "StandIn | None" = None
    """In an eval, gives a call's end in its tool's place. With None, the tool is called."""

    @property
    def has_memory(self) -> bool:
        return bool(self.memory_tools or self.best_facts)

    def streams(self, spec: AgentSpec) -> bool:
        """Whether text may be streamed: nothing can deny or change it once it is whole, as redacting JSON does."""
        redacts_whole = self.redactor and (not self.redactor.streams or spec.output_schema is not None)
        return not (self.after_model or self.outbound or redacts_whole)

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
            warnings += check_hooks(item, "middleware", HOOKS)
        for llm in spec.llm.chain if spec.llm else [None]:
            if cost_usd(spec, llm, ModelAnswer()) is None and spec.budgets and spec.budgets.max_cost_usd:
                whose = f"the fallback {llm.model}'s" if llm and llm is not spec.llm else "this model's"
                raise ValueError(f"budgets.max_cost_usd: {whose} price is not known; add `pricing`")
        hooks: dict[str, Any] = {
            hook: [getattr(item, hook) for item in middleware if hasattr(item, hook)] for hook in HOOKS
        }
        return cls({tool.schema.name: tool for tool in tools}, **hooks, warnings=warnings)


def check_hooks(item: object, key: str, hooks: Collection[str]) -> list[str]:
    """Check that an object has one of `hooks`, and return warnings. `key` is the setting that lists the object."""
    if isinstance(item, type):
        raise TypeError(f"{key}: {item.__name__} is a class; give an instance of it")
    misspelt = _misspelt_hooks(item, key)
    if not any(hasattr(item, hook) for hook in hooks):
        advice = f"{key}: give {type(item).__name__} one of the methods {', '.join(hooks)}"
        raise TypeError(misspelt[0] if misspelt else advice)
    for hook in hooks:
        if hasattr(item, hook):
            check_parameters(getattr(item, hook), f"{key}: {hook}", *HOOKS[hook], "ctx")
    return misspelt


def _misspelt_hooks(item: object, key: str) -> list[str]:
    absent = [hook for hook in HOOKS if not hasattr(item, hook)]
    return [
        f"{key}: {type(item).__name__}.{name} is not a hook, and is never called; did you mean `{nearest}`?"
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
    """A model for each of the agent's fallbacks, or none if `model` stands in for them all."""
    memory: Memory | None = None
    colleagues: Mapping[str, AgentSpec] | None = None

    def of_tenant(self, tenant: str) -> "Resources":
        """A copy with the tenant's own keys, for the models that have a `credential_ref`."""
        models: list[Any] = [self.model, *self.fallbacks]
        first, *rest = (model.of_tenant(tenant) if hasattr(model, "of_tenant") else model for model in models)
        return replace(self, model=first, fallbacks=rest)


StandIn = Callable[[CheckedCall, State, Resources], Awaitable[ToolEnded | None]]
