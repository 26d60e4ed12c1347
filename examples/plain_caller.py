"""Calls an agent as a flow engine does, with nothing but nats-py: plain_caller.py AGENT TEXT"""

import asyncio
import json
import os
import sys
import uuid

import nats


async def main(agent: str, text: str) -> None:
    async with await nats.connect(os.environ["GREENTIC_EVENTS_NATS_URL"]) as connection:
        responses = await connection.subscribe("greentic.agentic.response.v1")
        conversation = uuid.uuid4().hex
        headers = {"Greentic-Correlation-Id": conversation, "Greentic-Dispatch-Id": uuid.uuid4().hex}
        request = {"target": agent, "input": {"user_text": text}, "deadline_ms": 30_000}
        await connection.publish("greentic.agentic.request.v1", json.dumps(request).encode(), headers=headers)

        # Every caller's responses come on this subject, so pick ours out.
        async with asyncio.timeout(30):
            async for message in responses.messages:
                if message.headers.get("Greentic-Correlation-Id") == conversation:
                    response = json.loads(message.data)
                    print(response["output"]["reply"] if response["ok"] else response["error"]["message"])
                    return


asyncio.run(main(*sys.argv[1:]))
