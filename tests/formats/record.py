"""Records what this release stores, for later ones to open: python -m tests.formats.record tests/formats/vN.json

Run it once, in the commit that changes a format. Never change a file that it has written.
"""

import asyncio
import json
import shutil
import socket
import sys
import tempfile
from base64 import b64decode, b64encode
from pathlib import Path

from redis.asyncio import Redis

from aw_ledger.packing import expand, with_parts
from aw_serve.local_servers import nats_server, redis_server
from tests.harness import desk, support
from tests.harness.world import PACKS, World

SCRIBE = {
    "llm": {"provider": "mock", "script": ["Noted.", "A summary."]},
    "attachments": True,
    "limits": {"compact_at_tokens": 1000, "max_history_turns": 2},
}


async def fill(world):
    """Leave one session in each state, and return the responses by session."""
    packs = shutil.copytree(PACKS, world.folder / "packs")
    (packs / "lab" / "scribe.json").write_text(json.dumps(SCRIBE))
    (packs / "desk").mkdir()
    shutil.copy(desk.TOOLS, packs / "desk" / "tools.py")
    (packs / "support").mkdir()
    shutil.copy(desk.TOOLS, packs / "support" / "desk.py")
    shutil.copy(support.TOOLS_FILE, packs / "support" / "tools.py")
    for name in support.RECORDED:
        (packs / "support" / f"{name}.json").write_text(json.dumps(support.AGENTS[name]))
    for name, agent in desk.RECORDED.items():
        (packs / "desk" / f"{name}.json").write_text(json.dumps(agent))
    world.configure(packs=packs, session_ttl_seconds=10**9)
    await world.start()
    responses = {
        "done": await world.ask("busy", "first", session="done", id="one"),
        "failed": await world.ask("hasty", session="failed", look="gate"),
        "budget": await world.ask("thrifty", session="budget"),
        "approval": await world.ask("payer", session="approval", ask_first=True),
    }
    asked = await world.ask("payer", session="doubt", ask_first=True, pay="raise")
    responses["doubt"] = await world.resume(asked, approve=True, reason="fine by me")
    note = {"media_type": "text/plain", "name": "note.txt", "data": b64encode(b"A note.").decode()}
    for text in ("one", "two", "three", "four"):
        responses["summed"] = await world.ask("scribe", text, session="summed", attachments=[note])
    await world.send("clerk", "refund", session="flow", headers={"Aw-Reply-To": "_INBOX.flow"})
    park = await desk.parked(world, "flow")
    responses["side"] = await world.ask("clerk", "news?", session="flow")
    await desk.decide(world, park, approve=True, by="Sam", edit={"c1": {"amount": 80}})
    responses["completed"] = await desk.complete(world, world.effects("export")[0]["token"], result="sent")
    responses["kept"] = await world.ask("keeper", "damn a@b.com", session="kept", user_id="u")
    responses["denied"] = await world.ask("keeper", "jailbreak", session="denied")
    responses["left"] = await world.ask("leaver", session="left")
    first = await world.ask("front", "one", session="team")
    responses["handed"] = await world.resume(first, approve=False)
    responses["nested"] = await world.ask("front", "two", session="team")
    responses["batch"] = await world.ask("batcher", session="batch")
    await world.ask("batcher", session="withdrawn")
    responses["withdrawn"] = await world.ask("withdrawer", session="withdrawn")
    responses["unsettled"] = await world.ask("putter", session="unsettled", put="raise")
    responses["half"] = await world.resume(
        await world.ask("large", session="half"), approve=True, **support.ANN
    )
    responses["checked"] = await world.ask("small", session="checked", payout="raise")
    await world.ask("greeter", session="person")
    responses["person"] = await world.act("say", "person", text="Sam here.")
    await world.ask("echo", "no id", session="by key", id="")
    await world.ask(None, session="dead")
    await world.send("putter", "cut off", session="crashed", id="two", put="gate")
    (await world.running("put", 3)).kill()
    await world.start()
    (await world.running("put", 4)).kill()
    return {session: answer.body for session, answer in responses.items()}


def as_json(stored):
    """A compressed value is in base64, after a NUL. `stored_value` is the way back."""
    if isinstance(stored, dict):
        return {name.decode(): as_json(value) for name, value in stored.items()}
    if isinstance(stored, list):
        return [*map(as_json, stored)]
    return "\0" + b64encode(stored).decode() if stored.startswith(b"\0") else stored.decode()


def stored_value(text):
    return b64decode(text[1:]) if text.startswith("\0") else text.encode()


def journals_in(recorded):
    """Each journal as it was written, by its run's id."""
    records = recorded["redis"]
    shared = [value["hash"] for key, value in records.items() if key.endswith(":shared")]
    parts = {digest: stored_value(part) for each in shared for digest, part in each.items()}
    return {
        key.rpartition(":")[2]: with_parts(expand(stored_value(value["string"])), parts)
        for key, value in records.items()
        if ":journal:" in key
    }


async def main(path):
    with (
        tempfile.TemporaryDirectory() as folder,
        nats_server(Path(folder)) as nats,
        redis_server(Path(folder)) as store,
    ):
        world = await World(nats.url, store.url, Path(folder)).open()
        world.configure(redis_prefix="aw")
        recorded = {"responses": await fill(world), "redis": {}}
        async with Redis.from_url(store.url) as redis:
            read = {
                "string": ["GET"],
                "hash": ["HGETALL"],
                "list": ["LRANGE", 0, -1],
                "zset": ["ZRANGE", 0, -1],
            }
            for key in sorted(await redis.keys()):
                command, *rest = read[kind := (await redis.type(key)).decode()]
                recorded["redis"][key.decode()] = {
                    kind: as_json(await redis.execute_command(command, key, *rest))
                }
        recorded["dead_letter"] = b64encode((await world.js.get_msg(f"{world.stream}-dead", 1)).data).decode()
        await world.close()
    with path.open("x") as file:
        print(
            json.dumps(recorded, indent=1).replace(f"{socket.gethostname()} (pid", "replica (pid"),
            file=file,
        )


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
