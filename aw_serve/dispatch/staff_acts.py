"""Makes the first event for a member of staff's act. Such a run has no agent at work, and ends at once."""

import asyncio
from dataclasses import replace
from functools import partial

from aw_runtime.core.events import Requester, Started
from aw_runtime.core.history import History
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import State
from aw_runtime.core.team import follow_handoffs
from aw_runtime.core.values import clean
from aw_serve.dispatch.redaction import redacting_agents
from aw_serve.dispatch.rules.decide import Start
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.verdicts import UNAVAILABLE, Refuse
from aw_serve.packs.generation import Generation
from aw_serve.sessions.store import SessionStore

_REDACT_SECONDS = 10


async def prepare_act(
    store: SessionStore,
    packs: Generation,
    dispatch: Dispatch,
    start: Start,
    parked: State | None,
    history: History,
) -> Start | Refuse:
    """The act counts as the session's user's, so that the customer sees it and their forget erases it."""
    request, act = dispatch.request, dispatch.staff_act()
    last = parked.transcript if parked else history[-1] if history else None
    agent = (last and last.agent) or request.target[:128]
    users = (
        [last.user]
        if last
        else [*await store.retry.call(partial(store.ledger.users.of_session, dispatch.session))]
    )
    text = clean(dispatch.given["text"]) if act.kind == "say" else ""
    found = packs.find(request.tenant, agent)
    try:
        async with asyncio.timeout(_REDACT_SECONDS):
            for pack, listing in [found] if found else redacting_agents(packs, request):
                text = await (await pack.redactor(listing)).redact(text) if text and listing.redact else text
    except Exception:
        return Refuse(
            "invoke_failed",
            UNAVAILABLE,
            transient=True,
            remembered=False,
            detail="the text can't be redacted",
        )
    started = Started(
        run_id="",
        tenant=request.tenant,
        env=request.env,
        session_id=dispatch.session_id,
        text=text,
        first=False,
        spec=AgentSpec(agent_id=agent),
        dispatch=f"{dispatch.session}-{dispatch.id}",
        requester=Requester(request.correlation_id or None, request.dispatch_id or None),
        beside=start.beside,
        user=users[0] if len(users) == 1 else None,
        position=dispatch.origin,
        act=act,
    )
    follow_handoffs(started, history, lambda _: None)
    return replace(start, of_staff=started)
