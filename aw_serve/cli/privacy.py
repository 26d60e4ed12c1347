"""`aw-serve export` and `aw-serve forget`."""

import sys

import click

from aw_bridge.protocol.responses import Erasure
from aw_runtime.core.codec import Unreadable
from aw_serve.cli import access
from aw_serve.cli.deciding import by_option
from aw_serve.cli.terminal import env_option, json_option, print_json, run, tenant_option
from aw_serve.queries.export import Export
from aw_serve.queries.text import safe
from aw_serve.settings import Settings
from aw_serve.streams.search import StreamSearch
from aw_serve.wiring import topology

user_option = click.option("--user", "--user-id", "user", metavar="ID", help="An input.user_id.")


def _nothing_stored(session: str | None, tenant: str, env: str) -> click.ClickException:
    what, where = "session" if session else "user", f"tenant {tenant}, env {env}"
    advice = "check --tenant and --env" + ", or give a user's id with --user" * bool(session)
    return click.ClickException(f"nothing is stored for that {what} in {where}; {advice}")


@click.command()
@click.option("--session")
@user_option
@tenant_option
@env_option
def export(session: str | None, user: str | None, tenant: str, env: str) -> None:
    """Print all that is kept of a session or a user, as JSON lines."""
    if bool(session) == bool(user):
        raise click.UsageError("give either --session or --user")
    settings, left_out = Settings(), dict[str, str]()

    async def write() -> int:
        count = 0
        async with access.redis(settings) as store, access.nats(settings) as socket:
            lines = Export(settings, store.stores, StreamSearch(topology(settings)), socket).lines(
                tenant, env, session, user
            )
            async for line in lines:
                print_json(line, indent=None)
                left_out.update({line["place"]: line["why"]} if line["kind"] == "not_exported" else {})
                count += 1
        return count

    try:
        count = run(write())
    except Unreadable as error:
        raise click.ClickException(f"the history can't be read: {safe(error)}") from None
    if not count:
        raise _nothing_stored(session, tenant, env)
    _exit_if_incomplete("exported", left_out)


@click.command()
@click.argument("session", required=False)
@click.option("--session", "named", help="The same as SESSION.")
@user_option
@tenant_option
@env_option
@by_option
@json_option
def forget(
    session: str | None, named: str | None, user: str | None, tenant: str, env: str, by: str, as_json: bool
) -> None:
    """Cancel and erase SESSION, or all that a user has in any session. Given both, it erases all of both.

    It needs a replica. It exits with 1 if there was nothing to erase, or if something is left.
    """
    if "" in (session, named, user):
        raise click.UsageError("an id can't be empty")
    if (session := session or named) is None and user is None:
        raise click.UsageError("give a SESSION, --user or both")
    client = access.client(Settings(), tenant, env, timeout=60)

    async def erase() -> Erasure:
        async with client:
            return await client.erase(session, user_id=user, by=by)

    erasure = run(erase())
    if as_json:
        print_json(erasure.model_dump())
    elif erasure.forgotten:
        counts = (
            f"{name.replace('_', ' ').capitalize()} erased: {n}." for name, n in erasure.erased.items() if n
        )
        click.echo(" ".join(["Forgotten.", *counts]))
    _exit_if_incomplete("erased", erasure.not_erased)
    if not erasure.forgotten:
        raise _nothing_stored(session, tenant, env)


def _exit_if_incomplete(done: str, left: dict[str, str]) -> None:
    for place, why in left.items():
        click.echo(f"Not {done}: {place}, since {safe(why)}.", err=True)
    if left:
        sys.exit(1)
