"""Equips the agent that is at work in a team, and makes its calls to the others."""

import zlib
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Annotated, Any

from pydantic import Field

from aw_runtime.core.events import Delegated, HandedOff, ToolEnded
from aw_runtime.core.messages import ModelAnswer
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.state import PendingCall, State
from aw_runtime.core.team import Find, reachable
from aw_runtime.engine.pricing import cost_usd
from aw_runtime.engine.resources import Resources, Toolkit
from aw_runtime.engine.results import screen_end
from aw_runtime.engine.tool_step import refusal
from aw_runtime.engine.tools import Tool, provider_name, tool

Equip = Callable[[AgentSpec], Awaitable[Resources]]
"""Gives an agent's own resources, without its team's."""


async def equip_team(state: State, find: Find, equip: Equip) -> Resources:
    """The resources of the agent at work, with tools for its colleagues and the guards of the agents before it."""
    resources = await equip(spec := state.spec)
    if not state.start.spec.colleagues:
        return resources
    toolkits = {spec.agent_id: resources.toolkit}
    for holder in state.everyone:
        if holder.spec.agent_id not in toolkits:
            toolkits[holder.spec.agent_id] = (await equip(holder.spec)).toolkit
    redactors = [toolkit.redactor for toolkit in toolkits.values() if toolkit.redactor]
    today = find(spec.agent_id) or spec  # What has been taken from its file since is taken from the run.
    colleagues = {name: other for name in spec.colleagues if (other := find(name))}
    ours = [
        _tool_for(name, colleagues[name].description, hands_off)
        for name, hands_off in _calls(spec)
        if name in colleagues and (name, hands_off) in _calls(today)
    ]
    toolkit = replace(
        _with_guards(resources.toolkit, [toolkits[name] for name in state.holders], state),
        tools=resources.toolkit.tools
        | {t.schema.name: t for t in ours if t.schema.name not in resources.toolkit.tools},
        redactor=reduce(lambda one, other: one.joined(other), redactors) if redactors else None,
    )
    return replace(resources, toolkit=toolkit, colleagues=colleagues)


def _with_guards(own: Toolkit, holders: list[Toolkit], state: State) -> Toolkit:
    """Add the guards of each agent that has held the frame. A handed-off message skips guards that it has passed."""
    seen, unseen = (holders[:-1], holders[-1:]) if state.handed_by else ([], holders)

    def once(kind: str, toolkits: list[Toolkit], done: list[Toolkit]) -> list[Any]:
        """The toolkits' guards of one kind, each once, apart from the guards of the toolkits that are `done`."""
        found = [each for toolkit in done for each in getattr(toolkit, kind)]
        before = len(found)
        for toolkit in toolkits:
            found += [each for each in getattr(toolkit, kind) if each not in found]
        return found[before:]

    return replace(
        own,
        inbound=once("inbound", unseen, seen),
        on_user_message=once("on_user_message", unseen, seen),
        outbound=once("outbound", holders, []),
    )


def _calls(spec: AgentSpec) -> list[tuple[str, bool]]:
    """Each agent that this agent names, and whether it is named for a handoff."""
    return [(name, True) for name in spec.handoffs or ()] + [(name, False) for name in spec.sub_agents or ()]


def tool_names(spec: AgentSpec) -> list[str]:
    return [_tool_name(*call) for call in _calls(spec)]


def _tool_name(agent_id: str, hands_off: bool) -> str:
    """The name of the tool for an agent. Providers take only ASCII, so ids in other scripts get a number."""
    name = agent_id if agent_id.isascii() else f"{agent_id[:40]}_{zlib.crc32(agent_id.encode()) % 10**6}"
    return provider_name(("transfer_to_" if hands_off else "ask_") + name)


def _transfer() -> None:
    pass


def _ask(task: Annotated[str, Field(pattern=r"\S", description="All that it needs to know and do.")]) -> None:
    pass


@lru_cache(maxsize=1024)
def _tool_for(agent_id: str, description: str | None, hands_off: bool) -> Tool:
    if hands_off:
        does = f"Transfer the conversation to the agent {agent_id}, who sees it all and answers from then on."
    else:
        does = f"Give the agent {agent_id} a task, and get its answer. It sees nothing of this conversation."
    made = tool(effect="read")(_transfer if hands_off else _ask)
    schema = replace(
        made.schema, name=_tool_name(agent_id, hands_off), description=f"{does} {description or ''}".strip()
    )
    # Models give a transfer a reason, though it asks for none.
    parse = (lambda _: {}) if hands_off else made.parse
    return replace(made, schema=schema, parse=parse, agent=agent_id, hands_off=hands_off)


async def call_agent(
    pending: PendingCall, state: State, resources: Resources
) -> HandedOff | Delegated | ToolEnded:
    """Hand off, give a sub-agent its task, or take its answer. Raises Stop if a hook or a redaction fails."""
    checked = pending.checked
    if pending.answer:
        await screen_end(event := replace(pending.answer), checked.call, state, resources)
        return event
    if refused := refusal(pending, resources):
        return refused
    assert resources.colleagues and checked.agent
    kind = HandedOff if checked.hands_off else Delegated
    return kind(call_id=checked.call.id, spec=resources.colleagues[checked.agent])


def team_faults(spec: AgentSpec, find: Find) -> list[str]:
    """What is wrong with an agent's team, apart from names that `find` doesn't know."""
    faults = ["handoffs: an agent can't hand off to itself"] * (spec.agent_id in (spec.handoffs or ()))
    for name, count in Counter(tool_names(spec)).items():
        if count > 1:
            faults.append(f"two of the agents that it names would be the tool {name}; remove or rename one")
    if spec.budgets and spec.budgets.max_cost_usd:
        faults += [
            f"budgets.max_cost_usd: it covers `{other.agent_id}`, whose model's price is not known; add `pricing` there"
            for other in reachable(spec, find)[1:]
            if any(
                cost_usd(other, llm, ModelAnswer()) is None
                for llm in (other.llm.chain if other.llm else [None])
            )
        ]
    return faults
