"""What each store holds for real conversations, which are played through the service as they were recorded."""

import asyncio
import gzip
import json
import sqlite3
from collections import defaultdict, deque
from contextlib import closing
from pathlib import Path

from redis.asyncio import Redis

from aw_mock import FakeProvider
from aw_runtime.core.messages import ModelAnswer, ToolCall
from bench.rig import Figures, rig
from tests.harness.waiting import until

TOOLS = """
import json
from pathlib import Path
from typing import Any

from aw_runtime import ToolContext, tool

RESULTS = json.loads(Path(__file__).with_name("results.txt").read_text())
"""
TOOL = """
@tool(effect="{effect}")
async def {name}(ctx: ToolContext, {parameters}):
    return RESULTS[ctx.session_id].pop(0)
"""


class Recording(deque):
    """A model that gives the recorded answers in order, and a last word where the recording has none."""

    async def complete(self, request, on_text):
        message = self.popleft() if self else {"content": "Done."}
        calls = [
            ToolCall(c["id"], c["function"]["name"], c["function"]["arguments"])
            for c in message.get("tool_calls") or ()
        ]
        return ModelAnswer(message["content"] or "", calls, tokens_in=3000, tokens_out=100)


def _write_pack(folder: Path, data: dict, url: str) -> None:
    """Each tool has the parameters that its calls used. Those whose names don't say that they read are writes."""
    parameters, results = defaultdict(set), {}
    for number, conversation in enumerate(data["conversations"]):
        results[f"c{number}"] = [m["content"] for m in conversation["messages"] if m["role"] == "tool"]
        for call in (
            call["function"] for m in conversation["messages"] for call in m.get("tool_calls") or ()
        ):
            parameters[call["name"]] |= {*json.loads(call["arguments"])}
    tools = [
        TOOL.format(
            name=name,
            effect="read" if name.startswith(("get", "list", "search", "calculate", "think")) else "write",
            parameters=", ".join(f"{each}: Any = None" for each in sorted(names)),
        )
        for name, names in parameters.items()
    ]
    llm = {"provider": "openai", "model": "gpt-4o", "base_url": f"{url}/v1"}
    folder.mkdir()
    (folder / "results.txt").write_text(json.dumps(results))
    (folder / "tools.py").write_text("\n".join([TOOLS, *tools]))
    (folder / "agent.json").write_text(
        json.dumps({"llm": llm, "system_prompt": data["policy"], "tools": [*parameters]})
    )


async def _play(bench, model: Recording, number: int, messages: list[dict]) -> None:
    starts = [place for place, message in enumerate(messages) if message["role"] == "user"]
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        model.extend(message for message in messages[start:end] if message["role"] == "assistant")
        given = {"user_text": messages[start]["content"], "session_id": f"c{number}", "user_id": f"u{number}"}
        if model:
            assert json.loads(body := await bench.send("agent", input=given))["ok"] and not model, body


async def _stored(data: dict, *, database: bool) -> tuple[int, int]:
    """The bytes by which Redis's memory grew, and the size of SQLite's file."""
    async with rig() as bench, Redis.from_url(bench.env["GREENTIC_AW_REDIS_URL"]) as redis:
        with FakeProvider(model := Recording()) as provider:
            _write_pack(bench.folder / "pack", data, provider.url)
            path = bench.folder / "record.db"
            url = f"sqlite:///{path}" if database else ""
            env = {"AW_SERVE_PACKS": str(bench.folder / "pack"), "OPENAI_API_KEY": "none"}
            await bench.start(**env, AW_SERVE_DATABASE_URL=url).ready()
            await bench.send("agent")  # So that Redis has loaded the scripts
            before = (await redis.info("memory"))["used_memory"]
            for number, conversation in enumerate(data["conversations"]):
                await _play(bench, model, number, conversation["messages"])
        await asyncio.sleep(1)  # The lists of runs are written in batches.

        async def recorded():
            return not await redis.keys("*:unrecorded")

        await until(recorded)
        with closing(sqlite3.connect(path)) as connection:
            file_bytes = len(connection.serialize()) if database else 0
        return (await redis.info("memory"))["used_memory"] - before, file_bytes


async def sizes(path: Path) -> Figures:
    data = json.loads(gzip.decompress(path.read_bytes()))
    conversations = data["conversations"]
    said = sum(
        len(json.dumps(each["messages"], separators=(",", ":"), ensure_ascii=False).encode())
        for each in conversations
    )
    (alone, _), (beside, in_sqlite) = [await _stored(data, database=kept) for kept in (False, True)]
    return {
        "A conversation's messages, as JSON (KB)": said / len(conversations) / 1000,
        "Redis with no database, against the messages": alone / said,
        "Redis with a database, on the first day, against the messages": beside / said,
        "SQLite, against the messages": in_sqlite / said,
    }
