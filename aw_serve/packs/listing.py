"""The contents of a packs folder, and the lookup of an agent by tenant and id."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.team import Find

if TYPE_CHECKING:
    from aw_serve.packs.agent_file import AgentFile

UNKNOWN = "?"
"""A placeholder for names in a file that can't be parsed."""


@dataclass(slots=True, eq=False)
class Listing:
    """An agent's entry in a pack. A broken file is listed too, so that no other agent answers in its place."""

    agent_id: str
    tenants: list[str]
    path: Path
    file: "AgentFile | None" = None
    spec: AgentSpec | None = None
    redact: list[str] = field(default_factory=list)
    handoffs: list[str] = field(default_factory=list)
    """`redact` and `handoffs` are filled in even if the file is broken."""
    shares_file: bool = False
    version: str = ""

    @property
    def where(self) -> str:
        """The agent's location, for error messages."""
        return f"{self.path}: {self.agent_id}" if self.shares_file else str(self.path)


@dataclass(slots=True)
class PackFiles:
    name: str
    folder: Path
    digest: str = ""
    listings: list[Listing] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    unreachable: list[str] = field(default_factory=list)
    """Warnings that an agent names another which some of its tenants may not use. The pack still runs."""
    code: dict[Path, bytes] = field(default_factory=dict)
    """The Python files that went into the digest, by their path in the folder."""
    documents: str = ""
    """A digest of the agents' knowledge documents, which `digest` doesn't cover."""

    @property
    def document_folders(self) -> set[Path]:
        return {self.folder / a.spec.knowledge.path for a in self.listings if a.spec and a.spec.knowledge}

    def same_as(self, other: "PackFiles") -> bool:
        """Compare two readings of a pack. Faults and redaction count too, since they depend on other packs."""
        ours, theirs = (
            (p.digest, p.documents, p.faults, [a.redact for a in p.listings]) for p in (self, other)
        )
        return ours == theirs


class Directory:
    """Finds agents by tenant and id.

    A tenant's own agent takes precedence over a shared one, and a working pack over a broken one.
    """

    def __init__(self, packs: Iterable[PackFiles]) -> None:
        self._agents: dict[tuple[str, str], tuple[PackFiles, Listing]] = {}
        for pack in sorted(packs, key=lambda pack: bool(pack.faults)):
            for listing in pack.listings:
                for tenant in listing.tenants or [""]:
                    self._agents.setdefault((listing.agent_id, tenant), (pack, listing))

    @property
    def tenants(self) -> list[str]:
        """The tenants that any agent names."""
        return sorted({tenant for _, tenant in self._agents} - {"", UNKNOWN})

    def find(self, tenant: str, agent_id: str) -> tuple[PackFiles, Listing] | None:
        """Return the tenant's agent with that id, and its pack.

        A broken file with unknown tenants may be this tenant's own, so it hides a shared agent with the same id.
        """
        shared = self._agents.get((agent_id, ""))
        return self._agents.get((agent_id, tenant)) or (
            shared and self._agents.get((agent_id, UNKNOWN), shared)
        )

    def colleague(self, pack: PackFiles, tenant: str, agent_id: str) -> Listing | None:
        """Return the tenant's agent with that id, but only if it is in `pack`."""
        found = self.find(tenant, agent_id)
        return found[1] if found and found[0] is pack else None

    def finder(self, pack: PackFiles, tenant: str) -> Find:
        return lambda agent_id: listing.spec if (listing := self.colleague(pack, tenant, agent_id)) else None

    def agents_of(self, tenant: str) -> list[tuple[PackFiles, Listing]]:
        """Return every agent that may be the tenant's, even if `find` hides it. An empty `tenant` gives all."""
        owners = (tenant, "", UNKNOWN)
        return [found for (_, owner), found in self._agents.items() if not tenant or owner in owners]
