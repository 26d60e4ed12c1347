"""Validates agents' references to each other, and extends each agent's redaction to cover its handoffs."""

import difflib
from collections.abc import Iterator
from dataclasses import replace

from aw_runtime.core.spec import AgentSpec
from aw_runtime.engine.team import team_faults
from aw_serve.packs.listing import UNKNOWN, Directory, Listing, PackFiles


def link_teams(packs: list[PackFiles]) -> None:
    directory = Directory(packs)
    for pack in packs:
        for listing in pack.listings:
            if listing.spec and listing.spec.colleagues:
                pack.faults += _unknown_names(listing, listing.spec, pack, packs)
                _check(listing, listing.spec, pack, directory)
            _check_rollout(listing, pack, directory)
        redactions = [
            (each, _tenants_by_redaction(each, pack, directory)) for each in pack.listings if each.handoffs
        ]
        for listing, by_kinds in redactions:
            pack.listings += _split_by_redaction(listing, by_kinds)


def _check_rollout(listing: Listing, pack: PackFiles, directory: Directory) -> None:
    if not (rollout := listing.file and listing.file.rollout):
        return
    where, others = (
        f"{listing.where}: rollout.to",
        [each for each in pack.listings if each.agent_id != listing.agent_id],
    )
    if not (named := [each for each in others if each.agent_id == rollout.to]):
        pack.faults.append(
            f"{where}: name another agent of this pack: {', '.join(each.agent_id for each in others) or 'add one'}"
        )
    elif any(each.file and each.file.rollout for each in named):
        pack.faults.append(f"{where}: `{rollout.to}` has a rollout too; remove that one")
    elif not all(
        directory.colleague(pack, tenant, rollout.to) for tenant in _tenants_of(listing, pack, directory)
    ):
        pack.unreachable.append(
            f"{where}: not all of its tenants may use `{rollout.to}`; give both the same `tenants`"
        )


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


def _tenants_of(listing: Listing, pack: PackFiles, directory: Directory) -> list[str]:
    """Return the tenants that this listing serves. An empty name stands for all tenants that no agent names."""
    tenants = listing.tenants or ["", *directory.tenants]
    return [tenant for tenant in tenants if directory.colleague(pack, tenant, listing.agent_id) is listing]


def _tenants_by_redaction(
    listing: Listing, pack: PackFiles, directory: Directory
) -> dict[tuple[str, ...], list[str]]:
    """Group the agent's tenants by the kinds of data that must be redacted for them.

    A message is stored before anyone knows whether it will be handed off. So an agent also redacts the kinds of every
    agent that it can hand off to. Listings are used, not specs, because broken files have listings too.
    """
    by_kinds: dict[tuple[str, ...], list[str]] = {}
    for tenant in _tenants_of(listing, pack, directory):
        found = [listing]
        for each in found:
            named = [directory.colleague(pack, tenant, name) for name in each.handoffs]
            # In a broken pack, an unknown name may be a typo for any of the pack's agents.
            others = pack.listings if pack.faults and None in named else named
            found += [other for other in dict.fromkeys(others) if other and other not in found]
        kinds = tuple(dict.fromkeys(kind for each in found for kind in each.redact))
        by_kinds.setdefault(kinds, []).append(tenant)
    return by_kinds


def _split_by_redaction(listing: Listing, by_kinds: dict[tuple[str, ...], list[str]]) -> list[Listing]:
    """Set the listing's redaction. Return a copy of the listing for each further group of tenants."""
    copies = [replace(listing) for _ in range(len(by_kinds) - 1)]
    for each, (kinds, tenants) in zip([listing, *copies], by_kinds.items(), strict=False):
        if copies and "" not in tenants:
            each.tenants = tenants
        if each.spec and (copies or [*kinds] != each.redact):
            settings = {name: getattr(each.spec, name) for name in AgentSpec.model_fields}
            each.spec = AgentSpec.model_validate(settings | {"redact": [k for k in kinds if k != UNKNOWN]})
        each.redact = [*kinds]
    return copies


def _check(listing: Listing, spec: AgentSpec, pack: PackFiles, directory: Directory) -> None:
    barred: dict[str, list[str]] = {}
    for tenant in _tenants_of(listing, pack, directory):
        faults = [f"{listing.where}: {fault}" for fault in team_faults(spec, directory.finder(pack, tenant))]
        pack.faults += [fault for fault in faults if fault not in pack.faults]
        for name in (name for name in spec.colleagues if not directory.colleague(pack, tenant, name)):
            barred.setdefault(name, []).append(tenant)
    for name, whom in barred.items():
        if any(each.agent_id == name for each in pack.listings):
            who = "not every tenant may" if "" in whom else f"{', '.join(whom)} may not"
            pack.unreachable.append(
                f"{listing.where}: {_key(spec, name)}: {who} use this pack's `{name}`, and so can't reach it; "
                "give both agents the same `tenants`"
            )


def _key(spec: AgentSpec, name: str) -> str:
    return "handoffs" if name in (spec.handoffs or ()) else "tools"
