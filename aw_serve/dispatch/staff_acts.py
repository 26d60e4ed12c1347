"""Makes the first event for a member of staff's act. Such a run has no agent at work, and ends at once."""

from dataclasses import replace
from functools import partial

from aw_runtime.core.events import Requester, Started
from aw_runtime.core.history import History
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import State
from aw_runtime.core.team import follow_handoffs
from aw_runtime.core.values import clean
from aw_serve.dispatch.redaction import redact_text
from aw_serve.dispatch.rules.decide import Start
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.verdicts import Refuse
from aw_serve.packs.generation import Generation
from aw_serve.sessions.store import SessionStore


async def prepare_act(
    store: SessionStore,
    packs: Generation,
    dispatch: Dispatch,
    start: Start,
    parked: State | None,
    history: History,
) -> Start | Refuse:
    """The act counts as the session's user's, so that the customer sees it and their forget erases it.

    If users share the session, a takeover or a hand-back is nobody's, so that no forget changes who has it.
    """
    request, act = dispatch.request, dispatch.staff_act()
    turns = [*history, *([parked.transcript] if parked else ())]
    agent = (turns and turns[-1].agent) or request.target[:128]
    if turns and turns[-1].user and act.kind == "say":
        users = [turns[-1].user]
    else:
        listed = await store.retry.call(partial(store.ledger.users.of_session, dispatch.session))
        users = [*{*listed, *(turn.user for turn in turns if turn.user)}]
    text = await redact_text(
        packs, request, agent, clean(dispatch.given["text"]) if act.kind == "say" else ""
    )
    if isinstance(text, Refuse):
        return text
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
