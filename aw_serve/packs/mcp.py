"""Starts the MCP servers that a pack's agents name. Imported only by packs that have one."""

import os
import re
from collections import Counter
from contextlib import AsyncExitStack

from aw_runtime.engine.faults import describe, keep_secret
from aw_runtime.engine.tools import Tool, provider_name
from aw_runtime.mcp.server import McpServer, find_command
from aw_serve.packs.agent_file import McpServerRef
from aw_serve.packs.fault import PackFault
from aw_serve.packs.listing import Listing


class PackServers:
    """A pack's MCP servers. Agents with identical settings for a server share one connection."""

    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack = stack
        self._servers: dict[str, McpServer] = {}

    async def tools_of(self, listing: Listing) -> dict[int, Tool]:
        """Return the agent's MCP tools, by their index in its `tools`."""
        file = listing.file
        assert file
        check_commands(listing)
        uses = Counter(provider_name(ref.tool_name) for ref in file.tools)
        tools, offers = {}, {}
        for place, ref in enumerate(file.tools):
            if (name := ref.mcp_server) is None or name not in file.mcp_servers:
                continue
            try:
                server = self._server(file.mcp_servers[name], listing)
                if name not in offers:
                    offers[name] = await server.list_tools()
            except PackFault as fault:
                raise PackFault(f"{listing.where}: mcp_servers.{name}: {fault}") from None
            except Exception as error:
                problem = f"check that the server runs ({describe(error).partition(': ')[2]})"
                problem += "; AW_SERVE_LOG_LEVEL=debug shows its standard error"
                raise PackFault(f"{listing.where}: mcp_servers.{name}: {problem}") from None
            if ref.tool_name not in offers[name]:
                choice = f"choose from {', '.join(offers[name])}"
                raise PackFault(
                    f"{listing.where}: tools: the server `{name}` has no `{ref.tool_name}`; {choice}"
                )
            shown = ref.tool_name if uses[provider_name(ref.tool_name)] == 1 else f"{name}_{ref.tool_name}"
            tools[place] = server.tool(
                offers[name][ref.tool_name], name=shown, effect=ref.effect, safe_errors=ref.errors == "safe"
            )
        return tools

    def _server(self, ref: McpServerRef, listing: Listing) -> McpServer:
        if (key := ref.model_dump_json()) not in self._servers:
            self._servers[key] = McpServer(
                command=ref.command and [_expand(part) for part in ref.command],
                url=ref.url and _expand(ref.url),
                env={name: _expand(value) for name, value in ref.env.items()},
                headers={name: _expand(value) for name, value in ref.headers.items()},
                folder=str(listing.path.parent),
            )
            self._stack.push_async_callback(self._servers[key].aclose)
        return self._servers[key]


def check_commands(listing: Listing) -> None:
    for name, ref in listing.file.mcp_servers.items() if listing.file else ():
        if (
            ref.command
            and "${" not in ref.command[0]
            and not find_command(ref.command[0], str(listing.path.parent))
        ):
            raise PackFault(
                f"{listing.where}: mcp_servers.{name}: install `{ref.command[0]}`, or put it on PATH"
            )


def _expand(text: str) -> str:
    """Fill in each ${VARIABLE}, so that the agent file need hold no secret."""

    def value(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise PackFault(f"set the variable {found[1]}")
        return keep_secret(os.environ[found[1]])

    return re.sub(r"\$\{(\w+)\}", value, text)
