"""The `aw-serve` command."""

import importlib
import sys

import click

from aw_bridge.connection.errors import Unavailable
from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_serve.cli.process import run_replica
from aw_serve.queries.text import safe
from aw_serve.record.values import NeedsDatabase, RecordUnavailable
from aw_serve.replica import serve
from aw_serve.settings import SettingsError

_MODULES = {
    "init": "init",
    "dev": "dev",
    "console": "console",
    "call": "talk",
    "chat": "talk",
    "history": "sessions",
    "complete": "sessions",
    "take-over": "sessions",
    "say": "sessions",
    "hand-back": "sessions",
    "check": "check",
    "schema": "schemas",
    "setup": "operate",
    "status": "operate",
    "usage": "usage",
    "runs": "runs",
    "eval": "evals",
    "dead": "dead",
    "forget": "privacy",
    "export": "privacy",
}


class _Commands(click.Group):
    """Imports a command only when it is used, so that a replica starts sooner."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if not (module := _MODULES.get(cmd_name)):
            return None
        names = vars(importlib.import_module(f"aw_serve.cli.{module}")).values()
        return next(each for each in names if isinstance(each, click.Command) and each.name == cmd_name)


@click.group(
    cls=_Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="aw-serve")
@click.pass_context
def command(ctx: click.Context) -> None:
    """Answer agent requests over NATS. With no command, serve by the settings in the environment."""
    if ctx.invoked_subcommand is None:
        run_replica(serve())


def main() -> None:
    try:
        command(prog_name="aw-serve")
    except (SettingsError, Unavailable, NeedsDatabase) as error:
        sys.exit(f"aw-serve: {safe(error)}")
    except RecordUnavailable as error:
        sys.exit(f"aw-serve: can't use the database: {safe(error)}")
    except TimeoutError as error:
        sys.exit(f"aw-serve: {safe(error)}. See `aw-serve status`.")
    except (LedgerUnavailable, LedgerDamaged, LaterFormat) as error:
        sys.exit(f"aw-serve: can't use Redis: {safe(error)}")
