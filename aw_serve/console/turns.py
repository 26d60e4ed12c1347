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

News = asyncio.Queue[LiveEvent | Response | Exception]


async def start_turn(
    backend: Backend, user: User, turn: Turn, tenant: str, env: str, key: str | None, *, live: bool
) -> News:
    """Its live events, if they are wanted, and then its response or what kept it from having one."""
    # A client's default is the dispatch id, which here is the caller's, and may be another session's name.
    session = turn.session or (
        await session_for(backend, user, turn, tenant, env, key) if key else f"http-{uuid.uuid4().hex}"
    )
    if backend.settings.on_ledger_error == "wait":
        with suppress(LedgerDamaged, LaterFormat):
            await backend.ledger.status(session_tag(tenant, env, session))
    client, news = await backend.client(tenant, env, turn.timeout), News()

    async def call() -> None:
        try:
            async with backend.drain.limit():
                response = await client.call(
                    turn.agent,
                    turn.text,
                    session=session,
                    input=turn.input,
                    dispatch_id=key,
                    on_event=news.put_nowait if live else None,
                    attachments=[
                        _decoded(file.model_dump(exclude_none=True)) for file in turn.attachments or ()
                    ],
                )
            news.put_nowait(response)
        except ValueError as error:
            news.put_nowait(Problem(413, f"It can't be sent: {error}."))
        except Exception as error:
            news.put_nowait(error)

    backend.start_soon(call)
    return news


def _decoded(file: dict[str, Any]) -> dict[str, Any]:
    """As bytes it can go to the object store, if it is too large for a message. A replica refuses what isn't base64."""
    with suppress(KeyError, ValueError):
        file["data"] = b64decode("".join(file["data"].split()), validate=True)
    return file


def body_of(response: Response) -> bytes:
    return write(response.model_dump(exclude_unset=True), inf_nan_mode="null")[0]


async def as_events(news: News) -> AsyncIterator[bytes]:
    while True:
        try:
            item = await asyncio.wait_for(news.get(), KEEPALIVE_SECONDS)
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
