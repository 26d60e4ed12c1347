import pytest

from aw_runtime import Agent, Rejected, Session, ToolContext, tool
from aw_runtime.core.replay import first_divergence
from tests.harness.obedient import Obedient, order
from tests.runtime.kit import ADD, TeamChat, add, call, calls, member, refund, steps

TO_BILLING, TO_TRIAGE = calls(call("transfer_to_billing")), calls(call("transfer_to_triage"))
CARD = "4111 1111 1111 1111"


def blocks(word):
    return [{"cap_id": "greentic:guardrail/pii", "config": {"blocklist": [word]}}]


def obedient(agent_id, **settings):
    """It makes the calls that the message lists."""
    return Agent(agent_id=agent_id, model=Obedient(), **settings)


async def test_the_other_agent_carries_on_with_its_own_prompt_and_tools():
    billing = member("billing", ADD, "It is 4.", system_prompt="Bill.", description="Invoices.", tools=[add])
    before_and_after = calls(
        call("refund", amount=1), call("transfer_to_billing", reason="money"), call("refund", amount=200)
    )
    triage = member("triage", before_and_after, tools=[refund], handoffs=[billing])
    result = await (chat := TeamChat(triage)).send("hi")
    assert (result.response, result.agent, result.iterations, chat.refunds) == ("It is 4.", "billing", 3, [1])
    assert steps(result) == [
        *("triage llm_call", "triage refund", "triage transfer_to_billing", "triage refund"),
        *("billing llm_call", "billing add", "billing llm_call", "billing reply"),
    ]
    assert result.trail[3]["reason"] == "not run: it came after a transfer to another agent"
    offered, asked = triage.model.requests[0].tools[-1], billing.model.requests[0]
    assert (offered.parameters["properties"], offered.description.endswith("Invoices.")) == ({}, True)
    assert (asked.system_prompt, [t.name for t in asked.tools], asked.messages[0].content) == (
        "Bill.",
        ["add"],
        "hi",
    )
    assert [(e["type"], e["agent"]) for e in chat.events if e.get("name") == "transfer_to_billing"] == [
        ("tool.started", "triage"),
        ("tool.completed", "triage"),
    ]
    assert {event["agent"] for event in chat.events if "text" in event} == {"billing"}
    assert first_divergence(chat._journal) is None


async def test_later_messages_follow_each_handoff():
    refunds = obedient("refunds", handoffs=["triage"])
    chat = TeamChat(obedient("triage", handoffs=[obedient("billing", handoffs=[refunds, "triage"])]))
    went = []
    for to in (None, "billing", None, "refunds", None, "triage", None, "billing", "triage", None):
        result = await chat.send(order(call(f"transfer_to_{to}")) if to else "hi")
        went.append(f"{result.trail[0]['agent'][0]}{result.agent[0]}")
    assert went == ["tt", "tb", "bb", "br", "rr", "rt", "tt", "tb", "bt", "tt"]


@pytest.mark.parametrize(("first", "second", "made"), [(5, 50, 5), (12, 8, 12), (50, 3, 6)])
async def test_two_agents_that_hand_off_for_ever_stop_at_max_iter(first, second, made):
    billing = member("billing", TO_TRIAGE, handoffs=["triage"], limits={"max_iter": second})
    result = await TeamChat(
        member("triage", TO_BILLING, handoffs=[billing], limits={"max_iter": first})
    ).send("hi")
    assert (result.stop_reason, result.iterations) == ("max_turn_requests", made)


async def test_each_agents_budget_counts_from_its_handoff():
    billing = member("billing", *[ADD | {"tokens_in": 10}] * 3, "ok", tools=[add], budgets={"max_tokens": 10})
    triage = member(
        "triage", TO_BILLING | {"tokens_in": 100}, handoffs=[billing], budgets={"max_tokens": 120}
    )
    result, parks = await (chat := TeamChat(triage)).send("hi"), []
    while park := result.parked:
        parks.append((park["agent"], park["observed"]))
        result = await chat.resume(park["id"], extend={"tokens": 100})
    assert (parks, result.tokens_in, result.response) == ([("billing", 10), ("triage", 120)], 130, "ok")
    assert first_divergence(chat._journal) is None


async def test_a_message_that_the_next_agent_denies_is_not_kept_and_nor_is_the_handoff():
    billing = obedient("billing", guardrails=blocks("amount"))
    chat = TeamChat(obedient("triage", tools=[refund], handoffs=[billing]))
    result = await chat.send(order(call("refund", amount=1), call("transfer_to_billing")))
    assert (result.stop_reason, result.guardrail["direction"]) == ("guardrail_denied", "inbound")
    assert (billing._model.requests, chat.history[0].content) == ([], "(A message that can't be shown.)")
    assert (chat.results[0], (await chat.send("hi")).agent) == ('{"refunded":1.0}', "triage")


async def test_both_agents_guardrails_hold_in_a_handoff_and_in_later_turns():
    billing = member("billing", "Project X", guardrails=blocks("Y"))
    said = await TeamChat(member("triage", TO_BILLING, handoffs=[billing], guardrails=blocks("X"))).send("hi")
    assert (said.stop_reason, said.guardrail["direction"]) == ("guardrail_denied", "outbound")

    billing = member("billing", "Fine.", guardrails=["greentic:guardrail/injection"])
    chat = TeamChat(member("triage", TO_BILLING, handoffs=[billing], guardrails=blocks("X")))
    reasons = [(await chat.send(text)).stop_reason for text in ("hi", "X", "jailbreak", "a@b.com")]
    assert reasons == ["end_turn", "guardrail_denied", "guardrail_denied", "end_turn"]
    assert (billing.model.shown()[-1][1], "model.delta" in chat.kinds) == ("[REDACTED_EMAIL]", False)


async def test_a_tools_reply_is_put_to_the_first_agents_guardrails():
    @tool(effect="read", ends_turn=True)
    def say(ctx: ToolContext):
        return f"X, says {ctx.agent}"

    billing = member("billing", calls(call("say")), tools=[say])
    reasons = [
        (
            await TeamChat(member("triage", TO_BILLING, handoffs=[billing], guardrails=blocks(word))).send(
                "hi"
            )
        ).response
        for word in ("X", "Y")
    ]
    assert reasons == ["This was blocked by the content policy.", "X, says billing"]


async def test_each_hook_sees_a_message_once():
    class Signs:
        def __init__(self, mark):
            self.mark = mark

        def on_user_message(self, text, ctx):
            return text + self.mark

    shared = Signs("!")
    billing = member("billing", "ok", middleware=[shared, Signs("?")])
    chat = TeamChat(member("triage", TO_BILLING, handoffs=[billing], middleware=[shared]))
    await chat.send("one")
    await chat.send("two")
    assert [text for role, text in billing.model.shown() if role == "user"] == ["one!?", "two!?"]


@pytest.mark.parametrize("whose", ["triage", "billing"])
async def test_either_agents_redaction_holds_from_the_start(whose):
    def brackets(text):
        return text.replace("ACC", "(ACC)")

    redact = {whose: ["card", brackets]}
    billing = member("billing", f"{CARD} ACC", redact=redact.get("billing"))
    triage = member("triage", TO_BILLING, handoffs=[billing], redact=redact.get("triage"))
    result = await (chat := TeamChat(triage)).send(f"{CARD} ACC")
    assert (
        triage.model.shown()[0][1]
        == billing.model.shown()[0][1]
        == result.response
        == "[REDACTED_CARD] (ACC)"
    )
    assert "4111" not in str(chat._journal)


async def test_a_side_turn_goes_to_the_agent_that_is_waiting_and_cant_hand_off():
    billing = obedient("billing", tools=[refund], handoffs=["triage"])
    chat = TeamChat(obedient("triage", handoffs=[billing], on_text_while_parked="side_turn"))
    await chat.send(order(call("transfer_to_billing")))
    park = (await chat.send(order(call("refund", amount=200)))).parked
    side = await chat.send(order(call("transfer_to_triage")))
    assert (park["agent"], side.agent, side.trail[1]["kind"]) == ("billing", "billing", "tool_call_blocked")
    assert [tool.name for tool in billing._model.requests[-1].tools] == ["withdraw_request"]
    assert ((await chat.resume(park["id"], approve=True)).agent, (await chat.send("hi")).agent) == (
        "billing",
    ) * 2


async def test_a_handoff_outlasts_its_cancelled_park_but_not_a_failure_that_may_be_retried():
    billing = member("billing", calls(call("refund", amount=200)), tools=[refund])
    chat = TeamChat(member("triage", TO_BILLING, handoffs=[billing]))
    await chat.send("hi")
    assert steps(await chat.send("and?"))[0] == "billing llm_call"

    chat = TeamChat(member("triage", TO_BILLING, handoffs=[member("billing", {"stop": "refusal"})]))
    assert [steps(await chat.send("hi"))[0] for _ in range(2)] == ["triage llm_call"] * 2


async def test_the_next_agent_has_its_own_knowledge_and_schema_and_may_end_the_conversation(tmp_path):
    (tmp_path / "tea.md").write_text("Tea costs 3.")
    billing = member("billing", '{"a": 1}', knowledge={"path": tmp_path}, output_schema={"type": "object"})
    result = await TeamChat(triage := member("triage", TO_BILLING, handoffs=[billing])).send("tea?")
    assert (result.data, result.sources) == ({"a": 1}, [{"source": "tea.md"}])
    assert ["Tea costs" in str(each.model.requests) for each in (triage, billing)] == [False, True]
    billing = member("billing", calls(call("end_conversation", final_message="Bye.")))
    result = await TeamChat(member("triage", TO_BILLING, handoffs=[billing], conversational=True)).send("hi")
    assert (result.stop_reason, result.response) == ("conversation_ended", "Bye.")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"handoffs": ["nobody"]}, "it names `nobody`"),
        ({"handoffs": ["a"]}, "can't hand off to itself"),
        ({"handoffs": [member("a", "ok")]}, "two agents are called `a`"),
        ({"tools": [member("b.c", "ok"), member("b c", "ok")]}, "would be the tool ask_b_c"),
        (
            {
                "tools": [member("b", "ok")],
                "budgets": {"max_cost_usd": 1},
                "pricing": {"input_per_mtok": 1, "output_per_mtok": 1},
            },
            "covers `b`, whose model's price is not known",
        ),
    ],
)
def test_a_team_that_doesnt_fit_together_is_refused(settings, said):
    with pytest.raises(ValueError, match=said):
        Session(member("a", "ok", **settings))


class NoPasswords:
    def on_user_message(self, text, ctx):
        if "password" in text:
            raise Rejected("No passwords.")


@pytest.mark.parametrize("key", ["middleware", "guardrails"])
async def test_a_handoff_whose_message_is_turned_away_did_not_happen(key):
    billing = member("billing", "Hello.", **{key: [NoPasswords()]})
    both = calls(call("refund", amount=1), call("transfer_to_billing"))
    chat = TeamChat(member("triage", both, handoffs=[billing], tools=[refund]))
    assert (await chat.send("my password is x")).agent == "triage"
    await chat.send("hello")
    first, *_, transfer = (content for _, content in billing.model.shown()[:4])
    assert ("password" in first, "not transferred" in transfer) == (False, True)


async def test_a_shared_guardrail_runs_once():
    class Disclaimer:
        def after_model(self, answer, ctx):
            answer.text += " Not advice."

    billing = member("billing", "Hello.", guardrails=(shared := [Disclaimer()]))
    chat = TeamChat(member("triage", TO_BILLING, handoffs=[billing], guardrails=shared))
    assert (await chat.send("hi")).response == "Hello. Not advice."


def test_what_an_agent_that_is_only_named_redacts_must_be_repeated():
    billing = member("billing", "Hello.", handoffs=["pay"])
    triage = member("triage", TO_BILLING, handoffs=[billing], tools=[member("pay", "Paid.", redact=["card"])])
    with pytest.raises(ValueError, match="triage: redact: add `card`, since it may hand off to `pay`"):
        Session(triage)


async def test_ids_in_other_scripts_give_tools_of_their_own():
    triage = member("triage", "Hello.", handoffs=[member("請求", "a"), member("配送", "b")])
    await TeamChat(triage).send("hi")
    assert len({tool.name for tool in triage.model.requests[0].tools if tool.name.isascii()}) == 2
