"""The routes under `/v1`."""

from contextlib import ExitStack
from datetime import datetime
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Header, Path, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPBearer
from starlette.background import BackgroundTask

from aw_bridge import LiveEvent
from aw_bridge import Response as Outcome
from aw_bridge.protocol.responses import Erasure
from aw_bridge.protocol.sessions import session_tag
from aw_digits import dumps, loads
from aw_ledger.run_lists import TOP
from aw_ledger.usage import USAGE_DAYS
from aw_serve.console import actions, schemas
from aw_serve.console.auth import (
    Approver,
    Caller,
    Canceller,
    Forgetter,
    HistoryReader,
    Operator,
    RunReader,
    Viewer,
)
from aw_serve.console.backend import Backend, Connections
from aw_serve.console.problems import Problem, no_such_run
from aw_serve.console.query import check_query
from aw_serve.console.schemas import Cursor, Id, Name, cursor_of, place_of
from aw_serve.console.turns import as_events, body_of, start_turn
from aw_serve.console.users import User
from aw_serve.dispatch.lookups import DEFAULT_TURNS, MAX_TURNS, read_history
from aw_serve.queries import kept
from aw_serve.queries.conversation import shown_turn
from aw_serve.queries.export import Export
from aw_serve.queries.letters import list_letters, summary_of
from aw_serve.queries.prompts import NoPrompt, read_prompt
from aw_serve.queries.runs import Phase, Run
from aw_serve.queries.text import seconds_at
from aw_serve.queries.usage import By, sum_usage
from aw_serve.record.values import Search

_JSON_LINES, _EXPORT_IN_MEMORY = "application/x-ndjson", 2**24
_FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": schemas.Failure, "description": "Nothing was done."},
    "503": {"model": schemas.Failure, "description": "NATS, Redis or the database is away. Try again."},
    "504": {"model": schemas.Failure, "description": "No replica answered. It may yet be carried out."},
}


router = APIRouter(
    prefix="/v1",
    responses=_FAILURES,
    dependencies=[Depends(HTTPBearer(auto_error=False)), Depends(check_query)],
)
open_router = APIRouter(prefix="/v1", responses=_FAILURES, dependencies=[Depends(check_query)])

Key = Annotated[str | None, Header(alias="Idempotency-Key", max_length=1024, pattern=r"^[ -~]*$")]
Limit = Annotated[int, Query(ge=1, le=200)]


def _scope(user: User, body: schemas.Scoped, tenant: str | None, env: str | None) -> tuple[str, str]:
    for name, in_query in (("tenant", tenant), ("env", env)):
        if in_query and getattr(body, name) not in (None, in_query):
            raise Problem(422, f"{name}: the body and the query differ.")
    user.check_tenant(tenant := body.tenant or tenant or "default")
    return tenant, body.env or env or "default"


async def _find_run(backend: Backend, user: User, run_id: str, tenant: str | None, env: str | None) -> Run:
    run = await backend.run_for(user, run_id)
    if tenant not in (None, run.tenant) or env not in (None, run.env):
        raise no_such_run()
    return run


def _answer(outcome: Outcome) -> Response:
    return Response(body_of(outcome), media_type="application/json")


def _with_digits(body: dict[str, Any]) -> Response:
    """Return JSON with numbers as they were written. FastAPI's encoder would round a call's arguments."""
    return Response(dumps(body), media_type="application/json")


@router.post("/turns", response_model=Outcome, responses={200: {"content": {"text/event-stream": {}}}})
async def run_turn(
    user: Caller,
    backend: Connections,
    request: Request,
    turn: schemas.Turn,
    key: Key = None,
    tenant: Name | None = None,
    env: Name | None = None,
) -> Response:
    """Run one turn. A failed or parked turn is a 200 whose `ok` is false.

    With `Accept: text/event-stream`, it gives live events and then a `response` event.
    """
    live = "text/event-stream" in request.headers.get("accept", "")
    updates = await start_turn(backend, user, turn, *_scope(user, turn, tenant, env), key, live=live)
    if live:
        return StreamingResponse(
            as_events(updates), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"}
        )
    if isinstance(outcome := await updates.get(), Exception):
        raise outcome
    assert not isinstance(outcome, LiveEvent)
    return _answer(outcome)


def _search(
    user: RunReader,
    tenant: Name | None = None,
    env: Name | None = None,
    agent: Id | None = None,
    session: Id | None = None,
    user_id: Id | None = None,
    version: Name | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    outcome: schemas.Outcome | None = None,
    q: Annotated[str, Query(max_length=1000)] = "",
) -> Search:
    return Search(
        tenants=user.tenants_in(tenant),
        env=env or "",
        agent=agent or "",
        session_id=session or "",
        user_id=user_id or "",
        version=version or "",
        since=seconds_at(since) if since else None,
        until=seconds_at(until) if until else None,
        outcome=str(outcome or ""),
        words=q.strip(),
    )


Searched = Annotated[Search, Depends(_search)]


@router.get("/runs", response_model=schemas.RunPage)
async def find_runs(
    search: Searched,
    backend: Connections,
    state: Phase | None = None,
    cursor: Cursor | None = None,
    limit: Limit = 50,
) -> Any:
    """List runs, newest first. `user_id`, `version`, `since`, `until`, `outcome` and `q` need a database."""
    runs, after = await kept.find_runs(
        backend.stores, search, state, limit, place_of(cursor) if cursor else TOP
    )
    return _with_digits({"runs": [run.summary() for run in runs], "next": cursor_of(after)})


@router.get("/sessions", response_model=schemas.SessionPage)
async def find_sessions(
    search: Searched, backend: Connections, cursor: Cursor | None = None, limit: Limit = 50
) -> Any:
    """List the sessions that have a run which matches, latest first. This needs a database."""
    sessions, after = await kept.find_sessions(
        backend.stores, search, limit, place_of(cursor) if cursor else TOP
    )
    return _with_digits({"sessions": sessions, "next": cursor_of(after)})


@router.get("/conversation", response_model=schemas.Conversation)
async def get_conversation(
    user: HistoryReader,
    backend: Connections,
    session: Id,
    tenant: Name = "default",
    env: Name = "default",
    before: Cursor | None = None,
    limit: Limit = 50,
) -> Any:
    """Get a session's last turns in the order in which they were asked, whatever became of them."""
    user.check_tenant(tenant)
    name, place = session_tag(tenant, env, session), place_of(before) if before else TOP
    turns, earlier = await kept.turns_of_session(backend.stores, name, limit, place)
    return _with_digits({"turns": [*map(shown_turn, turns)], "before": cursor_of(earlier)})


@router.get("/runs/{run_id}", response_model=schemas.RunDetail)
async def get_run(
    user: RunReader, backend: Connections, run_id: str, tenant: Name | None = None, env: Name | None = None
) -> Any:
    """Get a run's state, park, usage and events."""
    run = await _find_run(backend, user, run_id, tenant, env)
    return _with_digits(run.summary() | {"events": run.shown_events()})


@router.get("/runs/{run_id}/prompts/{step}", response_model=schemas.Prompt)
async def get_prompt(
    user: RunReader,
    backend: Connections,
    run_id: str,
    step: Annotated[int, Path(ge=1)],
    tenant: Name | None = None,
    env: Name | None = None,
) -> Any:
    """Get what one of a run's model calls was given, after hooks. The first call is step 1."""
    run = await _find_run(backend, user, run_id, tenant, env)
    try:
        return _with_digits(await read_prompt(backend.stores, run, step))
    except NoPrompt as error:
        raise Problem(404, f"There is no such prompt: {error}.") from None


@router.post("/runs/{run_id}/resume", response_model=Outcome, responses={202: {"model": schemas.Accepted}})
async def resume_run(
    user: Approver,
    backend: Connections,
    run_id: str,
    request: Request,
    given: schemas.Resume,
    key: Key = None,
    tenant: Name | None = None,
    env: Name | None = None,
) -> Response:
    """Decide on a parked run, and get its next outcome. 409 if someone else decided first.

    202 means that the decision is stored, and that its outcome didn't come in time to be given here.
    """
    sent = loads(await request.body())  # FastAPI has rounded the numbers in `given`.
    decision = {name: sent[name] for name in sent if name not in ("tenant", "env")}
    run = await _find_run(backend, user, run_id, tenant, env)
    outcome = await actions.resume(backend, user, run, decision, key)
    return _answer(outcome) if outcome else JSONResponse({"accepted": True}, 202)


@router.post("/runs/{run_id}/cancel")
async def cancel_run(
    user: Canceller, backend: Connections, run_id: str, tenant: Name | None = None, env: Name | None = None
) -> schemas.Cancelled:
    """End a running or parked run. 409 if it has ended."""
    await actions.cancel(backend, user, await _find_run(backend, user, run_id, tenant, env))
    return schemas.Cancelled()


@router.get("/history", response_model=schemas.History)
async def get_history(
    user: HistoryReader,
    backend: Connections,
    session: Id,
    tenant: Name = "default",
    env: Name = "default",
    limit: Annotated[int, Query(ge=1, le=MAX_TURNS)] = DEFAULT_TURNS,
    before: Annotated[int | None, Query(ge=1)] = None,
) -> Any:
    """Get a session's last turns, oldest first. For earlier ones, pass the first one's number as `before`."""
    user.check_tenant(tenant)
    return await read_history(backend.stores, session_tag(tenant, env, session), limit, before)


@router.get("/export", response_class=Response, responses={200: {"content": {_JSON_LINES: {}}}})
async def export(
    user: HistoryReader,
    backend: Connections,
    session: Id | None = None,
    user_id: Id | None = None,
    tenant: Name = "default",
    env: Name = "default",
) -> Response:
    """Get all that is kept of a session or a user, as JSON lines."""
    user.check_tenant(tenant)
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
    scope, session = _scope(user, given, tenant, env), given.session or session
    if session is None and given.user_id is None:
        raise Problem(422, "Give `session`, `user_id` or both.")
    return await actions.forget(backend, user, *scope, session, given.user_id)


@open_router.post("/waits/{token}", status_code=202)
async def complete_wait(
    backend: Connections, request: Request, token: str, given: schemas.Completion
) -> schemas.Accepted:
    """Give a waiting call its result. The token is the only credential."""
    outcome = (
        {"result": loads(await request.body())["result"]} if given.error is None else {"error": given.error}
    )
    await actions.complete(backend, token, outcome)
    return schemas.Accepted()


@router.get("/usage")
async def get_usage(
    user: Viewer,
    backend: Connections,
    by: By = "tenant",
    days: Annotated[int, Query(ge=1, le=USAGE_DAYS)] = 30,
    tenant: Name | None = None,
) -> list[dict[str, Any]]:
    """Get turns, tokens and cost. `cost_usd` is null if unknown, and `cost_partial` means that it is incomplete."""
    return [used.fields(by) for used in await sum_usage(backend.stores, by, days, user.tenants_in(tenant))]


@router.get("/status")
async def get_status(user: Operator, backend: Connections) -> dict[str, Any]:
    """Get the servers' health and the backlog. The status is 200 even if `nats` or `redis` isn't `ok`."""
    return await backend.status_for(user)


@router.get("/dead-letters")
async def find_dead_letters(
    user: Operator, backend: Connections, tenant: Name | None = None, limit: Limit = 50
) -> list[dict[str, Any]]:
    """List dead letters, newest first."""
    return [*map(summary_of, await list_letters(await backend.letters(), limit, user.tenants_in(tenant)))]


@router.post("/dead-letters/{number}/retry", response_model=Outcome)
async def retry_dead_letter(
    user: Operator,
    backend: Connections,
    number: Annotated[int, Path(ge=1, lt=2**53)],
    given: Annotated[schemas.Retry, Body(default_factory=schemas.Retry)],
) -> Response:
    """Send a dead letter again, and get its response. The letter is deleted unless the response is retryable."""
    return _answer(await actions.retry(backend, user, number, force=given.force))
