"""`eval replay` and `runs rerun`, on turns that a replica has recorded."""

import asyncio
import json
import re
import signal
from base64 import b64encode
from xml.etree import ElementTree

import pytest

from aw_serve.evals.figures import Rate
from tests.evals.conftest import TOOLS
from tests.harness import desk
from tests.harness.replica import Replica
from tests.harness.support import ANN, BOB
from tests.harness.waiting import until

LOOK, PAY, ASK = {"order": {"number": 7}}, {"refund": {"amount": 50}}, {"refund": {"amount": 150}}
NOTE = {"media_type": "text/plain", "name": "note.txt", "data": b64encode(b"A note.").decode()}
HOSTILE = "<script>alert(1)</script>\x1b[2J\x00]]>"


def sent(requests):
    """Each request once, without the ids that the model gave its calls."""
    return {
        re.sub(r"call\d+", "id", json.dumps(each, sort_keys=True))
        for each in requests
        if "You write the summary" not in str(each)
    }


async def stores(lab):
    tables = [lab.shop.rows(f"SELECT * FROM {table}") for table in ("runs", "turns", "memories")]
    usage = await lab.world.cli("usage", "--json")
    return (
        tables,
        usage,
        len(await desk.audit(lab.world)),
        len(await desk.results(lab.world)),
        lab.world.effects(),
    )


async def test_an_unchanged_agent_is_sent_what_it_was_sent_and_nothing_has_an_effect(world, lab):
    (lab.pack / "knowledge").mkdir()
    (lab.pack / "knowledge" / "rules.md").write_text("# Refunds\n\nA refund takes five days.")
    memory = {"memory": {"short_term": True, "long_term": True}}
    keeps = {"save_memory": {"fact": "Likes tea."}, "remember": {"key": "a", "value": "b"}}
    lab.agent("keeper", keeps, {"recall": {"key": "a"}}, knowledge={"path": "knowledge"}, **memory)
    lab.agent("front", {"transfer_to_lead": {}}, handoffs=["lead"])
    lab.agent(
        "lead",
        LOOK,
        {"ask_aide": {"task": "Pay."}},
        tools=[*TOOLS, {"agent": "aide"}],
        middleware=["wrap"],
        redact=["email"],
    )
    lab.agent("aide", ASK, knowledge={"tool": "docs"})
    lab.agent("pair", ASK | {"refund'": {"amount": 50}}, {"payout": {"amount": 5000}})
    lab.agent("talk", "Hello.", attachments=True, limits={"compact_at_tokens": 1000, "max_history_turns": 2})
    lab.agent("waiter", {"export": {}}, PAY, budgets={"max_steps": 2})
    lab.agent("greeter", {"transfer_to_human": {"summary": "Help."}}, human_handoff=True)
    await world.start()
    for _ in range(2):
        await world.ask("keeper", "Is tea refunded?", user_id="cy")
    parked = await world.ask("front", "Mail a@b.com", session="team")
    await world.ask("talk", "Any news?", session="team")
    await world.resume(
        parked,
        approve=True,
        by="sam",
        reason="Less.",
        edit={parked.output["parked"]["calls"][0]["call_id"]: {"amount": 80}},
    )
    await world.resume(await world.ask("front", "Again", session="team"), approve=False, reason="No.")
    second = await world.resume(await world.ask("pair", payout="raise"), approve=True)
    for who in (ANN, BOB):
        await world.resume(second, approve=True, **who)
    for number in range(5):
        await world.ask("talk", f"turn {number}", session="long", attachments=[NOTE])
    await world.ask("waiter", session="w", refund="raise")
    await world.ask("talk", "Well?", session="w")
    doubt = await desk.complete(world, world.effects("export")[0]["token"], result="sent")
    assert (
        await world.resume(await world.resume(doubt, resolve={"result": "paid"}), extend={"steps": 1})
    ).code == "ok"
    await world.ask("pair", session="still parked")
    await world.ask("pair", session="cancelled in its park")
    await world.operate("cancel", "cancelled in its park")
    await world.ask("greeter", session="person")
    await world.act("say", "person", text="Sam here.")
    await lab.shop.recorded()
    before, recorded, summaries = await stores(lab), [*lab.provider.requests], lab.model.summaries
    assert summaries and '"Likes tea.' in str(recorded)

    exports = [(await world.cli("export", "--session", name))[1] for name in ("team", "long", "w")]
    (export := world.folder / "export.jsonl").write_text("\ufeff" + "".join(exports), newline="\r\n")
    lab.provider.requests.clear()
    code, report = await lab.eval(
        "replay", "--from", export, redis="", nats="nats://127.0.0.1:1", database_url=""
    )
    assert (code, report["totals"]["same"], sent(lab.provider.requests) - sent(recorded)) == (0, 10, set())
    lab.provider.requests.clear()
    code, report = await lab.eval("replay")
    assert (code, [turn["verdict"] for turn in report["turns"]]) == (0, ["same"] * 16)
    assert (sent(lab.provider.requests), lab.model.summaries) == (sent(recorded), summaries)
    assert report["totals"]["was"] | {"seconds": 0} == report["totals"]["now"] | {"seconds": 0}
    assert await stores(lab) == before
    for name in ("lifespans", "hooks"):
        told = (world.folder / name).read_text().split()
        assert (told[0], told[-1]) == ("False", "True")


CHANGES = {
    "other words, and a default written out": (
        [{"order": {"number": 7, "whole": True}}, {"refund": {"amount": 50.0}}, "Paid!"],
        "same",
        None,
    ),
    "a read less": ([PAY], "same", None),
    "a read twice": ([LOOK, LOOK, PAY], "same", None),
    "another amount": ([LOOK, {"refund": {"amount": 60}}], "changed", "Calls refund, but changes amount"),
    "no refund": ([LOOK], "changed", "No longer calls refund"),
    "two refunds": ([PAY, PAY], "changed", "Now calls refund"),
    "another tool": ([{"export": {}}], "changed", "Now calls export, and no longer calls refund"),
    "a new read beside a new write": (
        [{"find": {}, "refund": {"amount": 1}}],
        "changed",
        "Calls refund, but changes amount",
    ),
    "a new read": ([{"order": {"number": 8}}, PAY], "strayed", "Asks order something new"),
    "a loop": ([LOOK] * 40, "failed", "Now fails with max_iterations, and no longer calls refund"),
}


async def test_each_kind_of_change_has_its_verdict(world, lab):
    lab.agent("clerk", LOOK, PAY)
    await world.start()
    await world.ask("clerk")
    effects = world.effects()
    for name, (script, verdict, title) in CHANGES.items():
        lab.agent("clerk", *script)
        code, report = await lab.eval("replay")
        (turn,) = report["turns"]
        assert (name, turn["verdict"], turn.get("change"), code) == (
            name,
            verdict,
            title,
            verdict in ("changed", "failed"),
        )
    lab.agent("clerk", {"refund": {"amount": 60}})
    assert "  amount: 50 \u2192 60\n" in (await world.cli("eval", "replay"))[1]
    lab.agent("clerk", LOOK, PAY, tools=["order", {"tool_name": "refund", "approval": True}])
    (turn,) = (await lab.eval("replay"))[1]["turns"]
    call = {"kind": "call", "name": "refund", "args": {"amount": 50}}
    assert (turn["was"], turn["now"]) == (call | {"approval": None}, call | {"approval": "approval"})
    assert world.effects() == effects

    lab.agent("clerk", {"order": {"number": 8}}, PAY, PAY)
    assert await lab.verdicts("--live-reads") == ["changed"]
    assert [effect["tool"] for effect in world.effects()[len(effects) :]] == ["order"]


async def test_a_refund_that_was_denied_is_not_the_same_if_it_would_now_need_no_approval(world, lab):
    lab.agent("clerk", ASK)
    await world.start()
    await world.resume(await world.ask("clerk"), approve=False)
    lab.agent("clerk", ASK, tools=[{"tool_name": "refund", "approval": False}])
    (turn,) = (await lab.eval("replay"))[1]["turns"]
    assert (turn["change"], world.effects()) == ("refund needed approval, and now needs none", [])


async def test_turns_are_chosen_by_filters_and_those_that_cannot_be_replayed_say_why(world, lab):
    for name in ("clerk", "gone", "other"):
        lab.agent(name, LOOK, attachments=True)
    await world.start()
    for number in range(6):
        await world.ask("clerk", f"word{number}", user_id="cy")
    asked = {"gone": await world.ask("gone"), "attachment": await world.ask("clerk", attachments=[NOTE])}
    request = await world.send("clerk", session="s", order="gate")
    await world.running("order", 9)
    await world.operate("cancel", "s")
    asked["cancelled"] = await world.answer(request)
    await lab.shop.flush()
    (lab.pack / "gone.json").unlink()
    code, report = await lab.eval("replay")
    whys = {turn["run_id"]: turn["why"] for turn in report["turns"] if turn["verdict"] == "skipped"}
    assert (code, len(whys), all(word in whys[each.output["run_id"]] for word, each in asked.items())) == (
        0,
        3,
        True,
    )
    assert (await lab.eval("replay", "--agent", "gone"))[0] == 1
    assert await lab.verdicts("--agent", "gone", "--as", "other") == ["same"]

    (export := world.folder / "export.jsonl").write_text((await world.cli("export", "--user", "cy"))[1])
    for source in ([], ["--from", export]):
        chosen = [*source, "--user-id", "cy", "--since", "1h", "--outcome", "ok"]
        samples = [(await lab.eval("replay", *chosen, "--sample", "3"))[1]["turns"] for _ in range(2)]
        assert (len(samples[0]), samples[0], await lab.verdicts(*source, "-q", "word4")) == (
            3,
            samples[1],
            ["same"],
        )
        code, said = await world.cli("eval", "replay", *source, "--agent", "typo")
        assert (code, "no recorded turn matches" in said) == (1, True)
    export.write_text('{"kind": "note"}\n{"kind": "run", "run_')
    assert "line 2" in (await world.cli("eval", "replay", "--from", export))[1]


async def test_the_reports_lead_with_writes_and_keep_text_as_text_and_redacted(world, lab):
    lab.agent("clerk", LOOK, PAY, redact=["email"])
    lab.agent("talk", "Hello.")
    await world.start()
    await world.ask("clerk", f"{HOSTILE} a@b.com")
    for _ in range(3):
        await world.ask("talk")
    await lab.shop.recorded()
    lab.agent(
        "clerk",
        LOOK,
        {"ship": {"to": {"street": HOSTILE}, "lines": [], "on": "2030-01-02"}},
        tools=[*TOOLS, "ship"],
    )
    lab.agent("talk", {"find": {}})
    html, junit = world.folder / "report.html", world.folder / "junit.xml"
    code, printed = await world.cli("eval", "replay", "--html", html, "--junit", junit, "--max-changed", "24")
    assert (code, printed.startswith("Now calls ship, and no longer calls refund: 1 turn")) == (1, True)
    assert (
        "1 changed, 3 strayed, 0 failed.\nChanged or failed: 1 of 4 (25.0%; likely 4.6 to 69.9%)" in printed
    )
    page = html.read_text()
    assert ("&lt;script&gt;" in page, "[REDACTED_EMAIL]" in page) == (True, True)
    assert not re.search("<script|\x1b|\x00|@", page) and "\x1b" not in printed
    (suite,) = ElementTree.parse(junit).getroot()
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("4", "1", "3")
    assert (await lab.eval("replay", "--max-changed", "25"))[0] == 0


async def test_a_baseline_tells_the_models_variety_from_the_change_and_a_judge_is_asked_in_both_orders(
    world, lab
):
    lab.agent("clerk", PAY, "Paid.")
    await world.start()
    await world.ask("clerk")
    lab.agent("clerk", "No.")
    lab.model.judge = lambda asked: {"better": "first" if asked["first"] == "Paid." else "second"}
    _, report = await lab.eval("replay", "--baseline", "--judge", "gpt-4o-mini")
    (turn,) = report["turns"]
    assert (turn["verdict"], turn["baseline"], turn["judged_by_a_model"]["better"]) == (
        "changed",
        "same",
        "was",
    )
    assert [request["model"] for request in lab.provider.requests][-2:] == ["gpt-4o-mini"] * 2
    assert report["totals"]["spent"]["tokens_in"] == 1000 + 2000 + 200
    lab.model.judge = lambda _: {"better": "first"}
    assert (await lab.eval("replay", "--judge", "clerk"))[1]["totals"]["judged_by_a_model"] == {"neither": 1}


async def test_cost_an_outage_and_ctrl_c_each_leave_a_partial_report(world, lab):
    lab.agent("talk", "Hello.", limits={"provider_wait": 0, "llm_retry_attempts": 1})
    await world.start()
    await asyncio.gather(*(world.ask("talk") for _ in range(20)))
    code, report = await lab.eval("replay", "--max-cost", "0.02")
    assert (code, report["partial"], len(report["turns"]), report["totals"]["spent"]["cost_usd"]) == (
        1,
        True,
        6,
        0.021,
    )
    with lab.provider.outage(503):
        code, report = await lab.eval("replay", "--max-changed", "100")
    assert (code, report["turns"], "provider" in report["stopped_because"]) == (1, [], True)
    lab.provider.fail(503)
    code, report = await lab.eval("replay")
    assert (code, report["partial"], report["totals"]["failed"], report["totals"]["same"]) == (
        1,
        False,
        1,
        19,
    )

    complete, calls = lab.model.complete, lab.provider.calls

    async def hang_at_the_fourth(request, on_text):
        return await (
            complete(request, on_text) if lab.provider.calls < calls + 4 else asyncio.Event().wait()
        )

    lab.model.complete, html = hang_at_the_fourth, world.folder / "report.html"
    process = Replica(
        world.env,
        world.folder / "eval.log",
        args=["eval", "replay", "--concurrency", "1", "--html", str(html)],
    )
    await until(lambda: lab.provider.calls == calls + 4)
    process.signal(signal.SIGINT)
    assert (await process.exited(), "3 same" in process.text) == (1, True)
    assert "partial: it was interrupted" in html.read_text()
    lab.agent("talk", "Hello.", llm={"provider": "openai", "model": "unpriced"})
    lab.model.complete = complete
    assert "price isn't known" in (await lab.eval("replay", "--max-cost", "1"))[1]["stopped_because"]


async def test_a_rerun_keeps_the_answers_before_its_step(world, lab):
    lab.agent("clerk", LOOK, ASK, "Paid.")
    await world.start()
    run_id = (await world.resume(await world.ask("clerk", "Refund it."), approve=True, by="sam")).output[
        "run_id"
    ]
    lab.agent("clerk", {"find": {}}, ASK, "It is on its way.")
    assert "Strayed. Asks find something new" in (await world.cli("runs", "rerun", run_id))[1]
    for step, calls in ((2, 2), (3, 1)):
        before = lab.provider.calls
        code, printed = await world.cli("runs", "rerun", run_id, "--step", step)
        assert (code, lab.provider.calls - before, printed.count("Approved by sam")) == (0, calls, 2)
        assert re.search(r"Was\n.*Paid\.\n\nNow\n.*It is on its way\.\n\nSame", printed, re.S)
    assert "only 3 model calls" in (await world.cli("runs", "rerun", run_id, "--step", 4))[1]
    assert len(world.effects()) == 2


@pytest.mark.parametrize(
    ("count", "of", "interval"), [(0, 10, (0, 27.8)), (10, 10, (72.2, 100)), (50, 100, (40.4, 59.6))]
)
def test_an_interval_is_wilsons(count, of, interval):
    assert Rate(count, of).interval == interval
