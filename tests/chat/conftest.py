import asyncio
import json
import shutil
import time
from pathlib import Path

import jwt
import pytest

from tests.console.conftest import browser  # noqa: F401
from tests.harness import desk
from tests.harness.console import Console
from tests.harness.dictation import Dictation

HERE = Path(__file__).parent
SECRET = "the shop's own secret, of 32 bytes or more"
SHOP = {
    "secret_env": "SHOP_SECRET",
    "audience": "chat",
    "tenant": "acme",
    "origins": ["https://shop.example"],
}
TOOLS = ["find", "refund", "export", "track", "act_as"]


def token_for(user_id, **claims):
    return jwt.encode({"sub": user_id, "aud": "chat", "exp": time.time() + 600} | claims, SECRET)


def scripted(*script, **settings):
    return {"llm": {"provider": "mock", "script": script}, "tools": TOOLS, **settings}


def calling(name, text="", **args):
    return {"text": text, "tool_calls": [{"name": name, "args": args}]}


AGENTS = {
    "talk": desk.agent(),
    "plain": scripted("Hello there.", attachments=True, opening_message="How can I help?"),
    "clerk": scripted(
        calling("track", "Let me look.", parcel="P1"),
        calling("find"),
        calling("refund", "One moment.", amount=150),
        "Refunded.",
    ),
    "payer": scripted(calling("refund", amount=50), "Paid."),
    "slow": scripted({"text": "At last.", "delay": 600}),
    "broken": scripted(calling("nothing"), on_tool_error="stop"),
    "agent_of": scripted(calling("act_as"), "Done."),
    "librarian": scripted("Five days.", knowledge={"path": "help"}),
}


def open_shop(world, model, **agents):
    dictated = {"llm": model.llm, "tools": TOOLS, "attachments": True}
    desk.open_desk(world, **AGENTS | {"dictated": dictated} | agents)
    pack = world.folder / "packs" / "own"
    shutil.copy(desk.TOOLS, pack / "desk.py")
    shutil.copy(HERE / "tools.py", pack)
    (pack / "help").mkdir(exist_ok=True)
    (pack / "help" / "refunds.md").write_text("# Refunds\n\nA refund takes five days.")
    world.configure(SHOP_SECRET=SECRET, OPENAI_API_KEY="dummy")
    return Console(world, customers=[SHOP | {"agents": [*AGENTS, "dictated"], "requests_per_minute": 30}])


@pytest.fixture
async def model():
    async with Dictation() as dictation:
        yield dictation


@pytest.fixture
async def console(world, model):
    """It is running, and so is a replica."""
    console = open_shop(world, model)
    async with console.http:
        await asyncio.gather(console.start(), world.start())
        yield console


@pytest.fixture
async def node():
    """Gives a function that evaluates JavaScript beside the makers' own clients. Its keywords become globals."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        "node", HERE / "clients" / "driver.js", stdin=pipe, stdout=pipe, limit=2**24
    )

    async def evaluate(code, **values):
        process.stdin.write(
            json.dumps(f"Object.assign(globalThis, {json.dumps(values)}); {code}").encode() + b"\n"
        )
        outcome = json.loads(await asyncio.wait_for(process.stdout.readline(), 60))
        if "error" in outcome:
            raise RuntimeError(outcome["error"])
        return outcome.get("value")

    yield evaluate
    process.kill()
    await process.wait()
