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
    assert session.history[0].content == "It is [card]."


def test_the_library_example():
    printed = subprocess.run(
        [sys.executable, EXAMPLES / "library.py"], capture_output=True, text=True, check=True
    )
    assert printed.stdout.endswith("'args': {'order_id': 'A-1001'}}]\nThat's done.\n")
