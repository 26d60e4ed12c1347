import pytest

from aw_mock import FakeProvider
from tests.harness.waiting import until


async def test_metrics_count_what_happened_and_take_no_label_from_callers(world):
    replica = await world.start()
    parked = await world.ask("thrifty", headers={"Greentic-Tenant": "minted"}, id="one")
    await world.ask("thrifty", headers={"Greentic-Tenant": "minted"}, id="one")
    await world.resume(parked, extend={"steps": 1}, headers={"Greentic-Tenant": "minted"})
    await world.ask("minted")
    await world.ask("echo", fields={"operation": "aw.minted"})
    await world.send("looker", look="gate")
    await world.running("look", 2)
    expected = {
        'aw_dispatches_total{outcome="ok"}': 1,
        'aw_dispatches_total{outcome="budget_exceeded"}': 1,
        'aw_dispatches_total{outcome="agent_not_found"}': 1,
        'aw_tokens_total{agent="thrifty",direction="in"}': 70,
        'aw_cost_usd_total{agent="thrifty"}': 36e-6 + 48e-6,
        'aw_model_seconds_count{agent="thrifty"}': 2,
        'aw_tool_seconds_count{agent="thrifty",status="ok",tool="look"}': 1,
        'aw_turn_seconds_count{agent="thrifty"}': 2,
        'aw_parks_total{reason="budget_exceeded"}': 1,
        'aw_dead_letters_total{reason="invalid_request"}': 1,
        "aw_queue_wait_seconds_count": 3,
        "aw_replays_total": 1,
        "aw_in_flight": 1,
    }
    assert {sample: await replica.metric(sample) for sample in expected} == expected
    assert "minted" not in (await replica.get("/metrics"))[1]


@pytest.fixture
async def spans(world, spans_of):
    return spans_of(world)


async def test_spans_continue_the_requests_trace(world, spans):
    replica = await world.start()
    trace, parent = "ab" * 16, "cd" * 8
    await world.ask("looker", "private words", headers={"TraceParent": f"00-{trace}-{parent}-01"})
    assert await replica.terminate() == 0
    await until(lambda: len(spans) >= 4)

    *steps, whole = spans
    assert [span.name for span in spans] == ["chat", "execute_tool look", "chat", "invoke_agent looker"]
    assert ({span.trace_id.hex() for span in spans}, whole.parent_span_id.hex()) == ({trace}, parent)
    assert {span.parent_span_id for span in steps} == {whole.span_id}
    assert {a.key: a.value.int_value for a in steps[0].attributes}["gen_ai.usage.input_tokens"] == 30
    assert "private words" not in str(spans)


async def test_each_attempts_span_names_its_provider_as_the_conventions_do(world, spans):
    with FakeProvider(["ok"]) as fake:
        fake.fail(401)
        spare = {"provider": "anthropic", "model": "spare", "base_url": fake.url}
        llm = {"provider": "azure", "model": "main", "base_url": f"{fake.url}/v1", "fallbacks": [spare]}
        world.serve_agents(a={"llm": llm})
        replica = await world.start(AZURE_OPENAI_API_KEY="a-key")
        assert (await world.ask("a")).code == "ok"
    assert await replica.terminate() == 0
    await until(lambda: len(spans) >= 3)
    named = [
        {a.key: a.value.string_value for a in span.attributes}["gen_ai.provider.name"] for span in spans[:2]
    ]
    assert ([span.name for span in spans[:2]], named) == (
        ["chat main", "chat spare"],
        ["azure.ai.openai", "anthropic"],
    )
