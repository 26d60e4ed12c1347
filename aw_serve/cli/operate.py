"""`aw-serve setup`, `status` and `forget`."""

import asyncio
import sys
from dataclasses import asdict
from typing import Any

import click

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.roll_call import call_roll
from aw_bridge.jetstream import topology as jetstream
from aw_bridge.jetstream.dead_letters import DeadLetters
from aw_bridge.jetstream.objects import BUCKET, Objects
from aw_ledger.errors import LedgerDamaged, LedgerUnavailable
from aw_serve.cli import access
from aw_serve.cli.terminal import env_option, json_option, print_json, run, safe, tenant_option
from aw_serve.packs.folder import read_packs
from aw_serve.sessions.queries import listed_runs
from aw_serve.settings import Settings, SettingsError
from aw_serve.telemetry import logs
from aw_serve.tenants.tenants import Tenants
from aw_serve.wiring import nats_access, topology

_TENANTS_SHOWN = 10


@click.command()
def setup() -> None:
    """Create the streams and the consumer, then exit."""
    settings = Settings()
    logs.configure(settings)
    names = topology(settings)

    async def create() -> None:
        async with access.nats(settings) as socket:
            if names.jetstream:
                queue = await jetstream.ensure_queue(socket, names)
                await jetstream.ensure_dead_letters(socket, names)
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
                (names.audit, jetstream.ensure_audit),
            ):
                if stream:
                    await ensure(socket, names)
                    click.echo(f"The stream {stream} is ready.")

    run(create())


def _takes_attachments(settings: Settings) -> bool:
    packs = read_packs(settings.packs) if settings.packs else []
    return any(listing.spec and listing.spec.attachments for pack in packs for listing in pack.listings)


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the backlog by tenant, parked runs, dead letters and the servers' health. Exits 1 if a server fails."""
    settings = Settings()
    nats_access(settings)

    async def gather() -> dict[str, Any]:
        nats, redis = await asyncio.gather(_nats_status(settings), _redis_status(settings))
        found = nats | redis
        if "waiting" in found and found["redis"] == "ok":
            await _add_tenants(settings, found)
        for replica in found.get("replicas", ()):  # A server that works for us may not work for them.
            for server in ("nats", "redis"):
                if replica[server] and found[server] in ("ok", "not set"):
                    found[server] = f"on {replica['replica']}: {replica[server][0]}"
        return found

    found = run(gather())
    if as_json:
        print_json(found)
    else:
        for label, text in _status_lines(found):
            click.echo(f"{label:<14}{safe(text)}")
    sys.exit(0 if found["nats"] == "ok" and found["redis"] in ("ok", "not set") else 1)


async def _nats_status(settings: Settings) -> dict[str, Any]:
    names = topology(settings)
    try:
        async with access.nats(settings) as socket:
            replicas = [asdict(standing) async for standing in call_roll(socket, names.roll_call, 0.75)]
            if not names.jetstream:
                return {"nats": "ok", "replicas": replicas}
            backlog = await jetstream.backlog(socket, names)
            if backlog is None:
                return {
                    "nats": f"there is no consumer {names.consumer} on {names.stream}; run `aw-serve setup`"
                }
            letters = DeadLetters(socket, names)
            lacking = (
                f"there is no stream {names.dead}, so dead letters are only logged; run `aw-serve setup`"
            )
            return {
                "nats": backlog.fault or ("ok" if await letters.exist() else lacking),
                "replicas": replicas,
                "waiting": backlog.waiting,
                "in_progress": backlog.in_progress,
                "oldest_seconds": backlog.oldest_seconds,
                "pulls": backlog.pulls,
                "dead_letters": await letters.counts(),
            }
    except Unavailable as error:
        return {"nats": str(error)}


async def _redis_status(settings: Settings) -> dict[str, Any]:
    if settings.redis_url is None:
        return {"redis": "not set"}
    try:
        async with access.redis(settings) as store:
            await store.ledger.check()
            parked = len([run_id async for run_id in listed_runs(store.ledger, "parked")])
            return {"redis": "ok", "parked": parked, "warnings": await store.ledger.warnings()}
    except (LedgerUnavailable, LedgerDamaged) as error:
        return {"redis": f"can't use Redis: {error}"}


async def _add_tenants(settings: Settings, found: dict[str, Any]) -> None:
    """NATS counts a request that is set aside as in progress. The two servers are asked together, so as to agree."""
    try:
        async with access.nats(settings) as socket, access.redis(settings) as store:
            backlog, queued = await asyncio.gather(
                jetstream.backlog(socket, topology(settings)), store.ledger.backlog.queued()
            )
    except (Unavailable, LedgerUnavailable, LedgerDamaged) as error:
        found["warnings"].append(f"can't read the backlog by tenant: {error}")
        return
    longest_first = sorted(queued.items(), key=lambda item: -item[1].requests)
    found["tenants"] = {tenant: waiting.requests for tenant, waiting in longest_first}
    found["at_limit"] = {tenant: "" for tenant, waiting in longest_first if waiting.at_limit}
    if backlog:
        aside = min(sum(found["tenants"].values()), backlog.in_progress)
        found["waiting"], found["in_progress"] = backlog.waiting + aside, backlog.in_progress - aside
    try:
        if settings.tenants:
            tenants = Tenants(settings.tenants)
            found["at_limit"] = {tenant: tenants.describe(tenant) for tenant in found["at_limit"]}
    except SettingsError as error:
        found["warnings"].append(f"{error}. No replica can start with it")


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
    return lines


@click.command()
@click.argument("session", required=False)
@click.option("--user", metavar="USER_ID", help="Erase the facts that were saved about this user.")
@tenant_option
@env_option
def forget(session: str | None, user: str | None, tenant: str, env: str) -> None:
    """Cancel SESSION's turn, and erase its history, memory, journals, results, attachments and dead letters."""
    if session is None and user is None:
        raise click.UsageError("give a SESSION, --user or both")
    settings = Settings()
    client = access.client(settings, tenant, env, timeout=60)

    async def erase() -> None:
        async with access.nats(settings) as socket, client:
            forgotten = await client.forget(session, user_id=user)
            letters, count = DeadLetters(socket, topology(settings)), 0
            if settings.jetstream and session is not None:
                async for dead in letters.newest_first():
                    if (dead.tenant, dead.env, dead.session_id) == (tenant, env, session):
                        await letters.delete(dead.number)
                        count += 1
        if not forgotten and not count:
            where = f"tenant {tenant}, env {env}"
            raise click.ClickException(
                f"nothing is stored for that {'session' if session else 'user'} in {where}; check --tenant and --env"
            )
        click.echo(f"Forgotten. Dead letters erased: {count}.")
        if user is not None:
            click.echo(
                "The user's other sessions stay, and may quote the facts. Forget each by its id.", err=True
            )

    run(erase())
