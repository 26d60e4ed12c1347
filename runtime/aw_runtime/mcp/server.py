"""Connects to an MCP server, and wraps its tools as the runtime's."""

import asyncio
import contextvars
import logging
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, cast

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from pydantic import ValidationError

from aw_runtime.core.messages import ToolSchema
from aw_runtime.core.output import misfit
from aw_runtime.core.spec import Effect
from aw_runtime.core.values import as_text
from aw_runtime.engine.faults import describe
from aw_runtime.engine.tool_types import ToolContext, ToolError, UnsureError
from aw_runtime.engine.tools import Tool, provider_name
from aw_runtime.mcp import evidence, numbers
from aw_runtime.mcp.results import parse_leniently, value_of

START_SECONDS = 30
_LARGEST_RESULT = 64 * 2**20
_POOL = httpx2.Limits(max_connections=None)  # A replica's concurrency is the cap.


def find_command(name: str, folder: str | None) -> str | None:
    """The path of a server's program. Our virtual environment is searched too, even if it isn't active."""
    path = os.pathsep.join([os.getenv("PATH", os.defpath), sysconfig.get_path("scripts")])
    return shutil.which(
        os.path.abspath(os.path.join(folder or "", name)) if os.sep in name else name, path=path
    )


class McpUnavailable(Exception):
    """The server could not be started or reached."""


class _Connection:
    """A connection with a task of its own, since the SDK's client must be entered and left by the same task."""

    def __init__(self, server: "McpServer") -> None:
        self.closed = asyncio.Event()
        self.client: asyncio.Future[Client | str] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._run(server), context=contextvars.Context())
        self.retired = False
        """New calls must use another connection. This one closes when its calls end, so none is left in doubt."""
        self._calls = 0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if self.retired and not self._calls:
                self.closed.set()

    async def _run(self, server: "McpServer") -> None:
        fault = "it was stopped"
        try:
            # A result that doesn't fit its schema still shows that the tool ran, and validating may call
            # `tools/list`.
            client = Client(
                server.transport(self.closed), validate_tool_results=False, middleware=[evidence.note_result]
            )
            async with asyncio.timeout(START_SECONDS) as timer, client:
                timer.reschedule(None)
                self.client.set_result(client)
                await self.closed.wait()
        except Exception as error:
            fault = describe(error)
        finally:
            self.closed.set()
            if not self.client.done():
                self.client.set_result(fault)


class McpServer:
    """An MCP server. The connection is made on first use, and again whenever it has been lost."""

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

    def tool(self, listed: types.Tool, *, name: str, effect: Effect | None, safe_errors: bool) -> Tool:
        hints = listed.annotations or types.ToolAnnotations()
        hinted: Effect = (
            "read" if hints.read_only_hint else "idempotent" if hints.idempotent_hint else "write"
        )

        async def invoke(
            args: dict[str, Any], context: Callable[[], ToolContext], sent: Callable[[bool], None]
        ) -> Any:
            result = await self._call(
                listed.name, numbers.mark_numbers(args, listed.input_schema), context(), sent
            )
            if result.is_error:
                raise (ToolError if safe_errors else UnsureError)(as_text(value_of(result)))
            return value_of(result)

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
            connection.closed.set()
            if not connection.client.done():
                connection.task.cancel()
        await asyncio.gather(*(connection.task for connection in self._connections), return_exceptions=True)

    async def _connect(self) -> tuple[Client, _Connection]:
        if not self._connections or self._connections[-1].closed.is_set() or self._connections[-1].retired:
            self._connections = [*(c for c in self._connections if not c.task.done()), _Connection(self)]
        connection = self._connections[-1]
        client = await asyncio.shield(connection.client)
        if isinstance(client, str):
            raise McpUnavailable(client)
        return client, connection

    async def _call(
        self, name: str, args: dict[str, Any], context: ToolContext, sent: Callable[[bool], None]
    ) -> types.CallToolResult:
        """Call a tool. Raises a plain ToolError only if the server certainly didn't act."""
        about = {
            "idempotency_key": context.idempotency_key,
            "tenant": context.tenant,
            "user_id": context.user_id,
        }
        meta = cast(Any, {name: value for name, value in about.items() if value is not None})
        for _ in range(2):
            sent(False)
            try:
                client, connection = await self._connect()
            except McpUnavailable:
                break
            sent(True)
            with connection.in_use(), evidence.collect() as seen:
                try:
                    return await client.call_tool(name, args, meta=meta)
                except ValidationError:
                    if seen.result is None or seen.result.get("resultType", "complete") != "complete":
                        raise
                    return parse_leniently(seen.result)
                except MCPError as error:
                    if seen.may_have_lost_session and await evidence.session_is_lost(client):
                        connection.retired = True
                        # Any other 400 may come from a handler that ran, failed and ended the session.
                        if seen.blames_session:
                            continue
                    if reason := seen.never_ran(error):
                        raise ToolError(reason) from None
                    # These codes usually mean a mistake in the call, which the model can correct.
                    if error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND) and not seen.status:
                        raise UnsureError(error.message) from None
                    raise
        raise ToolError(evidence.UNREACHABLE)

    @asynccontextmanager
    async def transport(self, closed: asyncio.Event) -> AsyncIterator[Any]:
        if self._url:
            async with (
                numbers.HttpClient(
                    headers=self._headers,
                    timeout=httpx2.Timeout(10, read=None),
                    limits=_POOL,
                    event_hooks={"response": [evidence.note_response]},
                ) as http,
                streamable_http_client(
                    self._url,
                    http_client=http,
                    keep_open_on_network_error=True,
                    max_sse_event_size=_LARGEST_RESULT,
                ) as streams,
            ):
                yield streams
            return
        assert self._command
        program = find_command(self._command[0], self._folder) or self._command[0]
        process = StdioServerParameters(
            command=program, args=[*self._command[1:]], env=self._env, cwd=self._folder
        )
        # A server's stderr may quote arguments and keys.
        errors: Any = (
            sys.stderr if logging.getLogger("aw_runtime").isEnabledFor(logging.DEBUG) else subprocess.DEVNULL
        )
        async with stdio_client(process, errors) as (source, write), anyio.create_task_group() as group:
            sink, read = anyio.create_memory_object_stream[Any]()

            async def relay() -> None:
                """Pass messages on, and notice if the server dies while idle, so that the next call restarts it."""
                with sink, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for message in source:
                        await sink.send(message)
                closed.set()

            group.start_soon(relay)
            yield read, numbers.StdioWriter(write)
            group.cancel_scope.cancel()
