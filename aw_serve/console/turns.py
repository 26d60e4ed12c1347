"""Runs a turn for an HTTP caller, who may leave before it ends."""

import asyncio
import uuid
from base64 import b64decode
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from aw_bridge import LiveEvent, Response
from aw_bridge.protocol.responses import failure
from aw_bridge.protocol.sessions import session_tag
from aw_digits import write
from aw_ledger.errors import LaterFormat, LedgerDamaged
from aw_serve.console.backend import Backend
from aw_serve.console.keys import session_for
from aw_serve.console.problems import Problem, problem_of
from aw_serve.console.schemas import Turn
from aw_serve.console.users import User

KEEPALIVE_SECONDS = 10

TurnUpdates = asyncio.Queue[LiveEvent | Response | Exception]


async def start_turn(
    backend: Backend, user: User, turn: Turn, tenant: str, env: str, key: str | None, *, live: bool
) -> TurnUpdates:
    """Start a turn. The returned queue gets its live events if `live`, and then its response or an exception."""
    # Always name the session. The default is the dispatch id, which the caller chose and could be another session's.
    session = turn.session or (
        await session_for(backend, user, turn, tenant, env, key) if key else f"http-{uuid.uuid4().hex}"
    )
    if backend.settings.on_ledger_error == "wait":
        with suppress(LedgerDamaged, LaterFormat):
            await backend.ledger.status(session_tag(tenant, env, session))
    client, updates = await backend.client(tenant, env, turn.timeout), TurnUpdates()

    async def call() -> None:
        try:
            async with backend.drain.limit():
                response = await client.call(
                    turn.agent,
                    turn.text,
                    session=session,
                    input=turn.input,
                    dispatch_id=key,
                    on_event=updates.put_nowait if live else None,
                    attachments=[
                        _decoded(file.model_dump(exclude_none=True)) for file in turn.attachments or ()
                    ],
                )
            updates.put_nowait(response)
        except ValueError as error:
            updates.put_nowait(Problem(413, f"It can't be sent: {error}."))
        except Exception as error:
            updates.put_nowait(error)

    backend.start_soon(call)
    return updates


def _decoded(file: dict[str, Any]) -> dict[str, Any]:
    """Decode a file's base64, so that a large file can go to the object store. A replica refuses invalid base64."""
    with suppress(KeyError, ValueError):
        file["data"] = b64decode("".join(file["data"].split()), validate=True)
    return file


def body_of(response: Response) -> bytes:
    return write(response.model_dump(exclude_unset=True), inf_nan_mode="null")[0]


async def as_events(updates: TurnUpdates) -> AsyncIterator[bytes]:
    while True:
        try:
            item = await asyncio.wait_for(updates.get(), KEEPALIVE_SECONDS)
        except TimeoutError:
            yield b": waiting\n\n"
            continue
        if isinstance(item, LiveEvent):
            yield b"event: %b\ndata: %b\n\n" % (
                item.type.encode(),
                item.model_dump_json(exclude_unset=True).encode(),
            )
            continue
        if isinstance(item, Response):
            body = body_of(item)
        elif problem := problem_of(item):
            body = failure(problem.code, problem.message, retryable=problem.retryable)
        else:
            raise item
        yield b"event: response\ndata: %b\n\n" % body
        return
