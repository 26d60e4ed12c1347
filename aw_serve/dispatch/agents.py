"""The agents that a dispatch may use. All come from one generation of the packs, whatever is reloaded meanwhile."""

import asyncio
from collections.abc import Awaitable, Sequence
from functools import partial

from aw_bridge.protocol.requests import Request
from aw_runtime.core.events import Started, Stopped
from aw_runtime.core.history import turns_to_load
from aw_runtime.core.resume import Fit
from aw_runtime.core.spec import AgentSpec, Limits
from aw_runtime.core.state import State
from aw_runtime.core.stops import Stop
from aw_runtime.core.team import reachable
from aw_runtime.engine.resources import Resources
from aw_runtime.engine.team import equip_team
from aw_runtime.engine.tool_step import fits
from aw_serve.dispatch.rules.decide import Agent
from aw_serve.dispatch.rules.rollouts import goes_over
from aw_serve.dispatch.rules.verdicts import UNAVAILABLE
from aw_serve.packs.generation import Generation
from aw_serve.packs.listing import Listing
from aw_serve.packs.pack import Pack, PackUnavailable

_LOAD_SECONDS = 10


def _condition(found: tuple[Pack, Listing] | None) -> Agent:
    return "missing" if not found else "broken" if found[0].files.faults else "ready"


class Agents:
    """`target`, `spec` and `condition` describe the agent that a new run would have."""

    def __init__(self, generation: Generation, request: Request) -> None:
        self.generation, self._request = generation, request
        target = self.target = generation.find(request.tenant, request.target)
        self.spec = target[1].spec if target else None
        self.condition = _condition(target)

    def follow_rollout(self, session: str, earlier: Sequence[str | None]) -> bool:
        """Change the target if its rollout gives the session to another agent. Returns whether it does."""
        if not (self.target and (file := self.target[1].file) and (rollout := file.rollout)):
            return False
        other = self.generation.find(self._request.tenant, rollout.to)
        if not (other and other[0] is self.target[0]):
            return False
        if is_moved := goes_over(file.agent_id, rollout.to, rollout.percent, session, earlier):
            self.target, self.spec = other, other[1].spec
        return is_moved

    @property
    def file_takers(self) -> list[AgentSpec]:
        """The team that a new run would have, if the request has attachments and one of the team takes any."""
        given = self._request.input
        if not (self.target and self.spec and isinstance(given, dict) and "attachments" in given):
            return []
        team = reachable(
            self.spec, self.generation.directory.finder(self.target[0].files, self._request.tenant)
        )
        return team if any(spec.attachments for spec in team) else []

    def wishes(self) -> tuple[int, bool]:
        """How many turns of history a new run would want, and whether its message interrupts."""
        if not (spec := self.spec):
            return turns_to_load(Limits(max_history_turns=0)), False
        return turns_to_load(spec.limits), (self._request.on_busy or spec.on_busy) == "interrupt"

    async def for_run(self, state: State, until: float) -> tuple[Agent, dict[str, Fit]]:
        """Load the run's pack, to be sure of its agents. A slow pack goes on loading, and counts as broken for now."""
        if (agent := _condition(self._first(state.start))) != "ready":
            return agent, {}
        if not all(self._colleague(state.start, holder.spec.agent_id) for holder in state.everyone):
            return "missing", {}
        try:
            async with asyncio.timeout_at(min(until, asyncio.get_running_loop().time() + _LOAD_SECONDS)):
                resources = await self.resources(state)
        except (Stop, TimeoutError):
            return "broken", {}
        return "ready", fits(state, resources.toolkit) if state.park else {}

    def version_for(self, start: Started) -> str | None:
        return found[1].version if (found := self._first(start)) else None

    def resources(self, state: State) -> Awaitable[Resources]:
        """Raises Stop."""
        start = state.start
        if not start.spec.colleagues:
            return self._resources_of(start, start.spec)
        return equip_team(state, partial(self._spec_of, start), partial(self._resources_of, start))

    async def _resources_of(self, start: Started, spec: AgentSpec) -> Resources:
        try:
            if found := self.target if spec is self.spec else self._colleague(start, spec.agent_id):
                return await found[0].equip(found[1], spec, start.tenant)
            detail = "its agent is gone"
        except PackUnavailable as error:
            detail = f"the pack won't load: {error}"
        raise Stop(Stopped(reason="error", message=UNAVAILABLE, transient=True, detail=detail))

    def _first(self, start: Started) -> tuple[Pack, Listing] | None:
        return self.generation.find(start.tenant, start.spec.agent_id)

    def _colleague(self, start: Started, agent_id: str) -> tuple[Pack, Listing] | None:
        first = self._first(start)
        found = first if agent_id == start.spec.agent_id else self.generation.find(start.tenant, agent_id)
        return found if first and found and found[0] is first[0] else None

    def _spec_of(self, start: Started, agent_id: str) -> AgentSpec | None:
        return found[1].spec if (found := self._colleague(start, agent_id)) else None
