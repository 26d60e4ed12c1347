"""The page of dead letters, where an operator sends one again or dismisses it."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.responses import RedirectResponse

from aw_bridge.jetstream.dead_letters import DeadLetter
from aw_bridge.protocol.requests import read_request
from aw_runtime.core.keys import user_id_of
from aw_serve.console import actions
from aw_serve.console.auth import Operator, visit_of
from aw_serve.console.backend import Connections
from aw_serve.console.pages.render import render
from aw_serve.console.problems import Problem
from aw_serve.console.query import check_query
from aw_serve.queries.letters import list_letters

router = APIRouter(dependencies=[Depends(check_query)])
PAGE = 20
Number = Annotated[int, Path(ge=1, lt=2**53)]


def request_in(dead: DeadLetter) -> dict[str, Any]:
    """What a letter's request asked, as far as that can be read."""
    request = read_request(dead.frame)
    return {
        "agent": request.operation if request.target == "-" else request.target,
        "text": request.text,
        "user_id": user_id_of(request.input),
    }


@router.get("/dead-letters")
async def letters(
    request: Request,
    user: Operator,
    backend: Connections,
    before: Annotated[int, Query(ge=1, le=2**53)] = 2**53,
) -> Response:
    found = (
        await list_letters(await backend.letters(), PAGE + 1, user.tenants, before)
        if backend.settings.jetstream
        else []
    )
    shown = [(dead, request_in(dead)) for dead in found[:PAGE]]
    return render(
        request,
        "letters.html",
        letters=shown,
        before=before < 2**53 and before,
        next=found[PAGE:] and found[PAGE - 1].number,
    )


@router.post("/dead-letters/{number}/retry")
async def retry(request: Request, user: Operator, backend: Connections, number: Number) -> Response:
    try:
        outcome = await actions.retry(backend, user, number, force="force" in (visit_of(request).form or {}))
    except TimeoutError:
        return render(request, "retried.html", 202, number=number, outcome=None, is_gone=False)
    except Problem as problem:
        if problem.status != 404:
            raise
        return render(request, "retried.html", 404, number=number, outcome=None, is_gone=True)
    return render(request, "retried.html", number=number, outcome=outcome, is_gone=False)


@router.post("/dead-letters/{number}/dismiss")
async def dismiss(
    user: Operator, backend: Connections, number: Number, before: Annotated[int | None, Query(ge=1)] = None
) -> Response:
    await actions.dismiss(backend, user, number)
    return RedirectResponse(f"/dead-letters?before={before}" if before else "/dead-letters", 303)
