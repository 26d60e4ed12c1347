"""What each kind of answer comes to, in every wire format, streamed and not."""

import json

import pytest

from aw_mock import FakeProvider
from aw_runtime import ModelAnswer, ToolContext, tool
from aw_runtime.core.replay import first_divergence
from tests.providers.conftest import heard
from tests.runtime.kit import ADD, add, call, calls

chat_only = pytest.mark.parametrize("provider", ["chat"])


@tool(effect="write")
def purge(ctx: ToolContext, folder: str = "all"):
    ctx.deps.append(folder)


@tool(effect="read")
def tag(names: list[str], note: str = "", style: dict[str, int] | None = None):
    return [names, note, style]


def results(result):
    return [entry["result"] for entry in result.trail if entry["kind"] == "tool_call"]


async def test_a_reply_that_was_cut_off_is_marked_as_cut(connect):
    with FakeProvider([{"text": "Your refund will not", "stop": "length"}]) as fake:
        result = await connect(fake).send("go")
    assert (result.success, result.response, result.reply_truncated) == (True, "Your refund will not", True)


async def test_a_cut_reply_fails_its_output_schema_even_if_it_parses(connect):
    script = [{"text": '{"sum": 4}', "stop": "length"}]
    with FakeProvider(script) as fake:
        result = await connect(fake, output_schema={"type": "object"}, limits={"max_iter": 2}).send("go")
    assert (result.stop_reason, "cut off" in str(fake.requests[1])) == ("invalid_output", True)


@pytest.mark.parametrize("arguments", ["", '{"folder": "sp'])
@pytest.mark.parametrize("on_tool_error", ["report", "stop"])
async def test_no_call_of_a_cut_answer_runs(connect, arguments, on_tool_error):
    cut = calls(call("purge", folder="junk"), {"name": "purge", "args": arguments}, stop="length")
    with FakeProvider([cut, calls(call("purge", folder="spam")), "Done."]) as fake:
        session = connect(fake, tools=[purge], on_tool_error=on_tool_error)
        result = await session.send("go")
    assert (result.response, result.reply_truncated, session.done) == ("Done.", False, ["spam"])
    assert str(fake.requests[1]).count("cut off at the token limit") == 2
    assert first_divergence(session._journal) is None


async def test_a_cut_answer_stays_cut_when_a_hook_replaces_it(connect):
    class Rewrite:
        def after_model(self, answer, ctx):
            return ModelAnswer(answer.text, answer.tool_calls)

    with FakeProvider([calls({"name": "purge", "args": ""}, stop="length"), "Done."]) as fake:
        session = connect(fake, tools=[purge], middleware=[Rewrite()])
        assert ((await session.send("go")).response, session.done) == ("Done.", [])


async def test_an_answer_cut_during_its_reasoning_fails_at_once(connect):
    with FakeProvider([{"reasoning": "Hm.", "stop": "length", "tokens_out": 9}]) as fake:
        result = await connect(fake).send("go")
    assert (result.stop_reason, result.tokens_out, len(fake.requests)) == ("error", 9, 1)
    assert "llm.max_tokens" in result.detail


@pytest.mark.parametrize(("quirks", "reply"), [((), "I won't."), (["content_filter"], "")])
async def test_a_refusal_ends_the_turn_and_runs_nothing(connect, quirks, reply):
    with FakeProvider([calls(call("purge"), text="I won't.", stop="refusal")], quirks=quirks) as fake:
        session = connect(fake, tools=[purge])
        result = await session.send("go")
    assert (result.stop_reason, result.success, result.response) == ("refused", False, reply)
    assert (len(fake.requests), session.done, heard(session)) == (1, [], reply * session.streams)
    assert first_divergence(session._journal) is None


async def test_a_filter_that_answers_400_is_a_refusal(connect):
    with FakeProvider(["ok"]) as fake:
        fake.fail(400, code="content_filter")
        assert ((await connect(fake).send("go")).stop_reason, len(fake.requests)) == ("refused", 1)


@chat_only
@pytest.mark.parametrize("name", ["azure", "vllm", "ollama", "openrouter"])
async def test_a_cut_stream_is_retried_on_every_server(connect, monkeypatch, name):
    with FakeProvider(["one two three four five six"]) as fake:
        fake.cut()
        session = connect(fake, {"provider": name, "model": "acme/any"})
        result = await session.send("go")
    assert (result.response, len(fake.requests)) == ("one two three four five six", 2)
    assert heard(session) == result.response * session.streams


@chat_only
@pytest.mark.parametrize(
    "quirks",
    [
        ["index_zero"],
        ["index_zero", "repeated_names"],
        ["index_zero", "no_call_ids"],
        ["no_call_ids", "repeated_names"],
        ["null_arguments"],
        ["null_arguments", "index_zero"],
        ["object_arguments", "index_zero", "no_call_ids"],
        ["odd_call_ids", "signed_calls"],
        ["no_call_ids", "signed_calls"],
        ["no_stream_options"],
        ["empty_function_call"],
        ["trickle"],
    ],
    ids="+".join,
)
async def test_calls_come_through_each_dialect(connect, quirks):
    made = calls(call("add", a=1, b=2), call("add", a=3, b=4), call("purge"))
    with FakeProvider([made, "Réglé 👍"], quirks=quirks) as fake:
        session = connect(fake, tools=[add, purge])
        for _ in range(2):
            result = await session.send("go")
            assert (result.response, results(result)) == ("Réglé 👍", [3, 7, None]), result.detail
    assert heard(session) == "Réglé 👍" * session.streams
    assert "skip_thought" not in str(fake.requests)
    if "odd_call_ids" in quirks:
        assert fake.requests[1]["messages"][2]["tool_call_id"] == "functions.add:0"


async def test_a_list_sent_as_text_is_read_but_text_stays_text(connect):
    made = calls(call("tag", names=["[1]", "b"], note='["kept"]', style={"size": 1}))
    with FakeProvider([made, "ok"], quirks=["json_text_values"]) as fake:
        result = await connect(fake, tools=[tag]).send("go")
    assert results(result) == [[["[1]", "b"], '["kept"]', {"size": 1}]]


@chat_only
@pytest.mark.parametrize("quirk", ["think_tags", "unopened_think"])
@pytest.mark.parametrize("model", ["any", "deepseek-r1"])
async def test_reasoning_in_the_text_is_not_the_reply(connect, quirk, model):
    with FakeProvider(
        [{"reasoning": "some private notes", "text": "Hello"}], quirks=[quirk, "trickle"]
    ) as fake:
        session = connect(fake, {"model": model})
        for turn in range(2):
            session.events.clear()
            result = await session.send("go")
            assert ("private" in str(result), heard(session)) == (False, "Hello" * session.streams)
            if (
                turn or quirk == "think_tags" or model != "any"
            ):  # Else nothing could tell that it was reasoning.
                assert "private" not in str(session.events)


@pytest.mark.parametrize(
    "text",
    [
        "Close it with `</think>`.",
        "Models write <think> first and </think> last.",
        "The </think> tag ends it.",
        '{"html": "a</think>b"}',
        "\n\n  indented < this <thin",
        "<thi",
    ],
)
async def test_a_models_text_is_not_altered(connect, text):
    with FakeProvider([text], quirks=["trickle"]) as fake:
        session = connect(fake)
        assert ((await session.send("go")).response, heard(session)) == (text, text * session.streams)


async def test_with_no_usage_budgets_still_apply(connect):
    with FakeProvider([ADD], quirks=["no_usage"]) as fake:
        result = await connect(fake, budgets={"max_tokens": 500}).send("word " * 200)
    assert (result.stop_reason, result.estimated, result.iterations) == ("budget_exceeded", True, 2)
    assert result.tokens_out > 0 < result.cost_usd


async def test_cached_tokens_cost_less(connect):
    costs = []
    for cached, pricing in (
        (0, None),
        (9000, None),
        (9000, {"input_per_mtok": 10, "output_per_mtok": 20, "cached_input_per_mtok": 1}),
    ):
        with FakeProvider(
            [{"text": "ok", "tokens_in": 10_000, "tokens_out": 5, "tokens_cached": cached}]
        ) as fake:
            result = await connect(fake, pricing=pricing).send("go")
        assert (result.tokens_in, result.tokens_cached, result.estimated) == (10_000, cached, False)
        costs.append(result.cost_usd)
    assert (costs[1] < 0.6 * costs[0], costs[2]) == (True, pytest.approx(0.0191))


@pytest.mark.parametrize("text", ['{"value": [{"n": 1, "more": []}]}', '[{"n": 1, "more": []}]'])
async def test_an_output_schema_may_have_an_array_at_its_root(connect, text):
    item = {
        "type": "object",
        "properties": {"n": {"type": "integer"}, "more": {"$ref": "#"}},
        "required": ["n"],
    }
    schema = {"type": "array", "items": {"$ref": "#/$defs/item"}, "$defs": {"item": item}}
    with FakeProvider([text], quirks=["trickle"]) as fake:
        session = connect(fake, output_schema=schema)
        result = await session.send("go")
    assert result.data == json.loads(result.response) == [{"n": 1, "more": []}], result.detail
    assert heard(session) == result.response * session.streams


async def test_deltas_that_arrive_together_are_merged(connect):
    text = "".join(f"wörd {number} 👍\n\n" for number in range(300))
    with FakeProvider([{"text": text, "reasoning": "Let me see now."}]) as fake:
        session = connect(fake)
        assert ((await session.send("go")).response, heard(session)) == (text, text * session.streams)
    assert len(session.events) < 100


@pytest.mark.parametrize("provider", ["responses"])
@pytest.mark.parametrize("quirks", [["no_item_ids"], ["no_item_ids", "trickle"]], ids="+".join)
async def test_a_call_with_no_item_id_keeps_its_arguments(connect, quirks):
    with FakeProvider([calls(call("purge", folder="spam")), "Done."], quirks=quirks) as fake:
        session = connect(fake, tools=[purge])
        assert ((await session.send("go")).response, session.done) == ("Done.", ["spam"])
