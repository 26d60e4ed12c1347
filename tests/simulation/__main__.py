import gc
import json
import os
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path

import click

from tests.simulation.scheduler import Scheduler
from tests.simulation.takeover import take_over


@click.command(context_settings={"show_default": True})
@click.option(
    "--seed", default=1, help="Fixes everything: the settings, the load, the faults and all timing."
)
@click.option("--dispatches", type=click.IntRange(1), default=5000, help="At least so many.")
@click.option("--faults", type=click.IntRange(0), default=50)
@click.option("--story", "stories", multiple=True, help="Only these, whatever the seed would choose.")
@click.option("--fault", "kinds", multiple=True, help="Only these, whatever the seed would choose.")
@click.option("--set", "settings", multiple=True, help="Another part of the plan, such as slots=4.")
@click.option("--sabotage", help="Switch a safeguard off.")
@click.option("--verbose", is_flag=True, help="Name each fault as it begins.")
def main(seed, dispatches, faults, settings, verbose, **given):
    """Run real replicas on virtual time while they and their servers fail, then check the promises."""
    folder, scheduler = Path(tempfile.mkdtemp(prefix="aw-simulation-")), Scheduler()
    take_over(scheduler, seed)
    from tests.simulation.choices import choose
    from tests.simulation.simulation import Simulation

    given = {name: value for name, value in given.items() if value}
    given |= {name: json.loads(value) for name, _, value in (each.partition("=") for each in settings)}
    try:
        plan, conditions = choose(seed, dispatches, faults, **given)
    except (TypeError, ValueError) as error:
        raise click.UsageError(str(error)) from None
    click.echo(f"{plan}\n{conditions}", err=True)
    simulation = Simulation(
        scheduler, folder, plan, conditions, lambda line: verbose and click.echo(line, err=True)
    )
    gc.set_threshold(50_000, 20, 100)
    figures, failed = scheduler.run(simulation.run())
    if broken := [name for name, found in failed.items() if found]:
        click.echo((folder / "broken.txt").read_text(), err=True)
        click.echo(f"To repeat this: {shlex.join(['./scripts/simulate', *sys.argv[1:]])}", err=True)
    shutil.rmtree(folder)
    figures["dispatches for each second of CPU"] = round(figures["dispatches"] / time.process_time())
    click.echo("\n".join(f"{name:<45}{count:>7}" for name, count in figures.items()), err=True)
    counts = {"seed": seed, "dispatches": figures["dispatches"], "faults": figures["faults"]}
    click.echo(json.dumps(counts | {"failed": broken, "trace": simulation.network.trace.hexdigest()}))
    os._exit(bool(broken))  # An ordinary exit would wake the killed processes' tasks, to close them.


if __name__ == "__main__":
    if os.getenv("PYTHONHASHSEED") != "0":  # It decides the order of each set of strings.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    main(prog_name="scripts/simulate")
