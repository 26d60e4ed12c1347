"""An MCP server over stdio or, given a port, over HTTP."""

import os
import sys
from decimal import Decimal

from mcp.server.mcpserver import Context, MCPServer
from mcp.types import CallToolResult, ToolAnnotations

server = MCPServer("lab", log_level="CRITICAL")
READ = ToolAnnotations(read_only_hint=True)


@server.tool(name="who.am/i", annotations=READ)
def who(ctx: Context) -> dict[str, object]:
    token = os.environ.get("TOKEN") or ctx.request_context.request.headers["authorization"]
    return {"pid": os.getpid(), "token": token, "key": ctx.request_context.meta["idempotency_key"]}


@server.tool(annotations=READ)
def die_reading() -> None:
    os._exit(1)


@server.tool()
def die_writing() -> None:
    os._exit(1)


@server.tool()
def double(number: int) -> int:
    return 2 * number


@server.tool(annotations=READ)
def quote(prices: dict[str, Decimal], rate: float) -> str:
    return f"{prices['a']} at {rate}"


paid = []


@server.tool()
def pay(amount: int) -> None:
    paid.append(amount)
    raise RuntimeError("the receipt could not be sent")


@server.tool(annotations=READ)
def payments() -> list[int]:
    return paid


@server.tool(annotations=READ)
def give(result: dict) -> CallToolResult:
    return CallToolResult.model_validate(result)


if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
