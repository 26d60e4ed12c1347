"""The inbox: runs that wait for a person."""

import asyncio

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from aw_serve.console import actions
from aw_serve.console.auth import Approver, Viewer, visit_of
from aw_serve.console.backend import Connections
from aw_serve.console.pages.cards import card_of, read_decision, reword_for_form
from aw_serve.console.pages.render import render
from aw_serve.console.problems import Problem, problem_of
from aw_serve.console.query import check_query
from aw_serve.console.schemas import Cursor, cursor_of, place_of
from aw_serve.queries.inbox import read_inbox
from aw_serve.queries.runs import Filter

router = APIRouter()
PAGE = 20
_ANSWER_SECONDS = 8


@router.get("/inbox", dependencies=[Depends(check_query)])
async def inbox(
    request: Request, user: Viewer, backend: Connections, tenant: str = "", cursor: Cursor | None = None
) -> Response:
    wanted = Filter(user.tenants_in(tenant := tenant.strip()))
    found = await read_inbox(backend.ledger, wanted, PAGE, place_of(cursor) if cursor else None)
    cards = await asyncio.gather(*(card_of(backend.ledger, run) for run in found.runs))
    paging = {"cursor": cursor, "next": cursor_of(found.next)}
    return render(request, "inbox.html", cards=cards, total=found.total, tenant=tenant, **paging)


@router.get("/inbox/{run_id}")
async def item(
    request: Request, user: Viewer, backend: Connections, run_id: str, sent: str = "", after: str = ""
) -> Response:
    card = await card_of(backend.ledger, run := await backend.run_for(user, run_id))
    card.sent = bool(run.state and run.state.park and run.state.park.id == sent)
    card.answered = sent or after
    return render(request, "item.html", card=card)


@router.post("/inbox/{run_id}")
async def decide(request: Request, user: Approver, backend: Connections, run_id: str) -> Response:
    run, form = await backend.run_for(user, run_id), visit_of(request).form or {}
    try:
        outcome = await actions.resume(backend, user, run, read_decision(run, form), seconds=_ANSWER_SECONDS)
    except (Problem, ConnectionError) as error:
        if not (problem := problem_of(error)):
            raise
        card = await card_of(backend.ledger, await backend.run_for(user, run_id))
        card.error, card.given = reword_for_form(problem.message), {} if problem.status == 409 else form
        card.answered = form.get("park_id", "")
        card.error += " Nothing was decided." * isinstance(error, ConnectionError)
        return render(request, "item.html", problem.status, card=card)
    query = "?sent=" if not outcome else "?after=" if outcome.parked else ""
    return RedirectResponse(f"/inbox/{run.id}" + (query and query + form["park_id"]), 303)
