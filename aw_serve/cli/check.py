"""`aw-serve check`."""

import sys
from pathlib import Path

import click

from aw_runtime.core.spec import about_model
from aw_runtime.core.team import reachable
from aw_runtime.engine.resources import Toolkit
from aw_runtime.engine.tools import provider_name
from aw_serve.evals.case_runner import tools_of
from aw_serve.evals.cases import read_cases
from aw_serve.notifications.receivers import read_receivers
from aw_serve.packs.code import PackCode, import_tools
from aw_serve.packs.fault import PackFault
from aw_serve.packs.folder import read_packs
from aw_serve.packs.listing import Directory, Listing, PackFiles
from aw_serve.packs.modules import PackModules
from aw_serve.queries.text import counted, safe
from aw_serve.settings import Settings, SettingsError
from aw_serve.tenants.tenants import OTHERS, Tenants

packs_option = click.option(
    "--packs", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Default: AW_SERVE_PACKS."
)


def packs_in(folder: Path | None) -> list[PackFiles]:
    if not (folder := folder or Settings().packs):
        raise SettingsError("AW_SERVE_PACKS: set it to the packs folder, or pass --packs")
    if not (found := read_packs(folder)):
        raise click.ClickException(f"{safe(folder)} has no agent file (.yaml, .yml or .json)")
    return found


@click.command()
@packs_option
def check(packs: Path | None) -> None:
    """Load every pack, and list each agent or its fault. No API key is needed, and no MCP server is started.

    It also checks the case files, and the files that the settings name. It runs no `lifespan`, and exits with 1 on
    a fault.
    """
    settings = Settings(packs=packs) if packs else Settings()
    found = packs_in(packs)
    if settings.tenants:
        tenants = Tenants(settings.tenants)
        click.echo(safe(settings.tenants))
        for name in (*tenants.table.named, OTHERS):
            click.echo(f"  ok     {name}: {tenants.describe(name)}")
    if receivers := read_receivers(settings.notify):
        click.echo(safe(settings.notify))
        for receiver in receivers:
            click.echo(f"  ok     {safe(receiver.name)}: {', '.join(receiver.events)}")
            if receiver.is_webhook and len(receiver.secret) < 24:
                click.echo(
                    "  warn   give it a `secret_env` with 24 bytes or more, or anyone could forge its notifications"
                )
    if path := settings.console_users:
        from aw_serve.console.users_format import read_users

        try:
            users = read_users(path, path.read_bytes(), needs_secrets=False)
        except (PackFault, OSError) as fault:
            raise SettingsError(f"AW_SERVE_CONSOLE_USERS: {fault}") from None
        click.echo(f"{safe(path)}\n  ok     {counted(len(users.staff), 'user')}")
    faults = 0
    for pack in found:
        click.echo(f"{safe(pack.name)} ({pack.digest})")
        for mark, line in _check(pack):
            faults += mark == "FAULT"
            click.echo(f"  {mark:<5}  {safe(line)}")
    for name in set(settings.warm_packs) - {"*", *(pack.name for pack in found)}:
        raise SettingsError(f"GREENTIC_AW_WARM_PACKS: there is no pack called {name}")
    sys.exit(1 if faults else 0)


def _check(pack: PackFiles) -> list[tuple[str, str]]:
    lines = [("FAULT", fault) for fault in (*pack.faults, *pack.unreachable)]
    try:
        code = PackCode(pack.folder, import_tools(PackModules(pack)))
    except PackFault as fault:
        return [*lines, ("FAULT", str(fault))]
    toolkits = {}
    for listing in (listing for listing in pack.listings if listing.file):
        faults = _missing_programs(listing)
        try:
            toolkit = toolkits[listing] = code.toolkit(listing, {})
        except PackFault as fault:
            faults += fault.args
        if faults:
            lines += [("FAULT", fault) for fault in faults]
        else:
            lines.append(("ok", _summary(listing, toolkit)))
            lines += [("warn", f"{listing.where}: {warning}") for warning in toolkit.warnings]
    return lines + _check_cases(pack, toolkits)


def _check_cases(pack: PackFiles, toolkits: dict[Listing, Toolkit]) -> list[tuple[str, str]]:
    """A case's names are checked only if all of the pack's agents load."""
    (cases, faults), directory = read_cases(pack), Directory([pack])
    for filed in cases if len(toolkits) == len(pack.listings) else ():
        find, names = directory.finder(pack, filed.case.tenant), set[str]()
        for spec in reachable(first, find) if (first := find(filed.case.agent)) else ():
            listing = directory.colleague(pack, filed.case.tenant, spec.agent_id)
            assert listing and listing.file
            remote = [ref for ref in listing.file.tools if ref.mcp_server]  # No server is asked for these.
            names |= tools_of(spec, toolkits[listing])
            names |= {
                provider_name(name)
                for ref in remote
                for name in (ref.tool_name, f"{ref.mcp_server}_{ref.tool_name}")
            }
        faults += filed.unknown_names(names if first else None)
    return [("FAULT", fault) for fault in faults] or [("ok", counted(len(cases), "case"))] * bool(cases)


def _missing_programs(listing: Listing) -> list[str]:
    """Return a fault for each provider library or MCP command that isn't installed."""
    file, faults = listing.file, []
    assert file
    for place, llm in enumerate(file.llm.chain):
        if llm.provider in ("mock", "openai", "anthropic"):
            continue
        from aw_runtime.providers.registry import check_provider

        try:
            check_provider(llm.provider)
        except ValueError as error:
            faults.append(f"{listing.where}: {about_model(error, place)}")
    if file.mcp_servers:
        from aw_serve.packs.mcp import check_commands

        try:
            check_commands(listing)
        except PackFault as fault:
            faults += fault.args
    return faults


def _summary(listing: Listing, toolkit: Toolkit) -> str:
    file, spec = listing.file, listing.spec
    assert file and spec
    lists = {
        "fallbacks": [f"{llm.provider} {llm.model}".rstrip() for llm in file.llm.fallbacks or ()],
        "key": [llm.credential_ref for llm in file.llm.chain if llm.credential_ref],
        "tools": [
            *dict.fromkeys(
                [*(ref.tool_name for ref in file.tools if ref.tool_name), *sorted(toolkit.memory_tools)]
            )
        ],
        "asks": spec.sub_agents or [],
        "hands off to": spec.handoffs or [],
        "guardrails": [ref.cap_id + " (monitor)" * (ref.mode == "monitor") for ref in file.guardrails or ()],
        "redacts": spec.redact or [],
        "knowledge": [str(toolkit.knowledge)] if toolkit.knowledge else [],
        "rolls out": [f"{file.rollout.percent:g}% to {file.rollout.to}"] if file.rollout else [],
        "tenants": listing.tenants,
    }
    parts = [f"{file.agent_id}: {file.llm.provider} {file.llm.model}".rstrip()]
    parts += [f"{label} {', '.join(names)}" for label, names in lists.items() if names]
    return "; ".join(parts + ["conversational"] * bool(file.conversational))
