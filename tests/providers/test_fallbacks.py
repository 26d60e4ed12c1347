"""Retries, `llm.timeout` and fallbacks."""

import asyncio

import pytest

from aw_mock import FakeProvider, ScriptedModel
from aw_runtime import Agent, Session
from aw_runtime.engine import attempts, breaker
from tests.providers.conftest import heard, llm_at
from tests.runtime.kit import call, calls, refund

PAYS = [calls(call("refund", amount=50), reasoning="Pay it."), {"text": "Refunded.", "tokens_in": 1000}]


@pytest.mark.parametrize("other", ["chat", "responses", "anthropic"])
async def test_a_provider_that_fails_after_a_refund_is_replaced_within_the_run(connect, other):
    class Fails(ScriptedModel):
        async def complete(self, request, on_text):
            for _ in range(3):
                first.fail(503)
            return await super().complete(request, on_text)

    with FakeProvider(Fails(PAYS)) as first, FakeProvider(PAYS, quirks=["signed_calls"]) as second:
        llm = llm_at(second, other)
        pricing = {"input_per_mtok": 0, "output_per_mtok": 0}
        session = connect(first, {"fallbacks": [llm]}, tools=[refund], pricing=pricing)
        result = await session.send("go")
    assert (result.response, session.done, result.iterations) == ("Refunded.", [50], 2), result.detail
    assert [entry.get("model") for entry in result.trail if entry["kind"] == "llm_call"] == [
        None,
        llm["model"],
    ]
    assert (len(first.requests), len(second.requests), result.cost_usd > 0) == (
        4,
        1 + (other == "chat"),
        True,
    )
    assert ("Pay it." in str(second.requests), heard(session)) == (False, "Refunded." * session.streams)


@pytest.mark.parametrize(
    ("status", "code"), [(401, None), (404, "model_not_found"), (429, "insufficient_quota")]
)
async def test_a_model_that_cant_be_used_is_asked_once(connect, status, code):
    with FakeProvider(["first"]) as first, FakeProvider(["second"]) as second:
        first.fail(status, code=code)
        result = await connect(first, {"fallbacks": [llm_at(second, "chat")]}).send("go")
    assert (result.response, len(first.requests)) == ("second", 1)


async def test_a_refusal_is_not_put_to_another_model(connect):
    with FakeProvider([{"text": "No.", "stop": "refusal"}]) as first, FakeProvider(["Yes."]) as second:
        result = await connect(first, {"fallbacks": [llm_at(second, "chat")]}).send("go")
    assert (result.stop_reason, len(second.requests)) == ("refused", 0)


async def test_when_all_models_fail_the_detail_names_each(connect):
    with FakeProvider(["first"]) as first, FakeProvider(["second"]) as second:
        first.fail(401)
        second.fail(403)
        result = await connect(first, {"fallbacks": [llm_at(second, "chat", model="spare")]}).send("go")
    assert [word in result.detail for word in ("HTTP 401", "; then HTTP 403", "from spare")] == [True] * 3


async def test_a_model_that_keeps_failing_is_skipped_and_tried_now_and_then(connect, monkeypatch):
    class Clock:
        now = 0

        @classmethod
        def monotonic(cls):
            return cls.now

    monkeypatch.setattr(breaker, "time", Clock)
    with FakeProvider(["first"]) as first, FakeProvider(["second"]) as second:
        for _ in range(4):
            first.fail(401)
        sessions = [connect(first, {"fallbacks": [llm_at(second, "chat")]}) for _ in range(2)]

        async def replies():
            return {(await session.send("go")).response for session in sessions * 3}, len(first.requests)

        assert await replies() == ({"second"}, 3)
        Clock.now = 6
        assert await replies() == ({"second"}, 4)
        Clock.now = 17
        assert await replies() == ({"first"}, 10)


async def test_one_users_bad_requests_dont_turn_others_away(connect):
    with FakeProvider(["first"]) as first, FakeProvider(["second"]) as second:
        for _ in range(5):
            first.fail(400)
        replies = [
            (await connect(first, {"fallbacks": [llm_at(second, "chat")]}).send("go")).response
            for _ in range(6)
        ]
    assert replies == ["second"] * 5 + ["first"]


async def test_a_silent_attempt_is_given_up(connect):
    with FakeProvider(["one two three four five six"]) as fake:
        fake.stall()
        session = connect(fake, {"timeout": 1})
        result = await session.send("go")
    assert (result.response, heard(session)) == (
        "one two three four five six",
        result.response * session.streams,
    )


async def test_a_stream_that_keeps_coming_may_take_longer_than_the_timeout():
    class Slow:
        async def complete(self, request, on_text):
            for _ in range(30):
                await asyncio.sleep(0.05)
                on_text("")
            return await ScriptedModel(["ok"]).complete(request, on_text)

    agent = Agent(model=Slow(), llm={"provider": "any", "model": "any", "timeout": 1})
    assert (await Session(agent, observers=[lambda event: None]).send("go")).response == "ok"


@pytest.mark.parametrize(("status", "least", "most"), [(529, 6, 12), (429, 6, 12), (500, 0.375, 0.75)])
async def test_the_default_retries_outlast_an_overload(connect, monkeypatch, status, least, most):
    class NoWaiting:
        get_running_loop, waits = asyncio.get_running_loop, []

        @classmethod
        async def sleep(cls, seconds):
            cls.waits.append(seconds)

    monkeypatch.setattr(attempts, "asyncio", NoWaiting)
    with FakeProvider(["ok"]) as fake:
        fake.fail(status)
        fake.fail(status)
        assert (await connect(fake, limits={"llm_retry_backoff": 250}).send("go")).success
    assert least <= sum(NoWaiting.waits) <= most


async def test_silent_attempts_leave_time_for_the_fallback(connect):
    with FakeProvider(["first"]) as first, FakeProvider(["second"]) as second:
        for _ in range(3):
            first.stall()
        llm = {"timeout": 1.5, "fallbacks": [llm_at(second, "chat")]}
        result = await connect(first, llm, limits={"timeout": 4.5}).send("go")
    assert (result.response, len(first.requests), result.detail.startswith("llm.timeout")) == (
        "second",
        1,
        True,
    )


async def test_a_cost_that_leaves_out_a_call_is_marked_as_incomplete(connect):
    class Fails(ScriptedModel):
        async def complete(self, request, on_text):
            first.fail(401)
            return await super().complete(request, on_text)

    with FakeProvider(Fails(PAYS)) as first, FakeProvider(PAYS) as second:
        llm = {"model": "home-made", "fallbacks": [llm_at(second, "chat")]}
        result = await connect(first, llm, tools=[refund]).send("go")
    assert (result.response, result.cost_usd > 0, result.cost_partial) == ("Refunded.", True, True)


async def test_a_server_error_that_speaks_of_the_context_hides_no_turn_from_later_ones(connect):
    with FakeProvider(["ok"]) as fake:
        session = connect(fake)
        for text in ("the first", "the second"):
            await session.send(text)
        fake.fail(500, message="Context size has been exceeded.")
        for text in ("the third", "the fourth"):
            assert (await session.send(text)).success
    assert "the first" in str(fake.requests[-1])
