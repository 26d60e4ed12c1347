"""Which failure each of a provider's errors is, through every API."""

import json
from contextlib import aclosing

import pytest

from aw_runtime.core.messages import (
    BadCredentials,
    BadRequest,
    ContextTooLong,
    MaybeTooLong,
    Message,
    ModelError,
    ModelRequest,
    Overloaded,
    RateLimited,
)
from aw_runtime.core.spec import Llm
from aw_runtime.providers.credentials import read_key
from aw_runtime.providers.registry import open_model
from tests.harness.canned import AWS, EVENT_STREAM, SSE, canned, frame, sse

WAIT = "Too many tokens, please wait before trying again."
APIS = ["openai", "openai-responses", "anthropic", "openrouter", "bedrock"]
PASSING = "passing"

# The status, or None in the middle of a stream; the error's code; its message; what it is.
ERRORS = [
    *((status, None, WAIT, RateLimited) for status in (503, 429, 400, 500, None)),
    (400, "ThrottlingException", "Too many tokens", RateLimited),
    (400, "ThrottlingException", "Rate exceeded", RateLimited),
    (503, None, "Too many tokens", RateLimited),
    (400, None, "Too many tokens per day", RateLimited),
    (400, None, f"ContextWindowExceededError: {WAIT}", RateLimited),
    (429, None, "Slow down", RateLimited),
    (429, "RESOURCE_EXHAUSTED", "You exceeded your current quota: input token count per minute", RateLimited),
    (None, "rate_limit_error", "Reduce the length of the prompt, or try again later", RateLimited),
    (None, "rate_limit_exceeded", "Rate limit reached for this API key", RateLimited),
    (403, "rateLimitExceeded", "Not so fast", RateLimited),
    (413, None, "Rate limit reached: 6000 tokens per minute", RateLimited),
    (503, None, "Back soon", Overloaded),
    (503, None, "No worker with this context length is free", Overloaded),
    (529, "overloaded_error", "Overloaded", Overloaded),
    (500, None, "The model is overloaded", Overloaded),
    (None, "overloaded_error", "Overloaded; reduce the length of your prompt or retry", Overloaded),
    (500, None, "Oops", PASSING),
    (424, "ModelErrorException", "The model failed", PASSING),
    (400, None, "BedrockException - modelStreamErrorException: Unexpected error", PASSING),
    (None, "modelStreamErrorException", "Unexpected error", PASSING),
    (500, None, "context deadline exceeded", PASSING),
    (502, None, "Couldn't look up the model's context window", PASSING),
    (504, None, "Timed out. Retry, or reduce the length of the prompt", PASSING),
    (408, None, "Timed out while finding the input token count", PASSING),
    (None, "server_error", "Couldn't allocate the context window", PASSING),
    (400, "context_length_exceeded", "This model's maximum context length is 8192 tokens", ContextTooLong),
    (400, "ValidationException", "Input is too long for requested model.", ContextTooLong),
    (400, "ValidationException", "Too many input tokens. Max input tokens: 8192", ContextTooLong),
    (400, None, "too many tokens: size limit exceeded by 11 tokens", ContextTooLong),
    (400, None, "Please reduce the length of the messages", ContextTooLong),
    (413, None, "Payload too big", ContextTooLong),
    (413, "rate_limit_exceeded", "Request too large for m on tokens per minute", ContextTooLong),
    (429, "rate_limit_exceeded", "Request too large for m on tokens per min (TPM)", ContextTooLong),
    (500, None, "the request exceeds the available context size", ContextTooLong),
    (503, None, "prompt is too long: 210000 tokens > 200000 maximum", ContextTooLong),
    (503, None, "Too many input tokens, please wait", RateLimited),
    (503, None, "Too many tokens: server is busy", RateLimited),
    (None, None, "Your input exceeds the context window of this model", ContextTooLong),
    (None, None, "The input (9000 tokens) is longer than the model's context length", ContextTooLong),
    (401, None, "Who are you?", BadCredentials),
    (402, None, "Pay first", BadCredentials),
    (403, None, "Your plan has no access to this context window", BadCredentials),
    (400, None, "API key not valid", BadCredentials),
    (400, None, "Your credit balance is too low", BadCredentials),
    (429, "insufficient_quota", "You exceeded your current quota", BadCredentials),
    (None, "insufficient_quota", "You exceeded your current quota", BadCredentials),
    (None, "authentication_error", "Who are you?", BadCredentials),
    (400, None, "temperature must be at least 0", BadRequest),
    (400, None, "The schema of the tool set_rate_limit has no items", BadRequest),
    (422, None, "Not a string: {'input': 'Is my API key rate limited? Is my prompt too long?'}", BadRequest),
    (None, "invalid_request_error", "temperature must be at least 0", BadRequest),
    (404, None, "No such model", ModelError),
    (400, "model_not_found", "No such model", ModelError),
]


# Bedrock's streams have a few errors, with names of their own, and none of them is about credentials.
BEDROCK_NAMES = {
    "rate_limit_error": "throttlingException",
    "rate_limit_exceeded": "throttlingException",
    "overloaded_error": "serviceUnavailableException",
    "invalid_request_error": "validationException",
}
CASES = [
    (api, *row)
    for api in APIS
    for row in ERRORS
    if (api, row[0], row[3]) != ("bedrock", None, BadCredentials)
]


def response_of(api, status, code, message):
    error = {"type": code or "api_error", "code": code, "message": message}
    if api == "bedrock" and status:
        return (
            status,
            json.dumps({"message": message}),
            {"x-amzn-errortype": code or "Fault", "Retry-After": "7"},
        )
    if api == "bedrock":
        start = frame("messageStart", {"role": "assistant"})
        return (
            200,
            start
            + frame(BEDROCK_NAMES.get(code, "modelStreamErrorException"), {"message": message}, "exception"),
            EVENT_STREAM,
        )
    if status:
        return status, json.dumps({"type": "error", "error": error}), {"Retry-After": "7"}
    if api == "openai-responses":
        return 200, sse(error | {"type": "error", "sequence_number": 0}, "error"), SSE
    return 200, sse({"type": "error", "error": error}, "error" if api == "anthropic" else None), SSE


async def failure_of(api, response, streams):
    async with canned(*response) as server:
        llm = Llm(provider=api, model="vendor/model" if api == "openrouter" else "m", base_url=server.url)
        async with aclosing(open_model(llm, key=None if api == "bedrock" else "dummy")) as model:
            with pytest.raises(ModelError) as raised:
                await model.complete(ModelRequest("", [Message("user", "hi")], []), len if streams else None)
    assert len(server.seen) == 1
    return raised.value


@pytest.fixture(autouse=True)
def aws(monkeypatch):
    for name, value in AWS.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(("api", "status", "code", "message", "kind"), CASES)
async def test_each_error_is_the_same_failure_through_every_api(api, status, code, message, kind):
    failure = await failure_of(api, response_of(api, status, code, message), streams=not status)
    passes = kind in (PASSING, RateLimited, Overloaded)
    found = ContextTooLong if type(failure) is MaybeTooLong else type(failure)
    assert (found, failure.retryable) == (ModelError if kind is PASSING else kind, passes), failure
    assert failure.retry_after == (7 if passes and status else None)


@pytest.mark.parametrize(
    ("chunk", "kind"),
    [
        ({"error": {"code": 429, "message": "Provider returned error"}}, RateLimited),
        ({"error": {"code": "429", "message": "Later"}}, RateLimited),
        ({"error": {"code": "busy", "status_code": 503}}, Overloaded),
        ({"error": WAIT}, RateLimited),
        ({"choices": [{"finish_reason": "error", "error": {"code": 429, "message": "Later"}}]}, RateLimited),
        ({"error": {"status_code": 400, "failed_generation": 'The "rate limit" is reached'}}, BadRequest),
    ],
)
async def test_a_chat_stream_may_give_its_errors_status_in_several_ways(chunk, kind):
    assert type(await failure_of("openai", (200, sse(chunk), SSE), streams=True)) is kind


@pytest.mark.parametrize("header", ["nan", "inf", "-5"])
async def test_an_invalid_retry_after_is_ignored(header):
    assert (
        await failure_of("openai", (429, "{}", {"Retry-After": header}), streams=False)
    ).retry_after is None


@pytest.mark.parametrize(
    "spoil", [lambda path: None, lambda path: path.touch(), lambda path: path.symlink_to("gone")]
)
def test_a_tenants_unusable_key_file_is_a_credentials_error(tmp_path, spoil):
    spoil(tmp_path / "main")
    with pytest.raises(BadCredentials):
        read_key(tmp_path, "acme", "main")
