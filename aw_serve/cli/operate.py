"""`aw-serve setup` and `status`."""

import sys
from collections.abc import Awaitable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any

import click

from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream import topology as jetstream
from aw_bridge.jetstream.dead_letters import ensure_dead_letters
from aw_bridge.jetstream.objects import BUCKET, Objects
from aw_serve.cli import access
from aw_serve.cli.terminal import json_option, print_json, run
from aw_serve.dispatch.rules.settle import TOMBSTONE
from aw_serve.packs.folder import read_packs
from aw_serve.queries.status import read_status
from aw_serve.queries.text import counted, safe
from aw_serve.sessions.reconcile import reconcile
from aw_serve.settings import Settings
from aw_serve.telemetry import logs
from aw_serve.wiring import nats_access, open_record, open_stores, topology

_TENANTS_SHOWN = 10


@click.command()
@click.option("--restored", is_flag=True, help="Redis or the database has been restored: reconcile the two.")
def setup(restored: bool) -> None:
    """Create the streams, the consumer and the database's schema, then exit.

    It also creates the object store, if an agent in AW_SERVE_PACKS takes attachments.
    """
    settings = Settings()
    if restored and not (settings.database_url and settings.redis_url):
        raise click.UsageError("--restored needs AW_SERVE_DATABASE_URL and GREENTIC_AW_REDIS_URL")
    logs.configure(settings)
    names = topology(settings)

    async def create() -> None:
        async with access.nats(settings) as socket:
            if names.jetstream:
                queue = await jetstream.ensure_queue(socket, names)
                await ensure_dead_letters(socket, names)
                click.echo(
                    f"The streams {names.stream} and {names.dead} and the consumer {names.consumer} are ready."
                )
                for subject in queue.uncovered:
                    click.echo(f"They don't cover {subject}, which will be served in core mode.")
            else:
                click.echo("Core mode needs no stream for its requests.")
            if names.jetstream and _takes_attachments(settings):
                await Objects(socket).ensure(names.replicas)
                click.echo(f"The object store {BUCKET} is ready.")
            for stream, ensure in (
                (names.results, jetstream.ensure_results),
                (names.audit, partial(jetstream.ensure_audit, extend=True)),
            ):
                if stream:
                    await ensure(socket, names)
                    click.echo(f"The stream {stream} is ready.")

    run(create())
    run(_reconcile(settings) if restored else _set_up_database(settings))


async def _set_up_database(settings: Settings) -> None:
    if record := open_record(settings, may_migrate=True):
        async with aclosing(record):
            await record.check()
        click.echo("The database is ready.")


async def _reconcile(settings: Settings) -> None:
    async with access.redis(settings) as store:
        assert store.record
        await store.record.check()  # With no schema, this isn't the database that Redis went with.
        counts = await reconcile(store, store.record, TOMBSTONE)
    click.echo(
        f"Sessions in Redis, each to be loaded again from the database: {counts['sessions']}.\n"
        f"Open runs dropped, since the database knows that they went further: {counts['runs']}.\n"
        f"Sessions whose runs, turns and forgets in Redis the database now has too: {counts['copied']}.\n"
        f"Erased again in Redis, since they had been forgotten: {counted(counts['forgets'], 'session')},"
        f" and the facts of {counted(counts['users'], 'user')}."
    )
    if unreadable := counts["unreadable"]:
        click.echo(
            f"Left as they are, since they are damaged or a later release's: {counted(unreadable, 'session')}."
        )
    if left := counts["at work"]:
        raise click.ClickException(
            f"{counted(left, 'old run')} still had a lease: stop the replicas, and run this again"
        )


def _takes_attachments(settings: Settings) -> bool:
    packs = read_packs(settings.packs) if settings.packs else []
    return any(listing.spec and listing.spec.attachments for pack in packs for listing in pack.listings)


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the backlog by tenant, parked runs, dead letters and the servers' health. Exits 1 if a server fails.

    It works with no replica up. --json adds what each replica says of itself. With the ledger in memory it shows no
    tenants, and counts the requests that are set aside as in progress.
    """
    settings = Settings()
    nats_access(settings)

    async def gather() -> dict[str, Any]:
        async with AsyncExitStack() as stack:
            stores = await stack.enter_async_context(aclosing(open_stores(settings)))

            def connect() -> Awaitable[Socket]:
                return stack.enter_async_context(access.nats(settings))

            return await read_status(settings, connect, stores)

    found = run(gather())
    if as_json:
        print_json(found)
    else:
        for label, text in _status_lines(found):
            click.echo(f"{label:<14}{safe(text)}")
    servers = (found["nats"], found["redis"], found.get("database", "ok"))
    sys.exit(0 if all(server in ("ok", "not set") for server in servers) else 1)


def _tenant_lines(found: dict[str, Any]) -> list[tuple[str, str]]:
    counts, lines = [*found.get("tenants", {}).items()], []
    for tenant, count in counts[:_TENANTS_SHOWN]:
        terms = found["at_limit"].get(tenant)
        limit = "" if terms is None else f", at a limit ({terms})".removesuffix(" ()")
        lines.append(f"{tenant}: {count} waiting{limit}")
    if rest := counts[_TENANTS_SHOWN:]:
        lines.append(f"{len(rest)} more (see --json): {sum(count for _, count in rest)} waiting")
    return [("", line) for line in lines]


def _status_lines(found: dict[str, Any]) -> list[tuple[str, str]]:
    lines = [("NATS", found["nats"]), ("Redis", found["redis"])]
    if "database" in found:
        owed = found.get("record_owed")
        lag = (
            f"; {counted(owed, 'session')} to write, {found['record_lag_seconds']:.0f} s behind"
            if owed
            else ""
        )
        lines.append(("Database", found["database"] + lag))
    if "waiting" in found:
        age = (
            "" if found["oldest_seconds"] is None else f"; the oldest is {found['oldest_seconds']:.0f} s old"
        )
        dead = ", ".join(f"{count} {reason}" for reason, count in found["dead_letters"].items())
        lines += [
            ("Backlog", f"{found['waiting']} waiting, {found['in_progress']} in progress{age}"),
            *_tenant_lines(found),
            (
                "Replicas",
                "asking for work" if found["pulls"] else "none is asking for work: all are down or full",
            ),
            ("Dead letters", dead or "none"),
        ]
    if "parked" in found:
        lines += [("Parked runs", str(found["parked"])), *(("Warning", text) for text in found["warnings"])]
    for label, kind in (("Not reloaded", "packs"), ("Won't load", "broken")):
        faults = dict.fromkeys(fault for replica in found.get("replicas", ()) for fault in replica[kind])
        lines += [(label, fault) for fault in faults]
    return lines
