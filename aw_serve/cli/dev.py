"""`aw-serve dev`."""

import asyncio
import json
import shlex
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from aw_bridge import Client
from aw_serve.cli.check import packs_option
from aw_serve.cli.terminal import run, safe
from aw_serve.local_servers import find_program, nats_server, redis_server
from aw_serve.pack_folder import read_packs
from aw_serve.service import serve
from aw_serve.settings import Settings

SAMPLE = "What is 2 + 2?"


@click.command()
@packs_option
@click.option("--once", is_flag=True, help="Exit after the sample request.")
def dev(packs: Path | None, once: bool) -> None:
    """Serve on private NATS and Redis servers, and show a sample request."""
    if not find_program("nats-server"):
        raise click.ClickException(
            "install nats-server first: `apt install nats-server` or `brew install nats-server`"
        )
    given = Settings(packs=packs) if packs else Settings()
    # The environment's addresses and credentials are for other servers than these.
    kept = {name: value for name, value in given if not name.startswith(("nats_", "redis_"))}
    blank = {name: field.default for name, field in Settings.model_fields.items()}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aw-serve-")))
        urls = {"nats_url": stack.enter_context(nats_server(folder)).url}
        if find_program("redis-server"):
            urls["redis_url"] = stack.enter_context(redis_server(folder, "--appendonly", "yes")).url
        quiet = {"log_level": "warning"} if once and "log_level" not in given.model_fields_set else {}
        settings = Settings(**blank | kept | urls | quiet | {"stream_replicas": 1})
        sys.exit(0 if run(_demonstrate(settings, urls, once)) else 1)


def _first_agent(settings: Settings) -> tuple[str, str]:
    if not settings.packs:
        return settings.agent_id, "default"
    for pack in sorted(read_packs(settings.packs), key=lambda pack: bool(pack.faults)):
        for listing in pack.listings:
            return listing.agent_id, (listing.tenants if listing.file and listing.tenants else ["default"])[0]
    raise click.ClickException(f"{safe(settings.packs)} has no agent file (.yaml, .yml or .json)")


async def _demonstrate(settings: Settings, urls: dict[str, str], once: bool) -> bool:
    agent, tenant = _first_agent(settings)
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    serving = asyncio.create_task(serve(settings, stop=stop))
    sample = asyncio.create_task(_sample(settings, urls, agent, tenant, once))
    try:
        await asyncio.wait([serving, sample], return_when=asyncio.FIRST_COMPLETED)
        ok = sample.done() and sample.result()
        if not once:
            await asyncio.wait([serving])
        return ok or not once
    finally:
        stop.set()
        sample.cancel()
        await serving


async def _sample(settings: Settings, urls: dict[str, str], agent: str, tenant: str, once: bool) -> bool:
    root = settings.subjects[0]
    async with Client(urls["nats_url"], tenant=tenant, root=root) as client:
        response = await client.call(agent, SAMPLE)
    request = json.dumps({"target": agent, "input": {"user_text": SAMPLE}})
    click.echo(f"\nRequest, on {root}.request.v1:\n  {request}\n")
    body = json.dumps(response.model_dump(exclude_unset=True), indent=2, ensure_ascii=False)
    click.echo("Response:\n  " + safe(body, lines=True).replace("\n", "\n  "))
    if once:
        click.echo("\nWithout --once, it goes on serving and says how to call it.")
        return response.ok
    names = {"nats_url": "GREENTIC_EVENTS_NATS_URL", "redis_url": "GREENTIC_AW_REDIS_URL"}
    program = shlex.quote(sys.argv[0]) if Path(sys.argv[0]).name == "aw-serve" else "aw-serve"
    whom = safe(shlex.quote(agent)) + (f" --tenant {tenant}" if tenant != "default" else "")
    click.echo("\nServing until Ctrl-C. In another terminal:")
    click.echo("  export " + " ".join(f"{names[name]}={url}" for name, url in urls.items()))
    click.echo(f"  {program} call {whom} {shlex.quote(SAMPLE)}\n  {program} chat {whom}\n")
    return response.ok
