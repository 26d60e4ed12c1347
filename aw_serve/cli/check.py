"""`aw-serve check`."""

import sys
from pathlib import Path

import click

from aw_runtime.core.spec import about_model
from aw_serve.cli.terminal import safe
from aw_serve.packs.code import build_toolkit, import_tools
from aw_serve.packs.fault import PackFault
from aw_serve.packs.folder import Listing, PackFiles, read_packs
from aw_serve.packs.modules import PackModules
from aw_serve.settings import Settings, SettingsError
from aw_serve.tenants.tenants import OTHERS, Tenants

packs_option = click.option(
    "--packs", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Default: AW_SERVE_PACKS."
)


@click.command()
@packs_option
def check(packs: Path | None) -> None:
    """Load every pack, and list each agent or its fault. It looks for no key, and starts no MCP server."""
    settings = Settings(packs=packs) if packs else Settings()
    if not settings.packs:
        raise SettingsError("AW_SERVE_PACKS: set it to the packs folder, or pass --packs")
    if settings.tenants:
        tenants = Tenants(settings.tenants)
        click.echo(safe(settings.tenants))
        for name in (*tenants.table.named, OTHERS):
            click.echo(f"  ok     {name}: {tenants.describe(name)}")
    found = read_packs(settings.packs)
    faults = 0
    for pack in found:
        click.echo(f"{safe(pack.name)} ({pack.digest})")
        for mark, line in _check(pack):
            faults += mark == "FAULT"
            click.echo(f"  {mark:<5}  {safe(line)}")
    if not found:
        raise click.ClickException(f"{safe(settings.packs)} has no agent file (.yaml, .yml or .json)")
    for name in set(settings.warm_packs) - {"*", *(pack.name for pack in found)}:
        raise SettingsError(f"GREENTIC_AW_WARM_PACKS: there is no pack called {name}")
    sys.exit(1 if faults else 0)


def _check(pack: PackFiles) -> list[tuple[str, str]]:
    lines = [("FAULT", fault) for fault in pack.faults]
    try:
        code = import_tools(PackModules(pack))
    except PackFault as fault:
        return [*lines, ("FAULT", str(fault))]
    for listing in (listing for listing in pack.listings if listing.file):
        try:
            toolkit = build_toolkit(listing, code, {})
            lines.append(("ok", _summary(listing)))
            lines += [("warn", f"{listing.path}: {warning}") for warning in toolkit.warnings]
        except PackFault as fault:
            lines.append(("FAULT", str(fault)))
    return lines


def _summary(listing: Listing) -> str:
    file = listing.file
    assert file
    for place, llm in enumerate(file.llm.chain):
        if llm.provider in ("mock", "openai", "anthropic"):
            continue
        from aw_runtime.providers.registry import check_provider

        try:
            check_provider(llm.provider)
        except ValueError as error:
            raise PackFault(f"{listing.path}: {about_model(error, place)}") from None
    if file.mcp_servers:
        from aw_serve.packs.mcp import check_commands

        check_commands(listing)
    parts = [f"{file.agent_id}: {file.llm.provider} {file.llm.model}".rstrip()]
    fallbacks = [f"{llm.provider} {llm.model}".rstrip() for llm in file.llm.fallbacks or ()]
    tools = [ref.tool_name for ref in file.tools]
    for label, names in (("fallbacks", fallbacks), ("tools", tools), ("tenants", file.tenants)):
        parts += [f"{label} {', '.join(names)}"] * bool(names)
    return "; ".join(parts)
