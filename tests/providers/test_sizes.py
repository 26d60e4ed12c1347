"""Pictures and prompts that are more than a provider takes."""

import pytest

from aw_mock import FakeProvider, ScriptedModel
from aw_runtime import Attachment, Message, ModelAnswer, ModelRequest
from aw_runtime.providers.chat.ollama import was_cut
from tests.runtime.kit import call, calls, refund

chat_only = pytest.mark.parametrize("provider", ["chat"])


def picture(size):
    return {"attachments": [{"media_type": "image/png", "data": b"\x89PNG\r\n\x1a\n".ljust(size, b"0")}]}


class Seeing(ScriptedModel):
    async def complete(self, request, on_text):
        self.sizes = [len(file.data) for message in request.messages for file in message.attachments or ()]
        return await super().complete(request, on_text)


@pytest.mark.parametrize("provider", ["anthropic"])
async def test_a_picture_over_the_limit_is_named_and_later_turns_see_the_others(connect):
    with FakeProvider(model := Seeing(["ok"])) as fake:
        session = connect(fake, attachments=True, limits={"provider_failure_message": "Try again later."})
        results = [
            await session.send("look", input=size and picture(size)) for size in (50, 4 * 2**20, 60, None)
        ]
    assert [result.success for result in results] == [True, False, True, True]
    assert ("too large" in results[1].error, model.sizes) == (True, [50, 60])


@pytest.mark.parametrize(
    ("status", "message", "said"),
    [
        (400, "At least one of the image dimensions exceed max allowed size: 8000 pixels", "too large"),
        (400, "Image too large - images can contain at most 33177600 pixels", "too large"),
        (400, "Invalid 'input[0].content[1].image_url': string too long.", "too large"),
        (400, "Request payload size exceeds the limit: 20971520 bytes.", "too large"),
        (400, "The maximum document size is 4.5 MB.", "too large"),
        (413, "Request Entity Too Large", "too large"),
        (500, "BedrockException: image exceeds 5 MB maximum", "too large"),
        (
            400,
            "You uploaded an unsupported image. Please make sure your image is below 20 MB in size",
            "too large",
        ),
        (400, "Could not process image", "can't read"),
        (400, "The PDF specified is password protected.", "can't read"),
        (413, "Request too large for m on tokens per minute", "too long"),
        (400, "The prompt is too long. The number of image tokens exceeds the maximum", "too long"),
        (400, "temperature must be at least 0", "unavailable"),
    ],
)
@chat_only
async def test_what_the_caller_is_told_when_a_provider_refuses_a_file(connect, status, message, said):
    with FakeProvider(["ok"]) as fake:
        fake.fail(status, message=message)
        session = connect(fake, attachments=True)
        result = await session.send("look", input=picture(5000))
        assert (said in result.error, session._journal[-2].transient, fake.calls) == (True, False, 1)


@chat_only
async def test_a_fallback_may_take_a_picture_that_the_first_model_refused(connect):
    with FakeProvider(["no"]) as fake, FakeProvider(["ok"]) as other:
        fake.fail(400, message="image exceeds 5 MB maximum")
        fallback = {"provider": "openai", "model": "any", "base_url": f"{other.url}/v1"}
        session = connect(fake, {"fallbacks": [fallback]}, attachments=True)
        assert (await session.send("look", input=picture(50))).response == "ok"


PROSE = "Our customers may return any item within thirty days, if they keep the receipt. "
OLLAMA = {"provider": "ollama", "model": "llama3.2"}


@chat_only
@pytest.mark.parametrize(("llm", "code"), [(OLLAMA, "context_too_long"), ({}, None)])
async def test_a_prompt_that_ollama_cut_is_too_long_and_runs_no_tool(connect, llm, code):
    with FakeProvider(
        [calls(call("refund", amount=5)), "ok"], quirks=["cuts_prompt"], context_tokens=2048
    ) as fake:
        session = connect(fake, llm, tools=[refund])
        result = await session.send(PROSE * 150)
    assert (getattr(session._journal[-2], "reason", None), result.iterations) == (code, 1 if code else 2)


def test_a_text_attachment_counts_as_prompt():
    notes = Attachment("text/plain", data=PROSE.encode() * 500)
    assert was_cut(ModelRequest("", [Message("user", "Sum up.", attachments=(notes,))], []), 3000)


@chat_only
async def test_a_history_that_ollama_cut_is_shortened(connect):
    with FakeProvider(["ok"], quirks=["cuts_prompt"], context_tokens=2048) as fake:
        session = connect(fake, OLLAMA)
        assert [(await session.send(PROSE * 40)).response for _ in range(4)] == ["ok"] * 4
    assert str(fake.requests[-1]).count("receipt") <= 80


@pytest.mark.parametrize(
    ("text", "counted", "cut"),
    [
        (PROSE * 500, 8000, False),
        (PROSE * 500, 4500, True),
        (PROSE * 500, 30, True),  # It dropped whole messages.
        (PROSE * 500, 0, False),
        (PROSE * 270, 4300, False),
        (PROSE * 200, 4096, False),
        (PROSE, 5, False),
        ("-" * 40_000 + " " * 40_000, 1000, False),
        ("Покупатель может вернуть товар в течение тридцати дней. " * 500, 5500, False),
        ("ग्राहक तीस दिनों के भीतर सामान लौटा सकते हैं। " * 500, 5500, False),
        ("顾客可以在三十天内退回任何商品。" * 500, 4400, False),
        ("顾客可以在三十天内退回任何商品。" * 1500, 3000, True),
        ('{"id":10231,"price":19.99},' * 1000, 3000, True),
    ],
    ids=lambda value: value[:8] if isinstance(value, str) else None,
)
def test_which_token_counts_show_that_ollama_cut_the_prompt(text, counted, cut):
    assert was_cut(ModelRequest("", [Message("user", text)], []), counted) == cut


@chat_only
@pytest.mark.parametrize(("growth", "reply"), [(16, "ok"), (0, "")])
async def test_a_count_at_a_power_of_two_is_a_cut_only_if_it_doesnt_grow(connect, growth, reply):
    class Counting:
        async def complete(self, request, on_text):
            return ModelAnswer(
                "ok", tokens_in=2048 + growth * request.messages[-1].content.endswith(" ."), tokens_out=1
            )

    with FakeProvider(Counting()) as fake:
        assert (await connect(fake, OLLAMA).send(PROSE * 120)).response == reply


@chat_only
@pytest.mark.parametrize(
    "message", ["Too many open files", "Failed to fetch image: maximum retries exceeded"]
)
async def test_a_transient_error_isnt_blamed_on_a_file(connect, message):
    with FakeProvider(model := Seeing(["ok"])) as fake:
        fake.fail(500, message=message)
        result = await connect(fake, attachments=True).send("look", input=picture(50))
    assert (result.response, model.sizes) == ("ok", [50])
