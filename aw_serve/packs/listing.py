"""What a packs folder holds, and which of its agents an id means for a tenant."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.team import Find

if TYPE_CHECKING:
    from aw_serve.packs.agent_file import AgentFile

UNKNOWN = "?"
"""Stands for names in a file that can't be read."""


@dataclass(slots=True, eq=False)
class Listing:
    """An agent, by the names that reach it. A broken file is listed too, so that no other agent stands in."""

    agent_id: str
    tenants: list[str]
    path: Path
    file: "AgentFile | None" = None
    spec: AgentSpec | None = None
    redact: list[str] = field(default_factory=list)
    handoffs: list[str] = field(default_factory=list)
    """Both are what it asks for, even if its file is broken."""
    shares_file: bool = False

    @property
    def where(self) -> str:
        """For a fault."""
        return f"{self.path}: {self.agent_id}" if self.shares_file else str(self.path)


@dataclass(slots=True)
class PackFiles:
    name: str
    folder: Path
    digest: str = ""
    listings: list[Listing] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """Where an agent names another that one of its tenants may not use. The pack runs without that call."""
    code: dict[Path, bytes] = field(default_factory=dict)
    """The Python files that went into the digest, by their path in the folder."""
    documents: int = 0
    """A stamp of its agents' knowledge, which isn't in the digest."""

    def same_as(self, other: "PackFiles") -> bool:
        """Its faults and what it redacts depend on the other packs too."""
        ours, theirs = (
            (p.digest, p.documents, p.faults, [a.redact for a in p.listings]) for p in (self, other)
        )
        return ours == theirs


class Directory:
    """A tenant's own agent comes before one that is open to all, and a pack that works before a broken one."""

    def __init__(self, packs: Iterable[PackFiles]) -> None:
        self._agents: dict[tuple[str, str], tuple[PackFiles, Listing]] = {}
        for pack in sorted(packs, key=lambda pack: bool(pack.faults)):
            for listing in pack.listings:
                for tenant in listing.tenants or [""]:
                    self._agents.setdefault((listing.agent_id, tenant), (pack, listing))

    @property
    def tenants(self) -> list[str]:
        """Those that some agent names."""
        return sorted({tenant for _, tenant in self._agents} - {"", UNKNOWN})

    def find(self, tenant: str, agent_id: str) -> tuple[PackFiles, Listing] | None:
        """A broken file whose tenants are unknown may be this tenant's own, so no shared agent stands in for it."""
        shared = self._agents.get((agent_id, ""))
        return self._agents.get((agent_id, tenant)) or (
            shared and self._agents.get((agent_id, UNKNOWN), shared)
        )

    def colleague(self, pack: PackFiles, tenant: str, agent_id: str) -> Listing | None:
        """None too if the tenant's agent of that id is in another pack."""
        found = self.find(tenant, agent_id)
        return found[1] if found and found[0] is pack else None

    def finder(self, pack: PackFiles, tenant: str) -> Find:
        return lambda agent_id: listing.spec if (listing := self.colleague(pack, tenant, agent_id)) else None

    def agents_of(self, tenant: str) -> list[tuple[PackFiles, Listing]]:
        """With no tenant, they are everyone's. They include those that may be the tenant's, but that `find` hides."""
        owners = (tenant, "", UNKNOWN)
        return [found for (_, owner), found in self._agents.items() if not tenant or owner in owners]
