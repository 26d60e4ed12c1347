import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from aw_runtime import ModelAnswer, Session, ToolCall
from aw_runtime.agent import assemble
from aw_runtime.core.replay import first_divergence
from aw_serve.local_servers import LocalServer, free_port
from aw_serve.testing import PackFault, open_session
from tests.harness.mcp_gateway import Gateway
from tests.harness.waiting import until
from tests.runtime.kit import call, calls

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


def write_agent(folder, servers, tools, limits=(), **ref):
    refs = [
        {"extension_id": f"mcp:{server}", "tool_name": name, **ref} for server in servers for name in tools
    ]
    llm = {"provider": "openai", "model": "unused"}
    (folder / "a.json").write_text(
        json.dumps({"llm": llm, "mcp_servers": servers, "tools": refs, "limits": dict(limits)})
    )


async def result_of(session, text):
    return (await session.send(text)).trail[1]["result"]


async def test_the_real_mcp_server_time_can_be_called(tmp_path):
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
        await until(lambda: not any("_Connection._run" in repr(task) for task in asyncio.all_tasks()))
        assert await result_of(session, 'double {"number": 2}') == {"result": 4}
        assert "error" in await result_of(session, 'double {"number": "x"}')
        assert await result_of(session, "die_reading") == {"error": "ConnectionClosedError"}
        last = await result_of(session, "who_am_i")
        assert last["pid"] != first["pid"]
    with pytest.raises(ProcessLookupError):
        os.kill(last["pid"], 0)


async def test_calls_to_an_http_server_that_goes_away(tmp_path):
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
async def test_a_missing_server_or_tool_is_reported(tmp_path, server, tool, message):
    write_agent(tmp_path, {"s": server}, [tool])
    with pytest.raises(PackFault, match=message):
        async with open_session(tmp_path, "a", script=["hi"]):
            pass


PAY = call("pay", amount=5)


@pytest.mark.parametrize(
    "script", [[calls(PAY), calls(PAY)], [calls(PAY, PAY)]], ids=["later", "same answer"]
)
async def test_after_a_write_that_reported_an_error_another_waits_for_approval(tmp_path, script):
    write_agent(tmp_path, {"lab": {"command": SERVER}}, ["pay", "payments"])
    async with open_session(tmp_path, "a", script=[*script, calls(call("payments")), "ok"]) as session:
        parked = await session.send("go")
        assert (parked.stop_reason, len(parked.parked["calls"])) == ("approval_required", 1)
        assert "may have happened" in parked.parked["calls"][0]["warning"]
        assert "may have happened" in parked.trail[1]["result"]["error"]
        done = await session.resume(parked.parked["id"], approve=False)
        assert (done.trail[-3]["result"], first_divergence(session._journal)) == ({"result": [5]}, None)


async def test_a_write_whose_errors_are_declared_safe_is_retried_without_approval(tmp_path):
    write_agent(tmp_path, {"lab": {"command": SERVER}}, ["pay"], errors="safe")
    async with open_session(tmp_path, "a", script=[calls(PAY), calls(PAY), "ok"]) as session:
        result = await session.send("go")
    assert (result.success, result.tool_calls_count, "may have" in str(result.trail)) == (True, 2, False)


async def test_arguments_that_dont_fit_never_reach_a_write(tmp_path):
    write_agent(tmp_path, {"lab": {"command": SERVER}}, ["pay"])
    script = [calls(call("pay", amount="five")), calls(PAY), "ok"]
    async with open_session(tmp_path, "a", script=script) as session:
        result = await session.send("go")
    assert (result.success, result.trail[1]["result"]["error"].startswith("bad arguments")) == (True, True)


async def test_everything_textual_in_a_result_reaches_the_model(tmp_path):
    write_agent(tmp_path, {"lab": {"command": SERVER}}, ["give"])
    content = [
        {"type": "text", "text": "one"},
        {"type": "resource", "resource": {"uri": "file:///a", "text": "two"}},
        {"type": "resource", "resource": {"uri": "file:///b", "mimeType": "text/csv", "blob": "dGhyZWU="}},
        {"type": "resource_link", "uri": "file:///four", "name": "five", "description": "six"},
        {"type": "image", "mimeType": "image/png", "data": "AAAA"},
    ]
    async with open_session(tmp_path, "a", script=Obedient()) as session:
        for more in (
            {},
            {"structuredContent": {"n": "seven"}},
            {"structuredContent": {"n": "seven"}, "isError": True},
        ):
            shown = str(
                await result_of(session, "give " + json.dumps({"result": {"content": content, **more}}))
            )
            words = (
                "one",
                "two",
                "three",
                "four",
                "five",
                "six",
                "[image left out]",
                *["seven"] * bool(more),
            )
            assert [word for word in words if word not in shown] == []


@pytest.fixture
async def gateway(tmp_path):
    async with Gateway() as gateway:
        write_agent(tmp_path, {"old": {"url": gateway.url}}, ["pay"])
        async with open_session(tmp_path, "a", script=Obedient()) as gateway.session:
            yield gateway


def another(session, **limits):
    """A second conversation, over the same connection."""
    spec = session._spec.model_copy(update={"limits": session._spec.limits.model_copy(update=limits)})
    return Session(assemble(spec, session._team[session._spec.agent_id]._toolkit, Obedient()))


async def test_a_call_that_was_turned_away_is_a_plain_error(gateway):
    for status in (401, 403, 429):
        gateway.statuses.append(status)
        error = f"the tool's server turned the call away (HTTP {status})"
        assert await result_of(gateway.session, "pay") == {"error": error}
    assert (await result_of(gateway.session, "pay"), len(gateway.paid)) == ("paid", 1)


@pytest.mark.parametrize("status", [500, 502, 503, 504])
async def test_a_write_that_may_have_reached_its_server_parks(gateway, status):
    gateway.statuses.append(status)
    assert (await gateway.session.send("pay")).stop_reason == "needs_reconciliation"


@pytest.mark.parametrize("status", [400, 404])
async def test_a_write_whose_handlers_error_comes_with_a_4xx_parks(gateway, status):
    result = await gateway.session.send(f'pay {{"then": {status}}}')
    assert (result.stop_reason, len(gateway.paid)) == ("needs_reconciliation", 1)


@pytest.mark.parametrize("status", [400, 404])
async def test_a_lost_session_is_made_again_and_calls_in_flight_are_left_to_end(gateway, status):
    gateway.open.clear()
    slow = asyncio.create_task(result_of(another(gateway.session), 'pay {"slowly": true}'))
    await until(lambda: gateway.paid)
    held, gateway.open, gateway.lost_status = gateway.open, asyncio.Event(), status
    gateway.open.set()
    gateway.sessions.clear()
    assert await result_of(gateway.session, "pay") == "paid"
    held.set()
    assert (await slow, len(gateway.paid)) == ("paid", 2)


async def test_a_server_that_wont_finish_connecting_has_not_acted(gateway):
    gateway.sessions.clear()
    gateway.open.clear()
    for _ in range(2):  # The first finds that the session is lost, and the second that there is none.
        result = await another(gateway.session, tool_timeout=1).send("pay")
        assert (result.success, gateway.paid) == (True, [])


async def test_no_call_waits_for_a_free_connection(gateway):
    gateway.open.clear()
    turns = asyncio.gather(*(result_of(another(gateway.session), 'pay {"slowly": true}') for _ in range(130)))
    await until(lambda: len(gateway.paid) == 130)
    gateway.open.set()
    assert set(await turns) == {"paid"}


async def test_a_python_servers_decimal_has_its_digits(tmp_path):
    write_agent(tmp_path, {"lab": {"command": SERVER}}, ["quote"])
    script = [
        {"tool_calls": [{"name": "quote", "args": '{"prices": {"a": 1.234567890123456789}, "rate": 1.50}'}]}
    ]
    async with open_session(tmp_path, "a", script=[*script, "ok"]) as session:
        assert await result_of(session, "go") == {"result": "1.234567890123456789 at 1.5"}
