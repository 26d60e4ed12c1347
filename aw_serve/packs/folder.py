"""Finds the packs in a folder and reads their agent files, without running their code."""

import hashlib
from pathlib import Path
from typing import Any

from aw_serve.packs.fault import PackFault
from aw_serve.packs.listing import UNKNOWN, Listing, PackFiles
from aw_serve.packs.salvage import tenants_in
from aw_serve.packs.teams import link_teams

AGENT_SUFFIXES = (".yaml", ".yml", ".json")
CASES = "evals"
"""The subfolder with a pack's case files."""


def entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def read_packs(folder: Path) -> list[PackFiles]:
    """Return every pack that has agent files. A pack gets a fault if an earlier pack has the same agent."""
    top = _read_pack("default", folder)
    documents = {Path(a.spec.knowledge.path).parts[0] for a in top.listings if a.spec and a.spec.knowledge}
    below = (
        _read_pack(path.name, path)
        for path in entries(folder)
        if path.is_dir() and path.name not in documents
    )
    packs = [pack for pack in (top, *below) if (pack.listings or pack.faults) and not _holds_cases(pack, top)]
    claimed: dict[tuple[str, str], Path] = {}
    for pack in packs:
        if pack.name == "default" and pack is not packs[0] and packs[0].name == "default":
            pack.name = "default/"
        for listing in pack.listings:
            for tenant in listing.tenants or [""]:
                other = claimed.setdefault((listing.agent_id, tenant), listing.path)
                if other != listing.path:
                    clash = f"{other} has the id `{listing.agent_id}` too; rename one, or give them different tenants"
                    pack.faults.append(f"{listing.path}: agent_id: {clash}")
    link_teams(packs)
    return packs


def _holds_cases(pack: PackFiles, top: PackFiles) -> bool:
    """Whether a subfolder has the top pack's cases, and is no pack that happens to have that name."""
    return pack.name == CASES and bool(top.listings) and not any(listing.spec for listing in pack.listings)


def _read_pack(name: str, folder: Path) -> PackFiles:
    from aw_serve.packs.agent_file import MAX_BYTES, agents_in, default_id, parse

    pack, digest = PackFiles(name, folder), hashlib.sha256()
    try:
        files = [path for path in entries(folder) if not path.is_dir()]
        code = [path for path in files if path.suffix.lower() == ".py"]
        for package in (path for path in entries(folder) if (path / "__init__.py").is_file()):
            code += sorted(package.rglob("*.py"))
        for path in code:
            source = pack.code[path.relative_to(folder)] = path.read_bytes()
            digest.update(repr((str(path.relative_to(folder)), source)).encode())
    except OSError as error:
        pack.faults.append(f"{error.filename}: {error.strerror}")
        return pack

    for path in (path for path in files if path.suffix.lower() in AGENT_SUFFIXES):
        content = b""
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
            digest.update(repr((path.name, content)).encode())
            for agent_id, found in agents_in(path, parse(path, content)).items():
                listing = Listing(default_id(path), [], path, shares_file=agent_id is not None)
                pack.listings.append(listing)
                pack.faults += _read_agent(listing, found)
        except (PackFault, OSError) as error:
            redact, handoffs = ([UNKNOWN] * (key in content) for key in (b"redact", b"handoffs"))
            all_read = not isinstance(error, OSError) and len(content) <= MAX_BYTES
            # Dropping zero bytes makes UTF-16 readable enough to find the tenants.
            tenants = tenants_in(content.replace(b"\0", b"").decode("utf-8-sig", "ignore"))
            pack.listings.append(
                Listing(
                    default_id(path),
                    tenants if all_read else [UNKNOWN],
                    path,
                    redact=redact,
                    handoffs=handoffs,
                )
            )
            pack.faults.append(f"{path}: {error.strerror}" if isinstance(error, OSError) else str(error))
    pack.digest = digest.hexdigest()[:12]
    return pack


def _read_agent(listing: Listing, found: dict[str, Any]) -> list[str]:
    """Fill in as much of the listing as possible, and return the faults."""
    from aw_serve.packs.agent_file import validate

    if isinstance(found.get("agent_id"), str):
        listing.agent_id = found["agent_id"]
    listing.tenants, listing.redact, listing.handoffs = (
        _names(found.get(key)) for key in ("tenants", "redact", "handoffs")
    )
    try:
        listing.file = validate(listing.where, listing.agent_id, found)
    except PackFault as fault:
        listing.tenants = listing.tenants or tenants_in(str(found))
        return [str(fault)]
    listing.spec = listing.file.spec()
    return []


def _names(given: Any) -> list[str]:
    return [*map(str, given)] if isinstance(given, list) else [str(given)] * bool(given)
