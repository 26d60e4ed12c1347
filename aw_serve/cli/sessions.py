"""The commands that read a session or act in it: `history`, `complete`, `take-over`, `say` and `hand-back`."""

from collections.abc import Awaitable, Callable
from functools import wraps

import click

from aw_bridge import Client, Response
from aw_bridge.protocol.responses import HistoryTurn
from aw_digits import loads
from aw_runtime.core.tokens import read_token
from aw_serve.cli import access
from aw_serve.cli.deciding import by_option
from aw_serve.cli.printer import Printer
from aw_serve.cli.terminal import env_option, json_option, print_json, run, tenant_option, timeout_option
from aw_serve.queries.text import safe
from aw_serve.settings import Settings


@click.command()
@click.argument("session")
@click.option("--limit", type=click.IntRange(1, 200), default=50, show_default=True)
@click.option("--before", type=click.IntRange(1), metavar="NUMBER", help="Only turns before this one.")
@tenant_option
@env_option
@json_option
def history(session: str, limit: int, before: int | None, tenant: str, env: str, as_json: bool) -> None:
    """Show SESSION's last turns, oldest first.

    It needs a replica.
    """

    async def read() -> list[HistoryTurn]:
        async with access.client(Settings(), tenant, env, timeout=30) as client:
            return await client.history(session, limit=limit, before=before)

    turns = run(read())
    if as_json:
        return print_json([turn.model_dump(exclude_unset=True) for turn in turns])
    for turn in turns:
        if turn.by:
            did = f": {turn.reply}" if turn.reply else " took over or handed back"
            click.echo(f"{turn.number:>4}  staff  {safe(turn.by + did)}")
        else:
            click.echo(f"{turn.number:>4}  user   {safe(turn.user)}\n      agent  {safe(turn.reply)}")
    return None if turns else click.echo(f"That session has no turns in tenant {tenant}, env {env}.")


@click.command()
@click.argument("token")
@click.option("--result", metavar="JSON", help="The call's result.")
@click.option("--error", metavar="TEXT", help="Why it failed, for the model.")
@timeout_option
@json_option
def complete(token: str, result: str | None, error: str | None, timeout: float, as_json: bool) -> None:
    """Give the call that waits under TOKEN its result, as its webhook would."""
    if (result is None) == (error is None):
        raise click.UsageError("give one of --result and --error")
    if not (named := read_token(token)):
        raise click.UsageError("TOKEN is a tool's ctx.wait_token, which starts with awt_")
    try:
        value, printer = loads(result or "null"), Printer(as_json)
    except ValueError:
        raise click.UsageError("--result takes JSON, such as '\"done\"'") from None

    async def send(tenant: str, env: str) -> Response:
        async with access.client(Settings(), tenant, env, timeout) as client:
            return await client.complete(token, value, error=error, on_event=printer.on_event)

    printer.finish_and_exit(run(send(named.tenant, named.env)))


def _staff_command(command: Callable[..., Awaitable[Response]]) -> click.Command:
    """Make a command of a function that takes a client, and what a member of staff has typed."""

    @wraps(command)
    def act(tenant: str, env: str, as_json: bool, **given: str) -> None:
        async def send() -> Response:
            async with access.client(Settings(), tenant, env, timeout=120) as client:
                return await command(client, **given)

        Printer(as_json).finish_and_exit(run(send()))

    return click.command()(by_option(tenant_option(env_option(json_option(act)))))


@_staff_command
@click.argument("session")
async def take_over(client: Client, session: str, by: str) -> Response:
    """Take SESSION over from its agent. Its messages are then only stored."""
    if (await client.status(session)).state == "idle" and not await client.history(session, limit=1):
        raise click.ClickException("that session has no turns in this tenant and env")
    return await client.take_over(session, by=by)


@_staff_command
@click.argument("session")
@click.argument("text")
def say(client: Client, session: str, text: str, by: str) -> Awaitable[Response]:
    """Answer in SESSION, which a person has."""
    return client.say(session, text, by=by)


@_staff_command
@click.argument("session")
def hand_back(client: Client, session: str, by: str) -> Awaitable[Response]:
    """Give SESSION back to its agent."""
    return client.hand_back(session, by=by)
