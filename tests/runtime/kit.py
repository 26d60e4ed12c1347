"""Small parts for runtime tests."""

import asyncio

from aw_mock import ScriptedModel
from aw_mock.dialects import history_fault
from aw_runtime import Agent, Session, ToolContext, ToolError, tool


@tool(effect="read")
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool(effect="read")
async def fail(how: str):
    if how == "hang":
        await asyncio.Event().wait()
    raise {"tool": ToolError("no such order"), "exit": SystemExit(1), "cancel": asyncio.CancelledError()}.get(
        how, KeyError("a secret")
    )


@tool(effect="write", approval=lambda args, ctx: args["amount"] > 100)
async def refund(ctx: ToolContext, amount: float, then: str = ""):
    ctx.deps.append(amount)
    if then:
        await fail(then)
    return {"refunded": amount}


def call(name, **args):
    return {"name": name, "args": args}


def calls(*made, **more):
    return {"tool_calls": list(made), **more}


ADD = calls(call("add", a=2, b=2))


class Spy(ScriptedModel):
    """Keeps each request, and like a provider refuses a spoilt history."""

    def __init__(self, script):
        super().__init__(script)
        self.requests = []

    async def complete(self, request, on_text):
        self.requests.append(request)
        assert history_fault(request.messages) is None
        return await super().complete(request, on_text)

    def shown(self, index=-1):
        return [(message.role, message.content) for message in self.requests[index].messages]


class Fragile(ScriptedModel):
    """A healthy model, which the message `poison` breaks."""

    async def complete(self, request, on_text):
        if request.messages[-1].content == "poison":
            raise RuntimeError("The fake answers this with a 500.")
        return await super().complete(request, on_text)


class Chat(Session):
    def __init__(self, script, tools=(add, fail, refund), **settings):
        self.model = script if hasattr(script, "complete") else Spy(script)
        self.events, self.refunds = [], []
        agent = Agent(model=self.model, tools=tools, **settings)
        super().__init__(agent, deps=self.refunds, observers=[self.events.append])

    @property
    def kinds(self):
        return [event["type"] for event in self.events]

    @property
    def results(self):
        return [message.content for message in self.history if message.role == "tool"]


def member(agent_id, *script, **settings):
    """An agent of a team, whose `model` keeps its requests."""
    agent = Agent(agent_id=agent_id, model=Spy(script), **settings)
    agent.model = agent._model
    return agent


class TeamChat(Chat):
    def __init__(self, agent):
        self.events, self.refunds = [], []
        Session.__init__(self, agent, deps=self.refunds, observers=[self.events.append])


def steps(result):
    """Who did what."""
    return [f"{entry['agent']} {entry.get('name', entry['kind'])}" for entry in result.trail]
