"""Runs your real pack in your own tests, with a scripted model, your own `deps` and no server."""

from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from aw_mock.scripted import Script, ScriptedModel
from aw_runtime import Model, Session
from aw_runtime.agent import assemble
from aw_runtime.engine.live import Observer
from aw_serve.packs.code import import_tools
from aw_serve.packs.fault import PackFault
from aw_serve.packs.folder import read_packs
from aw_serve.packs.modules import PackModules
from aw_serve.packs.pack import build_toolkits

__all__ = ["PackFault", "open_session"]


@asynccontextmanager
async def open_session(
    packs: str | PathLike[str],
    agent_id: str,
    *,
    script: Script | Model | None = None,
    deps: Any = None,
    tenant: str = "default",
    env: str = "default",
    observers: Iterable[Observer] = (),
) -> AsyncIterator[Session]:
    """A session with the agent's own tools, middleware, limits and budgets.

    `packs` is a packs folder or one pack. `script` stands in for the model; a `provider: mock` agent may
    leave it out. The pack's `lifespan` is not run: `deps` is what its tools get.
    """
    every = read_packs(Path(packs))
    found = [
        (pack, listing)
        for pack in every
        for listing in pack.listings
        if listing.agent_id == agent_id and (not listing.file or tenant in (listing.tenants or [tenant]))
    ]
    if not found:
        faults = [fault for pack in every for fault in pack.faults]
        raise PackFault("; ".join([f"{packs} has no agent `{agent_id}` for the tenant `{tenant}`", *faults]))
    pack, listing = max(found, key=lambda pair: bool(pair[1].tenants))
    if pack.faults or not listing.file or not listing.spec:
        raise PackFault("; ".join(pack.faults))
    answers: Any = listing.file.llm.script if script is None else script
    if answers is None:
        raise ValueError(
            f"pass a `script`: the agent `{agent_id}` has a real model, which a test never calls"
        )
    model = answers if hasattr(answers, "complete") else ScriptedModel(answers)
    async with AsyncExitStack() as stack:
        stack.callback((modules := PackModules(pack)).unload)
        toolkits = await build_toolkits(pack.folder, [listing], import_tools(modules), stack)
        agent = assemble(listing.spec, toolkits[listing], model)
        yield Session(agent, deps=deps, tenant=tenant, env=env, observers=observers)
