"""A pack in use: its code, lifespan, MCP servers and model clients, loaded once and off the event loop."""

import asyncio
import contextvars
import importlib
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from aw_mock.scripted import ScriptedModel
from aw_runtime.core.messages import Model
from aw_runtime.core.spec import AgentSpec, Llm, about_model
from aw_runtime.engine.faults import describe
from aw_runtime.engine.parts import Redactor
from aw_runtime.engine.resources import Resources, Toolkit
from aw_runtime.engine.tool_types import IN_EVAL
from aw_runtime.engine.usercode import guarded_task, in_thread
from aw_serve.packs.fault import PackFault
from aw_serve.packs.listing import Listing, PackFiles
from aw_serve.packs.modules import PackModules

log = structlog.get_logger()
RETRY_SECONDS = 2
LOAD_SECONDS = 300


class PackUnavailable(Exception):
    pass


class Pack:
    """A pack and its loaded resources. `credentials` is the folder that holds tenants' API keys."""

    def __init__(self, files: PackFiles, credentials: Path | None = None) -> None:
        self.files, self._credentials = files, credentials
        self.fault: str | None = "; ".join(files.faults) or None
        self.resources: dict[Listing, Resources] = {}
        self._models: dict[str, Model] = {}
        self._stack = AsyncExitStack()
        self._task: asyncio.Task[None] | None = None
        self._load_attempted = asyncio.Event()
        self._retry_at = 0.0
        self._closing = asyncio.Event()

    @property
    def loading(self) -> bool:
        return bool(self._task) and not self._load_attempted.is_set()

    async def load(self) -> bool:
        """Load the pack if need be, and return whether it is loaded. After a failure, retries wait RETRY_SECONDS."""
        if not self.resources and not self.files.faults:
            if not self._task or (self._task.done() and time.monotonic() >= self._retry_at):
                self._load_attempted.clear()
                (context := contextvars.Context()).run(IN_EVAL.set, IN_EVAL.get())
                self._task = context.run(guarded_task, self._load_and_hold())
            await self._load_attempted.wait()
        return bool(self.resources)

    async def equip(self, listing: Listing, spec: AgentSpec, tenant: str) -> Resources:
        """Return the resources for a run. Raises PackUnavailable.

        `spec` is older than the listing's if the run began before the agent's file was changed.
        """
        if not await self.load():
            raise PackUnavailable(self.fault)
        resources = self.resources[listing]
        try:
            if spec is not listing.spec and spec.llm:
                resources = _resources(resources.toolkit, await self._chain(spec.llm), resources.deps)
        except ValueError as error:
            raise PackUnavailable(str(error)) from None
        return resources.of_tenant(tenant) if spec.llm and spec.llm.has_credentials else resources

    async def redactor(self, listing: Listing, *, run_code: bool = True) -> Redactor:
        """Return the agent's redactor, loading the pack only if a kind isn't built in. Raises PackUnavailable."""
        from aw_runtime.guards import redactor as built_in

        if set(listing.redact) <= set(built_in.KINDS):
            return built_in.Redactor(listing.redact)
        if run_code and await self.load() and (redactor := self.resources[listing].toolkit.redactor):
            return redactor
        raise PackUnavailable(self.fault)

    async def aclose(self) -> None:
        self._closing.set()
        if self._task:
            if self.loading:
                self._task.cancel()
            await asyncio.wait([self._task], timeout=5)

    async def _load_and_hold(self) -> None:
        """Load the pack and hold it open until it is closed. A lifespan must be entered and left by the same task."""
        about = {"pack": self.files.name, "digest": self.files.digest}
        try:
            async with self._stack:
                async with asyncio.timeout(LOAD_SECONDS):
                    self.resources = await self._load()
                self.fault = None
                self._load_attempted.set()
                log.info("pack loaded", **about, agents=[listing.agent_id for listing in self.resources])
                await self._closing.wait()
        except BaseException as error:
            if isinstance(error, GeneratorExit | asyncio.CancelledError) and self._closing.is_set():
                raise
            fault = str(error) if isinstance(error, PackFault) else f"{self.files.folder}: {describe(error)}"
            if fault != self.fault:
                log.error("pack failed", **about, error=fault)
            self.fault, self._retry_at = fault, time.monotonic() + RETRY_SECONDS
        finally:
            self.resources, self._models = {}, {}
            self._load_attempted.set()

    async def _load(self) -> dict[Listing, Resources]:
        listings = self.files.listings
        if not listings[0].file:  # The canned agent
            spec = listings[0].spec
            assert spec and spec.llm
            return {
                listings[0]: Resources(Toolkit.build(spec, (), ()), await self._model(spec.llm, spec.llm))
            }
        from aw_serve.packs.code import import_tools

        self._stack.callback((modules := PackModules(self.files)).unload)
        code = await in_thread(partial(import_tools, modules))
        toolkits = await build_toolkits(self.files.folder, listings, code, self._stack)
        models = {}
        for listing in listings:
            assert listing.file
            for warning in toolkits[listing].warnings:
                log.warning(warning, file=listing.where)
            if (knowledge := toolkits[listing].knowledge) and (fault := await knowledge.warm()):
                log.warning("the search is only lexical for now", file=listing.where, error=fault)
            try:
                models[listing] = await self._chain(listing.file.llm)
            except ValueError as error:
                raise PackFault(f"{listing.where}: {error}") from None
        deps = await self._stack.enter_async_context(code["lifespan"]()) if "lifespan" in code else None
        return {listing: _resources(toolkits[listing], models[listing], deps) for listing in listings}

    async def _chain(self, llm: Llm) -> list[Model]:
        """Return the model, followed by its fallbacks."""
        models: list[Model] = []
        try:
            for each in llm.chain:
                models.append(await self._model(each, llm))
        except ValueError as error:
            raise ValueError(about_model(error, len(models))) from None
        return models

    async def _model(self, llm: Llm, first: Llm) -> Model:
        if llm.provider == "mock":
            return ScriptedModel(llm.script or ())
        if (key := llm.model_dump_json() + first.origin) not in self._models:
            model = await in_thread(partial(self._open, llm, first))
            self._stack.push_async_callback(model.aclose)
            self._models.setdefault(key, model)
        return self._models[key]

    def _open(self, llm: Llm, first: Llm) -> Any:
        from aw_runtime.providers.credentials import NO_FOLDER, KeyedModels
        from aw_runtime.providers.registry import open_warm_model

        if llm.credential_ref and self._credentials:
            return KeyedModels(llm, first, self._credentials, warm=True)
        if llm.credential_ref:
            log.warning(NO_FOLDER, pack=self.files.name)
        return open_warm_model(llm, first)


def _resources(toolkit: Toolkit, chain: list[Model], deps: Any) -> Resources:
    return Resources(toolkit, chain[0], deps, chain[1:])


async def build_toolkits(
    folder: Path, listings: list[Listing], code: dict[str, Any], stack: AsyncExitStack
) -> dict[Listing, Toolkit]:
    from aw_serve.packs.code import PackCode

    servers, pack_code = None, PackCode(folder, code)
    if any(listing.file and listing.file.mcp_servers for listing in listings):
        module = await in_thread(partial(importlib.import_module, "aw_serve.packs.mcp"))
        servers = module.PackServers(stack)
    toolkits = {}
    for listing in listings:
        from_mcp = await servers.tools_of(listing) if servers else {}
        toolkits[listing] = await in_thread(partial(pack_code.toolkit, listing, from_mcp))
        if knowledge := toolkits[listing].knowledge:
            stack.push_async_callback(knowledge.aclose)
    return toolkits
