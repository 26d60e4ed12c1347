"""Answers a dispatch from the result that the ledger has for it."""

from functools import partial

from aw_ledger.records import Stored
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.requesters import has_heard, route_of
from aw_serve.dispatch.rules.responses import run_id_in
from aw_serve.dispatch.rules.settle import Settled, replayed
from aw_serve.dispatch.work import moment
from aw_serve.sessions.queries import run_state
from aw_serve.sessions.store import SessionStore


async def replay(store: SessionStore, dispatch: Dispatch, stored: Stored) -> Settled:
    run_id, state, held = run_id_in(stored.body), None, stored.hold == "held"
    if run_id and (dispatch.expired or dispatch.resumes or held):
        state = await store.retry.call(partial(run_state, store.ledger, run_id))
    settled = replayed(dispatch, stored, state)
    wants_the_park = held and dispatch.request.on_park == "answer" and dispatch.position != stored.position
    if not stored.hold or wants_the_park:
        return settled

    # The run's requester gets one response, at the run's end. This copy is answered only if that doesn't reach it.
    route, body = route_of(dispatch, state.start if state else None, moment()), None
    if route and not has_heard(dispatch, stored, route):
        await_end = partial(store.ledger.notices.await_end, dispatch.session, dispatch.id, route)
        body = await store.retry.call(await_end) if held else stored.body
    return settled.with_reply(body=body) if body else settled.with_reply(silent=True, letter=None)
