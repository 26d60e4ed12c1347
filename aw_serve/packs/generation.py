"""The packs as they were at one time. A turn holds them, so that a reload changes nothing under it."""

import asyncio
from typing import Self

from aw_serve.packs.listing import Directory, Listing
from aw_serve.packs.pack import Pack


class Generation:
    def __init__(self, packs: dict[str, Pack]) -> None:
        self.packs = packs
        self.directory = Directory(pack.files for pack in packs.values())
        self._holders = 0

    def __enter__(self) -> Self:
        self._holders += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._holders -= 1

    async def unheld(self) -> None:
        while self._holders:
            await asyncio.sleep(0.05)

    def find(self, tenant: str, agent_id: str) -> tuple[Pack, Listing] | None:
        found = self.directory.find(tenant, agent_id)
        return (self.packs[found[0].name], found[1]) if found else None

    def agents_of(self, tenant: str) -> list[tuple[Pack, Listing]]:
        """With no tenant, they are everyone's."""
        return [(self.packs[files.name], listing) for files, listing in self.directory.agents_of(tenant)]
