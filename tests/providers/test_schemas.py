"""Whatever schema a tool or an agent has, the provider takes what is sent, and the model can still use it."""

import json
from contextlib import aclosing
from copy import deepcopy

import aiohttp
import pytest
from jsonschema import Draft202012Validator

from aw_mock import FakeProvider, ScriptedModel
from aw_runtime import Message, ModelAnswer, ModelRequest, ToolCall
from aw_runtime.core.messages import ToolSchema
from aw_runtime.core.spec import Llm
from aw_runtime.providers.registry import open_model
from aw_runtime.providers.schemas.roots import as_parameters
from tests.providers.conftest import llm_at
from tests.runtime.kit import ADD

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
MODELS = {
    "openai": ("chat", {}),
    "responses": ("responses", {}),
    "anthropic": ("anthropic", {}),
    "gemini": ("chat", {"model": "gemini-2.5-flash"}),
    "qwen": ("chat", {"provider": "vllm", "model": "Qwen/Qwen3-8B"}),
}


def having(**fields):
    return {"type": "object", "properties": fields}


NODE = having(name=TEXT, more={"type": "array", "items": {"$ref": "#/$defs/node"}})
# Each is a schema that some provider refuses, and a value that fits it.
SCHEMAS = {
    "no items": (having(a={"type": "array"}), {"a": [1, "b"]}),
    "no items, deep": (
        having(a={"type": ["array", "null"], "items": having(b={"anyOf": [{"type": "array"}, TEXT]})}),
        {"a": [{"b": [1]}]},
    ),
    "no items in a map": (
        having(a={"additionalProperties": {"type": "array", "items": True}}),
        {"a": {"b": [1]}},
    ),
    "fields named like keywords": (
        having(items={"type": "array"}, type=TEXT, required=TEXT),
        {"items": [], "type": "a"},
    ),
    "tuple": (having(a={"type": "array", "prefixItems": [TEXT, NUMBER], "items": False}), {"a": ["b", 1]}),
    "draft 7 tuple": (having(a={"type": "array", "items": [TEXT, NUMBER]}), {"a": ["b", 1]}),
    "draft 4 bound": (having(a=NUMBER | {"minimum": 0, "exclusiveMinimum": True}), {"a": 1}),
    "draft 3 required": (having(a=TEXT | {"required": True}), {"a": "b"}),
    "no limit": (having(a=TEXT | {"maxLength": -1}), {"a": "b"}),
    "closed": (having(a={"const": ["b"]}, c=TEXT) | {"required": ["a", "c"]}, {"a": ["b"], "c": "d"}),
    "nothing": ({}, {}),
    "nulls": ({"type": "object", "properties": None, "required": None, "description": None}, {}),
    "not a schema": (
        having(a="string", b=True, c={"type": "any"}, d={"type": "STRING"}),
        {"b": 1, "c": 2, "d": "e"},
    ),
    "required twice or unknown": (having(a=TEXT) | {"required": ["a", "a", "b"]}, {"a": "c", "b": "d"}),
    "union at the root": (
        {"type": "object", "oneOf": [having(a=TEXT) | {"required": ["a"]}, having(a=NUMBER, b=NUMBER)]},
        {"a": 1, "b": 2},
    ),
    "parts at the root": (
        {
            "allOf": [{"$ref": "#/definitions/a"}, having(b=NUMBER)],
            "not": {"required": ["c"]},
            "definitions": {"a": having(a=TEXT)},
        },
        {"a": "c", "b": 1},
    ),
    "recursion": ({"$ref": "#/$defs/node", "$defs": {"node": NODE}}, {"name": "a", "more": [{"name": "b"}]}),
    "recursion to the root": (having(a=TEXT, b={"$ref": "#"}), {"b": {"b": {"a": "c"}}}),
    "pointer": (having(a={"type": "array"}, b={"$ref": "#/properties/a"}), {"b": [1]}),
    "lost reference": (having(a={"$ref": "#/$defs/gone"}, b={"$ref": "other.json"}), {"a": 1}),
    "another language's regex": (having(a=TEXT | {"pattern": r"^\p{L}+$"}), {"a": "é"}),
    "beyond OpenAPI": (
        having(
            a={"const": "b"},
            b={"enum": [1, 2]},
            c=TEXT | {"format": "uri", "enum": ["", "d"]},
            d={"anyOf": [NUMBER | {"exclusiveMinimum": 0}, {"type": "null"}], "default": None},
            e={"oneOf": [TEXT, having(f=TEXT)], "description": "Either."},
            f={"allOf": [having(g=TEXT), having(h=TEXT)]},
        )
        | {"additionalProperties": False},
        {"a": "b", "b": 2, "c": "", "d": 1, "e": {"f": "g"}, "f": {"g": "h", "h": "i"}},
    ),
}


class Shown(ScriptedModel):
    async def complete(self, request, on_text):
        self.request = request
        return await super().complete(request, on_text)


@pytest.fixture(scope="module")
def served():
    with FakeProvider(model := Shown(["{}"])) as fake:
        yield fake, model


def opened(fake, name):
    api, more = MODELS[name]
    return aclosing(open_model(Llm(**llm_at(fake, api, **more)), key="dummy"))


@pytest.mark.parametrize("name", MODELS)
async def test_each_schema_is_taken_at_once_and_still_admits_its_value(served, name):
    fake, seen = served
    async with opened(fake, name) as model:
        for case, (schema, value) in SCHEMAS.items():
            before, calls = deepcopy(schema), fake.calls
            await model.complete(
                ModelRequest("", [Message("user", "go")], [ToolSchema("t", "", schema)]), None
            )
            sent = seen.request.tools[0].parameters
            assert (fake.calls - calls, schema) == (1, before), case
            assert Draft202012Validator(sent).is_valid(value), (case, sent)
            assert all(f'"{field}"' in json.dumps(sent) for field in value) or "unknown" in case, (case, sent)


@pytest.mark.parametrize("name", MODELS)
async def test_each_output_schema_reaches_the_model(served, name):
    fake, seen = served
    async with opened(fake, name) as model:
        unlearned = model.fitter
        for case, (schema, value) in SCHEMAS.items():
            model.fitter = unlearned
            await model.complete(ModelRequest("", [Message("user", "go")], [], schema), None)
            sent = seen.request.output_schema or json.loads(seen.request.system_prompt.rpartition("\n")[2])
            asked_for = {"value": value} if "value" in sent["properties"] else value
            assert Draft202012Validator(sent).is_valid(asked_for), (case, sent)


async def test_the_fake_refuses_each_schema_as_it_is_for_some_model(served):
    async def status(model, schema):
        body = {"model": model, "messages": [], "tools": [{"function": {"name": "t", "parameters": schema}}]}
        async with aiohttp.request("POST", f"{served[0].url}/v1/chat/completions", json=body) as response:
            return response.status

    for case, (schema, _) in SCHEMAS.items():
        assert 400 in [await status(model, schema) for model in ("gpt-4o", "gemini")], case


async def test_keywords_that_gemini_refuses_move_to_the_description(served):
    schema = having(a=NUMBER | {"multipleOf": 5, "description": "Cents."})
    async with opened(served[0], "gemini") as model:
        await model.complete(ModelRequest("", [Message("user", "go")], [ToolSchema("t", "", schema)]), None)
    assert served[1].request.tools[0].parameters == having(
        a=NUMBER | {"description": 'Cents. {"multipleOf":5}'}
    )


async def test_a_model_under_another_name_gets_plain_schemas_once_it_refuses(connect):
    with FakeProvider(["ok"]) as fake:
        fake.fail(400, message="Unknown name \"const\" at 'tools[0].function_declarations[0].parameters'")
        session = connect(fake)
        assert [(await session.send("go")).response for _ in range(2)] == ["ok"] * 2
    assert ["'additionalProperties'" in str(body["tools"]) for body in fake.requests] == [True, False, False]


async def test_parameters_with_names_that_anthropic_refuses_keep_them_for_the_tool():
    class Caller(Shown):
        async def complete(self, request, on_text):
            answer = await super().complete(request, on_text)
            answer.tool_calls = [
                ToolCall("c2", "t", dict.fromkeys(request.tools[0].parameters["required"], 1))
            ]
            return answer

    args = dict.fromkeys(["$filter", "ids[]", "größe", "grüße", "x" * 65, "plain"], 1)
    tool = ToolSchema("t", "", having(**dict.fromkeys(args, NUMBER)) | {"required": [*args]})
    history = [
        Message("user", "go"),
        Message("assistant", "", (ToolCall("c1", "t", args),)),
        Message("tool", "ok", call_id="c1", name="t"),
    ]
    with FakeProvider(seen := Caller([""])) as fake:
        async with opened(fake, "anthropic") as model:
            answer = await model.complete(ModelRequest("", history, [tool]), None)
    assert json.loads(answer.tool_calls[0].args) == args
    assert [*seen.request.messages[1].tool_calls[0].args] == [*seen.request.tools[0].parameters["properties"]]


SUM = having(sum={"type": "integer"}) | {"required": ["sum"]}
SELF_HOSTED = [
    {"provider": "vllm", "model": "Qwen/Qwen3-8B"},
    {"provider": "ollama", "model": "llama3.2"},
    {"provider": "openai", "model": "gpt-4o-mini"},
    {"provider": "openai-responses", "model": "ours"},
    {"provider": "openrouter", "model": "google/gemini-2.5-flash"},
]


@pytest.mark.parametrize("provider", ["chat"])
@pytest.mark.parametrize("llm", SELF_HOSTED, ids=lambda llm: llm["provider"])
async def test_an_output_schema_leaves_the_model_its_tools(connect, llm):
    with FakeProvider([ADD, '{"sum": 4}'], quirks=["format_blocks_calls"]) as fake:
        result = await connect(fake, llm, output_schema=SUM).send("go")
    assert (result.data, result.trail[1].get("result")) == ({"sum": 4}, 4), result.detail


@pytest.mark.parametrize("provider", ["chat", "responses"])
async def test_a_model_that_keeps_to_prose_is_never_made_to_claim_a_result(connect):
    class Talker(ScriptedModel):
        async def complete(self, request, on_text):
            request.step = fake.calls - 1
            answer = await super().complete(request, on_text)
            return ModelAnswer('{"sum": 4}') if request.output_schema else answer

    with FakeProvider(Talker(["I'll add them."])) as fake:
        result = await connect(fake, output_schema=SUM, limits={"max_iter": 5}).send("go")
    assert (result.data, result.stop_reason) == (None, "invalid_output")


async def test_a_response_format_that_is_refused_is_asked_for_in_words(connect):
    with FakeProvider(model := Shown(['{"sum": 4}'])) as fake:
        fake.fail(400, message="This response_format type is unavailable now")
        session = connect(fake, tools=[], output_schema=SUM)
        assert [(await session.send("go")).data for _ in range(2)] == [{"sum": 4}] * 2
    assert (fake.calls, model.request.output_schema, '"sum"' in model.request.system_prompt) == (
        3,
        None,
        True,
    )


@pytest.mark.parametrize(
    ("llm", "combines"),
    [
        ({"provider": "openai", "model": "gpt-4o"}, True),
        ({"provider": "openai", "model": "gpt-4o", "base_url": "http://127.0.0.1:1/v1"}, False),
        ({"provider": "azure", "model": "gpt-4o", "base_url": "http://127.0.0.1:1/openai/v1"}, True),
        ({"provider": "azure", "model": "gpt-oss-120b", "base_url": "http://127.0.0.1:1/openai/v1"}, False),
        ({"provider": "anthropic", "model": "claude-opus-4-5"}, True),
        ({"provider": "deepseek", "model": "deepseek-chat"}, False),
    ],
)
def test_which_models_get_a_response_format_beside_tools(llm, combines):
    assert open_model(Llm(**llm), key="dummy").fitter.limits.format_beside_tools == combines


@pytest.mark.parametrize("provider", ["chat"])
async def test_one_answer_that_the_server_refused_doesnt_turn_the_format_off(connect):
    with FakeProvider(['{"sum": 4}']) as fake:
        fake.fail(400, message="json_validate_failed: the answer doesn't match the schema")
        session = connect(fake, tools=[], output_schema=SUM)
        assert [(await session.send("go")).data for _ in range(2)] == [{"sum": 4}] * 2
    assert ["response_format" in body for body in [*fake.requests][-2:]] == [False, True]


def test_a_field_defined_in_several_parts_of_the_root_keeps_all_its_keywords():
    kinds = [{"properties": {"kind": {"const": kind}}} for kind in "ab"]
    schema = {"properties": {"kind": {"type": "string"}}, "oneOf": kinds}
    assert as_parameters(schema)["properties"]["kind"] == {
        "anyOf": [{"const": "a"}, {"const": "b"}],
        "type": "string",
    }
