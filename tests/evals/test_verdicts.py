"""Turns and cases for which a wrong verdict is easy to give."""

import pytest

from aw_mock import FakeProvider
from tests.evals.test_replay import ASK, LOOK, PAY

LARGE = {"payout": {"amount": 6000}}
NO_PATIENCE = {"provider_wait": 0, "llm_retry_attempts": 1}


async def test_another_agent_gets_the_searches_facts_and_handoffs_of_the_one_that_it_stands_in_for(
    world, lab
):
    remembers = {"memory": {"long_term": True}}
    lab.agent("reader", PAY, knowledge={"tool": "docs"})
    lab.agent("reader2", {"refund": {"amount": 99}}, knowledge={"tool": "docs"})
    lab.agent("saver", {"save_memory": {"fact": "Likes tea."}}, **remembers)
    lab.agent("lead", PAY)
    lab.agent("lead2", PAY, PAY)
    for copy in ("", "2"):
        lab.agent(f"host{copy}", "Hello.", **remembers)
        lab.agent(f"front{copy}", {"transfer_to_lead": {}}, handoffs=["lead"])
    await world.start()
    for agent in ("reader", "saver", "host", "front", "front"):
        await world.ask(agent, "Tea?", session=agent, user_id="cy")
    lab.provider.requests.clear()

    async def verdicts(agent, *more):
        return await lab.verdicts("--agent", agent, "--as", f"{agent}2", *more)

    assert (await verdicts("host"), "Likes tea" in str(lab.provider.requests)) == (["same"], True)
    assert (await verdicts("reader"), await verdicts("front")) == (["changed"], ["same", "same"])
    _, report = await lab.eval("replay", "--agent", "lead", "--as", "lead2")
    assert [turn["change"] for turn in report["turns"]] == ["Now calls refund"] * 2
    (lab.pack / "host.json").unlink()
    assert await verdicts("host", "--baseline") == ["skipped"]


async def test_a_model_that_never_answered_is_not_vouched_for(world, lab):
    lab.agent("lead", {"ask_aide": {"task": "Look."}}, tools=[{"agent": "aide"}])
    lab.agent("aide", "Seen.")
    lab.agent("clerk", PAY, limits=NO_PATIENCE)
    await world.start()
    with lab.provider.outage(503):
        await world.ask("clerk")
    assert await lab.verdicts() == ["skipped"]
    await world.ask("lead")
    await world.ask("clerk")
    with FakeProvider(lab.model) as other, other.outage(503):
        usual = {"provider": "openai", "model": "gpt-4o", "api_key_env": "OPENAI_API_KEY"}
        down = usual | {"base_url": f"{other.url}/v1"}
        fallback = usual | {"base_url": f"{lab.provider.url}/v1"}
        lab.agent("aide", "Seen.", llm=down, limits=NO_PATIENCE)
        lab.agent("clerk", PAY, llm=down | {"fallbacks": [fallback]}, limits=NO_PATIENCE)
        for agent in ("lead", "clerk"):
            code, report = await lab.eval("replay", "--agent", agent)
            assert (code, report["partial"], report["totals"]["same"]) == (1, True, 0)


async def test_defaults_guardrails_and_waits_give_the_right_verdicts(world, lab):
    lab.agent("booker", {"book": {"booking": {"amount": 1}}}, tools=["book"])
    lab.agent("napper", {"sleep": {}}, tools=["sleep", "order"])
    lab.agent(
        "strict",
        "Hello.",
        knowledge={"tool": "docs"},
        guardrails=[{"cap_id": "greentic:guardrail/injection"}],
    )
    await world.start()
    for agent in ("booker", "napper", "strict"):
        await world.ask(agent, "jailbreak")
    assert await lab.verdicts() == ["same"] * 3
    (tools := lab.pack / "tools.py").write_text(tools.read_text().replace("int = 10", "int = 100"))
    lab.agent("napper", LOOK | {"sleep": {}}, tools=["sleep", "order"])
    found = {turn["agent"]: turn["verdict"] for turn in (await lab.eval("replay"))[1]["turns"]}
    assert found == {"booker": "changed", "napper": "strayed", "strict": "same"}


async def test_an_export_of_several_sessions_keeps_their_histories_apart(world, lab):
    lab.agent("talk", "Hello.")
    world.configure(database_url="")
    await world.start()
    await world.ask("talk", "acme-one", session="a", tenant="acme")
    await world.ask("talk", "globex-one", session="b", tenant="globex")
    await world.drained()
    async with world.redis() as redis:
        await redis.delete(*await redis.keys(f"{world.name}:*:journal:*"))
    await world.ask("talk", "globex-two", session="b", tenant="globex")
    sessions = (("a", "acme"), ("b", "globex"), ("b", "globex"))
    exports = [await world.cli("export", "--session", name, "--tenant", tenant) for name, tenant in sessions]
    (path := world.folder / "turns.jsonl").write_text("".join(text for _, text in exports))
    lab.provider.requests.clear()
    assert (await world.cli("eval", "replay", "--from", path))[0] == 0
    sent = [[message["content"] for message in each["messages"][1:]] for each in lab.provider.requests]
    assert sent == [["globex-one", "Hello.", "globex-two"]]


async def test_a_judge_is_not_shown_what_a_guardrail_masks(world, lab):
    masks = {"guardrails": [{"cap_id": "greentic:guardrail/pii"}]}
    lab.agent("talk", "Hello.", **masks)
    await world.start()
    await world.ask("talk", "I am zed@secret.example")
    lab.agent("talk", "Hello again.", **masks)
    lab.cases(
        "- {name: a, agent: talk, turns: [{user: I am zed@secret.example, expect: {judge: It greets.}}]}"
    )
    judged = []
    lab.model.judge = lambda asked: (
        judged.append(str(asked)) or ({"holds": True} if "claim" in asked else {"better": "neither"})
    )
    await lab.eval("replay", "--judge", "gpt-4o-mini")
    code, report = await lab.eval("cases")
    assert code == 0, report
    assert [("I am" in each, "zed@" in each) for each in judged] == [(True, False)] * 3


CASES = {
    "rejected": ([{"refund": {"amount": "lots"}}], "{user: x, expect: {calls: [refund]}}", "(rejected)"),
    "attempted": (
        [{"refund": {"amount": "lots"}}],
        "{user: x, expect: {never: [refund]}}",
        "must never call",
    ),
    "twice": ([PAY, PAY], "{user: x, results: {refund: 1}, expect: {calls: [refund]}}", "once more"),
    "listed twice": ([PAY, PAY], "{user: x, results: {refund: 1}, expect: {calls: [refund, refund]}}", ""),
    "after approval": (
        [ASK, PAY],
        "{user: x}, {approve: true, results: {refund: 1}, expect: {outcome: ok}}",
        "once more",
    ),
    "approvers": (
        [LARGE],
        "{user: x, expect: {calls: [{name: payout, approval: {groups: [finance], count: 2}}]}}",
        "",
    ),
    "too few": (
        [LARGE],
        "{user: x, expect: {calls: [{name: payout, approval: {groups: [finance], count: 3}}]}}",
        "needs 2",
    ),
    "unguarded": (
        [PAY],
        "{user: x, results: {refund: 1}, expect: {calls: [{name: refund, approval: true}]}}",
        "`approval`",
    ),
    "transferred": (
        [{"transfer_to_human": {"summary": "x"}}],
        "{user: x, expect: {outcome: ok}}",
        "with_human",
    ),
    "edited": (
        [ASK],
        "{user: x}, {approve: true, edit: {payout: {amount: 1}}, expect: {outcome: ok}}",
        "isn't waiting",
    ),
    "delegated": (
        [{"ask_aide": {"task": "Pay."}}],
        "{user: x, results: {refund: 1}, expect: {calls: [ask_aide, refund]}}",
        "",
    ),
}


async def test_a_case_passes_only_for_what_it_expects(lab):
    lab.agent("aide", PAY)
    for number, (name, (script, turns, _)) in enumerate(CASES.items()):
        lab.agent(
            f"agent{number}", *script, human_handoff=True, tools=["refund", "payout", {"agent": "aide"}]
        )
        lab.cases(f"- {{name: {name}, agent: agent{number}, turns: [{turns}]}}", f"{number}.yaml")
    found = {case["name"]: str(case["failures"] or "") for case in (await lab.eval("cases"))[1]["cases"]}
    for name, (_, _, why) in CASES.items():
        assert why in found[name] if why else not found[name], (name, found[name])


@pytest.mark.parametrize("changed", [False, True])
async def test_a_saved_case_passes_until_its_agent_pays_again(world, lab, changed):
    lab.agent("clerk", ASK | LOOK, middleware=["wrap"])
    await world.start()
    done = await world.resume(await world.ask("clerk"), approve=True)
    shown = lab.provider.requests[-1]["messages"][-1]["content"]
    await lab.shop.recorded()
    assert (await world.cli("eval", "save", done.output["run_id"]))[0] == 0
    lab.agent("clerk", ASK | LOOK, *[PAY] * changed, middleware=["wrap"])
    assert ((await lab.eval("cases"))[0], lab.provider.requests[-1]["messages"][-1]["content"]) == (
        changed,
        shown,
    )
