"""The routes that run a turn, and read or follow a conversation."""

from typing import Annotated, Any

from fastapi import Body, Path, Query, Request, Response

from aw_bridge import Response as Outcome
from aw_bridge.protocol.sessions import session_tag
from aw_ledger.run_lists import TOP
from aw_runtime.core.attachments import MAX_FILES
from aw_serve.console import actions, conversations, schemas
from aw_serve.console.api.routing import (
    STREAMS,
    Key,
    LastEventId,
    Limit,
    answer,
    new_router,
    scope_of,
    with_digits,
)
from aw_serve.console.auth import Approver, Caller, ChatReader, HistoryReader
from aw_serve.console.backend import Connections
from aw_serve.console.problems import Problem
from aw_serve.console.schemas import Cursor, Id, Name, cursor_of, place_of
from aw_serve.console.streams.following import Follower
from aw_serve.console.streams.reader import EVENT_ID
from aw_serve.console.streams.sse import MEDIA_TYPE, EventStream
from aw_serve.console.turns import prepare_turn
from aw_serve.dispatch.lookups import DEFAULT_TURNS, MAX_TURNS, read_history
from aw_serve.sessions.names import tag_of

router = new_router()


@router.post("/turns", response_model=Outcome, responses=STREAMS)
async def run_turn(
    user: Caller,
    backend: Connections,
    request: Request,
    turn: schemas.Turn,
    key: Key = None,
    last_event_id: LastEventId = None,
    tenant: Name | None = None,
    env: Name | None = None,
) -> Response:
    """Run one turn. A failed or parked turn is a 200 whose `ok` is false.

    With `Accept: text/event-stream`, it gives live events and then a `response` event.
    """
    message = await prepare_turn(backend, user, turn, *scope_of(user, turn, tenant, env), key)
    if MEDIA_TYPE not in request.headers.get("accept", ""):
        return with_digits(await message.send())
    return await EventStream.of(message.stream(last_event_id))


@router.get("/conversation", response_model=schemas.Conversation)
async def get_conversation(
    user: ChatReader,
    backend: Connections,
    session: Id,
    tenant: Name | None = None,
    env: Name | None = None,
    before: Cursor | None = None,
    limit: Limit = 50,
) -> Any:
    """Get a session's last turns in the order in which they were asked, whatever became of them."""
    name = await conversations.readable_session(backend, user, tenant, env, session)
    turns, earlier = await conversations.read_turns(
        backend, user, name, limit, place_of(before) if before else TOP
    )
    return with_digits(
        {"turns": [conversations.shown_to(user, turn) for turn in turns], "before": cursor_of(earlier)}
    )


@router.get("/conversation/events", response_class=Response, responses=STREAMS)
async def follow_conversation(
    user: ChatReader,
    backend: Connections,
    session: Id,
    tenant: Name | None = None,
    env: Name | None = None,
    after: Annotated[
        str | None, Query(pattern=EVENT_ID, description="Stands in for `Last-Event-ID`.")
    ] = None,
    last_event_id: LastEventId = None,
) -> Response:
    """Get the live events of a session's last turns, and then of all that happens in it."""
    name = await conversations.readable_session(backend, user, tenant, env, session)
    return await EventStream.of(Follower(backend, user, name, last_event_id or after).session())


@router.post("/conversation/take-over", response_model=Outcome, name="take_over")
@router.post("/conversation/say", response_model=Outcome, name="say")
@router.post("/conversation/hand-back", response_model=Outcome, name="hand_back")
async def act(
    user: Approver,
    backend: Connections,
    request: Request,
    given: Annotated[schemas.Act, Body(default_factory=schemas.Act)],
    key: Key = None,
    session: Id | None = None,
    tenant: Name | None = None,
    env: Name | None = None,
) -> Response:
    """Take a conversation over from its agent, answer in it, or hand it back. 409 if no person has it."""
    scope = scope_of(user, given, tenant, env)
    if not (session := given.session or session):
        raise Problem(422, "Give `session`.")
    return answer(
        await actions.act(backend, user, scope, session, request.scope["route"].name, given.text, key)
    )


@router.get(
    "/runs/{run_id}/events", response_class=Response, responses=STREAMS | {204: {"description": "No more."}}
)
async def follow_run(
    user: ChatReader,
    backend: Connections,
    run_id: str,
    tenant: Name | None = None,
    env: Name | None = None,
    last_event_id: LastEventId = None,
) -> Response:
    """Get a run's live events so far, and then as they come, up to the `response` of its end or park."""
    run = await conversations.readable_run(backend, user, run_id, tenant, env)
    stream = await EventStream.of(Follower(backend, user, tag_of(run_id), last_event_id).run(run_id))
    if run.phase == "running" or stream.first:
        return stream
    await stream.aclose()
    return Response(status_code=204)  # A browser's EventSource would otherwise keep coming back.


@router.get(
    "/runs/{run_id}/attachments/{number}", response_class=Response, responses={200: {"content": {"*/*": {}}}}
)
async def get_attachment(
    user: ChatReader,
    backend: Connections,
    run_id: str,
    number: Annotated[int, Path(ge=1, le=MAX_FILES)],
    tenant: Name | None = None,
    env: Name | None = None,
) -> Response:
    """Get a file that came with the run's message, while it is kept. The first is number 1.

    Only a picture is served as its own type.
    """
    run = await conversations.readable_run(backend, user, run_id, tenant, env)
    files = run.state.start.attachments[number - 1 : number] if run.state else ()
    if not files or (data := await conversations.read_attachment(backend, run.id, files[0])) is None:
        raise Problem(404, "There is no such attachment. It may have expired.")
    if files[0].media_type in conversations.PICTURES:
        return Response(data, media_type=files[0].media_type)
    # A browser must never show a user's HTML as one of our pages.
    return Response(
        data, headers={"Content-Disposition": "attachment"}, media_type="application/octet-stream"
    )


@router.get("/history", response_model=schemas.History)
async def get_history(
    user: HistoryReader,
    backend: Connections,
    session: Id,
    tenant: Name | None = None,
    env: Name | None = None,
    limit: Annotated[int, Query(ge=1, le=MAX_TURNS)] = DEFAULT_TURNS,
    before: Annotated[int | None, Query(ge=1)] = None,
) -> Any:
    """Get a session's last turns, oldest first. For earlier ones, pass the first one's number as `before`."""
    tenant, env = user.scope(tenant, env)
    return await read_history(backend.stores, session_tag(tenant, env, session), limit, before)
