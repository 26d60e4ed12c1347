"""An agent: its settings, tools, middleware and model."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from aw_runtime.core.messages import Model
from aw_runtime.core.spec import AgentSpec
from aw_runtime.engine.resources import Toolkit
from aw_runtime.engine.tools import Tool


class Agent:
    """Takes an agent file's settings as keywords: `system_prompt`, `llm`, `limits`, `budgets` and so on.

    `model`, if given, answers in place of the provider that `llm` names.
    """

    def __init__(
        self,
        *,
        tools: Iterable[Tool] = (),
        middleware: Iterable[object] = (),
        model: Model | None = None,
        **settings: Any,
    ) -> None:
        self._spec = AgentSpec(**settings)
        self._toolkit = Toolkit.build(self._spec, tools, middleware)
        for warning in self._toolkit.warnings:
            warnings.warn(warning, stacklevel=2)
        self._fallbacks: Sequence[Model] = []
        if model is None:
            if self._spec.llm is None or any(llm.provider == "mock" for llm in self._spec.llm.chain):
                raise ValueError(
                    "give `llm` a real provider, or pass a `model` such as aw_mock.ScriptedModel"
                )
            from aw_runtime.providers.registry import open_model

            model, *self._fallbacks = (open_model(llm, self._spec.llm) for llm in self._spec.llm.chain)
        self._model = model

    async def aclose(self) -> None:
        """Close the provider's connections."""
        for model in (self._model, *self._fallbacks):
            if close := getattr(model, "aclose", None):
                await close()


def assemble(spec: AgentSpec, toolkit: Toolkit, model: Model) -> Agent:
    """An agent from parts that have been checked already."""
    agent = Agent.__new__(Agent)
    agent._spec, agent._toolkit, agent._model, agent._fallbacks = spec, toolkit, model, []
    return agent
