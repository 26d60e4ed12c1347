import json
import shutil
from pathlib import Path

import pytest

from aw_mock import FakeProvider
from aw_runtime import ModelAnswer, ToolCall
from tests.console.conftest import browser  # noqa: F401
from tests.harness import desk, support
from tests.harness.shop import Shop

TOOLS = ["find", "order", "refund", "payout", "export"]


class Obedient:
    """Its system prompt is its script, so a change to the prompt changes what it does. It numbers its calls anew."""

    def __init__(self):
        self.calls, self.judge, self.summaries = 0, None, 0

    async def complete(self, request, on_text):
        prompt = request.system_prompt
        if prompt.startswith("You write the summary"):
            self.summaries += 1
            return ModelAnswer(f"Summary {self.summaries}.", tokens_in=100, tokens_out=10)
        if not prompt.startswith("["):
            verdict = self.judge(json.loads(request.messages[-1].content))
            return ModelAnswer(json.dumps({"reason": "<b>So.</b>", **verdict}), tokens_in=100, tokens_out=10)
        script, names = json.loads(prompt), [message.role for message in request.messages]
        own = request.messages[len(names) - names[::-1].index("user") :]
        handed = max((n for n, m in enumerate(own) if (m.name or "").startswith("transfer_to_")), default=0)
        step = script[min(sum(message.role == "assistant" for message in own[handed:]), len(script) - 1)]
        calls = []
        for name, args in () if isinstance(step, str) else step.items():
            self.calls += 1
            calls.append(ToolCall(f"call{self.calls}", name.rstrip("'"), args))
        return ModelAnswer("" if calls else step, calls, tokens_in=1000, tokens_out=100)


class Lab:
    """A pack on a fake provider, a record in SQLite, and the commands."""

    def __init__(self, world, provider, model):
        self.world, self.provider, self.model = world, provider, model
        self.shop = Shop(world, f"sqlite:///{world.folder}/record.db")
        shutil.rmtree(world.folder / "packs")
        (pack := world.folder / "packs" / "own").mkdir(parents=True)
        for name, source in {
            "desk": desk.TOOLS,
            "support": support.TOOLS_FILE,
            "tools": Path(__file__).with_name("tools.py"),
        }.items():
            shutil.copy(source, pack / f"{name}.py")
        self.pack = pack
        world.configure(OPENAI_API_KEY="dummy", OPENAI_BASE_URL=f"{provider.url}/v1")

    def agent(self, name, *script, **settings):
        """Each step is a reply, or calls' arguments by their tools. A name may end in `'`, to be there twice."""
        ends = [] if isinstance(script[-1], str) else ["Done."]
        own = {
            "system_prompt": json.dumps([*script, *ends]),
            "tools": TOOLS,
            "llm": {"provider": "openai", "model": "gpt-4o"},
        }
        (self.pack / f"{name}.json").write_text(json.dumps(own | settings))

    def cases(self, text, name="cases.yaml"):
        (self.pack / "evals").mkdir(exist_ok=True)
        (self.pack / "evals" / name).write_text(text)

    async def eval(self, *args, **settings):
        """The exit code and the JSON."""
        if self.world.replicas:
            await self.shop.recorded()
        code, printed = await self.world.cli("eval", *args, "--json", **settings)
        assert printed.startswith("{"), printed
        return code, json.JSONDecoder().raw_decode(printed)[0]

    async def verdicts(self, *args):
        return [turn["verdict"] for turn in (await self.eval("replay", *args))[1]["turns"]]


@pytest.fixture
def lab(world):
    with FakeProvider(model := Obedient()) as provider:
        yield Lab(world, provider, model)
