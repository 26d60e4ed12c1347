"""The runtime as a plain library: no NATS, no Redis."""

import asyncio

from aw_mock import ScriptedModel
from aw_runtime import Agent, Session, tool


@tool(effect="write", approval=True)
def refund(order_id: str) -> str:
    """Refund an order."""
    return f"{order_id} is refunded"


# For a real model, pass llm={"provider": "openai", "model": "gpt-4o-mini"} in place of `model`.
model = ScriptedModel([{"tool_calls": [{"name": "refund", "args": {"order_id": "A-1001"}}]}, "That's done."])
agent = Agent(system_prompt="You handle refunds.", tools=[refund], model=model)


async def main() -> None:
    session = Session(agent)
    result = await session.send("Please refund A-1001.")
    if result.parked:
        print("Approving", result.parked["calls"])
        result = await session.resume(result.parked["id"], approve=True)
    print(result.response)
    await agent.aclose()


asyncio.run(main())
