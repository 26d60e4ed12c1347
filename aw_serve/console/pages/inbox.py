"""The inbox: runs that wait for a person."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import RedirectResponse

from aw_ledger.errors import LedgerUnavailable
from aw_ledger.run_lists import Among
from aw_serve.console import actions
from aw_serve.console.auth import Approver, Viewer, visit_of
from aw_serve.console.backend import Connections
from aw_serve.console.pages.cards import card_of, may_decide, read_decision, show_refusal
from aw_serve.console.pages.render import render
from aw_serve.console.problems import Problem, problem_of
from aw_serve.console.query import check_query
from aw_serve.console.schemas import Cursor, cursor_of, place_of
from aw_serve.queries.inbox import Wanted, read_inbox
from aw_serve.queries.runs import read_whole_list

router = APIRouter()
PAGE = 20
_ANSWER_SECONDS = 8


@router.get("/inbox", dependencies=[Depends(check_query)])
async def inbox(
    request: Request,
    user: Viewer,
    backend: Connections,
    q: Annotated[str, Query(max_length=1000)] = "",
    agent: str = "",
    tool: str = "",
    mine: bool = False,
    tenant: str = "",
    cursor: Cursor | None = None,
) -> Response:
    q, agent, tool, tenant = (text.strip() for text in (q, agent, tool, tenant))
    wanted = Wanted(
        tenants=user.tenants_in(tenant),
        agent=agent,
        tool=tool,
        words=q,
        groups_in=user.groups_in if mine else None,
    )
    after = place_of(cursor) if cursor else None
    found = await read_inbox(
        backend.stores, wanted, PAGE, after, lambda run: not mine or may_decide(user, run)
    )
    cards = await asyncio.gather(*(card_of(backend.ledger, run, user) for run in found.runs))
    asked = {"q": q, "agent": agent, "tool": tool, "mine": mine and "1", "tenant": tenant}
    with_people = 0
    with suppress(LedgerUnavailable):  # In a Cluster, this list's shard may be the only one that is down.
        with_people = len(await read_whole_list(backend.ledger, "with_human", Among(wanted.tenants)))
    paging = {"cursor": cursor, "next": cursor_of(found.next)}
    return render(
        request, "inbox.html", cards=cards, found=found, asked=asked, with_people=with_people, **paging
    )


@router.get("/inbox/{run_id}")
async def item(
    request: Request, user: Viewer, backend: Connections, run_id: str, sent: str = "", after: str = ""
) -> Response:
    card = await card_of(backend.ledger, run := await backend.run_for(user, run_id), user)
    card.sent = bool(run.state and run.state.park and run.state.park.id == sent)
    card.answered = sent or after
    return render(request, "item.html", card=card)


@router.post("/inbox/{run_id}")
async def decide(request: Request, user: Approver, backend: Connections, run_id: str) -> Response:
    run, form = await backend.run_for(user, run_id), visit_of(request).form or {}
    try:
        outcome = await actions.resume(
            backend, user, run, read_decision(run, user, form), seconds=_ANSWER_SECONDS
        )
    except (Problem, ConnectionError) as error:
        if not (problem := problem_of(error)):
            raise
        card = await card_of(backend.ledger, await backend.run_for(user, run_id), user)
        show_refusal(card, problem)
        card.given = {} if problem.status == 409 else form
        card.answered = form.get("park_id", "")
        card.error += " Nothing was decided." * isinstance(error, ConnectionError)
        return render(request, "item.html", problem.status, card=card)
    return RedirectResponse(f"/inbox/{run.id}?{'after' if outcome else 'sent'}={form['park_id']}", 303)
