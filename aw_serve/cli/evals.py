"""`aw-serve eval`, and `aw-serve runs rerun`."""

import asyncio
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, fields
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

import click
import structlog

from aw_bridge.jetstream.objects import Objects
from aw_runtime.core.messages import Attachment
from aw_serve.cli import access
from aw_serve.cli.check import packs_in, packs_option
from aw_serve.cli.filters import search_options
from aw_serve.cli.terminal import json_option, print_json, run
from aw_serve.evals.batch import Batch
from aw_serve.evals.case_runner import Attempt, CaseRunner
from aw_serve.evals.cases import FiledCase, read_cases
from aw_serve.evals.recording import NoReplay, Recording
from aw_serve.evals.reports import CasesReport, ReplayReport
from aw_serve.evals.saving import case_text, file_name_for
from aw_serve.evals.sealed import SealedPacks, sealed_packs
from aw_serve.evals.sources import Exported, Selection, Stored
from aw_serve.evals.verdicts import Options, Replayed, replay_turn
from aw_serve.packs.fault import PackFault
from aw_serve.packs.folder import CASES
from aw_serve.packs.listing import Directory, PackFiles
from aw_serve.queries.text import safe
from aw_serve.record.values import Search
from aw_serve.settings import Settings

T = TypeVar("T")
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_PROGRESS_LINES = 10
judge_option = click.option(
    "--judge",
    default="",
    metavar="MODEL",
    help="A model of the agent's provider, PROVIDER:MODEL, or an agent whose model to use.",
)
live_option = click.option("--live-reads", is_flag=True, help="Really make the reads that have no record.")
as_option = click.option(
    "--as", "stand_in", default="", metavar="AGENT", help="Put the turns to this agent instead."
)


@click.group("eval")
def evals() -> None:
    """Try agents with their real models. No tool with an effect is called, and nothing is stored."""


@dataclass(frozen=True, slots=True)
class Common:
    packs: Path | None
    as_json: bool
    junit: Path | None
    html: Path | None
    max_cost: float | None
    concurrency: int


def _common_options(command: Callable[..., None]) -> Callable[..., None]:
    @packs_option
    @json_option
    @click.option("--junit", type=_FILE, help="Write JUnit's XML here.")
    @click.option("--html", type=_FILE, help="Write the report here.")
    @click.option(
        "--max-cost", type=click.FloatRange(0, min_open=True), metavar="USD", help="Stop once this is spent."
    )
    @click.option(
        "--concurrency", type=click.IntRange(1, 256), default=8, show_default=True, help="Turns at a time."
    )
    @wraps(command)
    def with_common(**given: Any) -> None:
        common = Common(*(given.pop(field.name) for field in fields(Common)))
        for path in (path for path in (common.junit, common.html) if path and not path.parent.is_dir()):
            raise click.UsageError(f"there is no folder {safe(path.parent)}")  # Before anything is spent
        command(common, **given)

    return with_common


@evals.command()
@search_options
@click.option("--limit", type=click.IntRange(1), help="Only the newest so many.")
@click.option("--sample", type=click.IntRange(1), help="Only so many, spread over all that match.")
@click.option(
    "--from",
    "export",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Read what `aw-serve export` printed, and use no server.",
)
@click.option(
    "--max-changed",
    type=click.FloatRange(0, 100),
    default=0,
    metavar="PERCENT",
    help="Exit with 1 if more than this have changed or failed.",
)
@click.option(
    "--baseline",
    is_flag=True,
    help="Also replay with the recorded settings, to see how much the model varies.",
)
@live_option
@as_option
@judge_option
@_common_options
def replay(
    common: Common,
    search: Search,
    parked: bool,
    limit: int | None,
    sample: int | None,
    export: Path | None,
    max_changed: float,
    stand_in: str,
    **more: Any,
) -> None:
    """Put recorded turns to the agents as they are now, and report what they would do differently."""

    options = Options(agent=stand_in, in_place_of=search.agent or "", **more)

    async def work(packs: SealedPacks, stack: AsyncExitStack) -> ReplayReport:
        source = _exported(export) if export else await _stored(stack)
        if not (run_ids := await source.select(Selection(search, parked, limit, sample))):
            raise click.ClickException("no recorded turn matches")
        with _batch(common, len(run_ids)) as batch:
            await batch.run(source.recordings(run_ids), partial(replay_turn, packs, options))
        return ReplayReport(batch.partial, batch.spent, batch.results, len(run_ids), max_changed)

    _finish(common, _sealed(packs_in(common.packs), work))


@evals.command()
@click.option(
    "--repeat", type=click.IntRange(1, 1000), default=1, help="Run each so often, and give its pass rate."
)
@click.option("--agent", default="", help="Only this agent's.")
@click.option("-k", "words", default="", metavar="TEXT", help="Only those whose name has this.")
@judge_option
@_common_options
def cases(common: Common, repeat: int, agent: str, words: str, judge: str) -> None:
    """Run the cases in each pack's `evals` folder."""
    files, chosen = packs_in(common.packs), list[FiledCase]()
    for found, faults in map(read_cases, files):
        if faults:
            raise click.ClickException("\n".join(map(safe, faults)))
        chosen += [
            each
            for each in found
            if agent in ("", each.case.agent) and words.casefold() in each.case.name.casefold()
        ]
    if not chosen:
        raise click.ClickException(
            "no case matches" if agent or words else f"no pack has a case in its folder `{CASES}`"
        )

    async def work(packs: SealedPacks, _: AsyncExitStack) -> CasesReport:
        async def each_attempt() -> AsyncIterator[CaseRunner]:
            for filed in chosen * repeat:
                yield CaseRunner(packs, filed, judge)

        for filed in chosen:
            await CaseRunner(packs, filed).agent()  # Any fault shows before anything is spent.
        batch: Batch[Attempt]
        with _batch(common, len(chosen) * repeat) as batch:
            await batch.run(each_attempt(), CaseRunner.run)
        return CasesReport(batch.partial, batch.spent, chosen, batch.results)

    _finish(common, _sealed(files, work))


@evals.command()
@click.argument("run_id")
@click.option("--name", default="", help="Default: the start of its message.")
@packs_option
def save(run_id: str, name: str, packs: Path | None) -> None:
    """Write a case that expects what the run did, into its agent's pack."""

    async def read() -> Recording:
        async with AsyncExitStack() as stack:
            return await anext((await _stored(stack)).recordings([run_id]))

    directory, recording = Directory(packs_in(packs)), run(read())
    try:
        text = case_text(recording, name)
        if not (found := directory.find(recording.run.tenant, recording.run.agent)):
            raise NoReplay(f"its agent, {recording.run.agent}, is gone")
        (path := found[0].folder / CASES / file_name_for(recording, name)).parent.mkdir(exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except NoReplay as error:
        raise click.ClickException(f"the run can't be saved: {safe(error)}") from None
    except OSError as error:
        raise click.ClickException(f"{safe(error.filename)}: {error.strerror}") from None
    click.echo(safe(path))


@click.command()
@click.argument("run_id")
@click.option("--step", type=click.IntRange(1), default=1, help="Keep the model's answers before this call.")
@packs_option
@live_option
@as_option
@judge_option
@json_option
def rerun(run_id: str, packs: Path | None, stand_in: str, as_json: bool, **more: Any) -> None:
    """Put one run to its agent as that is now, and show both. No tool with an effect is called."""

    async def work(sealed: SealedPacks, stack: AsyncExitStack) -> Replayed:
        recording = await anext((await _stored(stack)).recordings([run_id]))
        return await replay_turn(sealed, Options(agent=stand_in, **more), recording)

    turn = _sealed(packs_in(packs), work)
    if not turn.was_tried or turn.outage:
        raise click.ClickException(f"the run can't be replayed: {safe(turn.outage or turn.why)}")
    sides = {"was": turn.was.lines, "now": turn.now.lines}
    if as_json:
        return print_json(
            turn.fields()
            | {"steps": {name: [{"kind": k, "text": t} for k, t in lines] for name, lines in sides.items()}}
        )
    click.echo(f"user      {safe(turn.message)}")
    for name, lines in sides.items():
        click.echo("\n".join(["", name.capitalize(), *(f"{kind:<9} {safe(text)}" for kind, text in lines)]))
    notes = (
        turn.difference and turn.difference.title,
        turn.why,
        turn.judged and f"A model's judgement: {turn.judged['better']} is better. {turn.judged['reason']}",
    )
    return click.echo("\n" + safe(". ".join([turn.verdict.capitalize(), *map(str, filter(None, notes))])))


def _exported(path: Path) -> Exported:
    try:
        return Exported(path)
    except ValueError as error:
        raise click.ClickException(safe(error)) from None


async def _stored(stack: AsyncExitStack) -> Stored:
    settings = Settings()

    async def read_object(file: Attachment) -> bytes | None:
        async with access.nats(settings) as socket:
            return await Objects(socket).get(file.object or "", file.size, file.digest)

    return Stored((await stack.enter_async_context(access.redis(settings))).stores, read_object)


def _sealed(files: list[PackFiles], work: Callable[[SealedPacks, AsyncExitStack], Awaitable[T]]) -> T:
    """What a pack's code prints goes to standard error, so that the JSON stays JSON."""

    async def main() -> T:
        async with sealed_packs(files, Settings().credentials_dir) as packs, AsyncExitStack() as stack:
            result = await work(packs, stack)
        if names := ", ".join(sorted(packs.scripted)):
            click.echo(f"Scripted, so no prompt is tested: {safe(names)}", err=True)
        return result

    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("critical"))
    try:
        with redirect_stdout(sys.stderr):
            return run(main())
    except PackFault as fault:
        raise click.ClickException("\n".join(map(safe, fault.args))) from None


@contextmanager
def _batch(common: Common, count: int) -> Iterator[Batch[Any]]:
    """Shows its progress, and ends with what it has at Ctrl-C."""
    loop, task, shown = asyncio.get_running_loop(), asyncio.current_task(), 0
    assert task

    def show(done: int) -> None:
        nonlocal shown
        if sys.stderr.isatty():
            click.echo(f"\r{done:,} of {count:,}", err=True, nl=False)
        elif count > _PROGRESS_LINES and (tenths := done * _PROGRESS_LINES // count) > shown:
            shown = tenths
            click.echo(f"{done:,} of {count:,}", err=True)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, task.cancel)
    try:
        yield Batch(common.concurrency, common.max_cost, show)
    finally:
        task.uncancel()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.remove_signal_handler(number)
        click.echo("\r\033[K" * sys.stderr.isatty(), err=True, nl=False)


def _finish(common: Common, report: ReplayReport | CasesReport) -> None:
    if common.as_json:
        print_json(report.fields())
    else:
        click.echo("\n".join(map(safe, report.lines())))
    try:
        if common.html:
            common.html.write_text(report.html(), encoding="utf-8")
        if common.junit:
            common.junit.write_bytes(report.junit())
    except OSError as error:
        raise click.ClickException(f"{safe(error.filename)}: {error.strerror}") from None
    sys.exit(not report.passed)
