import time

import aiohttp
import pytest

from aw_mock import FakeProvider, ScriptedModel
from aw_runtime import Agent, Session
from aw_runtime.core.codec import decode_journal, decode_turn, encode_event, encode_turn
from aw_runtime.core.fold import fold
from tests.providers.conftest import KEY
from tests.runtime.kit import ADD, calls

SCRIPT = [
    ADD | {"tokens_in": 30, "tokens_out": 3},
    {"text": "The answer is 4.", "tokens_in": 40, "tokens_out": 4},
]


async def test_each_provider_runs_two_turns_with_a_tool(connect):
    with FakeProvider(SCRIPT) as fake:
        session = connect(fake, {"max_tokens": 77}, system_prompt="Be exact.")
        results = [await session.send(text) for text in ("2 + 2?", "")]
    for result in results:
        assert (result.response, result.tokens_in, result.tokens_out) == ("The answer is 4.", 70, 7)
        assert (result.trail[1]["result"], result.cost_usd > 0) == (4, True)
    last = fake.requests[-1]
    assert all(part in str(last) for part in ("Be exact.", "2 + 2?", "Add two numbers."))
    assert (
        next(value for name, value in last.items() if name.startswith("max_")),
        bool(last.get("stream")),
    ) == (
        77,
        session.streams,
    )
    assert (
        "".join(event.get("text", "") for event in session.events) == "The answer is 4." * 2 * session.streams
    )


@pytest.mark.parametrize("fault", [429, 500, 503, 529, "cut"])
async def test_a_transient_error_is_retried(connect, fault):
    with FakeProvider(["one two three four five six"]) as fake:
        for _ in range(2):
            fake.cut() if fault == "cut" else fake.fail(fault)
        result = await connect(fake).send("go")
    assert (result.response, result.iterations, len(fake.requests)) == ("one two three four five six", 1, 3)


async def test_the_sdk_adds_no_attempts_of_its_own(connect):
    with FakeProvider(["ok"]) as fake:
        for _ in range(9):
            fake.fail(500)
        result = await connect(fake).send("go")
    assert (result.stop_reason, len(fake.requests)) == ("error", 3)


async def test_retry_after_is_waited_for(connect):
    with FakeProvider(["ok"]) as fake:
        session = connect(fake)
        fake.fail(429, retry_after=1)
        began = time.monotonic()
        assert (await session.send("go")).success
    assert time.monotonic() - began >= 1


async def test_a_401_is_not_retried_and_its_body_is_kept_from_the_caller(connect):
    with FakeProvider(["ok"]) as fake:
        fake.fail(401, message=f"Incorrect key {KEY}")
        session = connect(fake)
        result = await session.send("go")
    assert (result.success, result.iterations, result.response, len(fake.requests)) == (False, 1, "", 1)
    assert "Incorrect" not in result.error
    journal = b"".join(map(encode_event, session._journal)).decode()
    assert "HTTP 401" in journal
    assert "Incorrect key ***" in journal
    assert KEY not in journal


async def test_reasoning_survives_storage_and_goes_back(connect, provider):
    class Thinker(ScriptedModel):
        async def complete(self, request, on_text):
            answer = await super().complete(request, on_text)
            answer.reasoning = ({"content": "Let me think."},)
            return answer

    with FakeProvider(Thinker(SCRIPT)) as fake:
        session = connect(fake, {"reasoning": "low"})
        assert "Let me think." not in str(await session.send("go"))
        stored = fold(decode_journal(b"".join(map(encode_event, session._journal))))
        session._turns = [decode_turn(encode_turn(stored.messages))]
        assert (await session.send("again")).success
    earlier = fake.requests[-1]["input" if provider == "responses" else "messages"][1]
    if provider == "responses":
        assert (earlier["encrypted_content"], earlier["summary"][0]["text"]) == ("sealed", "Let me think.")
    elif provider == "anthropic":
        assert earlier["content"][0] == {
            "type": "thinking",
            "thinking": "Let me think.",
            "signature": "signed",
        }
    else:
        assert earlier["reasoning_content"] == "Let me think."


async def test_the_output_schema_is_sent_as_the_response_format(connect, provider):
    schema = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
    with FakeProvider(['{"sum": 4}']) as fake:
        llm = {"provider": "openai-responses"} if provider == "responses" else {}
        assert (await connect(fake, llm, tools=[], output_schema=schema).send("go")).data == {"sum": 4}
    assert "'sum'" in str(
        fake.requests[0][{"chat": "response_format", "responses": "text"}.get(provider, "output_config")]
    )


@pytest.mark.parametrize("provider", ["chat", "responses"])
async def test_broken_arguments_and_text_dont_spoil_the_history(connect):
    class Garbler(ScriptedModel):
        async def complete(self, request, on_text):
            answer = await super().complete(request, on_text)
            answer.text += "\ud83d"
            return answer

    with FakeProvider(Garbler([calls({"name": "add", "args": '{"a": '}), "oops"])) as fake:
        session = connect(fake)
        assert [(await session.send("go")).response for _ in range(2)] == ["oops?"] * 2


@pytest.mark.parametrize(
    ("llm", "options"),
    [
        ({"model": "gpt-5.6", "cache": False}, {"mode": "explicit"}),
        ({"model": "gpt-5.6", "cache": False, "reasoning": False}, {"mode": "explicit"}),
        ({"model": "gpt-5.6", "reasoning": False}, None),
        ({"model": "gpt-5.5", "cache": False}, None),
    ],
)
@pytest.mark.parametrize("provider", ["chat"])
async def test_cache_false_stops_the_writes_that_are_paid_for(connect, llm, options):
    with FakeProvider(["ok"]) as fake:
        session = connect(fake, llm, system_prompt="Be exact.")
        await session.send("go")
        assert fake.requests[0].get("prompt_cache_options") == options
        assert "breakpoint" not in str(fake.requests)
        if options:
            fake.fail(400, message="Unknown parameter: 'prompt_cache_options'.")
            assert (await session.send("go")).success
            assert "prompt_cache_options" not in fake.requests[-1]


async def test_the_fake_refuses_an_unanswered_call():
    made = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    messages = [{"role": "assistant", "tool_calls": [made]}, {"role": "user", "content": "well?"}]
    with FakeProvider(["ok"]) as fake:
        async with aiohttp.request(
            "POST", f"{fake.url}/v1/chat/completions", json={"messages": messages}
        ) as response:
            assert (response.status, "no result" in await response.text()) == (400, True)


@pytest.mark.parametrize(
    ("name", "prefix"), [("openai", "GREENTIC_LLM"), ("openai", "OPENAI"), ("ollama", "OLLAMA")]
)
async def test_the_key_and_address_come_from_the_usual_variables(monkeypatch, name, prefix):
    with FakeProvider(["ok"]) as fake:
        monkeypatch.setenv(f"{prefix}_BASE_URL", f"{fake.url}/v1")
        monkeypatch.setenv(f"{prefix}_API_KEY", KEY)
        agent = Agent(llm={"provider": name, "model": "any"})
        assert (await Session(agent).send("go")).response == "ok"
        await agent.aclose()


@pytest.mark.parametrize(
    ("llm", "message"),
    [
        ({"provider": "openai"}, "set the variable OPENAI_API_KEY"),
        ({"provider": "anthropic", "api_key_env": "NOT_SET"}, "set the variable NOT_SET"),
        ({"provider": "groq"}, r'pip install "pydantic-ai-slim\[groq\]"'),
        ({"provider": "opnai"}, "'opnai' is unknown"),
        ({"provider": "openai", "base_url": "http://me:pw@127.0.0.1/v1"}, "leave out the password"),
    ],
)
def test_a_provider_that_cant_work_says_why(llm, message):
    with pytest.raises(ValueError, match=message):
        Agent(llm=llm | {"model": "any"})


async def test_a_closed_port_is_not_called_a_timeout(connect):
    with FakeProvider("never heard") as fake:
        session = connect(fake)
    detail = (await session.send("go")).detail
    assert detail.startswith(f"can't connect to the provider: Cannot connect to host {fake.url[7:]}")
    assert detail.endswith("(attempt 3)")
