"""The routes that export and erase what is kept of a session or a user."""

from contextlib import ExitStack
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Annotated

from fastapi import Body, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from aw_bridge.protocol.responses import Erasure
from aw_digits import dumps
from aw_serve.console import actions, schemas
from aw_serve.console.api.routing import new_router, scope_of
from aw_serve.console.auth import (
    Forgetter,
    HistoryReader,
)
from aw_serve.console.backend import Connections
from aw_serve.console.problems import Problem
from aw_serve.console.schemas import Id, Name
from aw_serve.queries.export import Export

_JSON_LINES, _EXPORT_IN_MEMORY = "application/x-ndjson", 2**24
router = new_router()


@router.get("/export", response_class=Response, responses={200: {"content": {_JSON_LINES: {}}}})
async def export(
    user: HistoryReader,
    backend: Connections,
    session: Id | None = None,
    user_id: Id | None = None,
    tenant: Name | None = None,
    env: Name | None = None,
) -> Response:
    """Get all that is kept of a session or a user, as JSON lines."""
    tenant, env = user.scope(tenant, env)
    if (session is None) == (user_id is None):
        raise Problem(422, "Give either `session` or `user_id`.")
    lines = Export(backend.settings, backend.stores, backend.streams, await backend.socket()).lines(
        tenant, env, session, user_id
    )
    with ExitStack() as until_sent:
        # The whole export is read first, so that a failure gives an error and never a file that looks complete.
        file = until_sent.enter_context(SpooledTemporaryFile(_EXPORT_IN_MEMORY))
        async for line in lines:
            file.write(dumps(line) + b"\n")
        file.seek(0)
        chunks, close = iter(partial(file.read, 2**16), b""), BackgroundTask(until_sent.pop_all().close)
        return StreamingResponse(chunks, media_type=_JSON_LINES, background=close)


@router.post("/forget", response_model_exclude_defaults=True)
async def forget(
    user: Forgetter,
    backend: Connections,
    given: Annotated[schemas.Forget, Body(default_factory=schemas.Forget)],
    session: Id | None = None,
    tenant: Name | None = None,
    env: Name | None = None,
) -> Erasure:
    """Cancel and erase a session, or all that a user has in any session. Given both, it erases all of both."""
    scope, session = scope_of(user, given, tenant, env), given.session or session
    if session is None and given.user_id is None:
        raise Problem(422, "Give `session`, `user_id` or both.")
    return await actions.forget(backend, user, *scope, session, given.user_id)
