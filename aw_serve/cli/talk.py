"""`aw-serve call` and `aw-serve chat`."""

import asyncio
import io
import os
import sys
import uuid
from collections.abc import Awaitable
from typing import Any

import click

from aw_bridge import Client, Response
from aw_bridge.protocol.responses import Call, Park
from aw_runtime.engine.usercode import in_thread
from aw_serve.cli import access
from aw_serve.cli.deciding import by_option
from aw_serve.cli.printer import Printer, describe_park, is_waiting
from aw_serve.cli.terminal import compact, env_option, json_option, run, tenant_option, timeout_option
from aw_serve.queries.text import safe
from aw_serve.queries.typed import read_typed
from aw_serve.settings import Settings

_CHOICES = ("y", "yes", "n", "no", "", "e", "edit", "l", "leave", "leave it")
session_option = click.option("--session", help="The conversation to continue. Default: a new one.")


def _read_secrets(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> dict[str, str]:
    if unset := [name for name in names if name not in os.environ]:
        raise click.BadParameter(
            f"name an environment variable; {safe(unset[0].partition('=')[0])} isn't set"
        )
    return {name: os.environ[name] for name in names}


user_option = click.option("--user", help="Sent as input.user_id, which says whose facts the agent has.")


@click.command()
@click.argument("agent")
@click.argument("text")
@click.option(
    "--attach",
    "files",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    help="A file to send with it. May be repeated.",
)
@click.option(
    "--on-park",
    type=click.Choice(["answer", "wait"]),
    default="answer",
    help="With wait, return only when the run has ended.",
)
@click.option("--on-busy", type=click.Choice(["queue", "interrupt"]), help="Default: the agent's.")
@click.option(
    "--secret",
    "secrets",
    multiple=True,
    metavar="NAME",
    callback=_read_secrets,
    help="An environment variable that tools get in ctx.secrets. May be repeated.",
)
@session_option
@user_option
@tenant_option
@env_option
@timeout_option
@json_option
def call(
    agent: str,
    text: str,
    files: tuple[str, ...],
    on_park: str,
    on_busy: str | None,
    secrets: dict[str, str],
    session: str | None,
    user: str | None,
    tenant: str,
    env: str,
    timeout: float,
    as_json: bool,
) -> None:
    """Send one message to AGENT and print the reply.

    The reply is streamed. It exits with 1 unless the response is `ok`.
    """
    printer = Printer(as_json)

    async def ask() -> Response:
        async with access.client(
            Settings(), tenant, env, timeout, on_park=on_park, on_busy=on_busy
        ) as client:
            return await client.call(
                agent,
                text,
                session=session,
                input=_input(user),
                on_event=printer.on_event,
                attachments=files,
                secrets=secrets,
            )

    try:
        printer.finish_and_exit(run(ask()))
    except ValueError as error:
        raise click.ClickException(safe(error)) from None


@click.command()
@click.argument("agent")
@session_option
@user_option
@tenant_option
@env_option
@timeout_option
@by_option
@json_option
def chat(
    agent: str,
    by: str,
    session: str | None,
    user: str | None,
    tenant: str,
    env: str,
    timeout: float,
    as_json: bool,
) -> None:
    """Talk with AGENT, a line at a time. You are asked to decide when a run parks.

    At each park you may approve, edit, deny or leave it. It exits with 1 unless the last response was `ok`.
    """
    client = access.client(Settings(), tenant, env, timeout)
    sys.exit(0 if run(_chat(client, agent, session, user, by, Printer(as_json))) else 1)


def _input(user: str | None) -> dict[str, str] | None:
    return {"user_id": user} if user else None


async def _chat(
    client: Client, agent: str, given: str | None, user: str | None, by: str, printer: Printer
) -> bool:
    """Chat until the input ends, and return whether the last response was ok.

    If the session already waits for an approval or a budget, that is asked about first.
    """
    ok, session = True, given or f"chat-{uuid.uuid4().hex[:12]}"

    async def show(turn: Awaitable[Response], edited: bool = False) -> Park | None:
        nonlocal ok
        try:
            response = await turn
        except asyncio.CancelledError:
            if await client.cancel(session):
                click.echo("\nThe turn is cancelled. A write that was running will still finish.", err=True)
            raise
        printer.finish(response)
        ok = response.ok
        if response.error and response.error.code == "invalid_resume" and edited:
            return (await client.status(session)).parked
        if response.parked and is_waiting(response):
            click.echo(
                f"{describe_park(response.parked)[0]}\nIt goes on by itself, and you can talk meanwhile.",
                err=True,
            )
            return None
        return response.parked

    async with client:
        click.secho(
            f"Session {safe(session)}. Ctrl-D leaves; Ctrl-C cancels the turn and leaves.", dim=True, err=True
        )
        try:
            found = (await client.status(session)).parked if given else None
            park = found if found and not found.call else None
            while True:
                while park and (answer := await _decide(park)):
                    resume = client.resume(session, park.id, **answer, by=by, on_event=printer.on_event)
                    park = await show(resume, edited="edit" in answer)
                if park:
                    click.echo("It stays parked.", err=True)
                while not (text := await _ask("you> ")):
                    pass
                park = await show(
                    client.call(agent, text, session=session, input=_input(user), on_event=printer.on_event)
                )
        except EOFError:
            click.echo(err=True)
    return ok


async def _ask(prompt: str) -> str:
    click.echo(prompt, nl=False, err=True)
    # Unbuffered, since a thread that is left holding a buffer's lock would abort the exit.
    line: bytes = await in_thread(io.FileIO(sys.stdin.fileno(), closefd=False).readline)
    if not line:
        raise EOFError
    return line.decode(errors="replace").strip()


async def _agrees(question: str) -> bool:
    while (answer := (await _ask(f"{question} [y/N] ")).lower()) not in ("y", "yes", "n", "no", ""):
        question = "Please answer y or n."
    return answer.startswith("y")


async def _decide(park: Park) -> dict[str, Any] | None:
    lines = describe_park(park)
    if park.calls:
        if also := lines[len(park.calls) :]:
            click.echo("\n".join([*also, "  Waiting for your approval:"]), err=True)
        return await _decide_calls(park.calls, lines[: len(park.calls)])
    click.echo(lines[0], err=True)
    if park.budget:
        return {"extend": {park.budget: park.limit}} if await _agrees(f"Allow {park.limit} more?") else None
    answer = (await _ask("Did it happen? [yes/no/Leave it] ")).lower()
    resolution = {"yes": {"result": "done"}, "no": {"retry": True}}.get(answer)
    return {"resolve": resolution} if resolution else None


async def _decide_calls(calls: list[Call], lines: list[str]) -> dict[str, Any] | None:
    approve: dict[str, Any] = {}
    edit: dict[str, Any] = {}
    for call, line in zip(calls, lines, strict=True):
        question = f"{line}\nApprove?"
        while (answer := (await _ask(f"{question} [y/N/edit/leave it] ")).lower()) not in _CHOICES:
            question = "Please answer y or n, e to edit, or l to leave it."
        if answer.startswith("l"):
            return None
        approve[call.call_id] = answer[:1] in ("y", "e")
        if answer.startswith("e"):
            typed = {
                name: await _ask(f"  {safe(name)} [{compact(was)}]: ") for name, was in call.args.items()
            }
            edit[call.call_id] = {
                name: read_typed(text, was=call.args[name]) for name, text in typed.items() if text
            }
    return {"approve": approve} | ({"edit": edit} if edit else {})
