"""Bedrock, through boto3."""

import asyncio
import json
from contextlib import aclosing

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from aw_runtime import Message, ModelError, ModelRequest, ToolCall
from aw_runtime.core.messages import ToolSchema
from aw_runtime.core.spec import Llm
from aw_runtime.providers.registry import open_model
from tests.harness.canned import AWS, canned
from tests.providers.test_schemas import SCHEMAS

CLAUDE, NOVA = "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "us.amazon.nova-pro-v1:0"
HI = ModelRequest("", [Message("user", "hi")], [])
ANSWER = {
    "output": {"message": {"role": "assistant", "content": [{"text": "ok"}]}},
    "stopReason": "end_turn",
    "usage": {"inputTokens": 1, "outputTokens": 1, "totalTokens": 2},
}


@pytest.fixture(autouse=True)
def aws(monkeypatch):
    for name, value in AWS.items():
        monkeypatch.setenv(name, value)


async def throttled(request=HI, model=CLAUDE, **llm):
    """The bodies that one attempt sends."""
    async with (
        canned(429, b'{"message": "Slow down"}', {"x-amzn-errortype": "ThrottlingException"}) as server,
        aclosing(open_model(Llm(provider="bedrock", model=model, base_url=server.url, **llm))) as opened,
    ):
        with pytest.raises(ModelError, match="Slow down"):
            await opened.complete(request, None)
    return [*map(json.loads, server.bodies)]


@pytest.mark.parametrize(
    ("llm", "asked"),
    [
        ({}, 8192),
        ({"reasoning": "high"}, 8192 + 16384),
        ({"max_tokens": 20_000}, 20_000),
        ({"model": NOVA}, None),
    ],
)
async def test_the_max_tokens_that_bedrock_is_asked_for(llm, asked):
    assert [body.get("inferenceConfig", {}).get("maxTokens") for body in await throttled(**llm)] == [asked]


@pytest.mark.parametrize("mode", ["legacy", "standard", "adaptive"])
async def test_a_throttled_attempt_is_one_request(monkeypatch, mode):
    monkeypatch.setenv("AWS_RETRY_MODE", mode)
    assert len(await throttled()) == 1


async def test_a_history_with_calls_has_a_tool_from_the_first_request():
    made = [
        Message("assistant", "", (ToolCall("c", "add", {}),)),
        Message("tool", "4", call_id="c", name="add"),
    ]
    sent = [*await throttled(), *await throttled(ModelRequest("", HI.messages + made, []))]
    assert ["toolConfig" in body for body in sent] == [False, True]


@pytest.mark.parametrize("model", [CLAUDE, NOVA])
async def test_each_tools_schema_is_an_object_at_its_root(model):
    tools = [ToolSchema(f"t{number}", "", schema) for number, (schema, _) in enumerate(SCHEMAS.values())]
    (body,) = await throttled(ModelRequest("", HI.messages, tools), model)
    roots = [
        tool["toolSpec"]["inputSchema"]["json"] for tool in body["toolConfig"]["tools"] if "toolSpec" in tool
    ]
    assert [root.get("type") for root in roots] == ["object"] * len(tools)
    assert model == CLAUDE or "$defs" not in str(roots)


async def test_a_hundred_calls_run_at_once_and_keep_their_connections():
    together, ports = asyncio.Barrier(100), set()

    async def answer(request):
        ports.add(request.transport.get_extra_info("peername"))
        await together.wait()
        return web.json_response(ANSWER)

    (app := web.Application()).router.add_post("/{path:.*}", answer)
    async with TestServer(app) as server, asyncio.timeout(20):
        llm = Llm(provider="bedrock", model=NOVA, base_url=str(server.make_url("")))
        async with aclosing(open_model(llm)) as model:
            for _ in range(2):
                await asyncio.gather(*(model.complete(HI, None) for _ in range(100)))
    assert len(ports) == 100
