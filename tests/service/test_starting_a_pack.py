"""`aw-serve init`, and the schemas that it leaves for editors."""

import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from aw_serve.cli.schemas import SCHEMAS

ROOT = Path(__file__).parents[2]
AGENT = {"llm": {"provider": "mock", "script": ["Hi"]}}
CASE = {"name": "a", "agent": "b", "turns": [{"user": "Hi", "expect": {"reply_has": "Hi"}}]}


def is_valid(kind, content):
    return Draft202012Validator(SCHEMAS[kind]()).is_valid(content)


@pytest.mark.parametrize("name", ["support", "2027", "no"])
async def test_a_new_pack_passes_its_check_and_its_case_and_serves(world, name):
    packs = world.folder / "my packs"
    code, said = await world.cli("init", name, "--packs", packs)
    assert (code, f"aw-serve eval cases --packs '{packs}'" in said) == (0, True)
    assert (await world.cli("check", "--packs", packs))[0] == 0
    code, said = await world.cli("eval", "cases", "--packs", packs)
    assert (code, "1 passed" in said, f"no prompt is tested: {name}" in said) == (0, True, True), said
    for path in (packs / name).rglob("*.yaml"):
        schema = path.parent / re.search(r"\$schema=(\S+)", path.read_text())[1]
        Draft202012Validator(json.loads(schema.read_text())).validate(yaml.safe_load(path.read_text()))
    await world.start(packs=packs)
    parked = await world.ask(name, "Can a faulty kettle be refunded?", session="s")
    assert (parked.code, parked.output["sources"][0]["source"]) == ("approval_required", "refunds.md")


@pytest.mark.parametrize(("name", "why"), [("mine", "exists already"), ("../up", "letters, digits")])
async def test_init_changes_no_pack_and_writes_nowhere_else(world, name, why):
    (mine := world.folder / "packs" / "mine").mkdir(parents=True)
    code, said = await world.cli("init", name, "--packs", mine.parent)
    assert (code != 0, why in said) == (True, True)
    assert ([*mine.parent.rglob("*")], (world.folder / "up").exists()) == ([mine], False)


def test_the_schemas_take_each_file_of_the_examples_the_tests_and_the_manual():
    folders = ("examples/packs", "tests/packs", "tests/chaos/packs")
    files = [(str(path), path.read_text()) for each in folders for path in (ROOT / each).rglob("*.yaml")]
    for page in (ROOT / "docs").rglob("*.md"):
        files += re.findall(r"```yaml\n# (packs/\S+)\n(.*?)```", page.read_text(), re.DOTALL)
    assert len(files) > 25
    assert [
        name
        for name, text in files
        if not is_valid("case" if "/evals/" in name else "agent", yaml.safe_load(text))
    ] == []


@pytest.mark.parametrize(
    ("kind", "content", "valid"),
    [
        (
            "agent",
            AGENT | {"tools": ["pay", {"tool_name": "look", "effect": "read"}], "knowledge": True},
            True,
        ),
        ("agent", {"agents": {"a": AGENT}, "version": "1"}, True),
        ("agent", AGENT | {"tols": ["pay"]}, False),
        ("agent", AGENT | {"limits": {"max_itr": 3}}, False),
        ("agent", AGENT | {"on_park": "later"}, False),
        ("agent", {"a": AGENT | {"tols": []}}, False),
        ("case", [CASE], True),
        ("case", [CASE | {"turns": [{"user": "Hi", "expect": {"replyhas": "Hi"}}]}], False),
        ("case", [CASE | {"turns": [{"user": "Hi", "expect": {"outcome": "fine"}}]}], False),
    ],
)
def test_a_schema_knows_the_short_forms_and_marks_mistakes(kind, content, valid):
    assert is_valid(kind, content) == valid


@pytest.mark.parametrize("content", [AGENT, {"greeter": AGENT}])
async def test_a_json_file_may_name_its_schema(world, content):
    world.serve_agents(greeter={"$schema": ".schemas/agent.json", **content})
    await world.start()
    assert (await world.ask("greeter")).output["reply"] == "Hi"
