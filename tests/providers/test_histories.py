"""What goes back to a provider, and that no stored history is refused for ever."""

import json

import pytest

from aw_mock import FakeProvider, ScriptedModel
from aw_runtime import Agent, Message, ModelAnswer, ToolCall, tool
from aw_runtime.core.codec import decode_turn, encode_turn
from aw_runtime.core.history import Transcript
from tests.providers.conftest import llm_at
from tests.runtime.kit import ADD, add, call, calls, fail, refund

THINKS = calls(call("add", a=1, b=2), call("add", a=3, b=4), text="Adding.", reasoning="Hm.")


def history_of(body):
    return body.get("messages") or body["input"]


def through_storage(session):
    session._turns = [decode_turn(encode_turn(turn)) for turn in session._turns]


@pytest.mark.parametrize("same_ids", [False, True])
async def test_an_answer_goes_back_in_its_order_with_its_ids(connect, provider, same_ids):
    made = THINKS | {"tool_calls": [c | {"id": "same"} for c in THINKS["tool_calls"]]} if same_ids else THINKS
    with FakeProvider([made, {"text": "Done.", "reasoning": "So."}], quirks=["interleaved"]) as fake:
        session = connect(fake, {"reasoning": "low"})
        for _ in range(2):
            result = await session.send("go")
            assert result.response == "Done.", result.detail
            through_storage(session)
    assert len(fake.requests) == 4
    sent = history_of(fake.requests[-1])
    if provider == "anthropic":
        kinds = [block["type"] for block in sent[1]["content"]]
        assert kinds == ["thinking", "text", "thinking", "tool_use", "thinking", "tool_use"]
    elif provider == "responses":
        assert [item["id"].partition("_")[0] for item in sent[1:7]] == ["rs", "msg", "rs", "fc", "rs", "fc"]


@pytest.mark.parametrize("provider", ["chat", "responses"])
@pytest.mark.parametrize("hook", ["after_model", "before_model"])
async def test_an_answer_that_a_hook_changed_is_still_taken(connect, hook):
    def shorten(self, given, ctx):
        for message in getattr(given, "messages", ()):
            message.content = message.content[:3]
        if hook == "after_model":
            given.text = given.text[:3]

    with FakeProvider([THINKS, "Done."], quirks=["interleaved"]) as fake:
        result = await connect(fake, middleware=[type("Hook", (), {hook: shorten})()]).send("go")
    assert (result.success, len(fake.requests), "Adding." in str(fake.requests[1])) == (True, 2, False)


async def test_a_failed_result_is_marked(connect, provider):
    with FakeProvider([calls(call("fail", how="tool"), call("add", a=1, b=1)), "ok"]) as fake:
        await connect(fake, tools=[add, fail]).send("go")
    sent = history_of(fake.requests[1])
    if provider == "anthropic":
        assert [block.get("is_error", False) for block in sent[-1]["content"]] == [True, False]
    else:
        assert json.loads(sent[-2].get("output") or sent[-2]["content"]) == {"error": "no such order"}


async def test_older_turns_are_left_out_until_the_prompt_fits_and_then_stay_out(connect):
    with FakeProvider(["ok"], context_tokens=1500) as fake:
        session = connect(fake)
        for turn in range(25):
            assert (await session.send(f"turn {turn} " + "word " * 100)).success
            assert turn == 0 or f"turn {turn - 1} " in str(fake.requests[-1])
            through_storage(session)
    assert 25 < len(fake.requests) <= 29


async def test_a_turn_that_doesnt_fit_alone_fails_alone(connect):
    with FakeProvider(["ok"], context_tokens=1500) as fake:
        session = connect(fake)
        await session.send("my name is Ada")
        result = await session.send("word " * 2000)
        assert (result.stop_reason, result.success) == ("context_too_long", False)
        assert (await session.send("and now?")).success
    assert "Ada" in str(fake.requests[-1])


async def test_a_turn_that_outgrew_the_context_after_a_write_fails_no_later_turn(connect):
    script = [calls(call("refund", amount=5), text="word " * 2000), "ok"]
    with FakeProvider(script, context_tokens=1500) as fake:
        session = connect(fake, tools=[refund])
        assert (await session.send("go")).stop_reason == "context_too_long"
    with FakeProvider(["ok"], context_tokens=1500) as fake:
        later = connect(fake)
        later._turns = session._turns
        assert [(await later.send("go")).response for _ in range(3)] == ["ok"] * 3


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "the request exceeds the available context size, try increasing it"),
        (400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
        (413, "<html>Request Entity Too Large</html>"),
        (429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 50000."),
        (500, "Context size has been exceeded."),
    ],
)
async def test_each_servers_error_for_a_long_prompt_is_recognised(connect, status, message):
    with FakeProvider(["ok"]) as fake:
        session = connect(fake)
        await session.send("first")
        fake.fail(status, message=message)
        assert (await session.send("second")).success
    assert "first" not in str(fake.requests[2])


@pytest.mark.parametrize("model", ["any", "mistral-small"])
@pytest.mark.parametrize("provider", ["chat"])
async def test_roles_alternate_after_turns_that_had_no_reply(connect, model):
    with FakeProvider([calls(call("refund", amount=500))], quirks=["alternating_roles"]) as fake:
        session = connect(fake, {"model": model}, tools=[refund], on_text_while_parked="cancel")
        session._turns.append(Transcript([Message("user", "a turn that parked for its budget")]))
        assert [(await session.send("go")).stop_reason for _ in range(3)] == ["approval_required"] * 3
    assert len(fake.requests) == 3


async def test_a_history_that_other_models_wrote_is_taken(connect, provider):
    thought = {"content": "private", "id": "rs_9", "signature": "theirs", "provider_details": None}
    turns = [
        Transcript(
            [
                Message("user", "before"),
                Message(
                    "assistant", "", (ToolCall("x" * 60, "add", {}),), (thought | {"provider_name": name},)
                ),
                Message("tool", "4", call_id="x" * 60, name="add"),
                Message("assistant", "4"),
            ]
        )
        for name in ("google", "openai", "anthropic")
    ]
    with FakeProvider([ADD, "ok"]) as fake:
        session = connect(fake)
        session._turns = turns
        result = await session.send("go")
    assert (result.response, "private" in str(fake.requests[-1])) == ("ok", False), result.detail


async def test_a_requests_prefix_stays_the_same_between_calls(connect, provider):
    def unmarked(body):
        return json.loads(
            json.dumps(body), object_hook=lambda o: {k: v for k, v in o.items() if k != "cache_control"}
        )

    with FakeProvider([THINKS, "Done."]) as fake:
        session = connect(fake, system_prompt="Be exact.")
        for text in ("one", "two", "three"):
            await session.send(text)
            through_storage(session)
    last = unmarked(fake.requests[-1])
    for body in map(unmarked, fake.requests):
        assert json.dumps(history_of(last)).startswith(json.dumps(history_of(body))[:-1])
        assert json.dumps([body["tools"], body.get("system")]) == json.dumps(
            [last["tools"], last.get("system")]
        )


@pytest.mark.parametrize("provider", ["anthropic"])
@pytest.mark.parametrize("llm", [{}, {"cache": False}])
async def test_caching_is_asked_for_unless_it_is_off(connect, llm):
    with FakeProvider(["ok"]) as fake:
        await connect(fake, llm, system_prompt="Be exact.").send("go")
    assert ("cache_control" in str(fake.requests[0])) == (not llm)


async def test_a_turn_that_was_refused_after_a_write_doesnt_get_later_ones_refused(connect):
    class Filter(ScriptedModel):
        async def complete(self, request, on_text):
            said = [message.content for message in request.messages]
            if "pay" in said:
                return (
                    ModelAnswer(stop="refusal")
                    if said[-1] != "pay"
                    else await super().complete(request, None)
                )
            return ModelAnswer("ok")

    with FakeProvider(Filter([calls(call("refund", amount=5))])) as fake:
        session = connect(fake, tools=[refund])
        assert (await session.send("pay")).stop_reason == "refused"
        through_storage(session)
        assert ((await session.send("hello")).response, session.done) == ("ok", [5])
    assert ("refund (done)" in str(fake.requests[-1]), session.history[0].content) == (True, "pay")


@pytest.mark.parametrize("provider", ["anthropic"])
async def test_the_history_is_cached_though_each_turn_has_other_passages_after_it(connect, tmp_path):
    (tmp_path / "tea.md").write_text("Tea costs 3.")
    with FakeProvider(["ok"]) as fake:
        session = connect(fake, knowledge={"path": tmp_path})
        for text in ("tea one", "tea two", "tea three"):
            await session.send(text)
    blocks = [block for message in fake.requests[-1]["messages"] for block in message["content"]]
    assert next(block["text"] for block in blocks if "cache_control" in block) == "tea two"


async def test_a_history_with_calls_can_be_handed_to_a_model_with_no_tools(connect, provider):
    with (
        FakeProvider([THINKS | {"tool_calls": [{"name": "transfer_to_billing"}]}]) as one,
        FakeProvider(["Billed."]) as other,
    ):
        llm = llm_at(other, "chat" if provider == "anthropic" else "anthropic")
        session = connect(one, handoffs=[Agent(agent_id="billing", llm=llm)])
        for text in ("one", "two"):
            assert (await session.send(text)).response == "Billed."
            through_storage(session)
    assert (len(one.requests), len(other.requests), session._turns[-1].handed) == (1, 2, {"agent": "billing"})


async def test_results_that_overflow_together_are_shortened(connect):
    @tool(effect="read")
    def page():
        return "word " * 800

    with FakeProvider([calls(*[call("page")] * 4), "ok"], context_tokens=2500) as fake:
        session = connect(fake, tools=[page])
        for text in ("my name is Ada", "again"):
            assert (await session.send(text)).response == "ok"
            through_storage(session)


@pytest.mark.parametrize(("quirks", "offered"), [([], [0, 0]), (["needs_tools"], [0, 1, 1])])
async def test_a_server_that_wants_tools_with_a_history_of_calls_gets_one(connect, provider, quirks, offered):
    with (
        FakeProvider([{"tool_calls": [{"name": "transfer_to_billing"}]}]) as one,
        FakeProvider(["Billed."], quirks=quirks) as other,
    ):
        session = connect(one, handoffs=[Agent(agent_id="billing", llm=llm_at(other, provider))])
        assert [(await session.send("go")).response for _ in range(2)] == ["Billed."] * 2
    assert [len(body.get("tools", ())) for body in other.requests] == offered
