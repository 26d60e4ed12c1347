"""The realistic turn with no queue, ledger or live events: python -m bench.peers.clients CLIENT URL

For each line `TURNS AT_ONCE` that it reads, it prints this process's CPU microseconds for one turn.
Each client is given its history ready-made, and uses aiohttp and uvloop as aw-serve does.
"""

import asyncio
import json
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import uvloop

from bench.workload import (
    ARGUMENTS,
    DESCRIPTION,
    EARLIER_TURNS,
    MODELS,
    PARAMETERS,
    QUESTION,
    REPLY,
    RESULT,
    SYSTEM_PROMPT,
    TOOL_NAMES,
)

Turn = Callable[[], Awaitable[str]]


async def look_up(order: str, in_full: bool = False) -> dict:
    return RESULT


def chat_exchange(call_id: str, name: str, arguments: str) -> list[dict]:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": json.dumps(RESULT)},
    ]


def chat_history() -> list[dict]:
    asked, history = {"role": "user", "content": QUESTION}, [{"role": "system", "content": SYSTEM_PROMPT}]
    for number in range(EARLIER_TURNS):
        exchange = chat_exchange(f"old_{number}", TOOL_NAMES[0], json.dumps(ARGUMENTS))
        history += [asked, *exchange, {"role": "assistant", "content": REPLY}]
    return [*history, asked]


def sdk(url: str) -> Turn:
    from openai import AsyncOpenAI, DefaultAioHttpClient

    client, history = (
        AsyncOpenAI(base_url=f"{url}/v1", api_key="none", http_client=DefaultAioHttpClient()),
        chat_history(),
    )
    functions = ({"name": name, "description": DESCRIPTION, "parameters": PARAMETERS} for name in TOOL_NAMES)
    tools = [{"type": "function", "function": function} for function in functions]
    create = partial(client.chat.completions.create, model=MODELS["chat"], tools=tools, stream=True)

    async def turn() -> str:
        messages = history
        while True:
            text, calls = [], []
            async for chunk in await create(messages=messages):
                for choice in chunk.choices:
                    text.append(choice.delta.content or "")
                    calls += choice.delta.tool_calls or ()
            if not calls:
                return "".join(text)
            arguments = "".join(call.function.arguments for call in calls)
            messages = messages + chat_exchange(calls[0].id, calls[0].function.name, arguments)

    return turn


def library_model(api: str, url: str):
    if api == "anthropic":
        from anthropic import AsyncAnthropic, DefaultAioHttpClient
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        client = AsyncAnthropic(base_url=url, api_key="none", http_client=DefaultAioHttpClient())
        return AnthropicModel(MODELS[api], provider=AnthropicProvider(anthropic_client=client))
    from openai import AsyncOpenAI, DefaultAioHttpClient
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none", http_client=DefaultAioHttpClient())
    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    return kind(MODELS[api], provider=OpenAIProvider(openai_client=client))


def library_history() -> list:
    from pydantic_ai import messages as m

    history = []
    for number in range(EARLIER_TURNS):
        history += [
            m.ModelRequest(
                [*[m.SystemPromptPart(SYSTEM_PROMPT)] * (number == 0), m.UserPromptPart(QUESTION)]
            ),
            m.ModelResponse([m.ToolCallPart(TOOL_NAMES[0], ARGUMENTS, f"old_{number}")]),
            m.ModelRequest([m.ToolReturnPart(TOOL_NAMES[0], json.dumps(RESULT), f"old_{number}")]),
            m.ModelResponse([m.TextPart(REPLY)]),
        ]
    return history


def direct(api: str, url: str) -> Turn:
    from pydantic_ai import messages as m
    from pydantic_ai.direct import model_request_stream
    from pydantic_ai.models import ModelRequestParameters
    from pydantic_ai.tools import ToolDefinition

    model, history = (
        library_model(api, url),
        [*library_history(), m.ModelRequest([m.UserPromptPart(QUESTION)])],
    )
    described = {"description": DESCRIPTION, "parameters_json_schema": PARAMETERS, "strict": False}
    tools = ModelRequestParameters(
        function_tools=[ToolDefinition(name=name, **described) for name in TOOL_NAMES]
    )
    options = {"model_request_parameters": tools, "model_settings": {"max_tokens": 8192, "cache": True}}

    async def turn() -> str:
        messages = history
        while True:
            async with model_request_stream(model, messages, **options) as stream:
                async for _ in stream:
                    pass
            if not (response := stream.get()).tool_calls:
                return response.text
            results = [
                m.ToolReturnPart(c.tool_name, json.dumps(RESULT), c.tool_call_id) for c in response.tool_calls
            ]
            messages = [*messages, response, m.ModelRequest(results)]

    return turn


def agent(url: str) -> Turn:
    from pydantic_ai import Agent, Tool

    tools = [Tool(look_up, name=name, description=DESCRIPTION) for name in TOOL_NAMES]
    made, history = Agent(library_model("chat", url), tools=tools), library_history()

    async def turn() -> str:
        async with made.run_stream(QUESTION, message_history=history) as result:
            return "".join([text async for text in result.stream_text(delta=True, debounce_by=None)])

    return turn


def langgraph(url: str) -> Turn:
    from langchain_core.messages import convert_to_messages
    from langchain_core.tools import StructuredTool
    from langchain_openai import ChatOpenAI
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition
    from openai import DefaultAioHttpClient

    tools = [
        StructuredTool.from_function(coroutine=look_up, name=n, description=DESCRIPTION) for n in TOOL_NAMES
    ]
    chat = ChatOpenAI(
        model=MODELS["chat"], base_url=f"{url}/v1", api_key="none", http_async_client=DefaultAioHttpClient()
    )
    model, history = chat.bind_tools(tools), convert_to_messages(chat_history())

    async def ask(state: MessagesState) -> dict:
        return {"messages": [await model.ainvoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node("ask", ask).add_node("tools", ToolNode(tools))
    graph = (
        builder.set_entry_point("ask")
        .add_conditional_edges("ask", tools_condition)
        .add_edge("tools", "ask")
        .compile()
    )

    async def turn() -> str:
        chunks = graph.astream({"messages": history}, stream_mode="messages")
        return "".join([chunk.content async for chunk, about in chunks if about["langgraph_node"] == "ask"])

    return turn


CLIENTS = {
    "sdk": sdk,
    "responses": partial(direct, "responses"),
    "anthropic": partial(direct, "anthropic"),
    "agent": agent,
    "langgraph": langgraph,
}


async def main(client: str, url: str) -> None:
    turn = CLIENTS[client](url)

    async def caller(turns: int) -> None:
        for _ in range(turns):
            assert await turn() == REPLY

    for line in sys.stdin:
        (count, at_once), began = map(int, line.split()), time.process_time()
        await asyncio.gather(*(caller(count // at_once) for _ in range(at_once)))
        print((time.process_time() - began) / (count // at_once * at_once) * 1e6, flush=True)


uvloop.run(main(*sys.argv[1:]))
