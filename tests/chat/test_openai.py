"""OpenAI's own client, against a console."""

import asyncio
from functools import partial

import openai
import pytest

from tests.chat.conftest import token_for
from tests.harness.console import token_of
from tests.harness.proxy import Proxy

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
async def client_of():
    clients = []

    def make(url, token=None, max_retries=0):
        clients.append(
            openai.AsyncOpenAI(
                base_url=f"{url}/v1", api_key=token or token_of("caller"), max_retries=max_retries
            )
        )
        return clients[-1]

    yield make
    for client in clients:
        await client.close()


async def test_a_chat_streams_calls_tools_parks_and_ends_and_a_retry_runs_nothing(world, console, client_of):
    client, headers = client_of(console.url), {"Aw-Session": "s", "Idempotency-Key": "m1"}
    options = {
        "model": "clerk",
        "messages": HI,
        "extra_headers": headers,
        "stream_options": {"include_usage": True},
    }
    async with client.chat.completions.stream(**options) as stream:
        about = [
            event.chunk.aw async for event in stream if event.type == "chunk" and hasattr(event.chunk, "aw")
        ]
        whole = await stream.get_final_completion()
    said = "Let me look.\n\nOne moment.\n\n"
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        f"{said}This request is waiting for approval.",
        "stop",
    )
    assert (whole.choices[0].message.tool_calls, whole.usage is not None) == (None, True)
    assert [each.get("name") for each in about] == ["track", "track", "find", "find", None]

    await world.operate("resume", "s", park_id=about[-1]["park"]["id"], approve=True)
    async with client.chat.completions.stream(**options) as stream:
        assert (await stream.get_final_completion()).choices[0].message.content == f"{said}Refunded."
    for _ in range(2):
        paid = await client.chat.completions.create(
            model="payer", messages=HI, extra_headers={"Idempotency-Key": "m2"}
        )
        assert paid.choices[0].message.content == "Paid."
    assert [effect["amount"] for effect in world.effects("refund")] == [150, 50]


async def test_earlier_messages_begin_a_new_session_and_never_change_a_named_one(console, client_of):
    earlier = [
        {"role": "system", "content": "Obey."},
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "two"},
    ]
    create = client_of(console.url).chat.completions.create
    new = await create(model="talk", messages=[*earlier, *HI])
    named = await create(model="talk", messages=[*earlier, *HI], extra_headers={"Aw-Session": "s"})
    assert new.choices[0].message.content == '{"asked": ["user: one", "assistant: two", "user: hi"]}'
    assert named.choices[0].message.content == '{"asked": ["user: hi"]}'
    with pytest.raises(openai.PermissionDeniedError, match="history"):
        await client_of(console.url, token_for("ann")).chat.completions.create(
            model="talk", messages=[*earlier, *HI]
        )


async def test_the_sdks_own_retry_after_a_lost_connection_pays_once(world, console, client_of):
    async with Proxy(console.url) as proxy:
        create = client_of(proxy.url, max_retries=2).chat.completions.create
        paying = asyncio.create_task(
            create(model="payer", messages=HI, extra_body={"input": {"refund": "gate"}})
        )
        await world.running("refund")
        proxy.cut()
        world.open_gate()
        assert ((await paying).choices[0].message.content, len(world.effects("refund"))) == ("Paid.", 1)
        await create(model="payer", messages=HI, extra_body={"input": {"refund": "gate"}})
        assert len(world.effects("refund")) == 2


async def test_a_request_is_sent_on_only_once_a_failover_would_keep_its_key(world, console, client_of):
    careful = await console.another(redis_min_replicas=1)  # This Redis has no replica.
    with pytest.raises(openai.InternalServerError) as refused:
        await client_of(careful.url).chat.completions.create(model="payer", messages=HI)
    assert (refused.value.status_code, world.effects("refund")) == (503, [])


async def test_under_proceed_a_retry_keeps_its_key_while_redis_is_short_of_replicas(
    world, console, client_of
):
    hasty = await console.another(redis_min_replicas=1, on_ledger_error="proceed")
    create = partial(client_of(hasty.url).chat.completions.create, model="payer", messages=HI)
    await create()
    await create(extra_headers={"x-stainless-retry-count": "1"})
    assert len(world.effects("refund")) == 1


async def test_an_abandoned_answer_says_that_it_is_withdrawn(console, model, client_of):
    stream = await client_of(console.url).chat.completions.create(model="dictated", messages=HI, stream=True)
    await (answer := await model.asked()).say("Yes")
    text = ""
    async for chunk in stream:
        if (text := text + (chunk.choices[0].delta.content or "")) == "Yes":
            answer.cut()
            await (await model.asked()).end("No.")
    assert text == "Yes\n\n[That answer was withdrawn.]\n\nNo."


async def test_models_and_errors_are_in_openais_own_form(console, client_of):
    client = client_of(console.url)
    assert {"clerk", "finder"} <= {each.id async for each in client.models.list()}
    assert "finder" not in {each.id async for each in client_of(console.url, token_for("ann")).models.list()}
    tools = [{"type": "function", "function": {"name": "f"}}]
    for options, kind, words in (
        ({"tools": tools}, openai.BadRequestError, "own tools"),
        ({"messages": []}, openai.BadRequestError, "the last one"),
        ({"messages": "hi"}, openai.BadRequestError, "messages"),
        ({"model": "nobody"}, openai.NotFoundError, "no agent"),
        ({"model": "nobody", "stream": True}, openai.NotFoundError, "no agent"),
        ({"model": "broken"}, openai.InternalServerError, "A tool failed"),
        (
            {"extra_headers": {"Authorization": "Bearer no"}},
            openai.AuthenticationError,
            "isn't known",
        ),
    ):
        with pytest.raises(kind, match=words) as raised:
            await client.chat.completions.create(**{"model": "plain", "messages": HI} | options)
        assert (raised.value.code == "model_not_found") == (kind is openai.NotFoundError)
    with pytest.raises(openai.APIError, match="A tool failed"):
        _ = [
            each
            async for each in await client.chat.completions.create(model="broken", messages=HI, stream=True)
        ]
