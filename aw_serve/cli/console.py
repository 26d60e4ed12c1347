"""`aw-serve console`."""

import asyncio
import signal
from pathlib import Path
from typing import get_args

import click

from aw_serve.cli.terminal import run
from aw_serve.console.users import Role
from aw_serve.console.users_file import Users, add_user
from aw_serve.packs.fault import PackFault
from aw_serve.queries.text import safe
from aw_serve.settings import Settings, SettingsError
from aw_serve.telemetry import logs


def _users_file(settings: Settings) -> Path:
    if not settings.console_users:
        raise SettingsError(
            "AW_SERVE_CONSOLE_USERS: set it to a file, and add a user with `aw-serve console add-user NAME --role ROLE`"
        )
    return settings.console_users


@click.group(invoke_without_command=True)
@click.pass_context
def console(ctx: click.Context) -> None:
    """Serve the web console and the HTTP API."""
    if ctx.invoked_subcommand:
        return
    settings = Settings()
    users = Users(_users_file(settings))
    logs.configure(settings)

    async def serve() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        from aw_serve.console.server import listen, serve_console

        with listen(settings.console) as listener:
            await serve_console(settings, users, listener, stop)

    run(serve())


@console.command("add-user")
@click.argument("name")
@click.option("--role", type=click.Choice(get_args(Role)), required=True)
@click.option(
    "--tenant",
    "tenants",
    multiple=True,
    help="A tenant that the user may see. May be repeated. Default: all, or with --replace their current ones.",
)
@click.option(
    "--group", "groups", multiple=True, help="A group that approval rules may name. May be repeated."
)
@click.option("--replace", is_flag=True, help="Replace a user of that name, whose old token stops working.")
def add(name: str, role: Role, tenants: tuple[str, ...], groups: tuple[str, ...], replace: bool) -> None:
    """Add a user to AW_SERVE_CONSOLE_USERS, and print their token. Only its hash is kept."""
    path = _users_file(Settings())
    if any("," in group and "=" not in group for group in groups):  # An LDAP name has both.
        raise click.UsageError("give --group once for each group")
    try:
        click.echo(add_user(path, name, role, tenants, groups, replace=replace))
    except PackFault as fault:
        raise click.ClickException(safe(fault)) from None
    except OSError as error:
        raise click.ClickException(f"can't write {safe(path)}: {error.strerror}") from None
