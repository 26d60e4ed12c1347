"""The docs' files run, and their tables match the code."""

import importlib
import re
import signal
import sys
from pathlib import Path

import pytest

from aw_bridge.worker.slots import Slots
from aw_runtime.core.features import Embedding, GuardrailRef, KnowledgeSpec, MemorySpec
from aw_runtime.core.spec import Budgets, Limits, Llm
from aw_serve.packs.agent_file import AgentFile, McpServerRef, ToolRef
from aw_serve.settings import Settings, variable_of
from aw_serve.telemetry.metrics import Metrics
from aw_serve.tenants.tenants import Tenants
from tests.harness.replica import AW_SERVE, Replica
from tests.harness.waiting import until

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


async def test_the_files_in_the_docs_work_together(world, monkeypatch):
    monkeypatch.chdir(world.folder)
    blocks = [
        block
        for path in PAGES
        if path.stem != "tutorial"
        for block in re.findall(
            r"```(?:yaml|python|markdown)\n# (\S+\.\w+)\n(.*?)```", path.read_text(), re.DOTALL
        )
    ]
    for name, content in blocks:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    assert (await world.cli("check", "--packs", "packs", tenants="tenants.yaml"))[0] == 0
    tests = Replica({}, Path("pytest.log"), [sys.executable, "-m", "pytest", "test_desk.py", "test_team.py"])
    assert (await tests.exited(), "2 passed" in tests.text) == (0, True)

    for pack in [*Path("packs").iterdir()]:  # The README's reader has only its own.
        if pack.name != "shop":
            pack.rename(pack.name)
    dev = Replica({"PYTHONUNBUFFERED": "1"}, Path("dev.log"), [AW_SERVE, "dev", "--packs", "packs"])
    try:
        exported = (await until(lambda: re.search("export (.*)\n", dev.text)))[1]
        world.env = dict(pair.split("=") for pair in exported.split())
        assert await world.cli("call", "clerk", "Please refund A-1001.") == (
            0,
            "Your money is on its way.\n[refund]\n",
        )
        caller = Replica(world.env, Path("call.log"), [sys.executable, "call.py"])
        assert (await caller.exited(), caller.text) == (0, "Your money is on its way.")
    finally:
        dev.signal(signal.SIGINT)
        await dev.exited()


def test_the_settings_page_matches_the_code():
    def shown(default):
        if isinstance(default, bool):
            return "on" if default else "off"
        return ",".join(default) if isinstance(default, tuple) else "" if default is None else str(default)

    rows = re.findall(r"^\| `(\w+)` \| `(\w+)` \| (?:`([^`]*)` )?\|", page("settings"), re.MULTILINE)
    fields = Settings.model_fields.items()
    assert sorted(rows) == sorted((variable_of(name), name, shown(field.default)) for name, field in fields)


def test_the_limits_have_their_defaults():
    for name, field in Limits.model_fields.items():
        assert field.default is None or f"| `{name}` | {field.default} |" in page("agents")


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (AgentFile, "agents"),
        (Limits, "agents"),
        (Llm, "models"),
        (Budgets, "approvals"),
        (ToolRef, "tools"),
        (McpServerRef, "mcp"),
        (GuardrailRef, "guards"),
        (KnowledgeSpec, "knowledge"),
        (Embedding, "knowledge"),
        (MemorySpec, "knowledge"),
    ],
)
def test_every_key_of_an_agent_file_is_documented(model, name):
    assert [key for key in model.model_fields if f"`{key}`" not in page(name)] == []


def test_the_public_names_are_the_documented_ones():
    rows = re.findall(r"^\| `(aw_[\w.]+)` \| (.*) \|", page("python"), re.MULTILINE)
    assert len(rows) == 5
    for module, names in rows:
        assert sorted(re.findall(r"\w+", names)) == sorted(importlib.import_module(module).__all__)


def test_every_metric_is_documented():
    names = [
        family.name
        for family in Metrics(Slots(1), Tenants(None)).registry.collect()
        if family.name.startswith("aw_")
    ]
    assert names
    assert [name for name in names if f"`{name}" not in page("operations")] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_readme_lists_every_page():
    assert [path.name for path in PAGES[1:] if f"(docs/{path.name}) |" not in PAGES[0].read_text()] == []
