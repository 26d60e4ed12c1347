"""Handoffs and sub-agents in the service."""

import json
import re

import pytest

from aw_mock import FakeProvider
from aw_serve.testing import PackFault, open_session
from tests.harness import desk
from tests.harness.desk import agent, open_desk
from tests.harness.obedient import Obedient, order
from tests.harness.waiting import until
from tests.harness.world import EACH_SETUP
from tests.runtime.kit import call

CARD = "4111 1111 1111 1111"
TO_BILLING, TO_TRIAGE = order(call("transfer_to_billing")), order(call("transfer_to_triage"))
PRICED = {"pricing": {"input_per_mtok": 100_000, "output_per_mtok": 0}}


@pytest.fixture
def obeys():
    with FakeProvider(Obedient()) as fake:
        yield {"llm": {"provider": "openai", "model": "any", "base_url": f"{fake.url}/v1"}}


async def went(world, text, **who):
    """The agent that had the message first, and the one that answered."""
    output = (await world.ask("triage", text, session="s", **who)).output
    return output["trail"][0]["agent"], output["agent"]


async def restart(world, **agents):
    assert await world.replicas[-1].terminate() == 0
    open_desk(world, **agents)
    return await world.start()


async def test_the_next_message_follows_a_handoff_on_any_replica(world, obeys):
    triage = obeys | {"handoffs": ["billing"], "limits": {"max_history_turns": 0}}
    open_desk(world, triage=triage, billing=obeys | {"handoffs": ["triage"]})
    first = await world.start()
    assert await went(world, TO_BILLING) == ("triage", "billing")
    assert await first.metric('aw_handoffs_total{agent="triage",to="billing"}') == 1
    await restart(world)
    assert "agent" not in (await world.ask("talk", session="s")).output
    assert [await went(world, "hi"), await went(world, "hi", tenant="other")] == [
        ("billing",) * 2,
        ("triage",) * 2,
    ]
    assert [await went(world, TO_TRIAGE), await went(world, "hi")] == [("billing", "triage"), ("triage",) * 2]
    await went(world, TO_BILLING)
    await world.operate("forget", "s")
    assert await went(world, "hi") == ("triage",) * 2


async def test_a_handoff_gets_round_no_tenants_list(world, obeys):
    def team(*tenants):
        billing = obeys | {"tenants": tenants, "tools": ["refund"]}
        return {
            "triage": obeys | {"handoffs": ["billing"], "tools": [{"agent": "billing"}]},
            "billing": billing,
        }

    open_desk(world, **team("a", "b"))
    replica = await world.start()
    code, said = await world.cli("check")
    assert (code, "not every tenant may use this pack's `billing`" in said) == (1, True)
    assert replica.logged("an agent is out of reach")
    for text in (TO_BILLING, order(call("ask_billing", task="Do it."))):
        trail = (await world.ask("triage", text, tenant="c")).output["trail"]
        assert trail[1]["result"] == {"error": "there is no such tool; the tools are: none"}
    assert [await went(world, TO_BILLING, tenant=tenant) for tenant in "ab"] == [("triage", "billing")] * 2
    await world.ask("triage", TO_BILLING, session="t", tenant="b")
    parked = await world.ask("triage", order(call("refund", amount=150)), session="t", tenant="b")

    replica = await restart(world, **team("a"))
    assert [await went(world, "hi", tenant=tenant) for tenant in "ab"] == [("billing",) * 2, ("triage",) * 2]
    resume = {"fields": {"operation": "aw.resume"}, "park_id": parked.output["parked"]["id"], "approve": True}
    sent = await world.send("-", session="t", tenant="b", **resume)
    await until(lambda: "lacks the run's agent" in replica.text)
    assert world.effects() == []
    await restart(world, **team("a", "b"))
    assert ((await world.answer(sent)).code, len(world.effects("refund"))) == ("ok", 1)


@EACH_SETUP
async def test_a_sub_agents_parks_are_the_runs_with_one_slot(world, setup):
    open_desk(
        world, lead=agent("ask_middle"), middle=agent("ask_clerk"), clerk=agent(150, "export", "sleep", 7)
    )
    await world.start(concurrency=1, **setup)
    asked = await world.ask("lead", session="s", id="one", nap=0.1)
    park = asked.output["parked"]
    assert (asked.code, park["agent"], asked.output["agent"]) == ("approval_required", "clerk", "lead")
    edit = {"approve": True, "by": "Sam", "edit": {park["calls"][0]["call_id"]: {"amount": 80}}}
    assert [(await world.resume(asked, **edit)).code for _ in range(2)] == ["waiting", "invalid_resume"]
    assert (await desk.complete(world, world.effects("export")[0]["token"], result="sent")).code == "waiting"

    async def ended():
        found = (await world.operate("result", None, run_id=asked.output["run_id"])).output
        return found["state"] == "ended" and found["response"]

    assert (await until(ended))["output"]["usage"] == {
        "tokens_in": 90,
        "tokens_out": 0,
        "iterations": 9,
        "tool_calls": 6,
    }
    assert [(effect["amount"], effect["by"]) for effect in world.effects("refund")] == [
        (80, "Sam"),
        (7, None),
    ]
    assert (await world.ask("lead", session="s", id="one")).replayed


async def test_a_kill_in_a_sub_agents_read_and_then_in_its_write(world):
    open_desk(world, triage=agent("transfer_to_lead"), lead=agent("ask_clerk"), clerk=agent("find", 5))
    await world.start()
    sent = await world.send("triage", session="s", find="gate", refund="never")
    (await world.running("find")).kill()
    world.open_gate()
    await world.start()
    (await world.running("refund")).kill()
    await world.start()
    doubt = await world.answer(sent)
    done = await world.resume(doubt, resolve={"result": "paid"})
    assert (doubt.code, done.code, done.output["usage"]["iterations"]) == ("needs_reconciliation", "ok", 6)
    assert [effect["tool"] for effect in world.effects()] == ["find", "find", "refund"]
    assert (await world.cli("runs", "replay", done.output["run_id"]))[0] == 0
    shown = (await world.cli("runs", "show", done.output["run_id"]))[1]
    for line in ("triage +handoff +to lead", "s  lead +asks +clerk", "s    clerk +crash", "s  lead +ended"):
        assert re.search(line, shown)
    await desk.quiet(world)
    records = [(record["kind"], record["agent"]) for record in await desk.audit(world)]
    assert records == [("write", "clerk"), ("parked", "clerk"), ("resumed", "clerk"), ("ended", "lead")]


@pytest.mark.parametrize("how", ["cancel", "forget", "message", "expiry", "deadline"])
async def test_whatever_ends_the_run_ends_its_sub_agents_park(world, how):
    lead = agent("ask_clerk", on_park="wait", park_timeout=2 if how == "expiry" else 600)
    open_desk(world, lead=lead | {"on_text_while_parked": "cancel"}, clerk=agent(5, 150))
    await world.start()
    flow = await world.send(
        "lead", "a secret", session="s", fields={"deadline_ms": 3000} if how == "deadline" else {}
    )
    park = await desk.parked(world, "s")
    if how in ("cancel", "forget", "message"):
        await (world.ask("talk", session="s") if how == "message" else world.operate(how, "s"))
    code = {"expiry": "park_expired", "deadline": "timeout"}.get(how, "cancelled")
    assert ((await world.answer(flow)).code, (await desk.decide(world, park, approve=True)).code) == (
        code,
        "invalid_resume",
    )
    assert [effect["amount"] for effect in world.effects()] == [5]
    await desk.quiet(world)
    records = [each for record in await desk.audit(world) for each in record.get("records", [record])]
    ended = next(
        each for each in records if each["kind"] == "ended" and park["id"].startswith(each["run_id"])
    )
    assert (ended.get("tool") or ", ".join(call["name"] for call in ended["calls"])) == "ask_clerk, refund"
    stored = await world.stored_text()
    assert ("Do it." in stored, "must not be repeated" in stored) == (how != "forget",) * 2


@pytest.mark.parametrize("how", ["cancel", "deadline", "interrupt"])
async def test_a_running_sub_agent_is_stopped_before_its_write(world, how):
    open_desk(world, lead=agent("ask_clerk"), clerk=agent("find", 5))
    await world.start()
    sent = await world.send(
        "lead", session="s", find="gate", fields={"deadline_ms": 3000} if how == "deadline" else {}
    )
    await world.running("find")
    if how != "deadline":
        busy = {"Aw-On-Busy": "interrupt"}
        await (
            world.operate("cancel", "s") if how == "cancel" else world.ask("talk", session="s", headers=busy)
        )
    outcome = "timeout" if how == "deadline" else "cancelled"
    await world.drained()
    assert (outcome, sent, None) in await desk.results(world)
    world.open_gate()
    assert ((await world.ask("talk", session="s")).code, world.effects("refund")) == ("ok", [])


async def test_usage_and_caps_cover_the_tree(world):
    capped = agent(limits={"daily_token_cap_per_tenant": 0})
    open_desk(
        world, lead=agent("ask_clerk", "ask_capped", **PRICED), clerk=agent("find", **PRICED), capped=capped
    )
    world.limit(acme={"daily_cost_usd": 4.5})
    await world.start()
    output = (await world.ask("lead", tenant="acme")).output
    assert (output["usage"]["cost_usd"], "limit has been reached" in str(output["trail"][-3])) == (5, True)
    assert (await world.ask("lead", tenant="acme")).code == "token_budget_exceeded"
    rows = json.loads((await world.cli("usage", "--by", "agent", "--json"))[1])
    assert {row["agent"]: (row["turns"], row["cost_usd"]) for row in rows} == {
        "lead": (1, 3),
        "clerk": (0, 2),
    }


async def test_what_the_next_agent_redacts_is_never_stored(own_world):
    world = own_world
    open_desk(world, triage=agent("find", "transfer_to_billing"), billing=agent(redact=["card"]))
    await world.start()
    assert (await world.ask("triage", CARD)).seen[0] == "user: [REDACTED_CARD]"
    await world.send("triage", CARD, fields={"deadline_ms": 0})
    await until(lambda: len(world.replicas[0].logged("dispatch")) == 2)
    await world.drained()
    stored = b"".join(path.read_bytes() for path in world.folder.rglob("*.aof"))
    letter = (await world.js.get_msg(f"{world.stream}-dead", 1)).data
    assert [(b"REDACTED" in kept, CARD.encode() in kept) for kept in (stored, letter)] == [(True, False)] * 2


async def test_events_and_spans_say_which_agent_did_what(world, spans_of):
    plain = {"middleware": []}
    open_desk(
        world,
        triage=agent("transfer_to_lead", **plain),
        lead=agent("ask_clerk", **plain),
        clerk=agent("find", 150, **plain),
    )
    spans, events = spans_of(world), []
    replica = await world.start()
    async with world.client() as client:
        parked = await client.call("triage", "hi", session="s", on_event=events.append)
        done = await client.resume("s", parked.parked.id, approve=True, on_event=events.append)
    assert (parked.parked.agent, done.output.agent, "".join(e.text for e in events)) == (
        "clerk",
        "lead",
        "Done.",
    )
    assert [(e.name, e.agent, bool(e.parent_call_id)) for e in events if e.type == "tool.started"] == [
        ("transfer_to_lead", "triage", False),
        ("ask_clerk", "lead", False),
        *(("find", "clerk", True), ("refund", "clerk", True)),
    ]
    assert {event.agent for event in events if event.type.startswith("turn.")} == {"triage", "lead"}
    assert await replica.terminate() == 0
    names = {span.span_id: span.name for span in spans}

    def told(span):
        whose = next(a.value.string_value for a in span.attributes if a.key == "gen_ai.agent.name")
        return span.name, whose, names[span.parent_span_id].split()[1]

    assert {told(span) for span in spans if span.parent_span_id} == {
        *(("chat", "triage", "triage"), ("execute_tool transfer_to_lead", "triage", "triage")),
        *(("chat", "lead", "triage"), ("invoke_agent clerk", "clerk", "triage")),
        *((name, "clerk", "clerk") for name in ("chat", "execute_tool find", "execute_tool refund")),
    }
    assert [span.name for span in spans if span.status.code] == []


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"handoffs": ["finders"]}, "handoffs: this pack has no agent `finders`; did you mean `finder`?"),
        ({"tools": [{"agent": "far"}]}, "tools: this pack has no agent `far`; it is in the pack other"),
        ({"handoffs": ["a"]}, "can't hand off to itself"),
        ({"handoffs": "talk"}, "handoffs: make it a valid list"),
        ({"tools": [{"agent": "talk", "approval": True}]}, "tools[0]: remove `approval`"),
        ({"tools": ["talk"]}, "`talk` is not in the pack's tools.py"),
        ({"sub_agents": ["talk"]}, "sub_agents: unknown key"),
        ({"handoffs": ["talk"], "budgets": {"max_cost_usd": 1}, **PRICED}, "covers `talk`"),
        ({"handoffs": ["talk"], "tenants": ["acme", "zed"]}, "acme may not use this pack's `talk`"),
    ],
)
async def test_check_refuses(world, settings, said):
    open_desk(world, a=agent(**settings))
    (other := world.folder / "packs" / "other").mkdir()
    (other / "agents.json").write_text(json.dumps({"far": agent(), "talk": agent(tenants=["acme"])}))
    (other / "tools.py").write_text(desk.TOOLS.read_text())
    code, printed = await world.cli("check")
    assert (code, said in printed) == (1, True), printed


async def test_open_session_scripts_each_agent(world):
    real = {"llm": {"provider": "openai", "model": "any"}}
    open_desk(world, lead=real | {"tools": [{"agent": "talk"}], "handoffs": ["billing"]}, billing=real)
    packs = world.folder / "packs"
    lead = [{"tool_calls": [call("ask_talk", task="Hi."), call("transfer_to_billing")]}]
    async with open_session(packs, "lead", script={"lead": lead, "billing": ["Billed."]}) as session:
        result = await session.send("hi")
    assert (result.response, json.loads(session.history[2].content)) == ("Billed.", {"asked": ["user: Hi."]})
    async with open_session(packs, "lead", script=Obedient()) as session:
        assert (await session.send(TO_BILLING)).agent == "billing"
    async with open_session(packs, "lead", script=lead) as session:
        with pytest.raises(ValueError, match="give `billing` a script"):
            await session.send("hi")
    with pytest.raises(ValueError, match="`finder` is not one of this session's agents"):
        await open_session(packs, "lead", script={"finder": ["ok"]}).__aenter__()
    with pytest.raises(PackFault, match="has no agent `nobody`"):
        await open_session(packs, "nobody").__aenter__()


@pytest.mark.parametrize("typo_in", ["triage", "billing"])
async def test_a_typo_in_a_team_leaves_its_dead_letters_redacted(world, typo_in):
    team = {"triage": agent("transfer_to_billing"), "billing": agent(redact=["card"])}
    open_desk(world, **team | {typo_in: team[typo_in] | {"limts": {}}})
    await world.start()
    await world.send("triage", CARD, fields={"deadline_ms": 0})
    await until(world.dead_letters)
    assert b"[REDACTED_CARD]" in (await world.js.get_msg(f"{world.stream}-dead", 1)).data


async def test_a_tenants_own_agent_changes_only_what_is_redacted_for_that_tenant(world):
    own = {"billing": agent(tenants=["acme"], redact=["email"])}
    open_desk(world, triage=agent(handoffs=["billing"]), billing=agent(), acme=own)
    await world.start()
    seen = [(await world.ask("triage", "ann@example.com", tenant=name)).seen for name in ("globex", "acme")]
    assert seen == [["user: ann@example.com"], ["user: [REDACTED_EMAIL]"]]
