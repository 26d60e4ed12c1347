"""The routes that find runs, and act on one."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Depends, Path, Query, Request, Response
from fastapi.responses import JSONResponse

from aw_bridge import Response as Outcome
from aw_digits import loads
from aw_ledger.run_lists import TOP
from aw_serve.console import actions, confirming, hiding, schemas
from aw_serve.console.api.routing import Key, Limit, new_router, with_digits
from aw_serve.console.auth import (
    Canceller,
    ChatReader,
    RunReader,
)
from aw_serve.console.backend import Backend, Connections
from aw_serve.console.problems import Problem, no_such_run
from aw_serve.console.schemas import Cursor, Id, Name, cursor_of, place_of
from aw_serve.console.users import User
from aw_serve.queries import kept
from aw_serve.queries.conversation import shown_calls
from aw_serve.queries.prompts import NoPrompt, read_prompt
from aw_serve.queries.runs import Phase, Run
from aw_serve.queries.text import seconds_at
from aw_serve.queries.versions import feedback_if_at_hand
from aw_serve.record.values import Search

router, open_router = new_router(), new_router(needs_token=False)


async def _find_run(backend: Backend, user: User, run_id: str, tenant: str | None, env: str | None) -> Run:
    run = await backend.run_for(user, run_id)
    if tenant not in (None, run.tenant) or env not in (None, run.env):
        raise no_such_run()
    return run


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
    """List runs, newest first. `user_id`, `version`, `since`, `until`, `outcome` and `q` need a database.

    Pass `next` as `cursor` until it is null: a page may be short, or empty, before that.
    """
    runs, after = await kept.find_runs(
        backend.stores, search, state, limit, place_of(cursor) if cursor else TOP
    )
    return with_digits({"runs": [run.summary() for run in runs], "next": cursor_of(after)})


@router.get("/sessions", response_model=schemas.SessionPage)
async def find_sessions(
    search: Searched, backend: Connections, cursor: Cursor | None = None, limit: Limit = 50
) -> Any:
    """List the sessions that have a run which matches, latest first. This needs a database."""
    sessions, after = await kept.find_sessions(
        backend.stores, search, limit, place_of(cursor) if cursor else TOP
    )
    return with_digits({"sessions": sessions, "next": cursor_of(after)})


@router.get("/runs/{run_id}", response_model=schemas.RunDetail)
async def get_run(
    user: RunReader, backend: Connections, run_id: str, tenant: Name | None = None, env: Name | None = None
) -> Any:
    """Get a run's state, park, usage and events."""
    run = await _find_run(backend, user, run_id, tenant, env)
    feedback = await feedback_if_at_hand(backend.stores, [run.id])
    return with_digits(
        run.summary() | {"events": run.shown_events()} | ({"feedback": feedback[run.id]} if feedback else {})
    )


@router.post("/runs/{run_id}/feedback")
async def give_feedback(
    user: ChatReader,
    backend: Connections,
    run_id: str,
    given: schemas.Feedback,
    tenant: Name | None = None,
    env: Name | None = None,
) -> dict[str, bool]:
    """Score a run, in the place of your earlier score. This needs a database.

    For the roles `caller`, `approver` and `operator`, and for the run's customer.
    """
    if not (user.may("run turns") or user.may("decide")):
        user.check("run turns")
    if user.customer:
        run = await confirming.run_to_confirm(backend, user, run_id, tenant, env, None)
    else:
        run = await _find_run(backend, user, run_id, tenant, env)
    await actions.give_feedback(backend, user, run, given.score, given.comment)
    return {"stored": True}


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
        return with_digits(await read_prompt(backend.stores, run, step))
    except NoPrompt as error:
        raise Problem(404, f"There is no such prompt: {error}.") from None


@router.post("/runs/{run_id}/resume", response_model=Outcome, responses={202: {"model": schemas.Accepted}})
async def resume_run(
    user: ChatReader,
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
    For the roles `approver` and `operator`. A customer, or a `caller` in their place, may confirm their own call.
    """
    sent = loads(await request.body())  # FastAPI has rounded the numbers in `given`.
    decision = {name: sent[name] for name in sent if name not in ("tenant", "env", "secrets")}
    user.check("run turns" if user.customer or given.as_customer else "decide")
    if user.customer:
        run = await confirming.run_to_confirm(backend, user, run_id, tenant, env, given.secrets)
    else:
        run = await _find_run(backend, user, run_id, tenant, env)
    if not (outcome := await actions.resume(backend, user, run, decision, key, secrets=given.secrets)):
        return JSONResponse({"accepted": True}, 202)
    body = outcome.model_dump(exclude_unset=True)
    return with_digits(hiding.in_response(body, shown_calls(run)) if user.customer else body)


@router.post("/runs/{run_id}/cancel")
async def cancel_run(
    user: Canceller, backend: Connections, run_id: str, tenant: Name | None = None, env: Name | None = None
) -> schemas.Cancelled:
    """End a running or parked run. 409 if it has ended.

    After a 504 it is still carried out, once a replica is up.
    """
    await actions.cancel(backend, user, await _find_run(backend, user, run_id, tenant, env))
    return schemas.Cancelled()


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
