import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from aw_serve.testing import open_session

EXAMPLES = Path(__file__).parents[2] / "examples"


def refund(amount):
    return [{"tool_calls": [{"name": "refund", "args": {"order_id": "B-1", "amount": amount}}]}, "Done."]


@pytest.mark.parametrize(
    ("amount", "reason", "refunds"), [(20, "end_turn", 1), (60, "end_turn", 0), (101, "approval_required", 0)]
)
async def test_the_support_agent_with_our_own_deps(amount, reason, refunds):
    shop = SimpleNamespace(totals={"B-1": 50}, refunds={})
    async with open_session(EXAMPLES / "packs", "support", script=refund(amount), deps=shop) as session:
        assert ((await session.send("Refund B-1.")).stop_reason, len(shop.refunds)) == (reason, refunds)


async def test_the_support_agent_hides_card_numbers():
    async with open_session(EXAMPLES / "packs" / "support", "support", script=["Noted."]) as session:
        await session.send("It is 4111 1111 1111 1111.")
    assert session.history[0].content == "It is [REDACTED_CARD]."


async def test_the_support_agent_waits_for_a_return_and_then_for_a_supervisor():
    shop = SimpleNamespace(totals={"B-1": 200}, refunds={}, returns={})
    script = [{"tool_calls": [{"name": "await_return", "args": {"order_id": "B-1"}}]}, *refund(150)]
    async with open_session(EXAMPLES / "packs", "support", script=script, deps=shop) as session:
        assert (await session.send("Refund B-1.")).stop_reason == "waiting"
        park = (await session.complete(shop.returns["B-1"], {"arrived": True})).parked
        assert (await session.send("Any news?")).success
        edit = {park["calls"][0]["call_id"]: {"amount": 80}}
        assert (await session.resume(park["id"], approve=True, by="Sam", edit=edit)).success
    assert [*shop.refunds.values()] == [("B-1", 80, "Sam")]


async def test_the_support_team():
    shop = SimpleNamespace(totals={"B-1": 50}, refunds={})
    asks = {"tool_calls": [{"name": "ask_researcher", "args": {"task": "When is a refund paid?"}}]}
    script = {"support": [asks, *refund(20)], "researcher": ["In five days."]}
    async with open_session(EXAMPLES / "packs", "triage", script=script, deps=shop) as session:
        result = await session.send("Refund B-1 to 4111 1111 1111 1111.")
    assert (result.agent, result.sources[0]["source"], len(shop.refunds)) == ("support", "refunds.md", 1)
    assert [message.content for message in session.history[:5:4]] == [
        "Refund B-1 to [REDACTED_CARD].",
        "In five days.",
    ]


def test_the_library_example():
    printed = subprocess.run(
        [sys.executable, EXAMPLES / "library.py"], capture_output=True, text=True, check=True
    )
    assert printed.stdout.endswith("'args': {'order_id': 'A-1001'}}]\nThat's done.\n")
