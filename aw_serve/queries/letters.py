"""Lists dead letters, sends them again and deletes them."""

import math
from collections import deque
from collections.abc import Collection
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from aw_bridge import Client, Response
from aw_bridge.client.client import resend
from aw_bridge.jetstream.dead_letters import MASKED_TOKEN, DeadLetter, DeadLetters
from aw_bridge.protocol.retries import Retry
from aw_serve.dispatch.rules.letters import NEEDS_FORCE
from aw_serve.queries.text import when

_MAX_SEARCHED = 2000


class NotRetried(Exception):
    """A letter was not sent again. If `forceable`, `force` would send it, at the risk of repeating a write."""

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


async def list_letters(
    letters: DeadLetters, count: int, tenants: Collection[str] = (), before: float = math.inf
) -> list[DeadLetter]:
    """Return dead letters, newest first. If `tenants` isn't empty, only their letters are returned."""
    found: list[DeadLetter] = []
    others = 0
    async with aclosing(letters.newest_first(before)) as each:
        async for letter in each:
            if not tenants or letter.tenant in tenants:
                found.append(letter)
            elif (others := others + 1) == _MAX_SEARCHED:
                return await _list_by_subject(letters, count, tenants, before)
            if len(found) == count:
                break
    return found


async def _list_by_subject(
    letters: DeadLetters, count: int, tenants: Collection[str], before: float
) -> list[DeadLetter]:
    """Find letters that lie behind many of other tenants'. NATS reads a subject only from its oldest message."""
    found: list[DeadLetter] = []
    for subject in await letters.subjects_of(tenants):
        latest = deque[DeadLetter](maxlen=count)
        async for letter in letters.on(subject):
            if letter.tenant in tenants and letter.number < before:
                latest.append(letter)
        found += latest
    return sorted(found, key=lambda letter: -letter.number)[:count]


async def retry_letter(letters: DeadLetters, found: DeadLetter, client: Client, *, force: bool) -> Response:
    """Send a dead letter again under its original identity, and delete it. Raises NotRetried.

    The letter is kept if the response is retryable, or if the provider refused its credentials.
    """
    if found.letter.redacted or MASKED_TOKEN in found.frame.body:
        raise NotRetried("it was redacted, so it can't be sent again; ask its sender to")
    if found.cut:
        raise NotRetried("it was too large to keep whole, so it can't be sent again")
    if found.letter.wrote and not force:
        raise NotRetried("its run may have made a write, which a retry could repeat", forceable=True)
    response = await resend(client, found.frame, Retry(found.origin, found.position, force))
    if response.error and response.error.code == NEEDS_FORCE:
        raise NotRetried(f"{response.error.message}, so a retry could repeat a write", forceable=True)
    if not (response.error and (response.error.retryable or response.error.cause == "credentials")):
        await letters.delete(found.number)
    return response


async def delete_letters(letters: DeadLetters, tenant: str, reason: str | None) -> int:
    """Delete a tenant's letters and return the count. Letters whose runs may have written are kept."""
    count = 0
    for subject in await letters.subjects_of([tenant]):
        async for dead in letters.on(subject):
            if dead.tenant == tenant and reason in (None, dead.letter.reason) and not dead.letter.wrote:
                count += await letters.delete(dead.number)
    return count
