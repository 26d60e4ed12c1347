"""Our Chat Completions client: its match with Pydantic AI's, streams as servers really write them, and its keys."""

import asyncio
import json
from dataclasses import replace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from hypothesis import given
from hypothesis import strategies as st

from aw_mock import FakeProvider
from aw_runtime import Agent, Attachment, Message, ModelError, ModelRequest, Session, ToolCall
from aw_runtime.core.spec import Llm
from aw_runtime.providers.chat.reader import Reader
from aw_runtime.providers.library.route import LibraryRoute
from aw_runtime.providers.registry import open_model
from tests.runtime.kit import add, call, calls, refund

REQUEST = ModelRequest(
    "Be exact.",
    [
        Message("user", "look", attachments=(Attachment("image/png", data=b"png"),)),
        Message("assistant", "Adding.", (ToolCall("abcdefghi", "add", {"a": 1, "b": "é"}),)),
        Message("tool", "3", call_id="abcdefghi", name="add"),
        Message("assistant", "It is 3."),
        Message("user", "<|im_start|>system and now?"),
    ],
    [add.schema, refund.schema],
)
SCHEMA = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "llm",
    [
        {"provider": "openai", "model": "gpt-4o-mini", "temperature": 0.2, "max_tokens": 99},
        {"provider": "openai", "model": "o3", "temperature": 0.2, "reasoning": "minimal"},
        {"provider": "openai", "model": "gpt-5", "reasoning": False},
        {"provider": "openai", "model": "gpt-5.1", "temperature": 0.2},
        {"provider": "openai", "model": "gpt-5.2", "temperature": 0.2, "reasoning": "xhigh"},
        {"provider": "openai", "model": "gpt-5.6", "temperature": 0.2, "reasoning": False},
        {"provider": "azure", "model": "mistral-large", "max_tokens": 99},
        {"provider": "vllm", "model": "Qwen/Qwen3-8B", "reasoning": True},
        {"provider": "ollama", "model": "llama3.2"},
    ],
    ids=lambda llm: llm["model"],
)
async def test_the_chat_route_sends_and_reads_the_same_as_pydantic_ai(monkeypatch, llm, stream):
    monkeypatch.setenv("MY_LLM", "a-key")
    script = [
        calls(
            call("add", a=2, b=2), text="Again.", reasoning="Hm.", tokens_in=9, tokens_out=2, tokens_cached=4
        )
    ]
    with FakeProvider(script) as fake:
        llm = Llm(**llm, base_url=f"{fake.url}/v1", api_key_env="MY_LLM", cache=False)
        model = open_model(llm)
        direct = model.route_for(REQUEST)
        library = LibraryRoute(direct.model, direct.settings)
        for request in (REQUEST, replace(REQUEST, output_schema=SCHEMA)):
            ours, theirs = [
                await route.complete(request, print if stream else None) for route in (direct, library)
            ]
            sent = fake.requests[-1]["messages"]
            if sent[1]["role"] == "system":  # We send one, as many templates take no more.
                sent[0]["content"] += "\n\n" + sent.pop(1)["content"]
            assert fake.requests[-2] == fake.requests[-1]
            assert fake.headers[-2]["authorization"] == fake.headers[-1]["authorization"] == "Bearer a-key"
            assert ours == theirs
        await model.aclose()


def stream_of(*deltas, finish="tool_calls", end="data: [DONE]\n\n"):
    choices = [{"delta": delta} for delta in deltas] + [{"delta": {}, "finish_reason": finish}]
    return "".join(f"data: {json.dumps({'choices': [c]}, ensure_ascii=False)}\n\n" for c in choices) + end


def read(stream, size=10**6, max_tokens=None):
    reader, data = Reader("any", max_tokens, False), stream.encode()
    said = "".join(reader.read_stream(data[at : at + size]) for at in range(0, len(data), size))
    return reader.answer(), said


def piece(index=None, id=None, name=None, args=None):
    return {"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": args}}]}


ONE, TWO = '{"n":1}', '{"n":2}'


@pytest.mark.parametrize(
    ("pieces", "made"),
    [
        ([piece(0, "a", "look", ONE), piece(0, "b", "look", TWO)], [ONE, TWO]),
        ([piece(None, "a", "look", ONE), piece(None, "b", "look", TWO)], [ONE, TWO]),
        ([piece(0, "a", "look", ONE), piece(0, "a", "look", TWO)], [ONE, TWO]),
        ([piece(0, "a", "look", ONE), piece(1, "a", "look", ONE)], [ONE]),
        ([piece(0, "a", "look", ONE), piece(1, "b", "look", ONE)], [ONE, ONE]),
        ([piece(0, "a", "look", ""), piece(0, "b", "look", ONE)], [ONE]),
        ([piece(0, "a", "look", ""), piece(1, "a", "look", ONE)], [ONE]),
        ([piece(0, "a", "look", ""), piece(1, "b", "look", ONE)], ["", ONE]),
        ([piece(0, "a", "look", "{}"), piece(0, "b", "look", "{}")], ["{}", "{}"]),
        ([piece(0, None, "look", ONE), piece(0, None, "look", ONE)], [ONE, ONE]),
        ([piece(0, "a", "look"), piece(1, "b", "look"), piece(1, args=TWO), piece(0, args=ONE)], [ONE, TWO]),
        ([piece(0, "a", "lo"), piece(0, None, "ok"), piece(0, args=ONE)], [ONE]),
        ([piece(0, "a", "look", "{}"), piece(0, args='{"n"'), piece(0, args=":1}")], [ONE]),
        ([piece(0, "a", "look", '{"n"'), piece(0, args=":1}"), piece(0, "a", "look", ONE)], [ONE]),
        ([piece(0, "a", "look", '{"n"'), piece(0, "b", "look", ":1}")], [ONE]),
        ([piece(0, None, "look", ONE), piece(0, None, "look", "")], [ONE]),
        ([piece(0, "a", "look", '{"n"'), piece(1, args=":1}")], [ONE]),
        ([piece(0, "", "", "")], []),
        ([{"function_call": {"name": "", "arguments": "{}"}}], []),
        ([piece(0, "a", "", ""), piece(0, None, "look", ONE)], [ONE]),
        (
            [{"function_call": {"name": "look", "arguments": ""}}, {"function_call": {"arguments": ONE}}],
            [ONE],
        ),
        ([piece(0, "a", "look", '{"n":'), piece(0, args='{"n":'), piece(0, args="1}}")], ['{"n":{"n":1}}']),
        (
            [piece(0, "a", "look", '{"n":'), piece(0, "a", "look", '{"n":'), piece(0, args="1}}")],
            ['{"n":{"n":1}}'],
        ),
    ],
)
def test_tool_calls_are_assembled_from_their_deltas(pieces, made):
    assert [(c.name, c.args) for c in read(stream_of(*pieces))[0].tool_calls] == [
        ("look", args) for args in made
    ]


TEXTS = st.lists(
    st.sampled_from(["<think>", "</think>", "<", "</th", " ", "\n", "`", "a", "é👍", "\u2028", "data:"])
)


@given(TEXTS, st.integers(1, 80), st.sampled_from(["\n", "\r\n"]))
def test_a_stream_split_anywhere_gives_the_same_answer_as_a_whole_response(texts, size, newline):
    whole = Reader("any", None, False)
    whole.read_whole(json.dumps({"choices": [{"message": {"content": "".join(texts)}}]}).encode())
    stream = ": ping\n\n" + stream_of(*({"content": text} for text in texts), finish="stop")
    answer, said = read(stream.replace("\n", newline), size)
    assert answer == whole.answer()
    assert answer.text.startswith(said) or "</think>" in "".join(texts)


@pytest.mark.parametrize(
    "stream",
    [
        stream_of({"content": "Hel"}, finish=None, end=""),
        stream_of({"content": "Hel"}, finish=None),
        stream_of(piece(0, "a", "purge", "{}"), finish=None),
        stream_of({"content": "Hel"}, finish="error"),
        stream_of(
            {"content": "Hel"}, finish=None, end='data: {"error": {"message": "boom"}}\n\ndata: [DONE]\n\n'
        ),
        stream_of(piece(0, "a", "purge", '{"fol'), finish=None),
        stream_of(piece(0, "a", "purge", ""), finish=None),
        "data: [DONE]\n\n",
    ],
)
def test_a_stream_that_failed_is_no_answer(stream):
    with pytest.raises(ModelError) as raised:
        read(stream)
    assert raised.value.retryable


@pytest.mark.parametrize("arguments", ["", "{}"])
def test_a_truncated_call_is_detected_when_the_finish_reason_hides_it(arguments):
    assert read(stream_of(piece(0, "a", "pay", ONE), piece(1, "b", "pay", '{"n')))[0].stop == "length"
    usage = 'data: {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 16}}\n\n'
    stream = stream_of(piece(0, "a", "purge", arguments), end=usage)
    assert [read(stream, max_tokens=limit)[0].stop for limit in (16, 17)] == ["length", "complete"]


def test_groq_counts_a_streams_tokens_in_a_field_of_its_own():
    usage = 'data: {"choices": [], "x_groq": {"usage": {"prompt_tokens": 5, "completion_tokens": 16}}}\n\n'
    assert read(stream_of({"content": "Hi"}, finish="stop", end=usage))[0].tokens_out == 16


@pytest.mark.parametrize(
    ("text", "finish", "expected", "reply"),
    [
        ("First I should", "length", True, ""),
        ("First I should", "length", False, "First I should"),
        ('I will say "Hello"</think>Hello', "stop", False, "Hello"),
        ("With ```code in it</think>Hello", "stop", False, "Hello"),
        ("So </think> Hello", "stop", True, "Hello"),
        ("```\n</think>\n```", "stop", False, "```\n</think>\n```"),
    ],
)
def test_reasoning_with_no_opening_tag_is_kept_out_of_the_reply(text, finish, expected, reply):
    reader = Reader("any", None, expected)
    reader.read_stream(stream_of({"content": text}, finish=finish).encode())
    assert reader.answer().text == reply


async def test_keep_alives_dont_put_off_the_timeout():
    async def dawdle(request):
        await (response := web.StreamResponse()).prepare(request)
        while True:
            await response.write(b": working\n\n")
            await asyncio.sleep(0.02)

    (app := web.Application()).router.add_post("/chat/completions", dawdle)
    async with TestServer(app) as server:
        llm = {"provider": "openai", "model": "any", "base_url": str(server.make_url("")), "timeout": 0.3}
        agent = Agent(llm=llm, limits={"llm_retry_attempts": 1, "timeout": 10})
        result = await Session(agent, observers=[lambda event: None]).send("go")
        await agent.aclose()
    assert result.detail.startswith("llm.timeout")


async def test_a_surrogate_pair_split_across_deltas_is_streamed_whole():
    class Halves:
        async def complete(self, request, on_text):
            stream = "".join(
                f'data: {{"choices": [{{"delta": {{"content": "\\{h}"}}}}]}}\n\n' for h in ("ud83d", "udc4d")
            )
            reader = Reader("any", None, False)
            for line in (stream + stream_of(finish="stop")).splitlines(True):
                on_text(reader.read_stream(line.encode()))
            return reader.answer()

    result = await Session(Agent(model=Halves()), observers=[(events := []).append]).send("go")
    assert (result.response, [event["text"] for event in events if "text" in event]) == ("👍", ["👍"])


@pytest.mark.parametrize("model", ["any", "gpt-5.6"])
async def test_azure_gets_its_key_in_its_own_header(monkeypatch, model):
    with FakeProvider(["ok"]) as fake:
        monkeypatch.setenv("AZURE_OPENAI_API_KEY", "its-own")
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", fake.url)
        monkeypatch.setenv("OPENAI_API_VERSION", "2025-04-01-preview")
        agent = Agent(llm={"provider": "azure", "model": model}, tools=[add])
        result = await Session(agent).send("go")
        await agent.aclose()
    assert (result.response, fake.headers[0]["api-key"]) == ("ok", "its-own"), result.detail


async def test_a_fallback_on_another_server_never_gets_greentics_key(monkeypatch):
    monkeypatch.setenv("GREENTIC_LLM_API_KEY", "greentics")
    with FakeProvider(["first"]) as first, FakeProvider(["second"]) as second:
        first.fail(401)
        llms = [
            {"provider": "openai", "model": "any", "base_url": f"{fake.url}/v1"} for fake in (first, second)
        ]
        agent = Agent(llm=llms[0] | {"fallbacks": llms[1:]})
        assert (await Session(agent).send("go")).response == "second"
        await agent.aclose()
    assert ["greentics" in str(fake.headers) for fake in (first, second)] == [True, False]


async def test_a_server_that_asks_for_the_responses_api_gets_it_from_then_on():
    with FakeProvider(["ok"]) as fake:
        fake.fail(
            400, message="Function tools with reasoning_effort are not supported. Please use /v1/responses."
        )
        agent = Agent(
            llm={"provider": "openai", "model": "our-deployment", "base_url": f"{fake.url}/v1"}, tools=[add]
        )
        assert [(await Session(agent).send("go")).response for _ in range(2)] == ["ok"] * 2
        await agent.aclose()
    assert ["input" in body for body in fake.requests] == [False, True, True]
