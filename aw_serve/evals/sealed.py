"""The packs as an eval has them. No toolkit leaves this module with a function that has an effect."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.team import Find
from aw_runtime.engine.resources import Resources, StandIn, Toolkit
from aw_runtime.engine.tool_types import IN_EVAL
from aw_runtime.engine.tools import Tool
from aw_serve.packs.fault import PackFault
from aw_serve.packs.generation import Generation
from aw_serve.packs.listing import PackFiles
from aw_serve.packs.pack import Pack, PackUnavailable

_PROVIDER_WAIT = 10
"""Seconds. Someone is waiting for the eval, so it gives up on an outage sooner than a replica does."""


class SealedPacks:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self.scripted: set[str] = set()
        """The agents that have been used, and whose model is a script."""

    def finder(self, tenant: str, agent_id: str) -> Find:
        """Finds that agent, and the others of its pack."""
        found = self._generation.find(tenant, agent_id)
        if found and found[0].files.faults:
            raise PackFault(*found[0].files.faults)
        if not found:
            return lambda _: None
        find = self._generation.directory.finder(found[0].files, tenant)
        return lambda name: (spec := find(name)) and impatient(spec)

    async def equip(
        self, tenant: str, spec: AgentSpec, stand_in: StandIn, may_run: Callable[[Toolkit, Tool], bool]
    ) -> Resources:
        """`stand_in` answers the calls. A read keeps its function if it `may_run`. Raises PackFault."""
        if not (found := self._generation.find(tenant, spec.agent_id)):
            raise PackFault(f"there is no agent `{spec.agent_id}`")
        try:
            resources = await found[0].equip(found[1], spec, tenant)
        except PackUnavailable as error:
            raise PackFault(str(error)) from None
        toolkit = resources.toolkit
        if spec.llm and spec.llm.provider == "mock":
            self.scripted.add(spec.agent_id)

        def sealed(tool: Tool) -> Tool:
            # The built-in memory tools change only the memory that they are given, which is never the real one.
            is_harmless = tool.effect == "read" or tool.schema.name in toolkit.memory_tools
            is_kept = is_harmless and may_run(toolkit, tool)
            return tool if is_kept else replace(tool, invoke=_never, function=_never, check=None)

        tools = {name: sealed(tool) for name, tool in toolkit.tools.items()}
        # If a fallback answered, the report would vouch for a model that was never tried.
        return replace(resources, toolkit=replace(toolkit, tools=tools, stand_in=stand_in), fallbacks=())


def is_sealed(tool: Tool) -> bool:
    return tool.invoke is _never


def impatient(spec: AgentSpec) -> AgentSpec:
    limits = spec.limits.model_copy(update={"provider_wait": min(spec.limits.provider_wait, _PROVIDER_WAIT)})
    return spec.model_copy(update={"limits": limits})


def _never(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError("An eval calls no tool.")


@asynccontextmanager
async def sealed_packs(packs: list[PackFiles], credentials: Path | None) -> AsyncIterator[SealedPacks]:
    """Each pack is loaded when it is first used. Until the block ends, `in_eval` is true."""
    loaded, token = {files.name: Pack(files, credentials) for files in packs}, IN_EVAL.set(True)
    try:
        yield SealedPacks(Generation(loaded))
    finally:
        for pack in loaded.values():
            await pack.aclose()
        IN_EVAL.reset(token)
