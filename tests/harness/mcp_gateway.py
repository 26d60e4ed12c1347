"""An MCP server over HTTP with sessions, as most deployed ones are, that can be told how to misbehave."""

import asyncio
import uuid
from collections import deque

from aiohttp import web


class Gateway:
    def __init__(self):
        self.sessions, self.statuses, self.paid = set(), deque(), []
        self.lost_status, self.open = 400, asyncio.Event()
        self.open.set()

    async def __aenter__(self):
        app = web.Application()
        app.router.add_post("/mcp", self._post)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=512).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/mcp"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _post(self, request):
        message = await request.json()

        def reply(result, **headers):
            return web.json_response(
                {"jsonrpc": "2.0", "id": message["id"], "result": result}, headers=headers
            )

        if message["method"] == "initialize":
            await self.open.wait()
            self.sessions.add(session := uuid.uuid4().hex)
            about = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
            return reply(
                about | {"serverInfo": {"name": "old", "version": "1"}}, **{"mcp-session-id": session}
            )
        if request.headers.get("mcp-session-id") not in self.sessions:
            error = {"code": -32000, "message": "Bad Request: No valid session ID provided"}
            status = self.lost_status if "mcp-session-id" in request.headers else 400
            return web.json_response({"jsonrpc": "2.0", "id": None, "error": error}, status=status)
        if message["method"] == "tools/list":
            return reply({"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]})
        if message["method"] != "tools/call":
            return web.Response(status=202)
        if self.statuses:
            return web.Response(status=self.statuses.popleft())
        self.paid.append(message["params"]["arguments"])
        if status := message["params"]["arguments"].get("then"):
            error = {"code": -32603, "message": "the checkout session id could not be saved"}
            return web.json_response({"jsonrpc": "2.0", "id": message["id"], "error": error}, status=status)
        if message["params"]["arguments"].get("slowly"):
            await self.open.wait()
        return reply({"content": [{"type": "text", "text": "paid"}]})
