"""Makes a request's `history` fit to begin a session, by the same redaction and guardrails as any message."""

import asyncio
from contextlib import suppress

from aw_runtime.core.events import Started
from aw_runtime.core.fold import start
from aw_runtime.core.history import History, given_turn
from aw_runtime.core.stops import Stop
from aw_runtime.engine.guardrails import admit
from aw_serve.dispatch.agents import Agents
from aw_serve.dispatch.rules.identity import Dispatch


async def earlier_turns(dispatch: Dispatch, agents: Agents) -> History:
    """Nothing is kept if the pack won't load, can't redact or takes too long. The turn itself then fails likewise."""
    if dispatch.request.history:
        with suppress(Exception):
            async with asyncio.timeout_at(dispatch.cutoff):
                return await _screened(dispatch, agents)
    return []


async def _screened(dispatch: Dispatch, agents: Agents) -> History:
    """A turn whose message isn't let in is left out. Chat clients send such a message again, with all the rest."""
    assert agents.spec
    request, turns = dispatch.request, []
    state = start(
        Started(
            run_id="",
            text="",
            input=request.input,
            first=False,
            spec=agents.spec,
            tenant=request.tenant,
            env=request.env,
            session_id=dispatch.session_id,
        )
    )
    resources = await agents.resources(state)
    for given in request.history:
        pair = [given["user"], given["reply"]]
        state.start.text, reply = (
            await redactor.redact(pair) if (redactor := resources.toolkit.redactor) else pair
        )
        with suppress(Stop):
            rewritten = (await admit(state, resources)).text
            turns.append(turn := given_turn(state.start.text if rewritten is None else rewritten, reply))
            turn.user, turn.agent = dispatch.user or None, agents.spec.agent_id
    return turns
