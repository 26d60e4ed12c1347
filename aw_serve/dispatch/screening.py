"""Puts what a resume or a completion brings through the agent's hooks and redaction."""

import asyncio

from aw_bridge.protocol.letters import Letter
from aw_runtime.core.resume import InvalidResume
from aw_runtime.core.stops import Stop
from aw_runtime.engine.results import ScreeningFailed, screen_resume
from aw_serve.dispatch.agents import Agents
from aw_serve.dispatch.rules.decide import Resume
from aw_serve.dispatch.rules.identity import Dispatch
from aw_serve.dispatch.rules.verdicts import UNAVAILABLE, PassOn, Refuse
from aw_serve.dispatch.rules.writes import writes_of

_NOT_SCREENED = "The agent's hooks didn't finish in time. The run is still parked."


async def screen(dispatch: Dispatch, resume: Resume, agents: Agents) -> Resume | Refuse | PassOn:
    request, state = dispatch.request, resume.state
    try:
        async with asyncio.timeout_at(dispatch.cutoff):
            await screen_resume(resume.event, request.input, state, await agents.resources(state))
    except TimeoutError:
        return Refuse("timeout", _NOT_SCREENED, transient=True, remembered=False)
    except (ScreeningFailed, Stop) as error:
        why = str(error) if isinstance(error, ScreeningFailed) else UNAVAILABLE
        if request.operation == "aw.complete" and not request.awaited and dispatch.source.redelivers:
            # Nobody would hear a refusal, so nobody would send the result again.
            return PassOn(Letter("agent_missing", why, state.start.run_id, private=True), writes_of(state))
        return Refuse("invoke_failed", why, transient=True, remembered=False, detail=why)
    except InvalidResume as error:
        return Refuse("invalid_resume", str(error), remembered=False)
    return resume
