import json
from functools import update_wrapper
from pathlib import Path

import click
import uvloop

from bench import measures
from bench.chart import chart
from bench.greentic import greentic
from bench.realistic import langgraph
from bench.sizes import sizes

FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command()
@click.option(
    "--only", type=click.Choice(list(measures.MEASURES)), multiple=True, help="Default: all of them."
)
@click.option("--peers", is_flag=True, help="Also install and measure LangGraph.")
@click.option(
    "--greentic", "beside_greentic", is_flag=True, help="Only build Greentic's worker, and compare."
)
@click.option(
    "--scale", type=click.FloatRange(0.01, 1), default=1.0, help="Shrink the counts, for a quick look."
)
@click.option(
    "--conversations",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Measure only the stores' sizes for these: gzipped JSON, with a `policy` and `conversations` of `messages`.",
)
@click.option("--json", "json_path", type=FILE, help="Write the figures here.")
@click.option("--chart", "chart_path", type=FILE, help="Write an SVG chart of the realistic turn here.")
def main(
    only: tuple[str, ...],
    peers: bool,
    beside_greentic: bool,
    scale: float,
    conversations: Path | None,
    json_path: Path | None,
    chart_path: Path | None,
) -> None:
    """Measure aw-serve beside other clients, on servers of its own."""
    chosen = [measures.MEASURES[name] for name in only or measures.MEASURES] + [langgraph] * peers
    if beside_greentic:
        chosen = [greentic]
    if conversations:
        chosen = [update_wrapper(lambda _: sizes(conversations), sizes)]
    figures: measures.Figures = {}
    for number, measure in enumerate(chosen, 1):
        click.echo(f"[{number}/{len(chosen)}] {measure.__name__}", err=True)
        for name, value in uvloop.run(measure(scale)).items():
            figures[name] = value
            click.echo(f"{name:<70}{value:>10,.{0 if value >= 100 else 1 if value >= 10 else 2}f}")
    if json_path:
        json_path.write_text(json.dumps(figures, indent=2, ensure_ascii=False) + "\n")
    if chart_path:
        chart_path.write_text(chart(figures))


main(prog_name="scripts/bench")
