"""An agent: its settings, tools, middleware and model."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from aw_runtime.assembly import Assembler
from aw_runtime.core.messages import Model
from aw_runtime.core.spec import AgentSpec, Llm
from aw_runtime.core.team import reachable
from aw_runtime.engine.resources import Toolkit
from aw_runtime.engine.team import team_faults
from aw_runtime.engine.tools import Tool


class Agent:
    """An agent, made from an agent file's settings as keywords: `system_prompt`, `llm`, `limits` and so on.

    `model`, if given, answers in place of the provider that `llm` names. Where a file would name something in
    `tools.py`, as `guardrails`, `redact` and `knowledge.tool` may, give the object itself. Likewise put other
    agents in `handoffs` and `tools`. Name an agent that is yet to be made as a file would.
    """

    _checked = False

    def __init__(
        self,
        *,
        tools: "Iterable[Tool | Agent | Mapping[str, str]]" = (),
        middleware: Iterable[object] = (),
        model: Model | None = None,
        handoffs: "Iterable[Agent | str]" = (),
        **settings: Any,
    ) -> None:
        tools, handoffs = [*tools], [handoffs] if isinstance(handoffs, str) else [*handoffs]
        asked = [each for each in tools if isinstance(each, Agent | Mapping)]
        self._colleagues = [each for each in (*handoffs, *asked) if isinstance(each, Agent)]
        self._redact: Any = settings.get("redact") or []
        for entry in (entry for each in handoffs if isinstance(each, Agent) for entry in each._redact):
            self._redact = self._redact if entry in self._redact else [*self._redact, entry]
        objects = _Objects()
        self._spec = AgentSpec(
            **objects.named_in(settings | {"redact": self._redact}),
            handoffs=[*map(_id_of, handoffs)],
            sub_agents=[*map(_id_of, asked)] or None,
        )
        own = [each for each in tools if not isinstance(each, Agent | Mapping)]
        self._toolkit = Assembler(Path(), objects.find).toolkit(self._spec, own, middleware)
        self._facts: dict[str, dict[str, str]] = {}
        for warning in self._toolkit.warnings:
            warnings.warn(warning, stacklevel=2)
        self._fallbacks: Sequence[Model] = []
        if model is None:
            if self._spec.llm is None or any(llm.provider == "mock" for llm in self._spec.llm.chain):
                raise ValueError(
                    "give `llm` a real provider, or pass a `model` such as aw_mock.ScriptedModel"
                )
            model, *self._fallbacks = (_open(llm, self._spec.llm) for llm in self._spec.llm.chain)
        self._model: Model | None = model

    async def aclose(self) -> None:
        """Close the provider's connections, and those of the agents that it was given."""
        for agent in _with_colleagues(self):
            for part in (agent._model, *agent._fallbacks, agent._toolkit.knowledge):
                if close := getattr(part, "aclose", None):
                    await close()


def _id_of(other: Agent | Mapping[str, str] | str) -> str:
    if not isinstance(other, Mapping):
        return other._spec.agent_id if isinstance(other, Agent) else other
    if other.keys() != {"agent"}:
        raise TypeError('tools: name an agent as {"agent": "ITS_ID"}')
    return other["agent"]


def _with_colleagues(agent: Agent) -> list[Agent]:
    found = [agent]
    for each in found:
        found += [other for other in dict.fromkeys(each._colleagues) if other not in found]
    return found


def team_of(agent: Agent) -> dict[str, Agent]:
    """The agent and each agent that its runs may come to, by id. Raises ValueError if they don't fit together."""
    team: dict[str, Agent] = {}
    for each in _with_colleagues(agent):
        if team.setdefault(each._spec.agent_id, each) is not each:
            raise ValueError(f"agent_id: two agents are called `{each._spec.agent_id}`; give each its own")
    specs = {name: each._spec for name, each in team.items()}
    for spec in specs.values() if agent._spec.colleagues and not agent._checked else ():
        faults = [
            f"it names `{name}`, and no agent has that agent_id"
            for name in spec.colleagues
            if name not in team
        ]
        faults += [
            f"redact: add `{kind}`, since it may hand off to `{other.agent_id}`, who redacts that"
            for other in reachable(spec, specs.get, by_handoffs=True)
            for kind in other.redact or ()
            if kind not in (spec.redact or ())
        ]
        if faults := faults + team_faults(spec, specs.get):
            raise ValueError(f"{spec.agent_id}: {'; '.join(faults)}")
    return team


def _open(llm: Llm, first: Llm) -> Model:
    from aw_runtime.providers.credentials import NO_FOLDER, KeyedModels
    from aw_runtime.providers.registry import open_model

    if llm.credential_ref:
        if folder := os.getenv("AW_SERVE_CREDENTIALS_DIR"):
            return KeyedModels(llm, first, Path(folder))
        warnings.warn(NO_FOLDER, stacklevel=4)
    return open_model(llm, first)


class _Objects(dict[str, Any]):
    """Gives names to the objects among the settings, which are stored as plain data."""

    def named_in(self, settings: dict[str, Any]) -> dict[str, Any]:
        named = dict(settings)
        for key in ("guardrails", "redact"):
            if isinstance(settings.get(key), list | tuple):
                named[key] = [self._entry(entry, "cap_id") for entry in settings[key]]
        if isinstance(settings.get("knowledge"), dict):
            named["knowledge"] = self._entry(settings["knowledge"], "tool")
            if isinstance(path := named["knowledge"].get("path"), os.PathLike):
                named["knowledge"]["path"] = os.fspath(path)
        return named

    def find(self, name: str, key: str) -> Any:
        if name not in self:
            raise ValueError(f"{key}: `{name}` is unknown; give the object, not its name")
        return self[name]

    def _entry(self, entry: Any, field: str) -> Any:
        if isinstance(entry, dict):
            return {key: self._entry(value, "") if key == field else value for key, value in entry.items()}
        if entry is None or isinstance(entry, str):
            return entry
        name = (
            entry.schema.name if isinstance(entry, Tool) else getattr(entry, "__name__", type(entry).__name__)
        )
        name = name if self.get(name, entry) is entry else f"{name}_{len(self)}"
        self[name] = entry
        return name


def assemble(
    spec: AgentSpec,
    toolkit: Toolkit,
    model: Model | None,
    colleagues: Iterable[Agent] = (),
    fallbacks: Sequence[Model] = (),
) -> Agent:
    """An agent from parts that have been checked already. With no model, a turn that comes to it raises."""
    agent = Agent.__new__(Agent)
    agent._spec, agent._toolkit, agent._model, agent._fallbacks, agent._facts = (
        spec,
        toolkit,
        model,
        fallbacks,
        {},
    )
    agent._colleagues, agent._redact, agent._checked = [*colleagues], [], True
    return agent
