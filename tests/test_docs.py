"""The docs' files run, and their tables match the code."""

import importlib
import json
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from aw_bridge.protocol.codes import ERROR_CODES
from aw_bridge.worker.slots import Slots
from aw_serve.telemetry.metrics import Metrics
from aw_serve.tenants.tenants import Tenants
from tests.harness.replica import AW_SERVE, Replica
from tests.harness.waiting import until

ROOT = Path(__file__).parent.parent
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def page(name):
    return (ROOT / "docs" / "reference" / f"{name}.md").read_text()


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
    files = {"tenants": "tenants.yaml", "console_users": "users.yaml", "SHOP_SECRET": "s" * 32}
    code, said = await world.cli("check", "--packs", "packs", **files)
    assert code == 0, said
    tests = Replica({}, Path("pytest.log"), [sys.executable, "-m", "pytest", "test_desk.py", "test_team.py"])
    assert (await tests.exited(), "2 passed" in tests.text) == (0, True)

    for pack in [*Path("packs").iterdir()]:  # Some of the others need a key.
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


def test_the_generated_tables_are_up_to_date():
    rewritten = runpy.run_path(ROOT / "scripts" / "write_reference.py")["rewritten"]
    stale = [path.name for path in MANUAL if rewritten(path.read_text()) != path.read_text()]
    assert stale == [], "run scripts/docs"


def test_every_code_that_the_source_fails_with_is_listed():
    source = "".join(
        path.read_text()
        for folder in ("aw_serve/dispatch", "bridge")
        for path in (ROOT / folder).rglob("*.py")
    )
    codes = {*re.findall(r'(?:Refuse|failure)\(\s*"(\w+)"', source)}
    assert {"invalid_request", "timeout"} <= codes <= ERROR_CODES.keys()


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
    assert [name for name in names if f"`{name}" not in page("monitoring")] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_front_page_lists_every_page():
    front, names = (
        (ROOT / "docs" / "README.md").read_text(),
        [path.relative_to(ROOT / "docs") for path in MANUAL],
    )
    assert [str(name) for name in names if f"({name})" not in front] == ["README.md"]


def test_the_site_builds_with_every_page_in_its_search(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    index = json.loads((tmp_path / "search" / "search_index.json").read_text())
    assert len({entry["location"].partition("#")[0] for entry in index["docs"]}) == len(MANUAL)
