"""The floor: takes a request from the queue, answers it and acks it, with nats-py and nothing else."""

import asyncio
import json
import os

import nats
import uvloop
from nats.aio.msg import Msg

BATCH = 64


async def main() -> None:
    connection = await nats.connect(os.environ["GREENTIC_EVENTS_NATS_URL"])
    inbox, taken = connection.new_inbox(), 0

    async def pull() -> None:
        subject = "$JS.API.CONSUMER.MSG.NEXT.greentic-agentic.agentic-workers"
        await connection.publish(subject, str(BATCH).encode(), reply=inbox)

    async def answer(message: Msg) -> None:
        nonlocal taken
        text = json.loads(message.data)["input"]["user_text"]
        body = json.dumps({"ok": True, "events": [], "output": {"reply": text}}).encode()
        await connection.publish("greentic.agentic.response.v1", body, headers=message.headers)
        await message.ack()
        if (taken := taken + 1) % BATCH == 0:
            await pull()

    await connection.subscribe(inbox, cb=answer)
    await pull()
    await pull()
    await asyncio.Event().wait()


uvloop.run(main())
