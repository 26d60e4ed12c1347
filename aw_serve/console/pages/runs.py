"""The list of runs, and one run."""

import asyncio
import time
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import Field

from aw_ledger.limits import DAY
from aw_ledger.run_lists import TOP
from aw_serve.console import actions
from aw_serve.console.auth import Canceller, RunReader
from aw_serve.console.backend import Backend, Connections
from aw_serve.console.pages.cards import card_of
from aw_serve.console.pages.render import render
from aw_serve.console.pages.timeline import rows_of
from aw_serve.console.problems import Problem
from aw_serve.console.query import check_query
from aw_serve.console.schemas import Cursor, Outcome, cursor_of, place_of
from aw_serve.evals.recording import NoReplay, Recording
from aw_serve.evals.saving import case_text, file_name_for
from aw_serve.evals.sources import read_history
from aw_serve.queries.kept import find_runs
from aw_serve.queries.prompts import NoPrompt, read_prompt
from aw_serve.queries.runs import Phase, Run
from aw_serve.queries.versions import feedback_if_at_hand
from aw_serve.record.values import OUTCOMES, Search
from aw_serve.sessions.names import RUN_ID, tag_of

router = APIRouter()
PAGE = 50


@router.get("/runs", dependencies=[Depends(check_query)])
async def runs(
    request: Request,
    user: RunReader,
    backend: Connections,
    state: Phase | Literal[""] = "",
    outcome: Outcome | Literal[""] = "",
    since: date | Literal[""] = "",
    until: date | Literal[""] = "",
    hours: Annotated[int, Field(ge=1, le=10**5)] | Literal[""] = "",
    q: Annotated[str, Query(max_length=1000)] = "",
    tenant: str = "",
    env: str = "",
    agent: str = "",
    session: str = "",
    user_id: str = "",
    version: str = "",
    cursor: Cursor | None = None,
) -> Response:
    """`since` and `until` are days in UTC, and both are included. `hours` counts back from now."""
    if RUN_ID.fullmatch(session.strip()):
        return RedirectResponse(f"/runs/{session.strip()}", 303)
    typed = {
        "q": q,
        "tenant": tenant,
        "env": env,
        "agent": agent,
        "session": session,
        "user_id": user_id,
        "version": version,
    }
    asked = {name: text.strip() for name, text in typed.items()}
    starts = [*([_start_of(since)] if since else []), *([time.time() - hours * 3600] if hours else [])]
    search = Search(
        tenants=user.tenants_in(asked["tenant"]),
        env=asked["env"],
        agent=asked["agent"],
        session_id=asked["session"],
        user_id=asked["user_id"],
        version=asked["version"],
        words=asked["q"],
        outcome=str(outcome),
        since=max(starts, default=None),
        until=_start_of(until) + DAY if until else None,
    )
    found, after = await find_runs(
        backend.stores, search, state or None, PAGE, place_of(cursor) if cursor else TOP
    )
    chosen = {"state": state, "outcome": str(outcome), "since": since, "until": until, "hours": hours}
    about = {
        "begun": await _just_begun(backend, found),
        "has_record": bool(backend.stores.record),
        "outcomes": OUTCOMES,
    }
    return render(
        request, "runs.html", runs=found, asked=asked | chosen, cursor=cursor, next=cursor_of(after), **about
    )


@router.get("/runs/{run_id}")
async def run(request: Request, user: RunReader, backend: Connections, run_id: str) -> Response:
    found = await backend.run_for(user, run_id)
    open_run = None if found.phase == "ended" else (await backend.ledger.status(tag_of(run_id))).run
    return render(
        request,
        "run.html",
        run=found,
        begun=(await _just_begun(backend, [found])).get(run_id),
        is_cancelling=bool(open_run and open_run.id == run_id and open_run.cancel is not None),
        card=await card_of(backend.ledger, found, user, 5),
        rows=rows_of(found),
        feedback=(await feedback_if_at_hand(backend.stores, [run_id])).get(run_id, ()),
    )


@router.get("/runs/{run_id}/prompts/{step}")
async def prompt(
    request: Request, user: RunReader, backend: Connections, run_id: str, step: Annotated[int, Path(ge=1)]
) -> Response:
    found = await backend.run_for(user, run_id)
    try:
        return render(
            request, "prompt.html", run=found, prompt=await read_prompt(backend.stores, found, step)
        )
    except NoPrompt as error:
        raise Problem(404, f"There is no such prompt: {error}.") from None


@router.get("/runs/{run_id}/case")
async def as_a_case(user: RunReader, backend: Connections, run_id: str) -> Response:
    recording = Recording(
        await backend.run_for(user, run_id), await read_history(backend.stores, tag_of(run_id))
    )
    try:
        headers = {"Content-Disposition": f'attachment; filename="{file_name_for(recording)}"'}
        return Response(case_text(recording), media_type="application/yaml", headers=headers)
    except NoReplay as error:
        raise Problem(409, f"The run can't be saved as a case: {error}.") from None


@router.post("/runs/{run_id}/cancel")
async def cancel(user: Canceller, backend: Connections, run_id: str) -> Response:
    await actions.cancel(backend, user, await backend.run_for(user, run_id))
    return RedirectResponse(f"/runs/{run_id}", 303)


def _start_of(day: date) -> float:
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()


async def _just_begun(backend: Backend, found: list[Run]) -> dict[str, dict[str, Any]]:
    """The agent and the text of each run that only its replica knows of so far."""
    asks = (
        backend.feeds.unstored_runs(tag_of(run.id))
        for run in found
        if run.phase == "running" and not (run.state or run.fault)
    )
    views = [view for views in await asyncio.gather(*asks) for view in views]
    return {view.run_id: {"agent": view.about["agent"], "text": view.told[0].event["text"]} for view in views}
