"""The packs that a replica serves, with their warming and reloading."""

import asyncio
import gc
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import structlog

from aw_mock.scripted import canned_agent
from aw_runtime.engine.usercode import in_thread
from aw_serve.packs.fingerprints import folder_fingerprint
from aw_serve.packs.folder import read_packs
from aw_serve.packs.generation import Generation
from aw_serve.packs.listing import Listing, PackFiles
from aw_serve.packs.pack import Pack
from aw_serve.packs.versions import set_versions

log = structlog.get_logger()
REPAIR_SECONDS = 5
WATCH_SECONDS = 0.25


class Catalog:
    """Holds the current generation of packs, and replaces it on a reload.

    With no `folder`, the only agent is the canned one, whose id and reply are given by `canned`.
    """

    def __init__(
        self,
        folder: Path | None,
        warm: Sequence[str],
        require_warm: bool,
        canned: tuple[str, str],
        credentials: Path | None = None,
    ) -> None:
        self._credentials = credentials
        self._folder, self._warm_names, self._require_warm = folder, warm, require_warm
        self._load_attempted, self._reload_requested = False, asyncio.Event()
        self._open: list[Pack] = []
        self._retiring: list[Generation] = []
        self.refusals: list[str] = []
        """Why the last reload kept the old version of some packs."""
        if folder:
            found = _read(folder)
        else:
            spec = canned_agent(*canned)
            found = [PackFiles("default", Path(), "canned", [Listing(spec.agent_id, [], Path(), None, spec)])]
            set_versions(found[0])
        self.current = Generation({files.name: self._adopt(files) for files in found})
        for name in self._unknown():
            log.error("no such pack to warm", pack=name)
        if not self.current.agents_of(""):
            log.warning("the packs folder has no agent file", folder=str(folder))

    def takes_attachments(self) -> bool:
        return any(listing.spec and listing.spec.attachments for _, listing in self.current.agents_of(""))

    def faults(self) -> list[str]:
        """Return the reasons why the packs keep the replica from being ready."""
        if not self._load_attempted:
            return ["the warm packs are loading"]
        if not self._require_warm:
            return []
        failed = [
            f"the warm pack {p.files.name} won't load: {p.fault}" for p in self._warm() if not p.resources
        ]
        return failed + [f"the warm pack {name} doesn't exist" for name in self._unknown()]

    async def warm(self) -> None:
        """Load the warm packs, and return once the replica may take requests.

        With `require_warm`, that may be never.
        """
        await asyncio.gather(*(pack.load() for pack in self._warm()))
        self._load_attempted = True
        while self.faults():
            await asyncio.sleep(0.05)

    def reload_soon(self) -> None:
        self._reload_requested.set()

    async def keep_up(self) -> None:
        """Reload on request, and keep retrying broken packs, until cancelled."""
        async with anyio.create_task_group() as group:
            while True:
                if (packs := await self._next_packs()) != self.current.packs:
                    self._retiring.append(old := self.current)
                    self.current = Generation(packs)
                    group.start_soon(self._retire, old)
                await asyncio.gather(*(pack.load() for pack in self._warm()))

    async def watch(self) -> None:
        """Request a reload whenever files have changed and then stayed the same for one poll, until cancelled."""
        loaded = seen = None
        while folder := self._folder:
            began, packs = time.monotonic(), [pack.files for pack in self.current.packs.values()]
            before, seen = seen, await in_thread(partial(folder_fingerprint, folder, packs))
            if seen == before != loaded:
                loaded = seen
                self.reload_soon()
            await asyncio.sleep(max(WATCH_SECONDS, min(20 * (time.monotonic() - began), REPAIR_SECONDS)))

    async def aclose(self) -> None:
        await asyncio.gather(*(pack.aclose() for pack in self._open))

    async def _next_packs(self) -> dict[str, Pack]:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._reload_requested.wait(), REPAIR_SECONDS)
        asked, packs = self._reload_requested.is_set(), self.current.packs
        self._reload_requested.clear()
        if not self._folder or not (asked or self._unknown() or any(pack.fault for pack in packs.values())):
            return packs
        try:
            found = await in_thread(partial(_read, self._folder))
        except OSError as error:
            log.error("can't read the packs folder", error=error.strerror)
            self.refusals = [f"can't read the packs folder: {error.strerror}"] if asked else self.refusals
            return packs
        return await self._reloaded(found) if asked else self._with_repairs(found)

    def _with_repairs(self, found: list[PackFiles]) -> dict[str, Pack]:
        """Return the packs with each broken one replaced if its files have changed. Working packs stay as they are."""
        packs = dict(self.current.packs)
        for files in found:
            old = packs.get(files.name)
            was_edited = old and old.fault and not old.loading and not files.same_as(old.files)
            if was_edited or (not old and not self.refusals):
                packs[files.name] = self._adopt(files)
        return packs

    async def _reloaded(self, found: list[PackFiles]) -> dict[str, Pack]:
        """Return the packs after a reload. A working pack is replaced only by a version that has loaded."""
        before, loaded, refusals = self.current.packs, {}, []
        for files in found:
            if (old := before.get(files.name)) and not old.fault and not files.same_as(old.files):
                self._open.append(new := Pack(files, self._credentials))
                loaded[files.name] = new
                refusals += [] if await new.load() else files.faults or [new.fault or "it won't load"]
        # While a refused pack keeps its old version, no agent is added or removed. An agent that had moved between
        # packs would otherwise exist twice, or be lost.
        packs = dict(before) if refusals else {}
        for files in found:
            old, fresh = before.get(files.name), loaded.get(files.name)
            if refusals and not (old and _same_agents(files, old.files)):
                continue
            if fresh:
                packs[files.name] = fresh if fresh.resources else before[files.name]
            else:
                packs[files.name] = old if old and files.same_as(old.files) else self._adopt(files)
        await asyncio.gather(*(self._close(pack) for pack in loaded.values() if pack not in packs.values()))
        if changed := sorted(name for name in {*before, *packs} if before.get(name) is not packs.get(name)):
            log.info("reloaded", packs=changed)
        for refusal in refusals:
            log.error("a pack wasn't reloaded, so its last good version stays", error=refusal)
        self.refusals = refusals
        return packs

    def _adopt(self, files: PackFiles) -> Pack:
        for fault in files.faults:
            log.error("pack refused", pack=files.name, error=fault)
        for warning in files.unreachable:
            log.warning("an agent is out of reach", pack=files.name, error=warning)
        self._open.append(pack := Pack(files, self._credentials))
        return pack

    async def _retire(self, old: Generation) -> None:
        await old.wait_until_released()
        self._retiring.remove(old)
        needed = {
            pack for generation in (self.current, *self._retiring) for pack in generation.packs.values()
        }
        await asyncio.gather(*(self._close(pack) for pack in old.packs.values() if pack not in needed))
        # A pack's modules have reference cycles, and may hold a model's weights. Collect them once this task has ended.
        asyncio.get_running_loop().call_later(0.1, gc.collect)

    async def _close(self, pack: Pack) -> None:
        await pack.aclose()
        self._open = [other for other in self._open if other is not pack]

    def _warm(self) -> list[Pack]:
        names = self._warm_names
        return [pack for name, pack in self.current.packs.items() if name in names or "*" in names]

    def _unknown(self) -> list[str]:
        return [name for name in self._warm_names if name != "*" and name not in self.current.packs]


def _same_agents(ours: PackFiles, theirs: PackFiles) -> bool:
    first, second = ({(a.agent_id, *a.tenants) for a in files.listings} for files in (ours, theirs))
    return first == second


def _read(folder: Path) -> list[PackFiles]:
    packs = read_packs(folder)
    for pack in packs:
        set_versions(pack)
    return packs
