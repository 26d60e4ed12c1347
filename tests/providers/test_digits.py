"""A call's arguments come out of every API as JSON text, with the digits that the model wrote."""

import gzip
import json
from contextlib import aclosing

import pytest

from aw_runtime import Message, ModelRequest
from aw_runtime.core.spec import Llm
from aw_runtime.providers.registry import open_model
from aw_runtime.providers.schemas.roots import unwrapped
from tests.harness.canned import AWS, EVENT_STREAM, SSE, canned
from tests.providers import test_cut_streams as streams

ARGS = '{"amount": 1.234567890123456789, "input": {"arguments": {"n": [1.10, 1e400]}}, "é": "\\"input\\": {"}'
USAGE = {"input_tokens": 1, "output_tokens": 1}
FUNCTION = {"name": "refund", "arguments": "ARGS"}
CHAT = {
    "id": "1",
    "object": "chat.completion",
    "created": 1,
    "model": "m",
    "provider": "p",
    "choices": [
        {
            "index": 0,
            "finish_reason": "tool_calls",
            "message": {
                "role": "assistant",
                "tool_calls": [{"id": "c1", "type": "function", "function": FUNCTION}],
            },
        }
    ],
}
WHOLE = {
    "openai": CHAT,
    "openrouter": CHAT,
    "openai-responses": {
        "id": "r",
        "model": "m",
        "created_at": 1,
        "status": "completed",
        "output": [{"type": "function_call", "id": "fc1", "call_id": "c1", **FUNCTION}],
    },
    "anthropic": {
        "id": "1",
        "model": "m",
        "role": "assistant",
        "stop_reason": "tool_use",
        "content": [{"type": "tool_use", "id": "c1", "name": "refund", "input": "ARGS"}],
        "usage": USAGE,
    },
    "bedrock": {
        "output": {
            "message": {
                "role": "assistant",
                "content": [{"toolUse": {"toolUseId": "c1", "name": "refund", "input": "ARGS"}}],
            }
        },
        "stopReason": "tool_use",
        "usage": {"inputTokens": 1, "outputTokens": 1, "totalTokens": 2},
    },
}


async def arguments_from(api, body, headers, streamed):
    async with canned(200, body, headers) as server:
        llm = Llm(provider=api, model="vendor/model", base_url=server.url, max_tokens=99)
        async with aclosing(open_model(llm, key=None if api == "bedrock" else "dummy")) as model:
            answer = await model.complete(
                ModelRequest("", [Message("user", "hi")], []), len if streamed else None
            )
    return [call.args for call in answer.tool_calls]


@pytest.fixture(autouse=True)
def aws(monkeypatch):
    for name, value in AWS.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("api", WHOLE)
async def test_digits_are_kept_in_a_whole_answer_whose_arguments_are_an_object(api):
    body = json.dumps(WHOLE[api], indent=1).replace('"ARGS"', ARGS).encode()
    assert await arguments_from(api, body, {}, False) == [ARGS]


async def test_the_input_of_a_providers_own_tool_stays_an_object():
    own = {"type": "server_tool_use", "id": "s", "name": "tool_search_tool_bm25", "input": {"query": "3.5"}}
    answer = WHOLE["anthropic"] | {"content": [own, *WHOLE["anthropic"]["content"]]}
    body = json.dumps(answer).replace('"ARGS"', '{"n": 12345678901234567890123}').encode()
    assert await arguments_from("anthropic", body, {}, False) == ['{"n":12345678901234567890123}']


def test_digits_are_kept_when_a_reply_is_unwrapped():
    assert unwrapped('```json\n{"value": [1.234567890123456789, {}] }\n```') == "[1.234567890123456789, {}]"


async def test_digits_are_kept_in_a_compressed_answer():
    body = gzip.compress(json.dumps(WHOLE["anthropic"]).replace('"ARGS"', ARGS).encode())
    assert await arguments_from("anthropic", body, {"Content-Encoding": "gzip"}, False) == [ARGS]


@pytest.mark.parametrize(
    ("api", "events"),
    [
        ("openai", streams.chat),
        ("openrouter", streams.chat),
        ("openai-responses", streams.responses),
        ("anthropic", streams.anthropic),
        ("bedrock", streams.bedrock),
    ],
)
async def test_digits_are_kept_in_a_stream_whose_arguments_are_text(monkeypatch, api, events):
    monkeypatch.setattr(streams, "ARGS", ARGS)
    assert await arguments_from(api, b"".join(events()), EVENT_STREAM if api == "bedrock" else SSE, True) == [
        ARGS
    ]


@pytest.mark.parametrize(
    ("api", "empty"),
    [("openai", '""'), ("openrouter", '""'), ("openai-responses", '""'), ("anthropic", "{}")],
)
async def test_digits_are_kept_in_a_stream_whose_first_event_has_the_arguments(api, empty):
    events = [event.decode() for event in streams.STREAMS[api] if b"amount" not in event]
    key = '"input": ' if api == "anthropic" else '"arguments": '
    assert await arguments_from(
        api, "".join(events).replace(key + empty, key + ARGS).encode(), SSE, True
    ) == [ARGS]
