"""Rate limits and outages, as several turns of one process meet them."""

import asyncio
from contextlib import ExitStack

import pytest

from aw_mock import FakeProvider
from aw_runtime import Agent, Session
from aw_runtime.core.messages import RateLimited
from aw_runtime.engine.breaker import FAILURES
from aw_runtime.engine.traffic import Traffic
from tests.harness.waiting import until
from tests.providers.conftest import llm_at
from tests.runtime.kit import ADD, Fragile, add


@pytest.fixture
async def agent_at(monkeypatch):
    monkeypatch.setenv("MY_LLM", "a-dummy-key")
    agents = []

    def agent_at(fake, *fallbacks, api="chat", budgets=None, **limits):
        llm = llm_at(fake, api, fallbacks=[llm_at(other, "chat") for other in fallbacks])
        agents.append(Agent(llm=llm, tools=[add], limits={"llm_retry_backoff": 1} | limits, budgets=budgets))
        return agents[-1]

    yield agent_at
    for agent in agents:
        await agent.aclose()


def turns(agent, count, text="go", **options):
    return asyncio.gather(*(Session(agent, **options).send(text) for _ in range(count)))


def outcomes(results):
    return {result.cause or result.stop_reason for result in results}


@pytest.mark.parametrize(
    ("api", "status", "attempts"),
    [("chat", 500, 3), ("chat", 429, 3), ("chat", 500, 1), ("anthropic", 529, 3), ("responses", 503, 3)],
)
async def test_turns_that_fail_together_wait_with_few_calls_and_not_on_the_agents_time(
    agent_at, api, status, attempts
):
    with FakeProvider([ADD, "ok"]) as fake:
        agent = agent_at(
            fake, api=api, timeout=3, llm_retry_attempts=attempts, budgets={"max_wall_time_seconds": 3}
        )
        with fake.outage(401):
            await turns(agent_at(fake, api=api), 1)  # Loads the provider's library.
        with fake.outage(status):
            waiting = turns(agent, 20)
            await until(lambda: (traffic := agent._model.breaker.traffic).down and not traffic.in_flight)
            before = fake.calls
            await asyncio.wait([waiting], timeout=4)
            made = fake.calls - before
        assert (outcomes(await waiting), made < 20) == ({"end_turn"}, True)


@pytest.mark.parametrize(
    ("status", "calls", "cause"),
    [(500, 3, "unavailable"), (429, 3, "rate_limited"), (401, 1, "credentials"), (400, 1, "rejected")],
)
async def test_a_call_that_fails_alone_spends_its_attempts_and_names_the_cause(
    agent_at, status, calls, cause
):
    with FakeProvider(["ok"]) as fake, fake.outage(status):
        agent = agent_at(fake)
        for done in (1, 2):
            assert (outcomes(await turns(agent, 1)), fake.calls) == ({cause}, calls * done)


async def test_with_no_provider_wait_turns_spend_their_attempts_in_an_outage(agent_at):
    with FakeProvider(["ok"]) as fake, fake.outage():
        assert (outcomes(await turns(agent_at(fake, provider_wait=0), 10)), fake.calls) == (
            {"unavailable"},
            30,
        )


async def test_past_provider_wait_turns_fail_with_few_calls_until_the_provider_is_back(agent_at):
    with FakeProvider(["ok"]) as fake:
        agent = agent_at(fake, provider_wait=1)
        with fake.outage():
            assert outcomes(await turns(agent, 5)) == {"unavailable"}
            before = fake.calls
            assert (outcomes(await turns(agent, 50)), fake.calls - before < 10) == ({"unavailable"}, True)
        assert outcomes(await turns(agent, 1)) == {"end_turn"}


@pytest.mark.parametrize("provider_wait", [120, 0.1])
async def test_a_rate_limit_fails_no_turn(agent_at, provider_wait):
    with FakeProvider(["ok"], per_second=20) as fake:
        agent = agent_at(fake, provider_wait=provider_wait, timeout=3)
        await turns(agent, 1)
        assert outcomes(await turns(agent, 100)) == {"end_turn"}
        assert (
            fake.calls < 500
        )  # How many are refused depends on the machine's speed. The benchmark counts them.


async def test_a_tenant_doesnt_wait_behind_anothers_backlog_for_a_limit_that_they_share(agent_at):
    with FakeProvider(["ok"], per_second=10) as fake:
        agent = agent_at(fake)
        backlog = [asyncio.create_task(Session(agent, tenant="big").send("go")) for _ in range(100)]
        await until(lambda: sum(task.done() for task in backlog) > 15)
        assert outcomes(await turns(agent, 1, tenant="small")) == {"end_turn"}
        assert sum(task.done() for task in backlog) < 70
        for task in backlog:
            task.cancel()
        await asyncio.wait(backlog)


async def test_requests_that_break_a_healthy_provider_fail_and_others_go_on(agent_at):
    with FakeProvider(Fragile(["ok"])) as fake:
        agent = agent_at(fake)
        poisoned = turns(agent, 3, "poison")
        while not poisoned.done():
            assert outcomes(await turns(agent, 1)) == {"end_turn"}
        assert outcomes(await poisoned) == {"unavailable"}


async def test_fallbacks_come_before_waiting(agent_at):
    with FakeProvider(["first"]) as first, FakeProvider(["second"]) as second, first.outage():
        assert {result.response for result in await turns(agent_at(first, second), 10)} == {"second"}


@pytest.mark.parametrize("back", ["first", "second"])
async def test_with_every_model_away_turns_go_to_the_one_that_comes_back(agent_at, back):
    with FakeProvider(["first"]) as first, FakeProvider(["second"]) as second, ExitStack() as stack:
        returns, stays_away = (first, second) if back == "first" else (second, first)
        stack.enter_context(stays_away.outage())
        with returns.outage():
            waiting = turns(agent_at(first, second), 10)
            await until(lambda: first.calls > 10 and second.calls > 2)
        assert {result.response for result in await waiting} == {back}


async def test_a_model_that_hangs_leaves_its_fallback_time_to_answer(agent_at):
    with FakeProvider(["one two three"]) as first, FakeProvider(["second"]) as second:
        first.stall()
        (result,) = await turns(agent_at(first, second, timeout=4), 1)
    assert (result.response, first.calls) == ("second", 1)


async def test_a_fallback_that_is_down_fails_no_turn_that_the_first_model_only_limits(agent_at):
    with FakeProvider(["first"], per_second=20) as first, FakeProvider(["second"]) as second, second.outage():
        agent = agent_at(first, second, provider_wait=1)
        await turns(agent, 1)
        waves = []
        for _ in range(4):
            waves.append(turns(agent, 30))
            await until(lambda: first.calls > 25 * len(waves))
        assert {outcome for wave in waves for outcome in outcomes(await wave)} == {"end_turn"}


async def test_turns_that_come_after_an_outage_wait_for_a_slow_first_answer(agent_at):
    with FakeProvider([{"text": "ok", "delay": 1.5}]) as fake:
        agent = agent_at(fake, provider_wait=0.5)
        with fake.outage():
            assert outcomes(await turns(agent, 3)) == {"unavailable"}
        assert outcomes(await turns(agent, 20)) == {"end_turn"}


async def test_a_429_beside_the_first_call_that_is_being_answered_is_a_limit(agent_at):
    with FakeProvider([{"text": "ok", "delay": 1}]) as fake:
        agent = agent_at(fake, llm_retry_attempts=1)
        first = turns(agent, 1)
        await until(lambda: fake.calls)
        fake.fail(429)
        assert outcomes([*await turns(agent, 1), *await first]) == {"end_turn"}


def test_retries_on_their_way_dont_hide_that_a_limit_lets_nothing_through():
    traffic, refusal = Traffic(), RateLimited("429", retryable=True)
    permits, failures = {caller: traffic.begin(0) for caller in "abc"}, []
    for now, caller in enumerate("abca", 1):
        traffic.end(permits[caller])
        failures.append(traffic.failed(caller, permits[caller], refusal, now, 120))
        permits[caller] = traffic.begin(now)
    assert failures == ["limited", "limited", "alone", "together"]


async def test_a_fallback_keeps_all_the_time_if_the_other_model_is_known_to_fail(agent_at):
    with FakeProvider(["first"]) as first, FakeProvider([{"text": "second", "delay": 2}]) as second:
        agent = agent_at(first, second, timeout=3.6)
        for _ in range(FAILURES):
            agent._model.breaker.note(False)
        with first.outage(401):
            (result,) = await turns(agent, 1)
    assert (result.response, second.calls) == ("second", 1)


async def test_turns_with_little_time_dont_make_a_model_look_down_to_others(agent_at):
    with FakeProvider([{"text": "first", "delay": 0.5}]) as first, FakeProvider(["second"]) as second:
        patient, hasty = agent_at(first, second), agent_at(first, second, timeout=0.8)
        await turns(patient, 1)  # Loads the provider's library.
        await turns(hasty, 4)
        assert [result.response for result in await turns(patient, 2)] == ["first"] * 2
