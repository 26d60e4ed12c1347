"""Packs in a running replica."""

import json
import shutil
from pathlib import Path

import pytest

from aw_mock import FakeProvider
from tests.harness.waiting import until
from tests.harness.world import PACKS

MOCK = "llm: {provider: mock, script: [{text: %s}]}\n"
GATED_IMPORT = """
import os, time
open(os.environ["LAB"] + "/importing", "w").close()
while not os.path.exists(os.environ["LAB"] + "/loaded"):
    sum(range(10_000))
"""


@pytest.fixture
def add_pack(world):
    packs = shutil.copytree(PACKS, world.folder / "packs")
    world.configure(packs=packs)

    def add_pack(name, **files):
        (packs / name).mkdir(exist_ok=True)
        for stem, content in files.items():
            (packs / name / (f"{stem}.py" if stem == "tools" else f"{stem}.yaml")).write_text(content)

    return add_pack


async def test_a_broken_pack_stops_no_other_and_is_tried_again(world, add_pack):
    add_pack("code", code=MOCK % "mended", tools="import sys\nsys.exit(3)")
    add_pack("file", echo=MOCK % "theirs" + "tenants: [acme]\nbudget: {}")
    replica = await world.start(warm="code, ,unknown")
    acme = {"Greentic-Tenant": "acme"}
    for broken in (await world.ask("code"), await world.ask("echo", headers=acme)):
        assert (broken.code, broken.body["error"]["retryable"]) == ("invoke_failed", True)
        assert str(world.folder) not in str(broken.body)
    assert (await world.ask("echo")).seen == ["hi"]
    assert "tools.py: line 2: SystemExit" in replica.logged("pack failed")[0]["error"]
    assert replica.logged("no such pack to warm", pack="unknown")

    add_pack("code", tools="")
    add_pack("file", echo=MOCK % "theirs" + "tenants: [acme]")
    add_pack("unknown", late=MOCK % "late")
    await until(
        lambda: replica.logged("pack loaded", pack="unknown") and replica.logged("pack loaded", pack="code")
    )
    answers = [await world.ask("code"), await world.ask("echo", headers=acme), await world.ask("late")]
    assert [answer.output["reply"] for answer in answers] == ["mended", "theirs", "late"]


async def test_require_warm_keeps_a_bad_release_unready_and_away_from_the_queue(world, add_pack):
    add_pack("bad", bad="llm: {provider: openai, model: gpt-4o-mini}")
    replica = world.spawn(warm="*", require_warm="on")
    await until(lambda: replica.logged("pack failed"))
    await until(lambda: replica.logged("pack loaded"))
    status, said = await replica.get("/readyz")
    assert (status, "set the variable OPENAI_API_KEY" in said) == (503, True)
    assert (await world.js.consumer_info(world.stream, "agentic-workers")).num_waiting == 0
    assert await replica.terminate() == 0


async def test_a_warm_pack_has_nothing_left_to_load(world, add_pack):
    tools = """
import os, sys
from contextlib import asynccontextmanager

@asynccontextmanager
async def lifespan():
    open(os.environ["LAB"] + "/entered", "w").close()
    yield None
    open(os.environ["LAB"] + "/left", "w").close()

class Imports:
    async def on_user_message(self, text, ctx):
        self.before = set(sys.modules)
    async def after_model(self, answer, ctx):
        answer.text = answer.text and str(sorted(set(sys.modules) - self.before))

imports = Imports()
"""
    agent = {
        "llm": {"provider": "openai", "model": "gpt-4o-mini"},
        "middleware": ["imports"],
        "mcp_servers": {"time": {"command": ["mcp-server-time"]}},
        "tools": [{"extension_id": "mcp:time", "tool_name": "get_current_time"}],
    }
    add_pack("warm", warm=json.dumps(agent), tools=tools)
    with FakeProvider(
        [{"tool_calls": [{"name": "get_current_time", "args": {"timezone": "UTC"}}]}, "ok"]
    ) as fake:
        replica = await world.start(warm="warm", OPENAI_BASE_URL=f"{fake.url}/v1")
        assert [line["pack"] for line in replica.logged("pack loaded")] == ["warm"]
        assert (world.folder / "entered").exists()
        answer = await world.ask("warm")
    assert answer.output["trail"][1]["result"]["timezone"] == "UTC"
    assert answer.output["reply"] == "[]", "the first turn imported these"
    assert replica.logged("dispatch")[0]["digest"] == replica.logged("pack loaded")[0]["digest"]
    assert (await replica.terminate(), (world.folder / "left").exists()) == (0, True)


async def test_blocked_threads_and_a_slow_import_hold_up_no_turn_or_heartbeat(world, add_pack):
    add_pack("slow", slow=MOCK % "finally", tools=GATED_IMPORT)
    await world.start(warm="lab")
    blocked = [await world.send("blocker") for _ in range(200)]
    await world.running("block", 200)
    slow = await world.send("slow")
    await until((world.folder / "importing").exists)
    assert (await world.ask("looker", look=4.5)).code == "ok"  # Over twice the ack_wait
    world.open_gate("loaded")
    world.open_gate()
    assert {(await world.answer(sent)).code for sent in (*blocked, slow)} == {"ok"}
    assert (await world.js.consumer_info(world.stream, "agentic-workers")).delivered.consumer_seq == 202


async def test_greentics_variable_for_the_packs_folder_is_accepted(world):
    await world.start(packs="", GREENTIC_AGENT_MANIFESTS_DIR=Path(PACKS) / "lab")
    assert (await world.ask("echo")).code == "ok"


async def test_a_cold_pack_runs_the_code_that_its_digest_was_made_of(world, add_pack):
    tools = "from aw_runtime import tool\n@tool(effect='read')\n"
    tools += "def which():\n    from .parts import late\n    return [1, late.N]"
    add_pack(
        "cold",
        cold="tools: [which]\nllm: {provider: mock, script: [{tool_calls: [{name: which}]}, ok]}",
        tools=tools,
    )
    (parts := world.folder / "packs" / "cold" / "parts").mkdir()
    (parts / "__init__.py").touch()
    (parts / "late.py").write_text("N = 1")
    await world.start()
    add_pack("cold", tools=tools.replace("[1,", "[2,"))
    (parts / "late.py").write_text("N = 2")
    assert (await world.ask("cold")).output["trail"][1]["result"] == [1, 1]


async def test_a_misspelt_hook_is_warned_of(world, add_pack):
    tools = "class M:\n  def before_model(self, request, ctx): ...\n  def after_modle(self, answer, ctx): ...\nm = M()"
    add_pack("typo", typo=MOCK % "hi" + "middleware: [m]", tools=tools)
    code, said = await world.cli("check")
    advice = "M.after_modle is not a hook, and is never called; did you mean `after_model`?"
    assert (code, said.count("  warn "), advice in said) == (0, 1, True)
    assert advice in (await world.start(warm="typo")).text


@pytest.mark.parametrize("how", ["raise KeyboardInterrupt", "await asyncio.create_task(leave())"])
async def test_a_lifespan_that_exits_fails_only_its_pack(world, add_pack, how):
    tools = "import asyncio, contextlib\nasync def leave(): raise SystemExit\n"
    add_pack(
        "exits",
        exits=MOCK % "hi",
        tools=f"{tools}@contextlib.asynccontextmanager\nasync def lifespan():\n  {how}\n  yield",
    )
    await world.start()
    assert [(await world.ask(agent)).code for agent in ("exits", "echo")] == ["invoke_failed", "ok"]
