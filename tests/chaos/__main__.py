import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

import click

from tests.chaos.fleet import FAULTS
from tests.chaos.storm import storm


@click.command()
@click.option("--dispatches", type=click.IntRange(1, 100_000), default=10_000, show_default=True)
@click.option("--faults", type=click.IntRange(1, 1000), default=105, show_default=True)
@click.option(
    "--seed", default=1, show_default=True, help="Fixes the load and the faults, though not their timing."
)
@click.option(
    "--slots",
    type=click.IntRange(1),
    default=256,
    show_default=True,
    help="For each replica. With 4, a backlog forms.",
)
@click.option("--sabotage", type=click.Choice(["fencing", "intent"]), help="Switch a safeguard off.")
@click.option("--kill-nats", is_flag=True, help="Also stop NATS with SIGKILL, not only with SIGTERM.")
def main(kill_nats, **options):
    """Load three replicas while killing, stalling and cutting them off, then check the promises."""
    options["kinds"] = FAULTS + ("kill_nats",) * kill_nats
    folder = Path(tempfile.mkdtemp(prefix="aw-chaos-"))
    figures, violations = asyncio.run(storm(folder, **options, tell=lambda line: click.echo(line, err=True)))
    for name, count in (figures | violations).items():
        click.echo(f"{name:<40}{count:>7}")
    if any(violations.values()):
        sys.exit(f"A promise was broken. The logs are in {folder}")
    shutil.rmtree(folder)


main(prog_name="scripts/chaos")
