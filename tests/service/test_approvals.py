"""An approval is for the call that was shown, and is not used up unless that call can be made."""

import pytest

from aw_runtime import ToolCall
from aw_runtime.core.events import CheckedCall
from aw_serve.cli.deciding import read_edits
from tests.harness import desk

AGENT = """
tools: [refund]
llm: {provider: mock, script: [{tool_calls: [{name: refund, args: {amount: 150}}]}, Done.]}
"""
TOOLS = """
from typing import Annotated
from pydantic import Field
from aw_runtime import tool

@tool(effect="write", approval=True)
def refund(amount: float, order_id: str = "", reason: str = ""):
    return amount
"""


@pytest.fixture
def pack(world):
    (folder := world.folder / "packs").mkdir()
    (folder / "desk.yaml").write_text(AGENT)
    (folder / "tools.py").write_text(TOOLS)
    world.configure(packs=folder)
    return folder


async def test_a_resume_that_looks_like_an_edit_is_refused_and_other_fields_are_recorded(world, pack):
    await world.start()
    parked, less = await world.ask("desk"), {"amount": 80}
    for edit in (
        {"args": less},
        {"Arguments": less},
        {"edit": less},
        less,
        {"AMOUNT": 80},
        {"orderId": "7"},
        {"calls": [call | {"args": less} for call in parked.output["parked"]["calls"]]},
        {"params": less},
        {parked.output["parked"]["calls"][0]["call_id"]: less},
    ):
        refused = await world.resume(parked, approve=True, **edit)
        assert (refused.code, next(iter(edit)) in refused.body["error"]["message"]) == (
            "invalid_resume",
            True,
        )
    echoed = {"calls": parked.output["parked"]["calls"], "limit": less}
    done = await world.resume(parked, approve=True, reason="fair", ticket="T-19", **echoed)
    assert done.output["trail"][1]["result"] == 150
    assert "T-19" in (await world.cli("runs", "show", done.output["run_id"]))[1]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("desk.yaml", "[refund]", "[]"),
        ("tools.py", '"write"', '"idempotent"'),
        ("tools.py", "amount: float", "amount: float, currency: str"),
        ("tools.py", "amount: float", "amount: Annotated[float, Field(le=100)]"),
    ],
    ids=["gone", "effect", "new parameter", "new limit"],
)
async def test_an_approval_whose_tool_has_changed_leaves_the_run_parked(world, pack, file, old, new):
    first = await world.start()
    parked = [await world.ask("desk") for _ in range(2)]
    assert await first.terminate() == 0
    original = (pack / file).read_text()
    (pack / file).write_text(original.replace(old, new))
    changed = await world.start()
    assert (await world.resume(parked[0], approve=True)).code == "invalid_resume"
    assert (await world.resume(parked[1], approve=False)).code == "ok"
    assert await changed.terminate() == 0
    (pack / file).write_text(original)
    await world.start()
    assert (await world.resume(parked[0], approve=True)).output["trail"][1]["result"] == 150


async def test_a_message_that_a_write_in_doubt_turned_away_runs_when_it_comes_again(world):
    """So two copies get different answers if the park is settled between them, though it runs only once."""
    await world.start()
    parked = await world.ask("payer", session="s", pay="raise")
    turned_away = await world.ask("payer", "next", session="s", id="next")
    await world.resume(parked, resolve={"result": 1})
    copies = [await world.ask("payer", "next", session="s", id="next") for _ in range(2)]
    assert (turned_away.body, copies[0].code, copies[1].body) == (parked.body, "ok", copies[0].body)
    assert world.began("pay") == ["hi", "next"]


@pytest.mark.parametrize(
    ("flags", "paid"),
    [
        (["--approve"], [150, 90]),
        (["--deny"], []),
        (["--approve", "--only", "c1"], [150]),
        (["--approve", "--only", "c2"], [90]),
    ],
)
async def test_the_commands_show_and_decide_the_batchs_other_effects(world, flags, paid):
    both = desk.agent(150)
    both["llm"]["script"][0]["tool_calls"].append({"name": "refund", "args": {"amount": 90}})
    desk.open_desk(world, both=both)
    await world.start()
    run_id = (await world.ask("both")).output["run_id"]
    assert "any denial:\n" in (shown := (await world.cli("runs", "show", run_id))[1])
    assert "c2: refund(" in shown
    assert (await world.cli("runs", "resume", run_id, *flags))[0] == 0
    assert [effect["amount"] for effect in world.effects("refund")] == paid


def test_an_edit_on_the_command_line_may_name_an_objects_field():
    checked = CheckedCall(ToolCall("c1", "pay", {"refund": {"amount": 9, "order": "7"}}))
    edits = read_edits(("refund.amount=8", "c1.refund.order=42"), {"c1": checked})
    assert edits == {"c1": {"refund": {"amount": 8, "order": "42"}}}
