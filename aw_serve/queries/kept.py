"""Finds runs and sessions in both stores. Redis is right about what is in progress, and the record has the rest."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from aw_ledger.run_lists import TOP, Among, Place
from aw_runtime.core.codec import decode_turn
from aw_runtime.core.history import Transcript
from aw_serve.queries.costs import Cost
from aw_serve.queries.runs import Filter, Phase, Run, list_runs, read_run, read_whole_list, run_in
from aw_serve.queries.text import when
from aw_serve.record.values import KeptRun, NeedsDatabase, Search, SessionRow
from aw_serve.sessions.names import RUN_ID, tag_of
from aw_serve.sessions.queries import is_with_a_person, session_status
from aw_serve.sessions.stores import Stores

if TYPE_CHECKING:
    from aw_serve.record.database import Record

_MOST_RUNNING, _TURNS_AT_ONCE, _LAST_NUMBER = 1000, 200, 10**12
_IN_HISTORY = "turn"
"""In the place of a run's id. The place then has a turn's number, and not a time."""


async def find_run(stores: Stores, run_id: str) -> Run | None:
    if (run := await read_run(stores.ledger, run_id)) or not RUN_ID.fullmatch(run_id):
        return run
    status = await stores.ledger.status(tag_of(run_id))
    if status.run and status.run.id == run_id and not status.run.progress:
        tenant, _, env = status.scope.partition(" ")
        return Run(run_id, "running", tenant, env, has_no_replica=True)
    journal = await stores.recorded_journal(run_id)
    return replace(run_in(run_id, journal), phase="ended") if journal else None


async def find_runs(
    stores: Stores, search: Search, phase: Phase | None, count: int, after: Place = TOP
) -> tuple[list[Run], Place | None]:
    """A page of runs, newest first, and where the next page starts. A short page may not be the last."""
    plain = Filter(search.tenants, phase, search.agent, search.session_id, search.env)
    is_plain = search == Search(
        tenants=search.tenants, env=search.env, session_id=search.session_id, agent=search.agent
    )
    if is_plain and (not stores.record or phase == "running" or (phase == "parked" and not search.agent)):
        return await list_runs(stores.ledger, plain, count, after)
    record = need_record(stores, "That filter")
    if phase == "running":
        return [], None  # A run can be searched once it has ended or parked.
    search = replace(search, ended=False) if phase == "parked" else search
    kept = await record.find_runs(search, count, None if after == TOP else after)
    end = Place(kept[-1].started, kept[-1].id) if len(kept) == count else None
    runs = {run.id: run for run in await asyncio.gather(*(_as_it_stands(stores, each) for each in kept))}
    if is_plain and not phase:
        running, _ = await list_runs(stores.ledger, replace(plain, phase="running"), _MOST_RUNNING, after)
        runs |= {run.id: run for run in running if not end or _place(run) > end}
    found = sorted((run for run in runs.values() if phase in (None, run.phase)), key=_place, reverse=True)
    return (found[:count], _place(found[count - 1])) if len(found) > count else (found, end)


async def turns_of_session(
    stores: Stores, session: str, count: int, before: Place = TOP
) -> tuple[list[Run | Transcript], Place | None]:
    """A session's last turns before that place, oldest first, and the first one's place if there are more.

    A turn whose journal is no longer kept comes from the history. Such turns are older than the others.
    """
    found: list[tuple[Place, Run | Transcript]] = []
    if before.run_id != _IN_HISTORY:
        found += [(_place(run), run) for run in await _last_runs(stores, session, count + 1, before)]
    if len(found) <= count:
        number = int(before.at) if before.run_id == _IN_HISTORY else _LAST_NUMBER
        found[:0] = await _turns_with_no_run(stores, session, count + 1 - len(found), number)
    return [turn for _, turn in found[-count:]], found[-count][0] if len(found) > count else None


async def _last_runs(stores: Stores, session: str, count: int, before: Place) -> list[Run]:
    ledger = stores.ledger
    status = await ledger.status(session)
    recent = await (ledger.unrecorded if stores.record else ledger).run_ids(session)
    recent |= {status.run.id} if status.run else set()
    read = await asyncio.gather(*(read_run(ledger, run_id) for run_id in recent))
    runs = {run.id: run for run in read if run and _place(run) < before}
    if stores.record:
        for kept in await stores.record.find_runs(
            Search(session=session), count, None if before == TOP else before
        ):
            if kept.id not in runs and kept.position >= status.forgotten:
                runs[kept.id] = await _as_it_stands(stores, kept, whole=True)
    return sorted(runs.values(), key=_place)[-count:]


async def _turns_with_no_run(
    stores: Stores, session: str, count: int, before: int
) -> list[tuple[Place, Transcript]]:
    turns = [pair async for pair in history_backwards(stores, session, before)]
    run_ids = await stores.run_ids(
        session
    )  # After the history, so that a turn which ends meanwhile isn't shown twice.
    found = [(Place(number, _IN_HISTORY), turn) for number, turn in turns if turn.run_id not in run_ids]
    return found[:count][::-1]


async def history_backwards(
    stores: Stores, session: str, before: int = _LAST_NUMBER
) -> AsyncGenerator[tuple[int, Transcript]]:
    """The turns numbered below `before`, the latest first, each with its number. Raises Unreadable."""
    while before > 1:
        before, stored = await stores.history_page(session, before, _TURNS_AT_ONCE)
        for number, turn in reversed([*enumerate(stored, before)]):
            yield number, decode_turn(turn)
        if not stored:
            return


async def find_sessions(
    stores: Stores, search: Search, count: int, after: Place = TOP
) -> tuple[list[dict[str, Any]], Place | None]:
    rows = await need_record(stores, "The list of sessions").find_sessions(
        search, count, None if after == TOP else after
    )
    states = await asyncio.gather(*(session_status(stores.ledger, row.session) for row in rows))
    shown = [_shown_session(row, status["state"]) for row, status in zip(rows, states, strict=True)]
    listed = {
        entry.run_id for entry in await read_whole_list(stores.ledger, "with_human", Among(search.tenants))
    }
    for row, fields in zip(rows, shown, strict=True):
        fields |= (
            {"with_human": True}
            if row.session in listed and await is_with_a_person(stores, row.session)
            else {}
        )
    return shown, Place(rows[-1].last_at, rows[-1].session) if len(rows) == count else None


def _shown_session(row: SessionRow, state: str) -> dict[str, Any]:
    names = {"session": row.session_id, "tenant": row.tenant, "env": row.env, "user_id": row.user_id}
    about = {"agent": row.agent, "title": row.title, "last_at": when(row.last_at), "turns": row.turns}
    return names | about | {"state": state} | Cost(row.cost_usd, row.lacks_a_cost).fields()


async def _as_it_stands(stores: Stores, kept: KeptRun, *, whole: bool = False) -> Run:
    """Unless `whole`, the input is left out, since a page of large inputs would fill the memory."""
    run = run_in(kept.id, kept.journal)
    if run.phase == "parked":
        run = await read_run(stores.ledger, kept.id) or replace(run, phase="ended")
    if run.state and not whole:
        run.drop_input()
    return replace(run, started=run.started or kept.started)


def need_record(stores: Stores, what: str) -> "Record":
    if not stores.record:
        raise NeedsDatabase(what)
    return stores.record


def _place(run: Run) -> Place:
    """A run that has yet to store a journal is its session's latest."""
    return Place(round(run.started or 10**11, 3), run.id)
