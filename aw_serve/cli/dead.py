"""`aw-serve dead`."""

from base64 import b64encode
from typing import Any, get_args

import click

from aw_bridge import Response
from aw_bridge.jetstream.dead_letters import DeadLetter, DeadLetters
from aw_bridge.protocol.letters import Reason
from aw_serve.cli import access
from aw_serve.cli.printer import Printer
from aw_serve.cli.terminal import json_option, limit_rows, print_json, print_table, run, timeout_option
from aw_serve.queries.letters import NotRetried, delete_letters, list_letters, retry_letter, summary_of
from aw_serve.queries.text import safe
from aw_serve.settings import Settings
from aw_serve.wiring import topology

number_argument = click.argument("number", type=click.IntRange(1, 2**63))


@click.group()
def dead() -> None:
    """Manage dead letters: the requests that were given up on."""


async def _get(letters: DeadLetters, number: int) -> DeadLetter:
    if found := await letters.get(number):
        return found
    raise click.ClickException(f"there is no dead letter {number}")


@dead.command("list")
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True)
@json_option
def list_(limit: int, as_json: bool) -> None:
    """List dead letters, newest first."""
    settings = Settings()

    async def read() -> list[dict[str, Any]]:
        async with access.nats(settings) as socket:
            return [*map(summary_of, await list_letters(DeadLetters(socket, topology(settings)), limit + 1))]

    rows, columns = limit_rows(run(read()), limit), ("number", "time", "reason", "tenant", "detail")
    if as_json:
        print_json(rows)
    elif rows:
        print_table(
            [column.upper() for column in columns], [[row[column] for column in columns] for row in rows]
        )
    else:
        click.echo("There are no dead letters.")


@dead.command()
@number_argument
@json_option
def show(number: int, as_json: bool) -> None:
    """Show a dead letter's reason, headers and bytes."""
    settings = Settings()

    async def read() -> DeadLetter:
        async with access.nats(settings) as socket:
            return await _get(DeadLetters(socket, topology(settings)), number)

    found = run(read())
    subject, head, body = (
        part.decode(errors="backslashreplace")
        for part in (found.frame.subject, found.frame.head, found.frame.body)
    )
    headers = [line for line in head.split("\r\n")[1:] if line]
    summary = summary_of(found) | {"subject": subject}
    if as_json:
        return print_json(
            summary | {"headers": headers, "body": body, "body_base64": b64encode(found.frame.body).decode()}
        )
    for name, value in summary.items():
        click.echo(f"{name:<12}{safe(value)}".rstrip())
    return click.echo("\n".join(["", *map(safe, headers), "", safe(body, lines=True)]))


@dead.command()
@number_argument
@click.option("--force", is_flag=True, help="Send it even though that may repeat a write.")
@timeout_option
@json_option
def retry(number: int, force: bool, timeout: float, as_json: bool) -> None:
    """Send a dead letter again and print its response. If its caller also retries, the request runs only once.

    The letter is removed, unless the response is retryable. One that is still invalid comes back under a new
    number.
    """
    settings = Settings()

    async def send() -> Response:
        async with access.nats(settings) as socket, access.client(settings, timeout=timeout) as client:
            letters = DeadLetters(socket, topology(settings))
            found = await _get(letters, number)
            try:
                return await retry_letter(letters, found, client, force=force)
            except NotRetried as error:
                look = f" See `aw-serve runs show {found.letter.run_id}`." * bool(found.letter.run_id)
                raise click.ClickException(
                    str(error) + f".{look} Add --force to send it." * error.forceable
                ) from None

    Printer(as_json).finish_and_exit(run(send()))


@dead.command()
@click.argument("number", type=click.IntRange(1, 2**63), required=False)
@click.option("--tenant", help="All of this tenant's, except those that may follow a write.")
@click.option("--reason", type=click.Choice(get_args(Reason)), help="With --tenant: only these.")
def delete(number: int | None, tenant: str | None, reason: str | None) -> None:
    """Delete one dead letter, or a tenant's, to make room for new ones."""
    if (number is None) == (tenant is None) or (reason and number):
        raise click.UsageError("give either a NUMBER or --tenant")
    settings = Settings()

    async def remove() -> int:
        async with access.nats(settings) as socket:
            letters = DeadLetters(socket, topology(settings))
            if number:
                return int(await letters.delete((await _get(letters, number)).number))
            return await delete_letters(letters, tenant or "", reason)

    click.echo(f"Dead letters deleted: {run(remove())}.")
