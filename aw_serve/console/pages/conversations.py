"""The pages for conversations and customers, and what a member of staff does there."""

import asyncio
import secrets
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import RedirectResponse

from aw_bridge.protocol.sessions import session_tag
from aw_ledger.run_lists import TOP
from aw_runtime.core.keys import user_of
from aw_serve.console import actions
from aw_serve.console.auth import Approver, Forgetter, HistoryReader, visit_of
from aw_serve.console.backend import Backend, Connections
from aw_serve.console.pages.render import link, render
from aw_serve.console.pages.transcript import PAGE, Turns, read_transcript
from aw_serve.console.problems import Problem, problem_of
from aw_serve.console.query import check_query
from aw_serve.console.schemas import Cursor, Id, Name, cursor_of, place_of
from aw_serve.console.users import User
from aw_serve.queries.kept import find_sessions, turns_of_session
from aw_serve.queries.people import read_queue
from aw_serve.queries.runs import Run
from aw_serve.queries.text import when
from aw_serve.record.values import Search

router = APIRouter(dependencies=[Depends(check_query)])
_LISTED, _QUEUED = 50, 20


@router.get("/conversations")
async def conversations(
    request: Request,
    user: HistoryReader,
    backend: Connections,
    q: Annotated[str, Query(max_length=1000)] = "",
    tenant: str = "",
    cursor: Cursor | None = None,
) -> Response:
    """`q` is a customer's id, a session's id, or words."""
    q, tenants, place = (
        q.strip(),
        user.tenants_in(tenant := tenant.strip()),
        place_of(cursor) if cursor else TOP,
    )
    searches = [Search(tenants=tenants, user_id=q), Search(tenants=tenants, session_id=q)] if q else []
    sessions, after = list[dict[str, Any]](), None
    for search in [*searches, Search(tenants=tenants, words=q)] if backend.stores.record else ():
        if not sessions:
            sessions, after = await find_sessions(backend.stores, search, _LISTED, place)
    queue, queued = ([], 0) if q or cursor else await read_queue(backend.stores, tenants, _QUEUED)
    found = {
        "sessions": sessions,
        "queue": queue,
        "queued": queued,
        "has_record": bool(backend.stores.record),
    }
    return render(
        request,
        "conversations.html",
        asked={"q": q, "tenant": tenant},
        cursor=cursor,
        next=cursor_of(after),
        **found,
    )


@router.get("/conversations/waiting")
async def waiting(
    request: Request, user: HistoryReader, backend: Connections, skip: Annotated[int, Query(ge=0)] = 0
) -> Response:
    queue, queued = await read_queue(backend.stores, user.tenants, _QUEUED, skip)
    return render(request, "waiting.html", queue=queue, queued=queued, skip=skip, page=_QUEUED)


@router.get("/conversations/{name}")
async def by_name(user: HistoryReader, backend: Connections, name: str) -> Response:
    """For a notification's link, which has the ledger's name for the session, and none of the customer's text."""
    run = await _last_run(backend, name) if name.isascii() and name.isalnum() else None
    if not (run and run.state and user.sees(run.tenant)):
        raise Problem(404, "There is no such conversation. It may have expired, or have been erased.")
    return RedirectResponse(
        link("/conversation", session=run.state.start.session_id, tenant=run.tenant, env=run.env), 303
    )


@router.get("/conversation")
async def conversation(
    request: Request,
    user: HistoryReader,
    backend: Connections,
    session: Id,
    tenant: Name | None = None,
    env: Name | None = None,
    turns: Turns = PAGE,
) -> Response:
    return await _page(request, user, backend, session, user.scope(tenant, env), turns)


@router.get("/conversation/turns")
async def turns_alone(
    request: Request,
    user: HistoryReader,
    backend: Connections,
    session: Id,
    tenant: Name | None = None,
    env: Name | None = None,
    turns: Turns = PAGE,
    confirms: bool = False,
) -> Response:
    """With `confirms`, as in the playground, the reader stands in for the customer."""
    transcript = await read_transcript(backend, user, session_tag(*user.scope(tenant, env), session), turns)
    return render(request, "turns.html", transcript=transcript, confirms=confirms)


@router.post("/conversation/{kind}")
async def act(
    request: Request,
    user: Approver,
    backend: Connections,
    kind: Literal["take_over", "say", "hand_back"],
    session: Id,
    tenant: Name | None = None,
    env: Name | None = None,
) -> Response:
    scope, form = user.scope(tenant, env), visit_of(request).form or {}
    text = form.get("text", "").replace("\r\n", "\n").strip()
    try:
        await actions.act(backend, user, scope, session, kind, text, form.get("key"))
    except (Problem, ConnectionError, TimeoutError) as error:
        if not (problem := problem_of(error)):
            raise
        return await _page(request, user, backend, session, scope, PAGE, problem)
    return RedirectResponse(link("/conversation", session=session, tenant=scope[0], env=scope[1]), 303)


@router.get("/customer")
async def customer(
    request: Request,
    user: HistoryReader,
    backend: Connections,
    user_id: Id,
    tenant: Name | None = None,
    env: Name | None = None,
    cursor: Cursor | None = None,
) -> Response:
    (tenant, env), after = user.scope(tenant, env), None
    if backend.stores.record:
        search = Search(tenants=[tenant], env=env, user_id=user_id)
        sessions, after = await find_sessions(
            backend.stores, search, _LISTED, place_of(cursor) if cursor else TOP
        )
    else:
        sessions = await _sessions_in_redis(backend, user_of(tenant, env, {"user_id": user_id}) or "")
    whose = {"user_id": user_id, "tenant": tenant, "env": env}
    return render(
        request, "customer.html", whose=whose, sessions=sessions, next=cursor_of(after), erased=None
    )


@router.post("/customer/erase")
async def erase(
    request: Request,
    user: Forgetter,
    backend: Connections,
    user_id: Id,
    tenant: Name | None = None,
    env: Name | None = None,
) -> Response:
    tenant, env = user.scope(tenant, env)
    erased = await actions.forget(backend, user, tenant, env, None, user_id)
    whose = {"user_id": user_id, "tenant": tenant, "env": env}
    return render(request, "customer.html", whose=whose, sessions=[], next=None, erased=erased)


async def _page(
    request: Request,
    user: User,
    backend: Backend,
    session: str,
    scope: tuple[str, str],
    turns: int,
    problem: Problem | None = None,
) -> Response:
    """After a problem the form has its text and its key again, so that to send it again says it once."""
    transcript, form = (
        await read_transcript(backend, user, session_tag(*scope, session), turns),
        visit_of(request).form or {},
    )
    place = {"session": session, "tenant": scope[0], "env": scope[1]}
    draft = {"text": form.get("text", ""), "key": form.get("key") or secrets.token_hex(8)}
    status = problem.status if problem else 200 if transcript.turns else 404
    return render(
        request,
        "conversation.html",
        status,
        transcript=transcript,
        place=place,
        turns=turns,
        draft=draft,
        problem=problem,
    )


async def _last_run(backend: Backend, session: str) -> Run | None:
    turns, _ = await turns_of_session(backend.stores, session, 2)
    return next((turn for turn in reversed(turns) if isinstance(turn, Run) and turn.state), None)


async def _sessions_in_redis(backend: Backend, digest: str) -> list[dict[str, Any]]:
    names = (await backend.ledger.users.sessions_of(digest))[-_LISTED:]
    runs = [run for run in await asyncio.gather(*(_last_run(backend, name) for name in names)) if run]
    return [
        {
            "session": state.start.session_id,
            "tenant": run.tenant,
            "env": run.env,
            "title": state.start.text,
            "agent": run.agent,
            "last_at": when(state.last_at),
            "state": run.phase,
        }
        for run in sorted(runs, key=lambda run: -(run.started or 0))
        if (state := run.state)
    ]
