"""Opens a provider's model by name."""

import asyncio
import inspect
import os
from contextlib import suppress
from typing import Any

import httpx2
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model as LibraryModel
from pydantic_ai.models import infer_model
from pydantic_ai.providers import Provider, infer_provider_class
from pydantic_ai.settings import ModelSettings

from aw_runtime.core.messages import Message, ModelError, ModelRequest, ToolSchema
from aw_runtime.core.spec import Llm
from aw_runtime.engine.faults import keep_secret
from aw_runtime.providers.library_model import ProviderModel

# The library would ask Anthropic for 64,000, all of which counts against the rate limit.
_ANTHROPIC_MAX_TOKENS = 8192
# No cap on connections: a replica's concurrency is the cap.
_POOL = httpx2.Limits(max_connections=1_000_000, keepalive_expiry=15)
_SHORTEST_ANSWERS: dict[str, dict[str, Any]] = {
    "openai": {
        "object": "chat.completion",
        "created": 1,
        "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "."}}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    },
    "anthropic": {
        "role": "assistant",
        "stop_reason": "end_turn",
        "content": [{"type": "text", "text": "."}],
        "usage": {"input_tokens": 1, "output_tokens": 1},
    },
}


def check_provider(name: str) -> type[Provider[Any]]:
    try:
        return infer_provider_class(name)
    except ImportError:
        extra = name if name == "bedrock-mantle" else name.partition("-")[0]
        raise ValueError(f'llm.provider: {name} needs `pip install "pydantic-ai-slim[{extra}]"`') from None
    except ValueError:
        raise ValueError(
            f"llm.provider: {name!r} is unknown; use openai, anthropic, mock or a Pydantic AI provider's name"
        ) from None


def open_model(llm: Llm) -> ProviderModel:
    settings = ModelSettings()
    if llm.max_tokens:
        settings["max_tokens"] = llm.max_tokens
    elif llm.provider == "anthropic" and not llm.reasoning:
        settings["max_tokens"] = _ANTHROPIC_MAX_TOKENS
    if llm.temperature is not None:
        settings["temperature"] = llm.temperature
    if llm.reasoning is not None:
        settings["thinking"] = llm.reasoning
    model = {"openai": _openai, "anthropic": _anthropic}.get(llm.provider, _other)(llm)
    if "max_retries" not in model.unsupported_settings:
        settings["max_retries"] = 0  # The turn does the retrying, and counts every attempt.
    return ProviderModel(model, settings)


def open_warm_model(llm: Llm) -> ProviderModel:
    """Also makes one call that goes nowhere, since an SDK's first does imports and builds schemas.

    Call it in a thread that has no event loop.
    """
    model = open_model(llm)
    if answer := _SHORTEST_ANSWERS.get(llm.provider):
        nowhere = httpx2.MockTransport(
            lambda _: httpx2.Response(200, json={"id": "0", "model": llm.model, **answer})
        )
        double = (_openai if llm.provider == "openai" else _anthropic)(
            llm, httpx2.AsyncClient(transport=nowhere)
        )
        request = ModelRequest(".", [Message("user", ".")], [ToolSchema("tool", ".", {"type": "object"})])
        with suppress(ModelError):
            asyncio.run(ProviderModel(double, ModelSettings(max_tokens=1)).complete(request, None))
    return model


def _access(llm: Llm) -> tuple[str | None, str | None]:
    """The key and the address."""
    prefix = llm.provider.upper().replace("-", "_")
    url = llm.base_url or os.getenv(f"{prefix}_BASE_URL") or os.getenv("GREENTIC_LLM_BASE_URL") or None
    if llm.api_key_env:
        key = os.getenv(llm.api_key_env, "")
        if not key.strip():
            raise ValueError(f"llm.api_key_env: set the variable {llm.api_key_env}")
    else:
        key = os.getenv(f"{prefix}_API_KEY") or os.getenv("GREENTIC_LLM_API_KEY", "")
    return keep_secret(key.strip()) or None, url


def _client_options(llm: Llm) -> dict[str, Any]:
    key, url = _access(llm)
    if not key and not url:
        raise ValueError(f"llm: set the variable {llm.provider.upper()}_API_KEY")
    return {"api_key": key or "none", "base_url": url, "max_retries": 0}


def _openai(llm: Llm, http: httpx2.AsyncClient | None = None) -> LibraryModel:
    from openai import AsyncOpenAI, DefaultAioHttpClient
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.profiles.openai import OpenAIModelProfile
    from pydantic_ai.providers.openai import OpenAIProvider

    client = AsyncOpenAI(**_client_options(llm), http_client=http or DefaultAioHttpClient(limits=_POOL))
    # Without this, a stream that is cut halfway looks like a whole answer.
    profile = OpenAIModelProfile(openai_chat_streaming_requires_finish_reason=True)
    return OpenAIChatModel(llm.model, provider=OpenAIProvider(openai_client=client), profile=profile)


def _anthropic(llm: Llm, http: httpx2.AsyncClient | None = None) -> LibraryModel:
    from anthropic import AsyncAnthropic, DefaultAioHttpClient
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    client = AsyncAnthropic(**_client_options(llm), http_client=http or DefaultAioHttpClient(limits=_POOL))
    return AnthropicModel(llm.model, provider=AnthropicProvider(anthropic_client=client))


def _other(llm: Llm) -> LibraryModel:
    provider = check_provider(llm.provider)
    accepted = inspect.signature(provider).parameters
    key, url = _access(llm)
    for option, setting, value in (
        ("api_key", "api_key_env", llm.api_key_env),
        ("base_url", "base_url", llm.base_url),
    ):
        if value and option not in accepted:
            raise ValueError(f"llm.{setting}: remove it, as the provider {llm.provider} has no such option")
    options = {
        name: value for name, value in (("api_key", key), ("base_url", url)) if value and name in accepted
    }
    try:
        return infer_model(f"{llm.provider}:{llm.model}", lambda _: provider(**options))
    except UserError as error:
        raise ValueError(f"llm: {error}") from None
