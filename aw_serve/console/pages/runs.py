"""The list of runs, and one run."""

from typing import Literal

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse

from aw_ledger.run_lists import TOP
from aw_serve.console import actions
from aw_serve.console.auth import Canceller, RunReader
from aw_serve.console.backend import Connections
from aw_serve.console.pages.cards import card_of
from aw_serve.console.pages.render import render
from aw_serve.console.pages.timeline import rows_of
from aw_serve.console.query import check_query
from aw_serve.console.schemas import Cursor, cursor_of, place_of
from aw_serve.queries.kept import find_runs
from aw_serve.queries.runs import Phase
from aw_serve.record.values import Search
from aw_serve.sessions.names import RUN_ID

router = APIRouter()
PAGE = 50


@router.get("/runs", dependencies=[Depends(check_query)])
async def runs(
    request: Request,
    user: RunReader,
    backend: Connections,
    state: Phase | Literal[""] = "",
    tenant: str = "",
    agent: str = "",
    session: str = "",
    cursor: Cursor | None = None,
) -> Response:
    if RUN_ID.fullmatch(session.strip()):
        return RedirectResponse(f"/runs/{session.strip()}", 303)
    asked = {"state": state, "tenant": tenant.strip(), "agent": agent.strip(), "session": session}
    search = Search(tenants=user.tenants_in(asked["tenant"]), agent=asked["agent"], session_id=session)
    found, after = await find_runs(
        backend.stores, search, state or None, PAGE, place_of(cursor) if cursor else TOP
    )
    return render(request, "runs.html", runs=found, asked=asked, cursor=cursor, next=cursor_of(after))


@router.get("/runs/{run_id}")
async def run(request: Request, user: RunReader, backend: Connections, run_id: str) -> Response:
    found = await backend.run_for(user, run_id)
    return render(
        request, "run.html", run=found, card=await card_of(backend.ledger, found, 5), rows=rows_of(found)
    )


@router.post("/runs/{run_id}/cancel")
async def cancel(user: Canceller, backend: Connections, run_id: str) -> Response:
    await actions.cancel(backend, user, await backend.run_for(user, run_id))
    return RedirectResponse(f"/runs/{run_id}", 303)
