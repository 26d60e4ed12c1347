import asyncio
from typing import Annotated

import pytest
from pydantic import AfterValidator

from aw_mock.dialects import history_fault
from aw_runtime import Agent, ModelError, Session, ToolContext, tool
from tests.harness.waiting import until
from tests.runtime.kit import ADD, Chat, Spy, add, call, calls, refund


async def test_a_tool_call_then_text():
    chat = Chat(
        [ADD | {"tokens_in": 30, "tokens_out": 3}, {"text": "It is 4.", "tokens_in": 40, "tokens_out": 4}]
    )
    result = await chat.send("2 + 2?")
    assert (result.success, result.response, result.stop_reason, result.error) == (
        True,
        "It is 4.",
        "end_turn",
        None,
    )
    assert (result.iterations, result.tool_calls_count, result.tokens_in, result.tokens_out) == (2, 1, 70, 7)
    assert [entry["kind"] for entry in result.trail] == ["llm_call", "tool_call", "llm_call", "reply"]
    assert chat.kinds == [
        *("input.message", "session.activated", "turn.started"),
        *("model.started", "model.completed", "tool.started", "tool.completed"),
        *("model.started", "model.delta", "model.delta", "model.delta", "model.completed"),
        *("turn.completed", "session.idled"),
    ]
    assert [event["seq"] for event in chat.events] == list(range(1, 15))


async def test_reads_run_together_and_results_keep_call_order():
    second_ran = asyncio.Event()

    @tool(effect="read")
    async def read(number: int):
        await second_ran.wait() if number == 1 else second_ran.set()
        return number

    chat = Chat([calls(call("read", number=1), call("read", number=2)), "ok"], [read])
    result = await chat.send("go")
    assert (result.iterations, chat.kinds.count("tool.completed"), chat.results) == (2, 2, ["1", "2"])


async def test_tools_with_effects_run_one_at_a_time_in_order():
    log = []

    def logging(name, effect):
        async def function():
            log.append(f"{name} in")
            await asyncio.sleep(0)
            log.append(f"{name} out")

        function.__name__ = name
        return tool(effect=effect)(function)

    tools = [logging("w", "write"), logging("i", "idempotent"), logging("r", "read")]
    await Chat([calls(*map(call, "rwir")), "ok"], tools).send("go")
    assert log == [f"{name} {way}" for name in "rwir" for way in ("in", "out")]


@pytest.mark.parametrize(
    ("made", "error"),
    [
        (call("nope"), "there is no such tool; the tools are: add, fail, refund"),
        (call("no such / tool"), "there is no such tool"),
        (call("add", a="x", b=1), "bad arguments: a: Input should be a valid integer"),
        (call("add", a=1, b=1, c=1), "bad arguments: c: Extra inputs"),
        (call("refund", amount="NaN"), "bad arguments: amount"),
        ({"name": "add", "args": '{"a": 1,'}, "the arguments must be a JSON object"),
        ({"name": "add", "args": [1, 2]}, "the arguments must be a JSON object"),
        ({"name": "add", "args": "[" * 198 + "]" * 198}, "the arguments must be a JSON object"),
        (call("fail", how="tool"), "no such order"),
        (call("fail", how="other"), "KeyError"),
        (call("fail", how="exit"), "Interrupted"),
        (call("fail", how="cancel"), "Interrupted"),
        (call("fail", how="hang"), "timed out after 0.3 s"),
        (call("refund", amount=1, then="tool"), "no such order"),
    ],
)
async def test_a_failed_call_is_a_result_and_the_turn_goes_on(made, error):
    chat = Chat([calls(made), "sorry"], limits={"tool_timeout": 0.3})
    result = await chat.send("go")
    assert (result.success, result.response) == (True, "sorry")
    assert result.trail[1]["result"]["error"].startswith(error)
    assert "a secret" not in str(result.trail) + str(chat.history)


async def test_repeated_and_malformed_call_ids_are_replaced():
    chat = Chat(
        [calls(*(call("add", a=n, b=0) | {"id": id} for n, id in enumerate(["x", "x", "a b"]))), "ok"]
    )
    for _ in range(2):
        assert (await chat.send("go")).success
    assert chat.results == ["0", "1", "2"] * 2
    assert history_fault(chat.history) is None


async def test_calls_past_128_get_an_error():
    chat = Chat([calls(*[call("add", a=1, b=1)] * 130), "ok"])
    assert (await chat.send("go")).success
    assert chat.results == ["2"] * 128 + ['{"error":"not run: one answer may make at most 128 calls"}'] * 2


async def test_the_ceiling_ends_a_completed_turn_and_skips_the_last_batch():
    chat = Chat([ADD], limits={"max_iter": 2})
    result = await chat.send("go")
    assert (result.success, result.stop_reason) == (True, "max_turn_requests")
    assert (result.iterations, result.tool_calls_count, chat.kinds[-2]) == (2, 1, "turn.completed")
    assert chat.results == ["4", '{"error":"not run: the turn ended first"}']
    assert (await chat.send("again")).iterations == 2


async def test_the_next_turn_works_after_the_callers_task_is_cancelled():
    chat = Chat([calls(call("refund", amount=1), call("fail", how="hang")), "ok"], limits={"tool_timeout": 1})
    task = asyncio.create_task(chat.send("one"))
    await until(lambda: chat.kinds.count("tool.started") == 2)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert chat.kinds[-2:] == ["turn.cancelled", "session.idled"]
    assert (await chat.send("two")).success
    assert chat.model.shown()[0] == ("user", "one")


async def test_a_turn_that_times_out_after_only_reads_leaves_no_history():
    chat = Chat([calls(call("fail", how="hang"))], limits={"timeout": 0.1})
    result = await chat.send("go")
    assert (result.success, result.stop_reason, chat.history) == (False, "timeout", [])


async def test_an_idempotent_call_cut_short_has_an_unknown_outcome():
    @tool(effect="idempotent")
    async def put():
        await asyncio.Event().wait()

    chat = Chat([calls(call("put"), call("put"))], [put], limits={"timeout": 0.3})
    assert (await chat.send("go")).stop_reason == "timeout"
    assert [result[10:].partition(":")[0] for result in chat.results] == ["outcome unknown", "not run"]


async def test_a_tool_that_swallows_its_cancellation_cant_outlive_the_timeout():
    @tool(effect="read")
    async def stubborn():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "still here"

    result = await Chat([calls(call("stubborn"))], [stubborn], limits={"timeout": 0.3}).send("go")
    assert (result.stop_reason, result.iterations) == ("timeout", 1)


async def test_on_tool_error_retry_adds_a_message():
    chat = Chat(
        [calls(call("fail", how="tool")), "ok"],
        on_tool_error="retry",
        tool_error_prompt="{tool_names}: {error} {x}",
    )
    assert (await chat.send("go")).success
    assert chat.model.shown()[-1] == ("user", "fail: no such order {x}")


async def test_on_tool_error_stop_fails_the_turn_before_later_calls():
    chat = Chat([calls(call("fail", how="tool"), call("refund", amount=1)), "ok"], on_tool_error="stop")
    result = await chat.send("go")
    assert (result.success, result.stop_reason, result.iterations, chat.refunds) == (False, "error", 1, [])


async def test_an_empty_answer_is_asked_for_again_within_the_ceiling():
    assert (await Chat([" ", "there"]).send("go")).response == "there"
    assert (await Chat([""], limits={"max_iter": 3}).send("go")).iterations == 3


async def test_output_is_parsed_checked_and_asked_for_again():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    chat = Chat(["four", '{"n": "4"}', '```json\n{"n": 4}\n```'], output_schema=schema)
    result = await chat.send("go")
    assert (result.data, result.iterations) == ({"n": 4}, 3)
    assert "'4' is not of type 'integer'" in chat.model.shown()[-1][1]
    result = await Chat(["four"], output_schema=schema, limits={"max_iter": 2}).send("go")
    assert (result.success, result.stop_reason, result.iterations) == (False, "invalid_output", 2)


async def test_a_tool_can_end_the_turn():
    @tool(effect="read", ends_turn=True)
    def hand_off():
        return "A person will be with you."

    chat = Chat(
        [calls(call("hand_off"), call("add", a=1, b=1), call("refund", amount=1))], [hand_off, add, refund]
    )
    result = await chat.send("go")
    assert (result.success, result.response, result.tool_calls_count) == (
        True,
        "A person will be with you.",
        1,
    )
    assert (chat.refunds, history_fault(chat.history)) == ([], None)


ITSELF = [1]
ITSELF.append(ITSELF)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("x" * 100, "x" * 80 + "\n[cut: 80 of 100 characters shown]"),
        ({"n": float("nan"), "s": {1}}, '{"n":null,"s":[1]}'),
        ("a\ud800", "a?"),
        ({"id": 7, "scan": b"\xff\xfe"}, '{"id":7,"scan":"[2 bytes left out]"}'),
        (ITSELF, '[1,"[a list that can\'t be written as JSON]"]'),
    ],
    ids=["long", "not JSON", "surrogate", "bytes", "circular"],
)
async def test_a_tools_result_is_made_plain_json_and_cut(value, shown):
    @tool(effect="write")
    def give():
        return value

    chat = Chat([calls(call("give")), "ok"], [give], limits={"max_tool_output_chars": 80})
    await chat.send("go")
    assert chat.results == [shown]


@pytest.mark.parametrize(
    ("limits", "kept"),
    [
        ({"max_history_turns": 2}, "cde"),
        ({"max_history_turns": 0}, "e"),
        ({"max_context_tokens": 2700}, "de"),
    ],
)
async def test_history_is_trimmed_by_whole_turns(limits, kept):
    chat = Chat([ADD, "ok"], [add], limits=limits)
    for letter in "abcde":
        assert (await chat.send(letter * 4000)).success
    assert "".join(text[0] for role, text in chat.model.shown() if role == "user") == kept


async def test_the_opening_message_answers_only_a_blank_first_message():
    chat = Chat(["from the model"], opening_message="Hello!")
    first = await chat.send(" ")
    assert (first.response, first.iterations) == ("Hello!", 0)
    assert (await chat.send("")).response == "from the model"


class Flaky(Spy):
    def __init__(self, *errors):
        super().__init__(["ok"])
        self.errors, self.attempts = list(errors), 0

    async def complete(self, request, on_text):
        self.attempts += 1
        if self.errors:
            raise self.errors.pop(0)
        return await super().complete(request, on_text)


@pytest.mark.parametrize(
    ("errors", "attempts", "success"),
    [
        ([ModelError("busy", retryable=True)] * 2, 3, True),
        ([ModelError("busy", retryable=True)] * 3, 3, False),
        ([ModelError("refused")], 1, False),
        ([ModelError("come back tomorrow", retryable=True, retry_after=86_400)], 1, False),
        ([RuntimeError("a bug")], 1, False),
    ],
)
async def test_retries_count_every_attempt(errors, attempts, success):
    chat = Chat(Flaky(*errors), limits={"llm_retry_backoff": 1, "provider_failure_message": "Down."})
    result = await chat.send("go")
    assert (chat.model.attempts, result.success, result.iterations) == (attempts, success, 1)
    if not success:
        assert (result.response, result.error, chat.kinds[-2]) == ("", "Down.", "turn.failed")


async def test_a_failing_observer_harms_nothing():
    session = Session(Agent(model=Spy(["ok"])), observers=[lambda event: 1 / 0])
    assert (await session.send("go")).success


async def test_the_schema_comes_from_the_signature_and_docstring():
    @tool(effect="read")
    def find(ctx: ToolContext, json: str, _limit: int = 5):
        """Find things.

        Args:
            json: What to look for.
        """
        return [ctx.input, json, _limit]

    chat = Chat([calls(call("find", json="x")), "ok"], [find])
    await chat.send("go", input={"n": 1})
    (schema,) = chat.model.requests[0].tools
    assert (schema.description, schema.parameters["required"]) == ("Find things.", ["json"])
    assert schema.parameters["properties"].keys() == {"json", "_limit"}
    assert schema.parameters["properties"]["json"]["description"] == "What to look for."
    assert chat.results == ['[{"n":1},"x",5]']
    assert add(1, 2) == 3


@pytest.mark.parametrize("decorate", [lambda: tool(print), lambda: tool(), lambda: tool(effect="reed")])
def test_a_tool_must_state_its_effect(decorate):
    with pytest.raises(TypeError, match="say what the tool does"):
        decorate()


@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_reads_that_run_together_have_all_ended_when_the_turn_does(how, monkeypatch):
    monkeypatch.setattr("aw_runtime.engine.usercode.GRACE_SECONDS", 60)
    running = set()

    @tool(effect="read")
    async def linger(n: int):
        running.add(n)
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            running.remove(n)

    chat = Chat(
        [calls(call("linger", n=1), call("linger", n=2))],
        [linger],
        limits={"timeout": 0.5 if how == "timeout" else 60},
    )
    turn = asyncio.create_task(chat.send("go"))
    await until(lambda: len(running) == 2)
    if how == "cancel":
        turn.cancel()
    await asyncio.wait([turn])
    assert running == set()


class Unspeakable(Exception):
    def __str__(self):
        raise SystemExit


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt, GeneratorExit, BaseException, Unspeakable, StopIteration]
)
@pytest.mark.parametrize("where", ["async", "thread", "task", "validator"])
async def test_whatever_a_tool_raises_is_its_calls_error(error, where):
    def explode(value=None):
        raise error

    async def explode_later():
        explode()

    @tool(effect="read")
    async def risky(n: Annotated[int, AfterValidator(explode if where == "validator" else lambda n: n)]):
        await (asyncio.create_task(explode_later()) if where == "task" else explode_later())

    @tool(effect="read")
    def blocking(n: int):
        explode()

    result = await Chat(
        [calls(call("blocking" if where == "thread" else "risky", n=1)), "done"], [risky, blocking]
    ).send("go")
    assert (result.response, "error" in result.trail[1]["result"]) == ("done", True)


@pytest.mark.parametrize("args", ["", "null", "{}", '""', '"null"', '"{}"', '"\\"{}\\""'])
async def test_no_arguments_mean_none_however_often_they_were_encoded(args):
    @tool(effect="read")
    async def today():
        return "Tuesday"

    result = await Chat([calls({"name": "today", "args": args}), "ok"], [today]).send("go")
    assert (result.trail[1]["args"], result.trail[1]["result"]) == ({}, "Tuesday")
