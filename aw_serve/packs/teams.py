"""Checks the agents that name each other, and has each redact for those that it may hand off to."""

import difflib
from collections.abc import Iterator

from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.team import reachable
from aw_runtime.engine.team import team_faults
from aw_serve.packs.listing import Directory, Listing, PackFiles


def link_teams(packs: list[PackFiles]) -> None:
    directory = Directory(packs)
    for pack in packs:
        for listing in pack.listings:
            if listing.spec and listing.spec.colleagues:
                pack.faults += _unknown_names(listing, listing.spec, pack, packs)
                _link(listing, listing.spec, pack, directory)


def _unknown_names(
    listing: Listing, spec: AgentSpec, pack: PackFiles, packs: list[PackFiles]
) -> Iterator[str]:
    ids = [each.agent_id for each in pack.listings]
    for name in (name for name in spec.colleagues if name not in ids):
        elsewhere = [other.name for other in packs if any(each.agent_id == name for each in other.listings)]
        if elsewhere:
            advice = f"it is in the pack {elsewhere[0]}, so move it here"
        elif nearest := difflib.get_close_matches(name, ids, 1):
            advice = f"did you mean `{nearest[0]}`?"
        else:
            advice = f"it has {', '.join(ids)}"
        yield f"{listing.where}: {_key(spec, name)}: this pack has no agent `{name}`; {advice}"


def _link(listing: Listing, spec: AgentSpec, pack: PackFiles, directory: Directory) -> None:
    """A message is stored before anyone knows whether it will be handed off, so it is redacted as if it were."""
    tenants = listing.tenants or ["", *directory.tenants]
    barred: dict[str, list[str]] = {}
    for tenant in (t for t in tenants if directory.colleague(pack, t, listing.agent_id) is listing):
        find = directory.finder(pack, tenant)
        faults = [f"{listing.where}: {fault}" for fault in team_faults(spec, find)]
        pack.faults += [fault for fault in faults if fault not in pack.faults]
        for other in reachable(spec, find, by_handoffs=True):
            listing.redact += [name for name in other.redact or () if name not in listing.redact]
        for name in (name for name in spec.colleagues if not directory.colleague(pack, tenant, name)):
            barred.setdefault(name, []).append(tenant)
    if listing.redact != (spec.redact or []):
        settings = {name: getattr(spec, name) for name in AgentSpec.model_fields}
        listing.spec = AgentSpec.model_validate(settings | {"redact": listing.redact})
    for name, whom in barred.items():
        if any(each.agent_id == name for each in pack.listings):
            who = "not every tenant may" if "" in whom else f"{', '.join(whom)} may not"
            pack.gaps.append(
                f"{listing.where}: {_key(spec, name)}: {who} use this pack's `{name}`, and so can't reach it; "
                "give both agents the same `tenants`"
            )


def _key(spec: AgentSpec, name: str) -> str:
    return "handoffs" if name in (spec.handoffs or ()) else "tools"
