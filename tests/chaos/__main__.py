import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click
import uvloop

from tests.chaos.fleet import Fleet
from tests.chaos.sabotage import SABOTAGES
from tests.chaos.servers import Replicated, Single
from tests.chaos.stories import STORIES
from tests.chaos.storm import DATABASE_FAULTS, PROVIDER_FAULTS, Plan, Storm

KINDS = sorted(
    {
        *Fleet.FAULTS,
        *PROVIDER_FAULTS,
        *DATABASE_FAULTS,
        *Replicated.NATS_FAULTS,
        *Replicated.REDIS_FAULTS,
        *Single.REDIS_FAULTS,
    }
)


@click.command(context_settings={"show_default": True})
@click.option("--dispatches", type=click.IntRange(1, 200_000), default=10_000, help="At least so many.")
@click.option("--faults", type=click.IntRange(0, 2000), default=100)
@click.option("--seed", default=1, help="Fixes the load and the faults, though not their timing.")
@click.option("--replicated", is_flag=True, help="Three NATS servers, and Redis under Sentinel.")
@click.option("--rate", type=click.FloatRange(1, 200), default=30, help="New sessions a second.")
@click.option(
    "--slots", type=click.IntRange(1), default=256, help="For each replica. With 4, a backlog forms."
)
@click.option("--story", "stories", type=click.Choice([*STORIES]), multiple=True, help="Only these.")
@click.option("--fault", "kinds", type=click.Choice(KINDS), multiple=True, help="Only these.")
@click.option("--database", is_flag=True, help="The replicas keep a record in PostgreSQL, which fails too.")
@click.option("--notify", is_flag=True, help="The replicas send notifications to a webhook, which fails too.")
@click.option("--proceed", is_flag=True, help="The replicas go on without Redis while it is away.")
@click.option("--upgrade-from", metavar="COMMIT", help="Begin on that release, and upgrade under load.")
@click.option("--steady-nats", is_flag=True, help="Spare NATS, so that callers must hear every response.")
@click.option(
    "--patience",
    type=click.FloatRange(1, 3600),
    default=600,
    help="Seconds, before a session counts as stuck.",
)
@click.option("--sabotage", type=click.Choice([*SABOTAGES]), help="Switch a safeguard off.")
def main(**options):
    """Load three replicas while they and their servers fail, then check the promises."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it stops its servers
    folder = Path(tempfile.mkdtemp(prefix="aw-chaos-"))
    click.echo(f"The logs are in {folder}, and stay there if a promise is broken.", err=True)
    storm = Storm(folder, Plan(**options), lambda line: click.echo(line, err=True))
    figures, failed = uvloop.run(storm.run())
    for name, count in figures.items():
        click.echo(f"{name:<45}{count:>7}")
    for name, found in failed.items():
        click.echo(f"{name:<45}{len(found):>7}")
    if any(failed.values()):
        sys.exit(f"A promise was broken: see {folder / 'broken.txt'}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main(prog_name="scripts/chaos")
