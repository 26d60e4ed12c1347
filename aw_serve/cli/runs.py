"""`aw-serve runs`."""

import json
import sys
import time
from typing import Any

import click

from aw_bridge import Response
from aw_digits import loads
from aw_ledger.records import Ticket
from aw_ledger.run_lists import TOP, Place
from aw_runtime.core.codec import Unreadable
from aw_runtime.core.replay import first_divergence
from aw_runtime.core.state import State
from aw_serve.cli import access
from aw_serve.cli.deciding import by_option, read_edits
from aw_serve.cli.evals import rerun
from aw_serve.cli.filters import search_options
from aw_serve.cli.printer import Printer
from aw_serve.cli.terminal import (
    compact,
    json_option,
    limit_rows,
    print_json,
    print_table,
    run,
    timeout_option,
)
from aw_serve.cli.timeline import timeline
from aw_serve.dispatch.commit import Committer, Streams
from aw_serve.queries.kept import find_run, find_runs
from aw_serve.queries.prompts import NoPrompt, read_prompt
from aw_serve.queries.runs import Run
from aw_serve.queries.text import safe
from aw_serve.record.values import Search
from aw_serve.sessions.control import Control, asked_by
from aw_serve.sessions.names import tag_of
from aw_serve.sessions.queries import session_status
from aw_serve.settings import Settings
from aw_serve.tenants.tenants import Tenants

run_argument = click.argument("run_id")


@click.group()
def runs() -> None:
    """Inspect, resume and cancel runs."""


runs.add_command(rerun)


def _read(run_id: str) -> tuple[Run, State]:
    async def fetch() -> Run | None:
        async with access.redis(Settings()) as store:
            return await find_run(store.stores, run_id)

    if (found := run(fetch())) and found.fault:
        raise click.ClickException(f"the run {safe(run_id)} can't be read: {safe(found.fault)}")
    if not (found and found.state):
        why = "the id isn't whole, or the run has expired, was forgotten, or has yet to call a tool or finish"
        raise click.ClickException(f"there is no journal for the run {safe(run_id)}: {why}")
    return found, found.state


@runs.command("list")
@search_options
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True)
@json_option
def list_(search: Search, parked: bool, limit: int, as_json: bool) -> None:
    """List runs, newest first."""

    async def find(limit: int) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        after: Place | None = TOP
        async with access.redis(Settings()) as store:
            while after and len(rows) < limit:
                page, after = await find_runs(
                    store.stores, search, "parked" if parked else None, min(200, limit - len(rows)), after
                )
                rows += [found.summary() for found in page]
        return rows

    rows = limit_rows(run(find(limit + 1)), limit)
    columns = ("run_id", "started", "agent", "tenant", "status", "session_id")
    if as_json:
        print_json(rows)
    elif rows:
        print_table(
            [column.upper() for column in columns], [[row.get(c, "") for c in columns] for row in rows]
        )
    else:
        click.echo("There are no such runs.")


@runs.command()
@run_argument
@json_option
def show(run_id: str, as_json: bool) -> None:
    """Show what a run did, step by step. Only --json shows long texts whole."""
    found, _ = _read(run_id)
    if as_json:
        print_json(found.summary() | {"events": found.shown_events()})
    else:
        click.echo("\n".join(timeline(found.events, lost=found.lost)))


@runs.command()
@run_argument
@click.option("--step", type=click.IntRange(1), help="Which model call, from 1. Default: the last.")
@json_option
def prompt(run_id: str, step: int | None, as_json: bool) -> None:
    """Show what a model call was given, after hooks."""
    found, _ = _read(run_id)

    async def read() -> dict[str, Any]:
        async with access.redis(Settings()) as store:
            return await read_prompt(store.stores, found, step)

    try:
        given = run(read())
    except (NoPrompt, Unreadable) as error:
        raise click.ClickException(safe(error)) from None
    if as_json:
        return print_json(given)
    click.echo(f"Model call {given['step']} of {given['steps']}\n")
    for message in [{"role": "system", "content": given["system_prompt"]}, *given["messages"]]:
        calls = [f"{call['name']}({compact(call['args'])})" for call in message.get("tool_calls", ())]
        files = [f"[{file.get('name') or file['media_type']}]" for file in message.get("attachments", ())]
        for number, line in enumerate([*str(message.get("content", "")).splitlines(), *calls, *files]):
            click.echo(f"{'' if number else safe(message['role']):<10} {safe(line)}")
    return click.echo(f"\nTools: {safe(', '.join(tool['name'] for tool in given['tools'])) or 'none'}")


@runs.command()
@run_argument
@json_option
def replay(run_id: str, as_json: bool) -> None:
    """Check a run's journal against the planner, without calling any model or tool.

    It exits with 1 if the two differ.
    """
    events = _read(run_id)[0].events
    divergence = first_divergence(events)
    if as_json:
        print_json({"events": len(events), "divergence": divergence and str(divergence)})
    else:
        click.echo(
            f"Diverged: {safe(divergence)}."
            if divergence
            else f"The planner agrees with all {len(events)} events."
        )
    sys.exit(1 if divergence else 0)


@runs.command()
@run_argument
@click.option(
    "--park", "park_id", help="The park to decide on, in case the run has moved on. Default: its current one."
)
@click.option("--approve", is_flag=True, help="Approve the waiting calls.")
@click.option("--deny", is_flag=True, help="Deny the waiting calls.")
@click.option(
    "--only", multiple=True, metavar="CALL_ID", help="With --approve: approve these, and deny the rest."
)
@click.option(
    "--edit", multiple=True, metavar="[CALL_ID.]ARGUMENT=VALUE", help="With --approve: change an argument."
)
@by_option
@click.option("--group", "groups", multiple=True, help="A group that you are in. May be repeated.")
@click.option("--reason", help="Told to the model with a denial, and kept in the journal.")
@click.option("--extend", multiple=True, metavar="BUDGET=AMOUNT", help="Add to a budget, as in steps=2.")
@click.option("--result", metavar="JSON", help="The write happened, and this is its result.")
@click.option("--retry", is_flag=True, help="The write didn't happen, and no longer can: run it again.")
@timeout_option
@json_option
def resume(
    run_id: str,
    park_id: str | None,
    approve: bool,
    deny: bool,
    only: tuple[str, ...],
    edit: tuple[str, ...],
    by: str,
    groups: tuple[str, ...],
    reason: str | None,
    extend: tuple[str, ...],
    result: str | None,
    retry: bool,
    timeout: float,
    as_json: bool,
) -> None:
    """Carry on a parked run. A replica runs it, and the response comes here.

    To edit a nested argument, write --edit refund.amount=80.
    """
    if sum(map(bool, (approve, deny, extend, result is not None, retry))) != 1:
        raise click.UsageError("give one of --approve, --deny, --extend, --result and --retry")
    if (only or edit) and not approve:
        raise click.UsageError("--only and --edit go with --approve")
    (found, state), printer = _read(run_id), Printer(as_json)
    if found.lost or not state.park:
        raise click.ClickException(f"the run is not parked; its status is {found.status}")
    if state.park.reason == "waiting":
        raise click.ClickException(
            "the run is waiting for a call's result: use `aw-serve complete`, or cancel it"
        )
    fits, flags = {
        "budget_exceeded": (extend, "--extend"),
        "approval_required": (approve or deny, "--approve or --deny"),
        "needs_reconciliation": (retry or result is not None, "--result or --retry"),
    }[state.park.reason]
    if not fits:
        raise click.ClickException(f"the run is parked for {state.park.reason}: use {flags}")
    waiting = [call["call_id"] for call in state.park.details.get("calls", ())]
    others = [pending.checked.call.id for pending in state.other_effects] if waiting else []
    if not set(only) <= {*waiting, *others}:
        raise click.UsageError(f"--only takes the id of a call in the park: {', '.join(waiting + others)}")
    answer: dict[str, Any] = {"reason": reason, "by": by, "groups": groups}
    try:
        if extend:
            pairs = (part.partition("=") for part in extend)
            answer["extend"] = {name: json.loads(amount) for name, _, amount in pairs}
        elif waiting:
            answer["approve"] = {call: approve and (call in only or not only) for call in waiting + others}
            approved = {call: state.pending(call).checked for call in waiting if answer["approve"][call]}
            answer["approve"] = answer["approve"] if only else approve
            answer["edit"] = read_edits(edit, approved) or None
        else:
            answer["resolve"] = {"retry": True} if result is None else {"result": loads(result)}
    except ValueError:
        problem = "--extend takes BUDGET=NUMBER" if extend else "--result takes JSON, such as '\"done\"'"
        raise click.UsageError(problem) from None

    async def send(park_id: str) -> Response:
        async with access.client(Settings(), state.start.tenant, state.start.env, timeout) as client:
            return await client.resume(state.start.session_id, park_id, **answer, on_event=printer.on_event)

    printer.finish_and_exit(run(send(park_id or state.park.id)))


@runs.command()
@run_argument
@click.option("--by", default="an operator", metavar="NAME", help="Who cancels, for the journal.")
@json_option
def cancel(run_id: str, by: str, as_json: bool) -> None:
    """End a running or parked run. This writes to the ledger directly, so it needs no replica.

    It ends even a run whose write is in doubt. The requester and the streams hear of it once a replica is up.
    """

    async def end() -> tuple[bool, Run | None, dict[str, Any]]:
        async with access.redis(Settings()) as store:
            before = await session_status(store.ledger, tag_of(run_id))
            ticket = Ticket(tag_of(run_id), store.new_token(), f"{time.time_ns():019}", 1, "")
            control = Control(store, Committer(store, Streams(), Tenants(None)).close_run)
            cancelled = await control.cancel(ticket, run_id, asked_by(by))
            return cancelled, await find_run(store.stores, run_id), before["parked"] or {}

    cancelled, row, park = run(end())
    if as_json:
        print_json({"cancelled": cancelled})
    elif not cancelled:
        click.echo(f"Not cancelled: its status is {row.status}." if row else "There is no such run.")
    elif row and row.status == "running":
        click.echo("Cancelled. It begins no further write, and ends once the one that it is in has.")
    elif row and row.phase == "parked":
        click.echo(
            f"Cancelled, but a write is in doubt, so it has parked. See `aw-serve runs show {run_id}`."
        )
    elif "call" in park:
        click.echo(
            f"Cancelled. Nobody has said whether its call to {park['call']['name']} happened, and it may have."
        )
    else:
        click.echo("Cancelled.")
    sys.exit(0 if cancelled else 1)
