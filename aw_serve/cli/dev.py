"""`aw-serve dev`."""

import asyncio
import json
import shlex
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import click

from aw_bridge import Client
from aw_serve.cli.check import packs_option
from aw_serve.cli.deciding import login
from aw_serve.cli.process import run_replica
from aw_serve.local_servers import (
    find_program,
    killed_with_this_process,
    nats_server,
    own_folder,
    ports_for,
    redis_server,
)
from aw_serve.packs.folder import read_packs
from aw_serve.queries.text import safe
from aw_serve.replica import serve
from aw_serve.settings import OPTIONAL_STORES, Settings, variable_of

SAMPLE = "What is 2 + 2?"


@click.command()
@packs_option
@click.option("--once", is_flag=True, help="Exit after the sample request.")
@click.option("--no-sample", is_flag=True, help="Send no sample request: it is a real turn, tools and all.")
@click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Keep all data here, between starts.",
)
def dev(packs: Path | None, once: bool, no_sample: bool, keep: Path | None) -> None:
    """Serve on a private NATS, Redis and SQLite, with a console, and reload the packs when they change.

    It sends the first agent a sample request, which is a real turn. A packs folder gets the same ports each time,
    if they are free. The data goes when it stops, unless you give --keep.
    """
    if not find_program("nats-server"):
        raise click.ClickException(
            "install nats-server first: `apt install nats-server` or `brew install nats-server`"
        )
    if once and no_sample:
        raise click.UsageError("--once with --no-sample would do nothing")
    given = Settings(packs=packs) if packs else Settings()
    # The environment's addresses and credentials are for other servers, so they are dropped.
    kept = {name: value for name, value in given if not name.startswith(("nats_", "redis_", "database_"))}
    blank = {name: field.default for name, field in Settings.model_fields.items()}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aw-serve-")))
        folder = stack.enter_context(own_folder(keep)) if keep else scratch
        nats_port, redis_port, console_port = stack.enter_context(ports_for(given.packs or Path(), 3))
        servers = {"nats_url": stack.enter_context(nats_server(folder, port=nats_port, name="nats"))}
        if find_program("redis-server"):
            redis = redis_server(folder, "--appendonly", "yes", port=redis_port, name="redis")
            servers["redis_url"] = stack.enter_context(redis)
        stack.enter_context(killed_with_this_process([*servers.values()], scratch))
        urls = {name: server.url for name, server in servers.items()}
        urls["database_url"] = f"sqlite:///{quote(str(folder / 'record.db'))}"
        usual = {"reload": True, "console": f"127.0.0.1:{console_port}"} | (
            {"log_level": "warning"} if once else {}
        )
        usual = {name: value for name, value in usual.items() if name not in given.model_fields_set}
        settings = Settings(**blank | kept | urls | usual | {"stream_replicas": 1})
        sys.exit(0 if run_replica(_serve_with_sample(settings, urls, once, not no_sample)) else 1)


def _first_agent(settings: Settings) -> tuple[str, str]:
    if not settings.packs:
        return settings.agent_id, "default"
    for pack in sorted(read_packs(settings.packs), key=lambda pack: bool(pack.faults)):
        for listing in pack.listings:
            return listing.agent_id, (listing.tenants if listing.file and listing.tenants else ["default"])[0]
    raise click.ClickException(f"{safe(settings.packs)} has no agent file (.yaml, .yml or .json)")


async def _serve_with_sample(settings: Settings, urls: dict[str, str], once: bool, sample: bool) -> bool:
    agent, tenant = _first_agent(settings)
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def show() -> bool:
        ok = not sample or await _sample(urls["nats_url"], settings.subjects[0], agent, tenant)
        if once:
            click.echo("\nWithout --once, it goes on serving and says how to call it.")
            return ok
        streams = {
            name: value for name in OPTIONAL_STORES if isinstance(value := getattr(settings, name), str)
        }
        packs = {"packs": str(settings.packs.resolve())} if settings.packs else {}
        _say_how_to_call(urls | streams | packs, agent, tenant)
        await _serve_console(settings, stop)
        return await stop.wait()

    serving, showing = asyncio.create_task(serve(settings, stop=stop)), asyncio.create_task(show())
    try:
        await asyncio.wait([serving, showing], return_when=asyncio.FIRST_COMPLETED)
        return showing.result() if showing.done() else not once
    finally:
        stop.set()
        showing.cancel()
        await serving


async def _serve_console(settings: Settings, stop: asyncio.Event) -> None:
    if not settings.redis_url:
        return click.echo("There is no console, since that needs redis-server.\n")
    from aw_serve.console.server import listen, serve_console
    from aw_serve.console.users import User, hash_of
    from aw_serve.console.users_file import Users, new_token

    users = Users(settings.console_users, [User(login(), "operator", hash_of(token := new_token()))])
    with listen(settings.console) as listener:
        host, port = listener.getsockname()[:2]
        host = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        click.echo("Or open the console. The link signs you in, and its token works for the API:")
        click.echo(f"  http://{host}:{port}/sign-in?token={token}\n")
        return await serve_console(settings, users, listener, stop, link_signs_in=True)


async def _sample(url: str, root: str, agent: str, tenant: str) -> bool:
    async with Client(url, tenant=tenant, root=root) as client:
        response = await client.call(agent, SAMPLE)
    request = json.dumps({"target": agent, "input": {"user_text": SAMPLE}})
    click.echo(f"\nRequest, on {root}.request.v1:\n  {request}\n")
    body = json.dumps(response.model_dump(exclude_unset=True), indent=2, ensure_ascii=False)
    click.echo("Response:\n  " + safe(body, lines=True).replace("\n", "\n  "))
    return response.ok


def _say_how_to_call(urls: dict[str, str], agent: str, tenant: str) -> None:
    program = shlex.quote(sys.argv[0]) if Path(sys.argv[0]).name == "aw-serve" else "aw-serve"
    whom = safe(shlex.quote(agent)) + (f" --tenant {tenant}" if tenant != "default" else "")
    click.echo("\nServing until Ctrl-C. In another terminal:")
    click.echo(
        "  export " + " ".join(f"{variable_of(name)}={shlex.quote(url)}" for name, url in urls.items())
    )
    click.echo(f"  {program} call {whom} {shlex.quote(SAMPLE)}\n  {program} chat {whom}\n")
