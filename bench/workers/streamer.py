"""A provider that streams the realistic turn, using as little CPU as it can.

Under /paced it sends a token every 10 ms. Under /timed each token is also the time at which it was sent.
"""

import asyncio
import itertools
import time
from functools import partial

import uvloop
from aiohttp import web

from aw_mock.dialects.anthropic import Anthropic
from aw_mock.dialects.chat import Chat
from aw_mock.dialects.responses import Responses
from aw_runtime import ModelAnswer, ToolCall
from bench import workload

TOKEN_SECONDS = 0.01
NUMBERS = itertools.count()
ASKING = ModelAnswer("", [ToolCall("call_NUMBER", workload.TOOL_NAMES[0], workload.ARGUMENTS)], 5000, 20)
REPLYING = ModelAnswer(workload.REPLY, [], 5100, 150)


async def answer(asking: list[bytes], replying: list[bytes], request: web.Request) -> web.StreamResponse:
    body, pace = await request.json(), request.match_info["pace"]
    asked = workload.QUESTION in str((body.get("messages") or body["input"])[-1])
    events = [event.replace(b"NUMBER", b"%d" % number) for number in [next(NUMBERS)] for event in asking]
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for event in events if asked else replying:
        if pace != "burst":
            await asyncio.sleep(TOKEN_SECONDS)
        await response.write(
            event.replace(b"reply", b"%d-" % time.monotonic_ns()) if pace == "timed" else event
        )
    return response


async def main() -> None:
    app = web.Application(client_max_size=2**24)
    for dialect in (Chat(()), Responses(()), Anthropic(())):
        body = {"stream_options": {"include_usage": True}}
        streams = ([event.encode() for event in dialect.stream(a, body)] for a in (ASKING, REPLYING))
        app.router.add_post(f"/{{pace}}/v1/{dialect.path}", partial(answer, *streams))
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


uvloop.run(main())
