"""A one-tool turn (model, tool, model) in a durable framework, on SQLite: turns.py dbos|langgraph FOLDER

For each line `TURNS AT_ONCE` on standard input, it prints this process's CPU microseconds for one turn.
There is no queue or network, which favours the peer.
"""

import asyncio
import operator
import sqlite3
import sys
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from typing import Annotated, TypedDict

Turn = Callable[[], Awaitable[list[dict]]]
ASKED = [{"role": "user", "content": "Where is my order?"}]


def model(messages: list[dict]) -> list[dict]:
    if len(messages) == 1:
        return [{"role": "assistant", "tool_calls": [{"name": "find", "args": {"order": "A-1001"}}]}]
    return [{"role": "assistant", "content": "It should be with you tomorrow."}]


def find(messages: list[dict]) -> list[dict]:
    return [{"role": "tool", "content": {"status": "shipped"}}]


@asynccontextmanager
async def dbos(path: str) -> AsyncIterator[Turn]:
    from dbos import DBOS

    steps = [ask := DBOS.step()(model), DBOS.step()(find), ask]

    @DBOS.workflow()
    def turn(messages: list[dict]) -> list[dict]:
        for step in steps:
            messages = messages + step(messages)
        return messages

    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode=WAL")
    DBOS(
        config={
            "name": "bench",
            "system_database_url": f"sqlite:///{path}",
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    DBOS.launch()
    yield lambda: asyncio.to_thread(turn, ASKED)
    DBOS.destroy()


@asynccontextmanager
async def langgraph(path: str) -> AsyncIterator[Turn]:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import StateGraph

    class Conversation(TypedDict):
        messages: Annotated[list, operator.add]

    def node(step: Callable[[list[dict]], list[dict]]) -> Callable:
        async def run(state: Conversation) -> dict:
            return {"messages": step(state["messages"])}

        return run

    nodes = [("ask", node(model)), ("act", node(find)), ("answer", node(model))]
    async with AsyncSqliteSaver.from_conn_string(path) as saver:
        graph = StateGraph(Conversation).add_sequence(nodes).set_entry_point("ask").compile(saver)

        async def turn() -> list[dict]:
            thread = {"configurable": {"thread_id": uuid.uuid4().hex}}
            return (await graph.ainvoke({"messages": ASKED}, thread, durability="sync"))["messages"]

        yield turn


async def main(peer: str, folder: str) -> None:
    async with {"dbos": dbos, "langgraph": langgraph}[peer](f"{folder}/{peer}.sqlite") as turn:
        for line in sys.stdin:
            turns, at_once = map(int, line.split())
            began = time.process_time()
            for _ in range(turns // at_once):
                assert {
                    len(messages) for messages in await asyncio.gather(*(turn() for _ in range(at_once)))
                } == {4}
            print((time.process_time() - began) / turns * 1e6, flush=True)


asyncio.run(main(*sys.argv[1:]))
