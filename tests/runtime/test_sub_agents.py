import asyncio
from dataclasses import replace

import pytest

from aw_runtime import InvalidResume, ModelError, Rejected, ToolContext, Wait, tool
from aw_runtime.core.codec import decode_turn, encode_turn
from aw_runtime.core.events import Answered, Intended, ToolEnded
from aw_runtime.core.fold import fold
from aw_runtime.core.replay import first_divergence
from aw_runtime.core.result import result_of
from aw_runtime.core.resume import check_completion, check_resume
from aw_runtime.core.tokens import wait_token
from aw_runtime.engine.tool_types import UnsureError
from aw_runtime.engine.turn import Turn
from tests.runtime.kit import ADD, TeamChat, add, call, calls, fail, member, refund, steps
from tests.runtime.test_recovery import Journal, stored

ASK = calls(call("ask_clerk", task="Do it."))
CARD = "4111 1111 1111 1111"


def pays(amount, **more):
    return calls(call("refund", amount=amount, **more))


def with_clerk(*script, lead=(ASK, "Done."), own=(), **settings):
    clerk = member("clerk", *script, tools=[add, fail, refund, export], **settings)
    chat = TeamChat(first := member("lead", *lead, **{"tools": [refund, clerk]} | dict(own)))
    chat.clerk, chat.lead = clerk.model, first.model
    return chat


@tool(effect="write")
def export(ctx: ToolContext):
    ctx.deps.append(ctx.wait_token)
    return Wait(timeout=60)


async def test_a_sub_agent_sees_only_its_task_and_its_reply_is_the_result():
    lead = [calls(call("refund", amount=1), call("ask_clerk", task="Add."), tokens_in=1), "Done."]
    chat = with_clerk(
        ADD | {"text": "Adding.", "tokens_in": 10}, {"text": "It is 4.", "tokens_in": 100}, lead=lead
    )
    await chat.send("a secret")
    chat.events.clear()
    result = await chat.send("hi")
    assert (chat.clerk.shown(2), chat.results[-1], len(chat.history)) == ([("user", "Add.")], "It is 4.", 10)
    assert (result.agent, result.iterations, result.tool_calls_count, result.tokens_in) == ("lead", 4, 3, 111)
    assert steps(result) == [
        *("lead llm_call", "lead refund"),
        *("clerk llm_call", "clerk add", "clerk llm_call"),
        *("lead ask_clerk", "lead llm_call", "lead reply"),
    ]
    asked = result.trail[5]["call_id"]
    assert [entry.get("parent_call_id") for entry in result.trail] == [None] * 2 + [asked] * 3 + [None] * 3
    assert "".join(event.get("text", "") for event in chat.events) == "Done."
    assert [
        (e["type"], e["agent"]) for e in chat.events if asked in (e.get("call_id"), e.get("parent_call_id"))
    ] == [
        ("tool.started", "lead"),
        *((kind, "clerk") for kind in ("model.started", "model.completed", "tool.started", "tool.completed")),
        *((kind, "clerk") for kind in ("model.started", "model.completed")),
        ("tool.completed", "lead"),
    ]


async def test_a_sub_agents_data_is_the_result_and_goes_through_the_callers_hooks():
    class Adds:
        def after_tool(self, call, result, ctx):
            return result | {"by": ctx.agent}

    chat = with_clerk("no", '{"a": 1}', output_schema={"type": "object"}, own={"middleware": [Adds()]})
    assert (await chat.send("hi")).trail[-3]["result"] == {"a": 1, "by": "lead"}


class Refuses:
    def after_tool(self, call, result, ctx):
        raise Rejected("Not that.")


@pytest.mark.parametrize(
    ("script", "settings", "said"),
    [
        ([{"stop": "refusal"}], {}, "The assistant declined to answer."),
        ([ADD], {"limits": {"max_iter": 2}}, "It used all of its steps."),
        (["no"], {"output_schema": {"type": "object"}}, "The agent gave no reply in the required form."),
        (
            [calls(call("fail", how="tool"))],
            {"on_tool_error": "stop"},
            "A tool failed, so the agent stopped.",
        ),
        ([calls(call("add", a=1, b=1), call("fail", how="hang"))], {"middleware": [Refuses()]}, "Not that."),
        (
            ["ok"],
            {"guardrails": [{"cap_id": "greentic:guardrail/pii", "config": {"blocklist": ["Do"]}}]},
            "This was blocked by the content policy.",
        ),
    ],
)
async def test_a_sub_agents_failure_is_a_tool_error(script, settings, said):
    result = await (chat := with_clerk(*script, **settings)).send("hi")
    assert (result.response, result.guardrail) == ("Done.", None)
    assert result.trail[-3]["result"] == {"error": f"clerk didn't finish: {said}"}
    assert first_divergence(chat._journal) is None


async def test_a_sub_agent_that_fails_after_a_write_isnt_simply_asked_again():
    chat = with_clerk(pays(5), "unused", lead=[ASK, ASK, "Done."], own={"on_tool_error": "retry"})
    complete = chat.clerk.complete

    async def fails_after_its_call(request, on_text):
        if request.step:
            raise ModelError("down")
        return await complete(request, on_text)

    chat.clerk.complete = fails_after_its_call
    park = (await chat.send("hi")).parked
    assert (chat.refunds, "may repeat its call" in park["calls"][0]["warning"]) == ([5], True)
    assert (await chat.resume(park["id"], approve=False)).response == "Done."
    assert (chat.refunds, [m.role for m in chat.history[:4]]) == (
        [5],
        ["user", "assistant", "tool", "assistant"],
    )
    assert chat.results[0].endswith(r'must not be repeated:\n- refund({\"amount\":5}): done"}')


async def test_a_sub_agents_park_parks_the_run():
    script = [pays(200), calls(call("export")), pays(7, then="crash"), "Paid."]
    park = (await (chat := with_clerk(*script)).send("hi")).parked
    assert (park["agent"], park["calls"][0]["args"], chat.refunds) == (
        "clerk",
        {"amount": 200, "then": ""},
        [],
    )
    edit = {park["calls"][0]["call_id"]: {"amount": 80}}
    assert (await chat.resume(park["id"], approve=True, edit=edit)).stop_reason == "waiting"
    doubt = await chat.complete(chat.refunds.pop(), "sent")
    assert (doubt.stop_reason, doubt.agent) == ("needs_reconciliation", "lead")
    done = await chat.resume(doubt.parked["id"], resolve={"result": "paid"})
    assert (done.response, chat.results, chat.refunds) == ("Done.", ["Paid."], [80, 7])
    assert first_divergence(chat._journal) is None


async def test_a_sub_agent_that_is_asked_twice_has_other_tokens_and_keys():
    keys = []

    @tool(effect="idempotent")
    def put(ctx: ToolContext):
        keys.append(ctx.idempotency_key)

    clerk = member("clerk", calls(call("put"), call("export") | {"id": "same"}), "ok", tools=[put, export])
    asks = call("ask_clerk", task="Do it.")
    chat = TeamChat(member("lead", calls(call("put"), asks, call("put"), asks), "Done.", tools=[put, clerk]))
    await chat.send("hi")
    await chat.complete(chat.refunds[0], 1)
    with pytest.raises(InvalidResume):
        await chat.complete(chat.refunds[0], 1)
    assert ((await chat.complete(chat.refunds[1], 2)).response, len(keys), len(set(keys))) == ("Done.", 4, 4)


async def test_a_sub_agent_counts_in_the_runs_budgets_but_not_in_its_max_iter():
    chat = with_clerk(ADD, ADD, ADD, "ok", own={"budgets": {"max_steps": 3}, "limits": {"max_iter": 2}})
    park = (await chat.send("hi")).parked
    assert (park["agent"], park["observed"], len(chat.clerk.requests)) == ("lead", 3, 2)
    assert (await chat.resume(park["id"], extend={"steps": 5})).response == "Done."


@pytest.mark.parametrize("how", ["cancel", "timeout", "task"])
async def test_the_history_tells_what_a_sub_agent_had_done_when_the_run_ended(how):
    last = pays(200) if how == "cancel" else calls(call("fail", how="hang"))
    chat = with_clerk(pays(5), last, own={"limits": {"timeout": 1 if how == "timeout" else 60}})
    sending = asyncio.create_task(chat.send("hi"))
    while how == "task" and chat.kinds.count("tool.started") < 3:
        await asyncio.sleep(0)
    if how == "task":
        sending.cancel()
    await asyncio.wait([sending])
    chat.cancel()
    assert [message.role for message in chat.history] == ["user", "assistant", "tool"]
    assert (
        "before the agent had answered" in chat.results[0]
        and r"refund({\"amount\":5}): done" in chat.results[0]
    )
    assert (chat.refunds, first_divergence(chat._journal)) == ([5], None)


async def test_nesting_stops_at_four():
    agent = member("clerk", ASK, "Done.", tools=[{"agent": "clerk"}])
    result = await TeamChat(agent).send("hi")
    found = [entry["result"] for entry in result.trail if entry["kind"] == "tool_call"]
    assert (result.iterations, found[1:], "only 4 deep" in found[0]["error"]) == (10, ["Done."] * 4, True)


async def test_a_sub_agent_inherits_redaction_and_adds_its_own():
    lead = [calls(call("ask_clerk", task=f"{CARD} a@b.com")), "To a@b.com."]
    chat = with_clerk(f"{CARD} a@b.com", lead=lead, redact=["email"], own={"redact": ["card"]})
    result = await chat.send("hi")
    assert [chat.clerk.shown()[0][1], *chat.results] == ["[REDACTED_CARD] [REDACTED_EMAIL]"] * 2
    assert result.response == "To a@b.com."


async def test_a_sub_agent_only_reads_in_a_side_turn():
    chat = with_clerk(pays(200), "I can't.", own={"on_text_while_parked": "side_turn"})
    park = (await chat.send("Refund it.")).parked
    side = await chat.send("Any news?")
    assert (side.response, side.trail[2]["kind"], chat.clerk.shown(1)) == (
        "Done.",
        "tool_call_blocked",
        [("user", "Do it.")],
    )
    assert ((await chat.resume(park["id"], approve=True)).response, chat.refunds) == ("Done.", [200])


async def test_a_handoff_between_sub_agents_is_only_for_that_task():
    expert = member("expert", "Expertly.")
    chat = with_clerk(calls(call("transfer_to_expert")), handoffs=[expert])
    results = [await chat.send("hi") for _ in range(2)]
    assert ([result.agent for result in results], chat.results) == (["lead"] * 2, ["Expertly."] * 2)
    assert steps(results[1])[1:4] == ["clerk llm_call", "clerk transfer_to_expert", "expert llm_call"]


class Tree:
    """Triage hands off to lead, who asks clerk, who asks deep. Lead then asks one that fails."""

    def __init__(self):
        self.made = []

        def make(name, effect):
            async def function(ctx: ToolContext, n: int):
                self.made.append((n, ctx.idempotency_key))
                return Wait(timeout=60) if n == 5 else n

            function.__name__ = name
            return tool(effect=effect, approval=lambda args, ctx: args["n"] > 100)(function)

        def step(*made):
            return calls(
                *(call(name, **{"n" if type(n) is int else "task": n}) | {"id": f"c{n}"} for name, n in made)
            )

        tools = [make("look", "read"), make("put", "idempotent"), make("pay", "write")]
        guards = {"guardrails": ["greentic:guardrail/profanity"], "redact": ["card"]}
        deep = member("deep", step(("pay", 300), ("put", 4), ("pay", 5)), "Deep.", tools=tools, **guards)
        clerk = member(
            "clerk", step(("look", 2), ("ask_deep", "A"), ("put", 6)), "Clerk.", tools=[*tools, deep]
        )
        flaky = member("flaky", step(("pay", 7)), {"stop": "refusal"}, tools=tools)
        first = step(("put", 1), ("ask_clerk", "B"), ("ask_flaky", "C"), ("pay", 8))
        lead = member(
            "lead", first, "All done.", tools=[*tools, clerk, flaky], budgets={"max_steps": 7}, **guards
        )
        triage = member("triage", step(("transfer_to_lead", "D")), handoffs=[lead])
        self.chat, self.models = TeamChat(triage), [each.model for each in (triage, lead, clerk, deep, flaky)]

    async def finish(self, events):
        turn = Turn(state := fold(events), journal := Journal(events))
        while not (await turn.run([], lambda: self.chat._equip(state))) and (park := state.park):
            if park.reason == "waiting":
                turn.record(check_completion(state, {"token": wait_token(state, "c5"), "result": 5}))
                continue
            found = {"result": state.in_doubt.checked.call.args["n"]} if state.in_doubt else None
            turn.record(
                check_resume(
                    state, {"park_id": park.id, "approve": True, "extend": {"steps": 5}, "resolve": found}
                )
            )
        assert first_divergence(stored(journal)) is None
        result = result_of(state)
        return journal, replace(result, trail=[entry | {"duration_ms": 0} for entry in result.trail])


async def test_every_prefix_of_a_nested_run_resumes_to_the_same_result():
    await (begun := Tree()).chat.send("go")
    journal, whole = await (tree := Tree()).finish(begun.chat._journal[:1])
    assert (whole.response, [n for n, _ in tree.made]) == ("All done.", [1, 2, 300, 4, 5, 6, 7, 8])
    assert [event.reason for event in journal if event.type == "parked"] == [
        *("approval_required", "waiting", "approval_required", "budget_exceeded"),
    ]
    for length in range(1, len(journal) + 1):
        prefix = stored(journal[:length])
        _, result = await (again := Tree()).finish(prefix)
        done = {event.call_id for event in prefix if isinstance(event, ToolEnded)}
        done |= {event.call_id for event in prefix if isinstance(event, Intended) and not event.idempotent}
        asked = sum(isinstance(event, Answered) or bool(getattr(event, "local", None)) for event in prefix)
        assert result == whole, length
        assert again.made == [made for made in tree.made if f"c{made[0]}" not in done], length
        assert sum(len(model.requests) for model in again.models) == whole.iterations - asked, length


@tool(effect="write")
def pay(ctx: ToolContext):
    ctx.deps.append("paid")
    raise UnsureError("502")


async def test_a_doubt_reaches_the_calls_that_its_callers_have_yet_to_make():
    clerk = member("clerk", pays(5), {"stop": "refusal"}, tools=[refund])
    middle = member("middle", ASK, "It failed.", tools=[clerk])
    both = calls(call("ask_middle", task="Do it."), call("refund", amount=5))
    chat = TeamChat(member("lead", both, "Done.", tools=[middle, refund]))
    assert ((await chat.send("hi")).stop_reason, chat.refunds) == ("approval_required", [5])

    clerk = member("clerk", calls(call("pay")), "Not sure.", tools=[pay])
    chat = TeamChat(
        member("lead", calls(call("ask_clerk", task="Do it."), call("pay")), "Done.", tools=[clerk, pay])
    )
    assert ((await chat.send("hi")).stop_reason, chat.refunds) == ("approval_required", ["paid"])


async def test_a_refused_turn_still_tells_of_its_sub_agents_writes():
    chat = with_clerk(pays(5), ADD, lead=(ASK, {"stop": "refusal"}), limits={"max_iter": 2})
    await chat.send("hi")
    shown = decode_turn(encode_turn(chat._turns[0])).shown
    assert shown[1].content.endswith("The agents that I asked called: refund (done).")


async def test_agents_that_ask_each_other_come_to_an_end():
    ping = member("ping", calls(call("ask_pong", task="Go.")), tools=[{"agent": "pong"}])
    result = await TeamChat(member("pong", calls(call("ask_ping", task="Go.")), tools=[ping])).send("hi")
    assert (result.stop_reason, 100 < result.iterations < 4000) == ("max_turn_requests", True)


async def test_a_side_turn_is_not_shown_a_sub_agents_results():
    chat = with_clerk(ADD, pays(150), own={"on_text_while_parked": "side_turn"})
    await chat.send("hi")
    await chat.send("Any news?")
    assert ", made by clerk" in (told := chat.lead.shown(1)[1][1])
    assert "gave" not in told


async def test_a_sub_agents_denied_call_keeps_the_conversation_from_ending():
    bye = calls(call("end_conversation", final_message="Bye."))
    chat = with_clerk(pays(150), "Done.", lead=(ASK, bye), own={"conversational": True})
    result = await chat.resume((await chat.send("hi")).parked["id"], approve=False)
    assert result.stop_reason == "end_turn"
