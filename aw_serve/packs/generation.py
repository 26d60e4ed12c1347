"""An unchanging snapshot of the packs. A turn holds its generation, so a reload doesn't affect the turn."""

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

    async def wait_until_released(self) -> None:
        while self._holders:
            await asyncio.sleep(0.05)

    def find(self, tenant: str, agent_id: str) -> tuple[Pack, Listing] | None:
        found = self.directory.find(tenant, agent_id)
        return (self.packs[found[0].name], found[1]) if found else None

    def agents_of(self, tenant: str) -> list[tuple[Pack, Listing]]:
        """Return the tenant's agents, or every agent if `tenant` is empty."""
        return [(self.packs[files.name], listing) for files, listing in self.directory.agents_of(tenant)]
