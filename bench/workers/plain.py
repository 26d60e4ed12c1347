"""The baseline for start time: the worker that one would write first, with no journal, logs or metrics."""

import asyncio
import json
import os
import secrets
from contextlib import suppress
from typing import Any

import nats
import uvloop
from nats.aio.msg import Msg
from pydantic import BaseModel
from redis.asyncio import Redis

REPLY = "It left the warehouse this morning, and should be with you tomorrow."
SLOTS = 256

redis = Redis.from_url(os.environ["GREENTIC_AW_REDIS_URL"], max_connections=SLOTS)
unlock = redis.register_script("if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end")


class Request(BaseModel):
    target: str
    input: dict[str, Any]
    deadline_ms: int | None = None


async def respond(request: Request, headers: dict[str, str]) -> bytes | None:
    """The response's body, or None if the session is busy."""
    result_key = f"plain:{headers['Greentic-Tenant']}:{headers['Greentic-Dispatch-Id']}"
    history_key = f"plain:{headers['Greentic-Tenant']}:{headers['Greentic-Correlation-Id']}"
    if known := await redis.get(result_key):
        return known
    if not await redis.set(lock := f"{history_key}:lock", owner := secrets.token_hex(8), nx=True, ex=60):
        return None
    history = json.loads(await redis.get(history_key) or b"[]")
    history += [
        {"role": "user", "content": request.input["user_text"]},
        {"role": "assistant", "content": REPLY},
    ]
    await redis.set(history_key, json.dumps(history), ex=86_400)
    await unlock([lock], [owner])
    output = {"reply": REPLY, "terminated_by": "final_reply", "trail": []}
    body = json.dumps({"ok": True, "events": [], "output": output}).encode()
    await redis.set(result_key, body, ex=86_400)
    return body


async def main() -> None:
    connection = await nats.connect(os.environ["GREENTIC_EVENTS_NATS_URL"])
    queue = await connection.jetstream().pull_subscribe_bind("agentic-workers", "greentic-agentic")
    slots = asyncio.Semaphore(SLOTS)

    async def handle(message: Msg) -> None:
        if body := await respond(Request.model_validate_json(message.data), message.headers):
            await connection.publish("greentic.agentic.response.v1", body, headers=message.headers)
            await message.ack()
        else:
            await message.nak(0.1)
        slots.release()

    async with asyncio.TaskGroup() as group:
        while True:
            with suppress(TimeoutError):
                for message in await queue.fetch(64):
                    await slots.acquire()
                    group.create_task(handle(message))


uvloop.run(main())
