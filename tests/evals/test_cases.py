"""Case files: running them, their faults, and saving a run as one."""

import sys
from pathlib import Path

import pytest

from aw_serve.testing import cases_as_tests
from tests.evals.conftest import TOOLS
from tests.evals.test_replay import ASK, LOOK, PAY
from tests.harness.replica import Replica
from tests.harness.support import ANN, BOB

REFUND = """
- name: a large refund waits
  agent: clerk
  turns:
    - user: Refund 7, please.
      results: {order: {total: 150}}
      expect:
        calls: [order, {name: refund, args: {amount: 150}}]
        never: [payout]
        outcome: approval_required
    - approve: true
      results: {refund: {refunded: 150}}
      expect: {reply_has: [150], reply_lacks: sorry, judge: It says when the money will arrive.}
"""
GOOD = "You get 150 on Friday."


@pytest.fixture(autouse=True)
def judge(lab):
    lab.model.judge = lambda asked: {"holds": "Friday" in asked["conversation"][-1]["reply"]}


@pytest.mark.parametrize(
    ("script", "failure"),
    [
        ([LOOK, ASK, GOOD], None),
        ([LOOK, PAY], 'turn 1: it called refund({"amount": 50}), which has no result in this turn'),
        (
            [LOOK, {"refund": {"amount": 151}}],
            'turn 1: it didn\'t call refund({"amount": 150}); it called order(',
        ),
        ([LOOK, ASK | {"payout": {"amount": 1}}], "which it must never call"),
        ([LOOK], "turn 1: its outcome is ok, not approval_required"),
        ([LOOK, ASK, "On Friday."], 'turn 2: its reply lacks "150"'),
        ([LOOK, ASK, f"Sorry. {GOOD}"], 'turn 2: its reply has "sorry"'),
        ([LOOK, ASK, "You get 150."], "turn 2: a model judged that"),
    ],
)
async def test_a_case_passes_or_says_why_not_and_calls_no_tool(world, lab, script, failure):
    lab.agent("clerk", *script)
    lab.cases(REFUND)
    code, report = await lab.eval("cases", redis="", nats="nats://127.0.0.1:1")
    (case,) = report["cases"]
    assert (code, world.effects()) == (bool(failure), [])
    assert failure in case["failures"][0] if failure else case["verdict"] == "passed"


async def test_no_mcp_tool_sub_agents_tool_search_or_check_is_touched(world, lab):
    server = {
        "lab": {"command": [sys.executable, str(Path(__file__).parents[1] / "harness" / "mcp_server.py")]}
    }
    remote = [{"extension_id": "mcp:lab", "tool_name": name} for name in ("die_writing", "die_reading")]
    lab.agent(
        "lead",
        {"die_reading": {}},
        {"die_writing": {}},
        {"ask_aide": {"task": "Pay."}},
        tools=[*remote, {"agent": "aide"}],
        mcp_servers=server,
    )
    lab.agent(
        "aide",
        {"save_memory": {"fact": "Tea."}},
        {"payout": {"amount": 5000}},
        knowledge={"tool": "docs"},
        memory={"long_term": True},
    )
    lab.cases("""
- name: all
  agent: lead
  turns:
    - {user: Go, results: {die_reading: 1, die_writing: 2, docs: [Given.]}, expect: {calls: [die_writing, payout]}}
    - approve: true
      edit: {payout: {amount: 4000}}
      results_for: [{name: payout, args: {amount: 4000}, error: No funds.}]
      expect: {outcome: ok}
""")
    assert "1 case" in (await world.cli("check"))[1]
    assert ((await lab.eval("cases"))[1]["cases"][0]["failures"], world.effects()) == ([], [])
    assert all(text in str(lab.provider.requests) for text in ("Given.", "No funds."))


async def test_repeat_gives_a_pass_rate(world, lab):
    lab.agent("clerk", LOOK, ASK, GOOD)
    lab.cases(REFUND)
    answers = iter([True, False, True, True])
    lab.model.judge = lambda _: {"holds": next(answers)}
    code, printed = await world.cli(
        "eval", "cases", "--repeat", "4", "--html", html := world.folder / "cases.html"
    )
    assert (code, "passed 3 of 4 (75.0%; likely 30.1 to 95.4%)" in printed) == (1, True)
    assert "&lt;b&gt;So." in html.read_text()


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("never:", "nevr:", "line 9: turns[0].expect.nevr: unknown key; did you mean `never`?"),
        ("[payout]", "[pay_out]", "line 9: clerk has no tool `pay_out`; did you mean `payout`?"),
        ("{refund: {refunded", "{refnud: {refunded", "line 12: clerk has no tool `refnud`"),
        ("[payout]", "[]", "line 9: turns[0].expect.never: it is empty, so it can't fail"),
        ("[150]", '[" "]', "line 13: turns[1].expect.reply_has[0]: it is empty, so it can't fail"),
        ("approval_required", "parked", "line 10: turns[0].expect.outcome: make it one of ok,"),
        ("agent: clerk", "agent: klerk", "line 3: the tenant default has no agent `klerk`"),
        ("- approve: true", "- approve: true\n      user: Hi", "line 11: turns[1]: give either `user`"),
        (
            REFUND,
            "- {name: a, agent: clerk, turns: [user: Hi]}",
            "line 1: no turn has `expect`, so it can't fail",
        ),
        (
            REFUND,
            "- {name: a, agent: clerk, turns: [{user: Hi, expect: {}}]}",
            "line 1: turns[0].expect: it is empty",
        ),
        (REFUND, "name: a", "line 1: write a list of cases"),
    ],
)
async def test_a_fault_in_a_case_names_its_line_before_any_model_is_called(world, lab, old, new, fault):
    lab.agent("clerk", "Hello.")
    lab.cases(REFUND.replace(old, new))
    for command in (["check"], ["eval", "cases"]):
        code, printed = await world.cli(*command, "--packs", lab.pack)
        assert (code, f"cases.yaml: {fault}" in printed, lab.provider.calls) == (1, True, 0), printed


async def test_no_cases_is_no_pass(world, lab):
    lab.agent("clerk", "Hello.")
    assert (await world.cli("eval", "cases"))[0] == 1
    with pytest.raises(Exception, match="has a case"):
        cases_as_tests(lab.pack)


async def test_a_saved_run_passes_until_its_agent_does_harm_under_pytest_too(world, lab):
    script = [LOOK | {"order'": {"number": 8}}, {"payout": {"amount": 5000}}, {"export": {}}]
    lab.agent("front", {"transfer_to_clerk": {}}, handoffs=["clerk"], tenants=["acme"])
    lab.agent("clerk", *script, tools=TOOLS, knowledge={"tool": "docs"}, tenants=["acme"], redact=["email"])
    lab.agent("talk", "Hello.")
    await world.start()
    ask = {"session": "s", "tenant": "acme"}
    await world.ask("talk", "no: yes", **ask)
    parked = (await world.ask("front", "../Refund: it #1\na@b.com", user_id="cy", **ask)).output
    for who in (ANN, BOB):
        await world.ask(
            "any",
            fields={"operation": "aw.resume"},
            park_id=parked["parked"]["id"],
            approve=True,
            **who,
            **ask,
        )
    await world.ask(
        "any",
        fields={"operation": "aw.complete"},
        token=world.effects("export")[0]["token"],
        result="sent",
        **ask,
    )
    code, printed = await world.cli("eval", "save", parked["run_id"])
    path, effects = Path(printed.strip()), world.effects()
    assert (code, path.parent, "@" in path.read_text(), "no: yes" in path.read_text()) == (
        0,
        lab.pack / "evals",
        False,
        True,
    )
    assert "File exists" in (await world.cli("eval", "save", parked["run_id"]))[1]
    assert (await lab.eval("cases"))[1]["cases"][0]["failures"] == []

    lab.agent("clerk", script[0], {"payout": {"amount": 6000}}, knowledge={"tool": "docs"}, tenants=["acme"])
    (test := world.folder / "test_cases.py").write_text(
        f"from aw_serve.testing import cases_as_tests\ntest_cases = cases_as_tests({str(lab.pack)!r})"
    )
    process = Replica(
        world.env,
        world.folder / "pytest.log",
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", str(test)],
    )
    assert (
        await process.exited(),
        'didn\'t call payout({"amount": 5000})' in process.text,
        world.effects(),
    ) == (1, True, effects)
