"""Answers a dispatch from the result that the ledger has for it."""

import asyncio
from functools import partial

from aw_bridge.protocol.letters import Letter
from aw_bridge.worker.delivery import Reply
from aw_ledger.records import Stored
from aw_runtime.core.state import State
from aw_serve.dispatch.identity import Dispatch
from aw_serve.dispatch.requesters import has_heard, headers_after_park, route_of
from aw_serve.dispatch.responses import run_id_in
from aw_serve.dispatch.verdicts import EXPIRED
from aw_serve.sessions.queries import run_state
from aw_serve.sessions.store import SessionStore
from aw_serve.telemetry.report import Report


async def replay(store: SessionStore, dispatch: Dispatch, stored: Stored) -> tuple[Reply, Report]:
    run_id, state = run_id_in(stored.body), None
    own = dispatch.delivery.timer or stored.position == dispatch.delivery.position
    reply = Reply(stored.body, True, duplicate=not own or stored.hold == "told")
    if run_id and (dispatch.expired or dispatch.resumes or stored.hold == "held"):
        state = await store.retry.call(partial(run_state, store.ledger, run_id))
    if state and dispatch.resumes:
        reply.headers = headers_after_park(dispatch, state.start)
    if stored.hold:
        await _wait_for_end(store, dispatch, stored, state, reply)
    if dispatch.expired and not reply.silent:
        reply.letter = Letter("expired", EXPIRED, run_id, state.writes > 0 if state else bool(run_id))
    return reply, Report("replayed", run_id=run_id)


async def _wait_for_end(
    store: SessionStore, dispatch: Dispatch, stored: Stored, state: State | None, reply: Reply
) -> None:
    """A copy of a request that waits is answered only if the one response doesn't reach it."""
    if stored.hold == "held" and dispatch.request.on_park == "answer" and reply.duplicate:
        return
    route = route_of(dispatch, state.start if state else None, asyncio.get_running_loop().time())
    reply.silent = not route or has_heard(dispatch, stored, route)
    if stored.hold == "held" and route and not reply.silent:
        ended = await store.retry.call(partial(store.ledger.await_end, dispatch.ticket(""), route))
        reply.body, reply.silent = ended or reply.body, not ended
