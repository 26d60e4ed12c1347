"""Runs your real pack in your own tests, with no server: under a scripted model, or through its cases."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from aw_mock.scripted import Script, ScriptedModel
from aw_runtime import Model, Session
from aw_runtime.agent import assemble
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.team import reachable
from aw_runtime.engine.live import Observer
from aw_serve.evals.case_runner import Attempt, CaseRunner
from aw_serve.evals.cases import FiledCase, read_cases
from aw_serve.evals.sealed import sealed_packs
from aw_serve.packs.code import import_tools
from aw_serve.packs.fault import PackFault
from aw_serve.packs.folder import CASES, read_packs
from aw_serve.packs.listing import Directory
from aw_serve.packs.modules import PackModules
from aw_serve.packs.pack import build_toolkits

__all__ = ["PackFault", "cases_as_tests", "open_session"]


def cases_as_tests(packs: str | PathLike[str], *, judge: str = "") -> Callable[..., None]:
    """A pytest function with a test for each case in the packs: `test_cases = cases_as_tests("packs")`.

    Unlike `open_session`, these call the agents' real models, and none of their tools. Raises PackFault.
    """
    import pytest

    files = read_packs(Path(packs))
    read = [*map(read_cases, files)]
    cases, faults = ([each for pair in read for each in pair[side]] for side in (0, 1))
    if faults or not cases:
        raise PackFault(*faults or [f"no pack in {packs} has a case in its folder `{CASES}`"])

    async def attempt(filed: FiledCase) -> Attempt:
        credentials = os.getenv("AW_SERVE_CREDENTIALS_DIR")
        async with sealed_packs(files, Path(credentials) if credentials else None) as sealed:
            return await CaseRunner(sealed, filed, judge).run()

    @pytest.mark.parametrize("filed", cases, ids=lambda filed: filed.case.name)
    def test(filed: FiledCase) -> None:
        if failures := asyncio.run(attempt(filed)).failures:
            pytest.fail("\n".join([filed.where, *failures]), pytrace=False)

    return test


@asynccontextmanager
async def open_session(
    packs: str | PathLike[str],
    agent_id: str,
    *,
    script: Script | Model | Mapping[str, Script | Model] | None = None,
    deps: Any = None,
    tenant: str = "default",
    env: str = "default",
    observers: Iterable[Observer] = (),
    history: Iterable[Mapping[str, str]] = (),
) -> AsyncIterator[Session]:
    """Open a session that has the agent's own tools, middleware, limits and budgets.

    `packs` is a packs folder or one pack. `script` stands in for the model; a `provider: mock` agent may leave it
    out. For a team, map each agent's id to its script.

    The pack's `lifespan` is not run: `deps` is what its tools get.
    """
    directory = Directory(every := read_packs(Path(packs)))
    if not (found := directory.find(tenant, agent_id)):
        faults = [fault for pack in every for fault in pack.faults]
        raise PackFault("; ".join([f"{packs} has no agent `{agent_id}` for the tenant `{tenant}`", *faults]))
    pack, listing = found
    if pack.faults or not listing.spec:
        raise PackFault("; ".join(pack.faults))
    specs = reachable(listing.spec, directory.finder(pack, tenant))
    models = _models(specs, script)
    listings = [each for each in pack.listings if any(each.spec is spec for spec in specs)]
    async with AsyncExitStack() as stack:
        stack.callback((modules := PackModules(pack)).unload)
        built = await build_toolkits(pack.folder, listings, import_tools(modules), stack)
        toolkits = {each.agent_id: toolkit for each, toolkit in built.items()}
        others = [assemble(spec, toolkits[spec.agent_id], models[spec.agent_id]) for spec in specs[1:]]
        agent = assemble(listing.spec, toolkits[agent_id], models[agent_id], others)
        yield Session(agent, deps=deps, tenant=tenant, env=env, observers=observers, history=history)


def _models(specs: list[AgentSpec], script: Any) -> dict[str, Model | None]:
    """Return each agent's model, by agent id. `specs[0]` is the session's agent."""
    ids = [spec.agent_id for spec in specs]
    if not isinstance(script, Mapping):
        script = dict.fromkeys(ids if hasattr(script, "complete") else ids[:1], script)
    if unknown := [name for name in script if name not in ids]:
        raise ValueError(f"script: `{unknown[0]}` is not one of this session's agents: {', '.join(ids)}")
    models: dict[str, Model | None] = {}
    for spec in specs:
        answers: Any = (
            spec.llm and spec.llm.script if script.get(spec.agent_id) is None else script[spec.agent_id]
        )
        models[spec.agent_id] = (
            answers if answers is None or hasattr(answers, "complete") else ScriptedModel(answers)
        )
    if models[ids[0]] is None:
        raise ValueError(f"pass a `script`: the agent `{ids[0]}` has a real model, which a test never calls")
    return models
