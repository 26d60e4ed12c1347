"""A connection to one MCP server, and its tools as ours."""

import asyncio
import logging
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import SessionNotFoundError

from aw_runtime.core.messages import ToolSchema
from aw_runtime.core.output import misfit
from aw_runtime.core.spec import Effect
from aw_runtime.core.values import parse_json
from aw_runtime.engine.faults import describe
from aw_runtime.engine.tools import Tool, ToolContext, ToolError, provider_name

START_SECONDS = 30


def find_command(name: str, folder: str | None) -> str | None:
    """One that is installed beside us is found even if the virtual environment isn't active."""
    path = os.pathsep.join([os.getenv("PATH", os.defpath), sysconfig.get_path("scripts")])
    return shutil.which(
        os.path.abspath(os.path.join(folder or "", name)) if os.sep in name else name, path=path
    )


class McpUnavailable(Exception):
    """The server could not be started or reached."""


class _Connection:
    """The SDK's client must be entered and left by one task, so each connection has its own."""

    def __init__(self, server: "McpServer") -> None:
        self.over = asyncio.Event()
        self.client: asyncio.Future[Client | str] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._hold(server))

    async def _hold(self, server: "McpServer") -> None:
        fault = "it was stopped"
        try:
            async with asyncio.timeout(START_SECONDS) as timer, Client(server.transport(self.over)) as client:
                timer.reschedule(None)
                self.client.set_result(client)
                await self.over.wait()
        except Exception as error:
            fault = describe(error)
        finally:
            self.over.set()
            if not self.client.done():
                self.client.set_result(fault)


class McpServer:
    """Connects on first use, and again whenever the server has gone."""

    def __init__(
        self,
        *,
        command: Sequence[str] | None = None,
        url: str | None = None,
        env: Mapping[str, str],
        headers: Mapping[str, str],
        folder: str | None = None,
    ) -> None:
        self._command, self._url, self._folder = command, url, folder
        self._env, self._headers = dict(env), dict(headers)
        self._connections: list[_Connection] = []

    async def list_tools(self) -> dict[str, types.Tool]:
        client, _ = await self._connect()
        page = await client.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            tools += page.tools
        return {tool.name: tool for tool in tools}

    def tool(self, listed: types.Tool, *, name: str, effect: Effect | None) -> Tool:
        hints = listed.annotations or types.ToolAnnotations()
        hinted: Effect = (
            "read" if hints.read_only_hint else "idempotent" if hints.idempotent_hint else "write"
        )

        async def invoke(args: dict[str, Any], context: ToolContext) -> Any:
            return _value_of(await self._call(listed.name, args, context))

        def parse(args: dict[str, Any]) -> dict[str, Any]:
            fault = None
            with suppress(Exception):  # A schema that we can't apply is left to its server.
                fault = misfit(args, listed.input_schema)
            if fault:
                raise ToolError(f"bad arguments: {fault}")
            return dict(args)

        schema = ToolSchema(provider_name(name), listed.description or "", listed.input_schema)
        return Tool(schema=schema, effect=effect or hinted, parse=parse, invoke=invoke, function=invoke)

    async def aclose(self) -> None:
        for connection in self._connections:
            connection.over.set()
            if not connection.client.done():
                connection.task.cancel()
        await asyncio.gather(*(connection.task for connection in self._connections), return_exceptions=True)

    async def _connect(self) -> tuple[Client, _Connection]:
        if not self._connections or self._connections[-1].over.is_set():
            self._connections = [*(c for c in self._connections if not c.task.done()), _Connection(self)]
        connection = self._connections[-1]
        client = await asyncio.shield(connection.client)
        if isinstance(client, str):
            raise McpUnavailable(client)
        return client, connection

    async def _call(self, name: str, args: dict[str, Any], context: ToolContext) -> types.CallToolResult:
        """Raises ToolError only where the server is sure not to have acted."""
        meta = cast(Any, {"idempotency_key": context.idempotency_key})
        for _ in range(2):
            try:
                client, connection = await self._connect()
                return await client.call_tool(name, args, meta=meta)
            except SessionNotFoundError:
                connection.over.set()
            except McpUnavailable:
                break
            except MCPError as error:
                if error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND):
                    raise ToolError(error.message) from None
                if not isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                    raise
                break
        raise ToolError("the tool's server can't be reached")

    @asynccontextmanager
    async def transport(self, over: asyncio.Event) -> AsyncIterator[Any]:
        if self._url:
            async with (
                httpx2.AsyncClient(headers=self._headers, timeout=httpx2.Timeout(10, read=None)) as http,
                streamable_http_client(
                    self._url, http_client=http, keep_open_on_network_error=True
                ) as streams,
            ):
                yield streams
            return
        assert self._command
        program = find_command(self._command[0], self._folder) or self._command[0]
        process = StdioServerParameters(
            command=program, args=[*self._command[1:]], env=self._env, cwd=self._folder
        )
        # What it writes there may quote arguments and keys.
        errors: Any = (
            sys.stderr if logging.getLogger("aw_runtime").isEnabledFor(logging.DEBUG) else subprocess.DEVNULL
        )
        async with stdio_client(process, errors) as (source, write), anyio.create_task_group() as group:
            sink, read = anyio.create_memory_object_stream[Any]()

            async def relay() -> None:
                """Notices a server that dies while idle, so that the next call finds a new one."""
                with sink, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for message in source:
                        await sink.send(message)
                over.set()

            group.start_soon(relay)
            yield read, write
            group.cancel_scope.cancel()


def _value_of(result: types.CallToolResult) -> Any:
    blocks = (b.text if isinstance(b, types.TextContent) else f"[{b.type} left out]" for b in result.content)
    text = "\n".join(blocks)
    if result.is_error:
        raise ToolError(text)
    if result.structured_content is not None:
        return result.structured_content
    with suppress(ValueError):
        if isinstance(value := parse_json(text), dict | list):
            return value
    return text
