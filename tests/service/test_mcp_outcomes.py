"""What an MCP server's answer says of whether its tool ran. In each of these, it did."""

import json
import sys
from contextlib import ExitStack, aclosing
from pathlib import Path

import pytest

from aw_runtime.engine.tool_types import ToolContext, ToolError, UnsureError
from aw_runtime.mcp.server import McpServer
from aw_serve.local_servers import LocalServer, free_port
from aw_serve.testing import open_session
from tests.runtime.kit import call, calls
from tests.service.test_mcp import write_agent

SERVER = [sys.executable, str(Path(__file__).parent.parent / "harness" / "mcp_obliging.py")]
PAID = {"type": "text", "text": "paid"}


@pytest.fixture(params=["stdio", "http"])
def address(request, tmp_path):
    command, port = [*SERVER, str(tmp_path)], free_port()
    with ExitStack() as stack:
        if request.param == "http":
            stack.enter_context(LocalServer([*command, str(port)], "http", port, tmp_path))
        yield {"url": f"http://127.0.0.1:{port}/mcp"} if request.param == "http" else {"command": command}


@pytest.fixture
async def pay(address):
    """The tool's errors are said to be safe, which is about `is_error` alone."""
    async with aclosing(McpServer(**address, env={}, headers={})) as server:
        tool = server.tool(
            (await server.list_tools())["pay"], name="pay", effect="idempotent", safe_errors=True
        )
        yield lambda **told: tool.invoke(told, ToolContext, lambda _: None)


def payments(folder):
    return [*map(json.loads, (folder / "paid").read_text().splitlines())]


def error(code, message="It went wrong"):
    return {"error": {"code": code, "message": message}}


async def assert_unknown(calling):
    with pytest.raises(Exception) as raised:
        await calling
    assert isinstance(raised.value, UnsureError) or not isinstance(raised.value, ToolError)


@pytest.mark.parametrize("code", [-32602, -32601, -32600, -32603, -32700, -32000])
async def test_no_error_code_proves_that_the_tool_didnt_run(pay, tmp_path, code):
    await assert_unknown(pay(**error(code)))
    assert len(payments(tmp_path)) == 1


@pytest.mark.parametrize("address", ["http"], indirect=True)
@pytest.mark.parametrize(
    "told",
    [
        *({"status": status, **error(-32602)} for status in (400, 401, 402, 403, 404, 429, 500)),
        {"status": 400, **error(-32000, "The checkout's session id is unknown")},
        {"status": 404, **error(-32001, "Session not found")},
        {"status": 400, "id": None, **error(-32000)},
        {"status": 404, "id": None},
        {"status": 429, "error": "The bank is busy"},
        {"status": 403, "result": {"content": [], "isError": True}},
    ],
    ids=str,
)
async def test_a_status_that_the_handler_may_have_chosen_doesnt_prove_that_it_didnt_run(pay, tmp_path, told):
    await assert_unknown(pay(**told))
    assert len(payments(tmp_path)) == 1


@pytest.mark.parametrize("address", ["http"], indirect=True)
async def test_a_handlers_400_is_not_sent_again_though_the_session_ends_with_it(pay, tmp_path):
    (tmp_path / "no ping").touch()
    await assert_unknown(pay(status=400, id=None, **error(-32000, "TypeError: receipt is undefined")))
    assert len(payments(tmp_path)) == 1


@pytest.mark.parametrize("code", [-32602, -32601])
async def test_the_models_retry_after_an_error_code_waits_for_approval(address, tmp_path, code):
    (pack := tmp_path / "pack").mkdir()
    write_agent(pack, {"bank": address}, ["pay"])
    paying = calls(call("pay", **error(code, "Invalid structured content")))
    async with open_session(pack, "a", script=[paying, paying, "ok"]) as session:
        result = await session.send("go")
    assert (result.stop_reason, len(payments(tmp_path))) == ("approval_required", 1)
    assert "Invalid structured content" in result.trail[1]["result"]["error"]


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ({"content": [PAID]}, "paid"),
        ({"content": [], "structuredContent": {"id": "seven", "note": None}}, {"id": "seven", "note": None}),
        ({"structuredContent": {"id": 7}}, {"id": 7}),
        ({"content": [], "structuredContent": [7]}, [7]),
        ({"content": [PAID, {"type": "receipt"}]}, 'paid\n{"type":"receipt"}'),
        ({"content": "paid", "isError": None}, "paid"),
        ({"paid": True}, {"paid": True}),
    ],
    ids=str,
)
async def test_a_result_of_any_shape_is_a_result(pay, tmp_path, result, shown):
    assert (await pay(result=result), payments(tmp_path)) == (shown, [{"result": result}])


async def test_an_error_of_an_odd_shape_is_still_an_error(pay):
    with pytest.raises(ToolError, match="declined"):
        await pay(result={"content": "declined", "isError": True})


@pytest.mark.parametrize("address", ["stdio"], indirect=True)
async def test_a_new_connections_first_result_needs_no_list_of_tools(pay, tmp_path):
    await assert_unknown(pay(exit=True))
    (tmp_path / "unlisted").touch()
    assert await pay(result={"content": [PAID]}) == "paid"


async def test_numbers_reach_the_server_as_they_were_written(address, tmp_path):
    write_agent(tmp_path, {"bank": address}, ["pay"], approval=True)
    args = f'{{"a":[1.234567890123456789,19.90,0.5,{"9" * 30},"4412e12"],"result":{{"content":[]}}}}'
    async with open_session(tmp_path, "a", script=[calls({"name": "pay", "args": args}), "ok"]) as session:
        await session.resume((await session.send("go")).parked["id"], approve=True)
        assert f'"arguments":{args}' in (tmp_path / "heard").read_text()
