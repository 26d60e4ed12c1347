"""The tutorial, followed block by block."""

import re
import shlex
import signal
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.async_api import expect

from aw_mock import FakeProvider
from aw_runtime import ModelAnswer, ToolCall
from aw_serve.local_servers import ports_for
from tests.console.conftest import browser  # noqa: F401
from tests.harness.replica import AW_SERVE, Replica
from tests.harness.waiting import until

TEXT = (Path(__file__).parent.parent / "docs" / "tutorial.md").read_text()
PROGRAMS = {"python": [sys.executable], "aw-serve": [AW_SERVE], "pytest": [sys.executable, "-m", "pytest"]}


class FollowsThePrompt:
    async def complete(self, request, on_text):
        if request.messages[-1].role == "user":
            return ModelAnswer("", [ToolCall("c1", "find_order", {"order_id": "A-1001"})])
        amount = 108 if "Keep 10%" in request.system_prompt else 120
        return ModelAnswer("", [ToolCall("c2", "refund", {"order_id": "A-1001", "amount": amount})])


class Reader:
    def __init__(self, provider):
        self.dev, self.servers, self.run_id, self.commands = None, [], "", 0
        self.env = {
            "PYTHONUNBUFFERED": "1",
            "OPENAI_API_KEY": "dummy",
            "OPENAI_BASE_URL": f"{provider.url}/v1",
        }
        self._reloads = None

    def start(self, command, **env):
        program, *args = shlex.split(command.replace("RUN", self.run_id))
        self.commands += 1
        return Replica(self.env | env, Path(f"../{self.commands}.log"), [*PROGRAMS[program], *args])

    def save(self, block):
        if self.dev and self._reloads is None:
            self._reloads = len(self.dev.logged("reloaded"))
        name, more, text = re.fullmatch(
            r"(?:#|<!--) ([\w./]+)(, continued)?[^\n]*\n(.*)", block, re.DOTALL
        ).groups()
        with open(name, "a" if more else "w") as file:
            file.write(text)

    async def serve(self, commands):
        await self.stop()
        for command in commands.splitlines():
            if command.startswith("export "):
                self._export(command)
            else:
                self.servers.append(self.start(command.removesuffix("&")))
        self.dev, self._reloads = self.servers[-1], None
        self.link = (await until(lambda: re.search(r"http://\S+sign-in\S+", self.dev.text)))[0]
        self._export(re.search("export .*", self.dev.text)[0])

    async def stop(self):
        while self.servers:
            (server := self.servers.pop()).signal(signal.SIGINT)
            await server.exited()

    def _export(self, command):
        self.env |= dict(pair.split("=") for pair in command.split()[1:])

    async def chat(self, new_tab, url):
        chat, console = await new_tab(), await new_tab()
        await until(lambda: _is_listening(url))
        await chat.goto(url, wait_until="networkidle")
        await chat.get_by_label("Message").fill("Please refund A-1001.")
        await chat.keyboard.press("Enter")
        await expect(chat.locator("pre")).to_have_text("user: Please refund A-1001. (Waiting for our team)")
        await chat.reload()
        await console.goto(self.link)
        await console.get_by_role("link", name="Inbox").first.click()
        await console.get_by_role("button", name="Approve").click()
        await expect(chat.locator("pre")).to_have_text(
            "user: Please refund A-1001. agent: I have seen to your refund."
        )
        await chat.close()
        await console.close()

    async def type(self, command, shown):
        """In what is shown, three dots stand for anything, and so do the ids."""
        if self._reloads is not None and command.startswith("aw-serve"):
            await until(lambda: len(self.dev.logged("reloaded")) > self._reloads)
            self._reloads = None
        await (process := self.start(command)).exited()
        pattern = ".*".join(map(re.escape, re.split(r"(?m)^\.\.\.\n|\.\.\.|RUN|PARK", shown)))
        assert re.fullmatch(pattern, process.text, re.DOTALL), process.text
        if found := re.search(r"runs resume (\S+)", process.text):
            self.run_id = found[1]


def _is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


@pytest.fixture
def provider():
    with FakeProvider(FollowsThePrompt()) as fake:
        yield fake


@pytest.fixture
def ports(tmp_path):
    with ports_for(tmp_path, 2) as free:
        yield dict(zip(("8000", "8080"), map(str, free), strict=True))


async def test_the_tutorial_works_as_it_is_written(tmp_path, monkeypatch, provider, ports, browser):  # noqa: F811
    (tmp_path / re.search(r"mkdir -p (\S+)", TEXT)[1]).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "shop")
    reader, text = Reader(provider), re.sub("|".join(ports), lambda found: ports[found[0]], TEXT)
    try:
        for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1:]:
            if kind == "sh":
                await reader.serve(block)
                if "shop.py" in block:
                    await reader.chat(browser, re.search("Open <(.*?)>", text)[1])
            elif kind == "console":
                for step in block.split("$ ")[1:]:
                    await reader.type(*step.split("\n", 1))
            else:
                reader.save(block)
    finally:
        await reader.stop()
    assert reader.commands == TEXT.count("\n$ ") + 3
