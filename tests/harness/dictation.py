"""A Chat Completions provider whose every word is given by the test, so that a turn can be caught at any moment."""

import asyncio
import json

from aiohttp import web


class Dictation:
    def __init__(self):
        self.requests, self._answers = [], asyncio.Queue()

    async def __aenter__(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/chat/completions", self._answer)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        self.llm = {"provider": "openai", "model": "any", "base_url": url}
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def asked(self):
        """Wait for the next model call, and return its answer, which is still empty."""
        return await asyncio.wait_for(self._answers.get(), 40)

    async def _answer(self, request):
        self.requests.append(await request.json())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        self._answers.put_nowait(answer := Answer(request, response))
        await answer.ended.wait()
        return response


class Answer:
    def __init__(self, request, response):
        self._request, self._response, self.ended = request, response, asyncio.Event()

    async def say(self, text):
        await self._send({"content": text})

    async def end(self, text="", call=None, **args):
        await self.say(text)
        if call:
            function = {"name": call, "arguments": json.dumps(args)}
            await self._send(
                {"tool_calls": [{"index": 0, "id": "call_0", "type": "function", "function": function}]}
            )
        await self._send({}, "tool_calls" if call else "stop")
        await self._response.write(b"data: [DONE]\n\n")
        self.ended.set()

    def cut(self):
        self._request.transport.abort()

    async def _send(self, delta, finish=None):
        chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
        await self._response.write(f"data: {json.dumps(chunk)}\n\n".encode())
