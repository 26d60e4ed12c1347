"""Which agents a run may come to, and which one a session's message is for."""

from collections.abc import Callable

from aw_runtime.core.events import Started
from aw_runtime.core.history import History
from aw_runtime.core.spec import AgentSpec

Find = Callable[[str], AgentSpec | None]
"""Finds an agent of the same pack by its id, if the tenant may use that agent."""


def reachable(spec: AgentSpec, find: Find, *, by_handoffs: bool = False) -> list[AgentSpec]:
    """The agent, and then each agent that its runs may come to."""
    found, seen = [spec], {spec.agent_id}
    for each in found:
        for name in (each.handoffs or ()) if by_handoffs else each.colleagues:
            if name not in seen and (other := find(name)):
                seen.add(name)
                found.append(other)
    return found


def follow_handoffs(started: Started, history: History, find: Find) -> None:
    """Route a new run along the session's handoffs, as far as the agents still exist and may be handed off to."""
    handed = started.beside.handed if started.beside else history[-1].handed if history else None
    if not handed:
        return
    route = [started.spec]
    while (name := handed.get(route[-1].agent_id)) in (route[-1].handoffs or ()):
        if not (name and (spec := find(name))) or spec in route:
            break
        route.append(spec)
    started.handed, started.route = handed, tuple(route[1:])
