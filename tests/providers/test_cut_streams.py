"""A stream that closes before the sign of its end is a failed attempt, wherever it closes."""

import pytest

from aw_runtime import Agent, Session, tool
from tests.harness.canned import AWS, EVENT_STREAM, SSE, canned, frame, sse

ARGS = '{"amount": 5}'


def bedrock():
    start = {"toolUse": {"toolUseId": "c1", "name": "refund"}}
    return [
        frame("messageStart", {"role": "assistant"}),
        frame("contentBlockStart", {"contentBlockIndex": 0, "start": start}),
        frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"toolUse": {"input": ARGS}}}),
        frame("contentBlockStop", {"contentBlockIndex": 0}),
        frame("messageStop", {"stopReason": "tool_use"}),
    ]


def chat(finish="tool_calls"):
    def chunk(function=None, finish=None, **call):
        delta = {"tool_calls": [{"index": 0, "function": function, **call}]} if function else {"content": ""}
        choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": finish}
        about = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m", "provider": "p"}
        return sse(about | {"choices": [choice]})

    begun = chunk({"name": "refund", "arguments": ""}, id="c1", type="function")
    return [begun, chunk({"arguments": ARGS}), chunk(finish=finish)]


def responses():
    item = {"type": "function_call", "id": "fc1", "call_id": "c1", "name": "refund", "arguments": ""}
    response = {
        "id": "r",
        "model": "m",
        "created_at": 1,
        "output": [],
    }  # Some servers give no status at first.
    events = {
        "response.created": {"response": response},
        "response.output_item.added": {"output_index": 0, "item": item},
        "response.function_call_arguments.delta": {"output_index": 0, "item_id": "fc1", "delta": ARGS},
        "response.completed": {"response": response | {"status": "completed"}},
    }
    return [sse({"type": name, "sequence_number": 0, **event}, name) for name, event in events.items()]


def anthropic():
    usage = {"input_tokens": 1, "output_tokens": 1}
    block = {"type": "tool_use", "id": "c1", "name": "refund", "input": {}}
    events = {
        "message_start": {
            "message": {"id": "1", "model": "m", "role": "assistant", "content": [], "usage": usage}
        },
        "content_block_start": {"index": 0, "content_block": block},
        "content_block_delta": {"index": 0, "delta": {"type": "input_json_delta", "partial_json": ARGS}},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": "tool_use"}, "usage": usage},
    }
    return [sse({"type": name, **event}, name) for name, event in events.items()]


STREAMS = {
    "bedrock": bedrock(),
    "openai-responses": responses(),
    "anthropic": anthropic(),
    **dict.fromkeys(("openai", "openrouter", "cerebras", "zai"), chat()),
}
CUTS = {
    f"{name}-{count}{'-and-a-half' * half}": (name, b"".join(events[:count]) + events[count][: 40 * half])
    for name, events in STREAMS.items()
    for count in range(len(events))
    for half in (False, True)
} | {
    "zai-gave-up": ("zai", b"".join(chat("network_error")[::2])),
    "cerebras-gave-up": ("cerebras", b"".join(chat("abort")[::2])),
}


@pytest.mark.parametrize(("name", "cut"), CUTS.values(), ids=CUTS)
async def test_a_cut_stream_runs_no_tool_and_is_asked_for_again(monkeypatch, name, cut):
    for variable, value in AWS.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setenv("MY_LLM", "dummy")
    paid = []

    @tool(effect="write")
    def refund(amount: int = 1000) -> None:
        paid.append((amount, len(server.seen)))

    async with canned(200, b"".join(STREAMS[name]), EVENT_STREAM if name == "bedrock" else SSE) as server:
        server.first.append(cut)
        llm = {"provider": name, "model": "vendor/model", "base_url": server.url}
        llm |= {} if name == "bedrock" else {"api_key_env": "MY_LLM"}
        agent = Agent(llm=llm, tools=[refund], limits={"llm_retry_backoff": 1, "max_iter": 2})
        result = await Session(agent, observers=[len]).send("go")
        await agent.aclose()
    assert paid == [(5, 2)], result.detail
