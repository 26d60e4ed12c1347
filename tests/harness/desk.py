"""Agents for runs that wait, and ways to read the streams in which they are told of."""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path

from nats.js.errors import NotFoundError

from tests.harness.waiting import until

TOOLS = Path(__file__).with_name("desk_tools.py")
WAIT = {"Aw-On-Park": "wait"}


def agent(*steps, **settings):
    """Each step is a tool's name, or an amount to refund. It has each agent that a step asks or transfers to."""
    calls = [{"name": s} if isinstance(s, str) else {"name": "refund", "args": {"amount": s}} for s in steps]
    asked = {call["name"][4:]: call for call in calls if call["name"].startswith("ask_")}
    for call in asked.values():
        call["args"] = {"task": "Do it."}
    if handoffs := [call["name"][12:] for call in calls if call["name"].startswith("transfer_to_")]:
        settings = {"handoffs": handoffs} | settings
    script = [
        *({"tool_calls": [call], "tokens_in": 10} for call in calls),
        {"text": "Done.", "tokens_in": 10},
    ]
    tools = ["find", "refund", "export", "sleep", *({"agent": name} for name in asked)]
    return {
        "llm": {"provider": "mock", "script": script},
        "tools": tools,
        "middleware": ["mirror"],
        **settings,
    }


_KEEPS = [
    {"name": "remember", "args": {"key": "a", "value": "b"}},
    {"name": "save_memory", "args": {"fact": "Tea."}},
]
_KEEPER = agent(
    "find", 150, redact=["email"], memory={"short_term": True, "long_term": True}, knowledge={"tool": "docs"}
)
_KEEPER["llm"]["script"][0]["tool_calls"] = _KEEPS
_BATCHER = agent(150)
_BATCHER["llm"]["script"][0]["tool_calls"].append({"name": "refund", "args": {"amount": 90}})
RECORDED = {
    "clerk": agent(150, "export", 200, on_park="wait", on_text_while_parked="side_turn"),
    "keeper": _KEEPER
    | {"guardrails": [{"cap_id": "greentic:guardrail/profanity"}, "greentic:guardrail/injection"]},
    "leaver": agent("end_conversation", conversational=True, middleware=[]),
    "front": agent("transfer_to_lead"),
    "lead": agent("ask_aide", "ask_finder"),
    "aide": agent("find", 150),
    "finder": agent("find"),
    "batcher": _BATCHER,
    "withdrawer": agent("withdraw_request"),
}
"""For the records in `tests/formats`."""


def open_desk(world, **agents):
    world.serve_agents(**{"talk": agent(), "finder": agent("find")} | agents)
    shutil.copy(TOOLS, world.folder / "packs" / "own" / "tools.py")
    if "AW_SERVE_AUDIT_STREAM" not in world.env:
        world.configure(results_stream=f"{world.name}-results", audit_stream=f"{world.name}-audit")


async def stored(world, stream):
    last = (await world.js.stream_info(name := f"{world.name}-{stream}")).state.last_seq
    found = []
    for number in range(1, last + 1):
        with suppress(NotFoundError):  # A forget has deleted it.
            found.append(await world.js.get_msg(name, number))
    return found


async def audit(world):
    return [
        {"kind": m.subject.rpartition(".")[2], **json.loads(m.data)} for m in await stored(world, "audit")
    ]


async def results(world):
    """Each outcome's code, correlation id and origin."""
    names = ("Greentic-Correlation-Id", "Aw-Origin-Correlation-Id")
    return [
        (json.loads(m.data).get("error", {}).get("code", "ok"), *map(m.headers.get, names))
        for m in await stored(world, "results")
    ]


async def parked(world, session, number=1):
    """Wait for the session's run to be in that park, with its request acked."""

    async def found():
        park = (await world.operate("status", session)).output["parked"]
        return park if park and park["id"].endswith(f"-p{number}") else None

    park = await until(found)
    await world.drained()
    return park


async def decide(world, park, **input):
    return await world.operate("resume", park["session_id"], park_id=park["id"], **input)


async def complete(world, token, **input):
    return await world.operate("complete", None, token=token, **input)


async def timers(world):
    """The time at which each is due, or is to be given out again. In one read, since they move between keys."""
    async with world.redis() as redis:
        stems = {key.partition(b"}")[0] for key in await redis.keys(f"{world.name}:{{timers*")}
        keys = [
            stem + end for stem in stems for end in (b"}:turn", b"}:turn:out", b"}:chore", b"}:chore:out")
        ]
        return [float(due) / 1000 for _, due in await redis.zunion(keys, withscores=True)] if keys else []


async def quiet(world):
    """Return once nothing could send anything in the next minute: no request, timer or notice."""
    await world.drained()

    async def nothing_left():
        soon = [due for due in await timers(world) if due < time.time() + 60]
        async with world.redis() as redis:
            return not soon and not await redis.keys(f"{world.name}:*:outbox")

    await until(nothing_left)
    await world.nc.flush()
