"""Lists dead letters, sends them again and erases them."""

from collections.abc import Collection
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from aw_bridge import Client, Response
from aw_bridge.client.client import resend
from aw_bridge.jetstream.dead_letters import DeadLetter, DeadLetters
from aw_serve.queries.text import when

_MOST_SEARCHED = 2000


class NotRetried(Exception):
    """`forceable` says that it could be, at the risk of repeating a write."""

    def __init__(self, why: str, *, forceable: bool = False) -> None:
        super().__init__(why)
        self.forceable = forceable


def summary_of(found: DeadLetter) -> dict[str, Any]:
    whose = {"tenant": found.tenant, "env": found.env, "session_id": found.session_id}
    return {
        "number": found.number,
        "time": when(found.time.timestamp()),
        **{name: value for name, value in asdict(found.letter).items() if name != "private"},
        **whose,
        "cut": found.cut,
    }


async def list_letters(letters: DeadLetters, count: int, tenants: Collection[str] = ()) -> list[DeadLetter]:
    """Newest first. Given tenants, only theirs, among the latest that there are."""
    found: list[DeadLetter] = []
    others = 0
    async with aclosing(letters.newest_first()) as each:
        async for letter in each:
            if not tenants or letter.tenant in tenants:
                found.append(letter)
            else:
                others += 1
            if len(found) == count or others == _MOST_SEARCHED:
                break
    return found


async def retry_letter(letters: DeadLetters, found: DeadLetter, client: Client, *, force: bool) -> Response:
    """As a new dispatch. Once that is answered, the letter is removed."""
    if found.letter.redacted:
        raise NotRetried("it was redacted, so it can't be sent again; ask its sender to")
    if found.cut:
        raise NotRetried("it was too large to keep whole, so it can't be sent again")
    if found.letter.wrote and not force:
        raise NotRetried("its run may have made a write, which a retry could repeat", forceable=True)
    # The same for each retry of this letter, so that one which seemed to fail isn't run twice.
    response = await resend(client, found.frame, f"dead-{found.number}-{found.time.timestamp()}")
    if not (response.error and response.error.retryable) and await letters.get(found.number):
        await letters.delete(found.number)
    return response


async def erase_letters(letters: DeadLetters, tenant: str, env: str, session: str) -> int:
    count = 0
    async for dead in letters.newest_first():
        if (dead.tenant, dead.env, dead.session_id) == (tenant, env, session):
            await letters.delete(dead.number)
            count += 1
    return count
