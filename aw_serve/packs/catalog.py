"""Which agent answers a tenant's request, and which packs are warm."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import structlog

from aw_mock.scripted import canned_agent
from aw_runtime.engine.usercode import in_thread
from aw_serve.packs.folder import read_packs
from aw_serve.packs.listing import Directory, Listing, PackFiles
from aw_serve.packs.pack import Pack

log = structlog.get_logger()
RELOAD_SECONDS = 5


class Catalog:
    """With no folder, it has only the canned agent: `canned` is that one's id and reply."""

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
        self._packs: dict[str, Pack] = {}
        self.directory = Directory(())
        self._tried = False
        if folder:
            self._adopt(read_packs(folder))
        else:
            spec = canned_agent(*canned)
            self._adopt(
                [PackFiles("default", Path(), "canned", [Listing(spec.agent_id, [], Path(), None, spec)])]
            )
        for name in self._unknown():
            log.error("no such pack to warm", pack=name)
        if not self.directory.agents_of(""):
            log.warning("the packs folder has no agent file", folder=str(folder))

    def find(self, tenant: str, agent_id: str) -> tuple[Pack, Listing] | None:
        found = self.directory.find(tenant, agent_id)
        return (self._packs[found[0].name], found[1]) if found else None

    def agents_of(self, tenant: str) -> list[tuple[Pack, Listing]]:
        """With no tenant, they are everyone's."""
        return [(self._packs[files.name], listing) for files, listing in self.directory.agents_of(tenant)]

    def takes_attachments(self) -> bool:
        return any(listing.spec and listing.spec.attachments for _, listing in self.agents_of(""))

    def faults(self) -> list[str]:
        """What keeps the replica unready."""
        if not self._tried:
            return ["the warm packs are loading"]
        if not self._require_warm:
            return []
        failed = [
            f"the warm pack {p.files.name} won't load: {p.fault}" for p in self._warm() if not p.resources
        ]
        return failed + [f"the warm pack {name} doesn't exist" for name in self._unknown()]

    async def warm(self) -> None:
        """Return once the replica may take requests. With `require_warm`, that may be never."""
        await asyncio.gather(*(pack.load() for pack in self._warm()))
        self._tried = True
        while self.faults():
            await self._reload()

    async def keep_reloading(self) -> None:
        while True:
            await self._reload()

    async def aclose(self) -> None:
        await asyncio.gather(*(pack.aclose() for pack in self._packs.values()))

    async def _reload(self) -> None:
        await asyncio.sleep(RELOAD_SECONDS)
        folder = self._folder
        if folder and (self._unknown() or any(pack.fault for pack in self._packs.values())):
            try:
                self._adopt(await in_thread(partial(read_packs, folder)))
            except OSError as error:
                log.error("can't read the packs folder", error=error.strerror)
            await asyncio.gather(*(pack.load() for pack in self._warm()))

    def _adopt(self, found: list[PackFiles]) -> None:
        """A pack that works stays as it was read at start. A broken one is replaced if its files have changed."""
        for files in found:
            old = self._packs.get(files.name)
            changed = old and (old.files.digest, old.files.faults) != (files.digest, files.faults)
            if not old or (changed and old.fault and not old.loading):
                self._packs[files.name] = Pack(files, self._credentials)
                for fault in files.faults:
                    log.error("pack refused", pack=files.name, error=fault)
                for gap in files.gaps:
                    log.warning("an agent is out of reach", pack=files.name, error=gap)
        self.directory = Directory(pack.files for pack in self._packs.values())

    def _warm(self) -> list[Pack]:
        names = self._warm_names
        return [pack for name, pack in self._packs.items() if name in names or "*" in names]

    def _unknown(self) -> list[str]:
        return [name for name in self._warm_names if name != "*" and name not in self._packs]
