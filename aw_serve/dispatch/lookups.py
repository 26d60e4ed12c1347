"""`aw.result` and `aw.history`, which only read."""

from typing import Any

from aw_digits import loads
from aw_ledger.errors import LaterFormat, LedgerDamaged
from aw_runtime.core.codec import LaterRecord, Unreadable, decode_run, decode_turn
from aw_runtime.core.events import Parked
from aw_runtime.core.fold import fold
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.responses import response_of
from aw_serve.dispatch.rules.verdicts import NOT_FOUND, UNREADABLE, Refuse
from aw_serve.sessions.names import RUN_ID, tag_of
from aw_serve.sessions.stores import Stores

DEFAULT_TURNS, MAX_TURNS = 50, 200
MAX_PAGE_BYTES = 2**19


async def look_up(stores: Stores, dispatch: Dispatch) -> dict[str, Any] | Refuse:
    request, given = dispatch.request, dispatch.given
    try:
        if request.operation == "aw.history":
            return await read_history(stores, dispatch.session, given.get("limit"), given.get("before"))
        return await _result(stores, given.get("run_id"), f"{request.tenant} {request.env}")
    except LaterRecord as error:
        raise LaterFormat(str(error)) from None
    except (Unreadable, LedgerDamaged) as error:
        return Refuse("invoke_failed", UNREADABLE, detail=str(error))


async def _result(stores: Stores, run_id: object, scope: str) -> dict[str, Any] | Refuse:
    if not isinstance(run_id, str):
        return Refuse("invalid_request", "input.run_id must be a string.")
    if not RUN_ID.fullmatch(run_id):
        return NOT_FOUND
    status = await stores.ledger.status(tag_of(run_id))
    if status.scope not in ("", scope):
        return NOT_FOUND
    is_open = status.scope and status.run and status.run.id == run_id
    journal = await stores.ledger.journal(tag_of(run_id), run_id)
    if not journal and is_open:
        return {"state": "running", "response": None}
    is_recorded = not journal
    if not (journal := journal or await stores.recorded_journal(run_id)):
        return NOT_FOUND
    events, state = decode_run(journal)
    if f"{state.start.tenant} {state.start.env}" != scope:
        return NOT_FOUND
    if is_recorded and state.park:
        return NOT_FOUND  # Redis has lost the run, so it waits for nothing, and its outcome is unknown.
    if state.at_rest:
        return {"state": "parked" if state.park else "ended", "response": loads(response_of(state)[1])}
    parked = max((index + 1 for index, event in enumerate(events) if isinstance(event, Parked)), default=0)
    return {
        "state": "running",
        "response": loads(response_of(fold(events[:parked]))[1]) if parked else None,
    }


async def read_history(stores: Stores, session: str, limit: Any, before: Any) -> dict[str, Any] | Refuse:
    """A page ends early, at its older end, if it would be too large to send."""
    if limit is not None and not (type(limit) is int and 1 <= limit <= MAX_TURNS):
        return Refuse("invalid_request", f"input.limit must be a whole number from 1 to {MAX_TURNS}.")
    if before is not None and not (type(before) is int and before >= 1):
        return Refuse("invalid_request", "input.before must be a turn's number.")
    first, stored = await stores.history_page(session, min(before or 10**12, 10**12), limit or DEFAULT_TURNS)
    turns: list[dict[str, Any]] = []
    size = 0
    for number, turn in reversed([*enumerate(map(decode_turn, stored), first)]):
        size += len(turn[0].content.encode()) + len(turn.reply.encode())
        if turns and size > MAX_PAGE_BYTES:
            break
        by = {"by": turn.act.by} if turn.act else {}
        turns.append(
            {"number": number, "run_id": turn.run_id, "user": turn[0].content, "reply": turn.reply, **by}
        )
    return {"turns": turns[::-1]}
