import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from aw_runtime import ModelAnswer, ToolCall
from aw_serve.local_servers import LocalServer, free_port
from aw_serve.testing import PackFault, open_session
from tests.harness.waiting import until

SERVER = [sys.executable, str(Path(__file__).parent.parent / "harness" / "mcp_server.py")]
TOOLS = ("who.am/i", "die_reading", "die_writing", "double")


class Obedient:
    """Calls the tool that the user names, with the arguments that follow."""

    async def complete(self, request, on_text):
        self.tools = request.tools
        if request.step:
            return ModelAnswer("done")
        name, _, args = request.messages[-1].content.partition(" ")
        return ModelAnswer(tool_calls=[ToolCall("", name, args)])


def write_agent(folder, servers, tools):
    refs = [{"extension_id": f"mcp:{server}", "tool_name": name} for server in servers for name in tools]
    llm = {"provider": "openai", "model": "unused"}
    (folder / "a.json").write_text(json.dumps({"llm": llm, "mcp_servers": servers, "tools": refs}))


async def result_of(session, text):
    return (await session.send(text)).trail[1]["result"]


async def test_mcp_server_time(tmp_path):
    write_agent(tmp_path, {name: {"command": ["mcp-server-time"]} for name in ("a", "b")}, ["convert_time"])
    async with open_session(tmp_path, "a", script=(model := Obedient())) as session:
        args = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
        assert (
            "T21:00" in (await result_of(session, f"b_convert_time {json.dumps(args)}"))["target"]["datetime"]
        )
        assert "error" in await result_of(session, 'a_convert_time {"time": 5}')
    assert [tool.name for tool in model.tools] == ["a_convert_time", "b_convert_time"]


async def test_a_stdio_server_that_dies_is_started_again(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "from the environment")
    write_agent(tmp_path, {"lab": {"command": SERVER, "env": {"TOKEN": "${LAB_TOKEN}"}}}, TOOLS)
    async with open_session(tmp_path, "a", script=Obedient()) as session:
        first = await result_of(session, "who_am_i")
        assert (first["token"], bool(first["key"])) == ("from the environment", True)
        os.kill(first["pid"], signal.SIGKILL)
        await until(lambda: not any("_Connection._hold" in repr(task) for task in asyncio.all_tasks()))
        assert await result_of(session, 'double {"number": 2}') == {"result": 4}
        assert "error" in await result_of(session, 'double {"number": "x"}')
        assert await result_of(session, "die_reading") == {"error": "ConnectionClosedError"}
        last = await result_of(session, "who_am_i")
        assert last["pid"] != first["pid"]
    with pytest.raises(ProcessLookupError):
        os.kill(last["pid"], 0)


async def test_an_http_server_that_goes_away(tmp_path):
    port = free_port()
    headers = {"Authorization": "Bearer abc"}
    write_agent(tmp_path, {"lab": {"url": f"http://127.0.0.1:{port}/mcp", "headers": headers}}, TOOLS)
    with LocalServer([*SERVER, str(port)], "http", port, tmp_path) as server:
        async with open_session(tmp_path, "a", script=Obedient()) as session:
            assert (await result_of(session, "who_am_i"))["token"] == "Bearer abc"
            parked = await session.send("die_writing")
            assert parked.stop_reason == "needs_reconciliation"
            session.cancel()
            server.stop()
            assert await result_of(session, 'double {"number": 2}') == {
                "error": "the tool's server can't be reached"
            }
            server.start()
            assert await result_of(session, 'double {"number": 2}') == {"result": 4}


@pytest.mark.parametrize(
    ("server", "tool", "message"),
    [
        ({"command": ["no-such-program"]}, "x", "mcp_servers.s: install `no-such-program`"),
        ({"command": ["false"]}, "x", "mcp_servers.s: check that the server runs"),
        ({"command": ["${NOT_SET}"]}, "x", "set the variable NOT_SET"),
        ({"command": ["mcp-server-time"]}, "x", "has no `x`; choose from get_current_time"),
    ],
)
async def test_a_server_or_tool_that_isnt_there(tmp_path, server, tool, message):
    write_agent(tmp_path, {"s": server}, [tool])
    with pytest.raises(PackFault, match=message):
        async with open_session(tmp_path, "a", script=["hi"]):
            pass
