"""`aw-serve call` and `aw-serve chat`."""

import asyncio
import shlex
import sys
import uuid
from typing import Any

import click

from aw_bridge import Client, LiveEvent, Response
from aw_bridge.responses import Park
from aw_runtime.usercode import in_thread
from aw_serve.cli import access
from aw_serve.cli.terminal import compact, env_option, json_option, print_json, run, safe, tenant_option
from aw_serve.settings import Settings

session_option = click.option("--session", help="The conversation to continue. Default: a new one.")
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=120,
    show_default=True,
    help="In seconds.",
)


class Printer:
    """Prints a reply as it streams. Only the model's text goes to standard output."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._streamed = ""

    @property
    def on_event(self) -> Any:
        return None if self._as_json else self._event

    def _event(self, event: LiveEvent) -> None:
        if event.type == "model.delta":
            self._streamed += event.text
            click.echo(safe(event.text, lines=True), nl=False)
        elif event.type in ("model.started", "tool.started"):
            self._end_line()
            if event.name:
                click.secho(f"[{safe(event.name)}]", dim=True, err=True)

    def finish(self, response: Response) -> None:
        if self._as_json:
            return print_json(response.model_dump(exclude_unset=True), indent=None)
        shown = self._end_line()
        if response.reply and response.reply != shown:
            click.echo(safe(response.reply, lines=True))
        if response.error:
            click.secho(f"{safe(response.error.code)}: {safe(response.error.message)}", fg="red", err=True)
        return None

    def conclude(self, response: Response) -> None:
        """Finish, say how to go on from a park, and exit."""
        self.finish(response)
        if response.output and response.output.run_id and (park := response.parked) and not self._as_json:
            for line in (*describe_park(park), "Go on with:", *resume_commands(response.output.run_id, park)):
                click.echo(line, err=True)
        sys.exit(0 if response.ok else 1)

    def _end_line(self) -> str:
        shown, self._streamed = self._streamed, ""
        if shown:
            click.echo()
        return shown


def describe_park(park: Park) -> list[str]:
    if park.budget:
        return [f"  {safe(park.budget)}: {park.observed} used, and the limit is {park.limit}"]
    return [
        f"  {safe(c.call_id)}: {safe(c.name)}({compact(c.args)})"
        for c in ([park.call] if park.call else park.calls)
    ]


def resume_commands(run_id: str, park: Park) -> list[str]:
    start = f"  aw-serve runs resume {shlex.quote(run_id)} --park {shlex.quote(park.id)}"
    if park.budget:
        return [f"{start} --extend {park.budget}={park.limit}"]
    if park.call:
        return [
            f"""{start} --result '"done"'  # it happened""",
            f"{start} --retry  # it didn't, and no longer can",
        ]
    return [f"{start} --approve", f"{start} --deny"]


@click.command()
@click.argument("agent")
@click.argument("text")
@session_option
@tenant_option
@env_option
@timeout_option
@json_option
def call(
    agent: str, text: str, session: str | None, tenant: str, env: str, timeout: float, as_json: bool
) -> None:
    """Send one message to AGENT and print the reply."""
    printer = Printer(as_json)

    async def ask() -> Response:
        async with access.client(Settings(), tenant, env, timeout) as client:
            return await client.call(agent, text, session=session, on_event=printer.on_event)

    try:
        printer.conclude(run(ask()))
    except ValueError as error:
        raise click.ClickException(safe(error)) from None


@click.command()
@click.argument("agent")
@session_option
@tenant_option
@env_option
@timeout_option
@json_option
def chat(agent: str, session: str | None, tenant: str, env: str, timeout: float, as_json: bool) -> None:
    """Talk with AGENT, a line at a time. It asks you when a run parks."""
    client = access.client(Settings(), tenant, env, timeout)
    sys.exit(
        0 if run(_chat(client, agent, session or f"chat-{uuid.uuid4().hex[:12]}", Printer(as_json))) else 1
    )


async def _chat(client: Client, agent: str, session: str, printer: Printer) -> bool:
    ok = True
    async with client:
        click.secho(f"Session {safe(session)}. Ctrl-D leaves.", dim=True, err=True)
        try:
            while True:
                text = await _ask("you> ")
                try:
                    response = await client.call(agent, text, session=session, on_event=printer.on_event)
                    printer.finish(response)
                    ok = response.ok
                    while (park := response.parked) and (answer := await _decide(park)):
                        response = await client.resume(session, park.id, **answer, on_event=printer.on_event)
                        printer.finish(response)
                        ok = response.ok
                except asyncio.CancelledError:
                    await client.cancel(session)
                    raise
        except EOFError:
            click.echo(err=True)
    return ok


async def _ask(prompt: str) -> str:
    click.echo(prompt, nl=False, err=True)
    line: str = await in_thread(sys.stdin.readline)
    if not line:
        raise EOFError
    return line.rstrip("\r\n")


async def _agrees(question: str) -> bool:
    return (await _ask(f"{question} [y/N] ")).strip().lower() in ("y", "yes")


async def _decide(park: Park) -> dict[str, Any] | None:
    lines = describe_park(park)
    if park.calls:
        verdicts = zip(park.calls, lines, strict=True)
        return {"approve": {call.call_id: await _agrees(f"{line}\nApprove?") for call, line in verdicts}}
    click.echo(lines[0], err=True)
    if park.budget:
        return {"extend": {park.budget: park.limit}} if await _agrees(f"Allow {park.limit} more?") else None
    answer = (await _ask("Did it happen? [yes/no/Leave it] ")).strip().lower()
    resolution = {"yes": {"result": "done"}, "no": {"retry": True}}.get(answer)
    return {"resolve": resolution} if resolution else None
