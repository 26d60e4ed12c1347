"""The tutorial, followed block by block."""

import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from aw_mock import FakeProvider
from aw_runtime import ModelAnswer, ToolCall
from tests.harness.replica import AW_SERVE, Replica
from tests.harness.waiting import until

TEXT = (Path(__file__).parent.parent / "docs" / "tutorial.md").read_text()
PROGRAMS = {"aw-serve": [AW_SERVE], "pytest": [sys.executable, "-m", "pytest"]}


class FollowsThePrompt:
    async def complete(self, request, on_text):
        if request.messages[-1].role == "user":
            return ModelAnswer("", [ToolCall("c1", "find_order", {"order_id": "A-1001"})])
        amount = 108 if "Keep 10%" in request.system_prompt else 120
        return ModelAnswer("", [ToolCall("c2", "refund", {"order_id": "A-1001", "amount": amount})])


class Reader:
    def __init__(self, provider):
        self.dev, self.run_id, self.commands = None, "", 0
        self.env = {"PYTHONUNBUFFERED": "1", "OPENAI_API_KEY": "dummy", "OPENAI_BASE_URL": f"{provider.url}/v1"}
        self._reloads = None

    def start(self, command, **env):
        program, *args = shlex.split(command.replace("RUN", self.run_id))
        self.commands += 1
        return Replica(self.env | env, Path(f"../{self.commands}.log"), [*PROGRAMS[program], *args])

    def save(self, block):
        if self.dev and self._reloads is None:
            self._reloads = len(self.dev.logged("reloaded"))
        name, more, text = re.fullmatch(r"# ([^,\n]+)(, continued)?\n(.*)", block, re.DOTALL).groups()
        with open(name, "a" if more else "w") as file:
            file.write(text)

    async def serve(self, command):
        self.dev = self.start(command)
        exported = (await until(lambda: re.search("export (.*)\n", self.dev.text)))[1]
        self.env |= dict(pair.split("=") for pair in exported.split())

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


@pytest.fixture
def provider():
    with FakeProvider(FollowsThePrompt()) as fake:
        yield fake


async def test_the_tutorial_works_as_it_is_written(tmp_path, monkeypatch, provider):
    (tmp_path / re.search(r"mkdir -p (\S+)", TEXT)[1]).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "shop")
    reader = Reader(provider)
    try:
        for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", TEXT, re.DOTALL | re.MULTILINE)[1:]:
            if kind == "sh":
                await reader.serve(block)
            elif kind == "console":
                for step in block.split("$ ")[1:]:
                    await reader.type(*step.split("\n", 1))
            else:
                reader.save(block)
    finally:
        if reader.dev:
            reader.dev.signal(signal.SIGINT)
            await reader.dev.exited()
    assert reader.commands == TEXT.count("\n$ ") + 1
