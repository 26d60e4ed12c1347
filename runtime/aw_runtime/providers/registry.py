"""Opens a provider's model by name."""

import asyncio
import inspect
import re
from contextlib import suppress
from typing import Any, cast
from urllib.parse import urlsplit

import httpx2
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model as LibraryModel
from pydantic_ai.models import infer_model
from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP
from pydantic_ai.providers import Provider, infer_provider_class
from pydantic_ai.settings import ModelSettings

from aw_runtime.core.messages import Message, ModelRequest, ToolSchema
from aw_runtime.core.spec import Llm
from aw_runtime.engine.breaker import Breaker
from aw_runtime.providers import sdk_clients
from aw_runtime.providers.access import NO_KEY, Access, find_access
from aw_runtime.providers.fitting import ModelLimits
from aw_runtime.providers.library.route import LibraryRoute
from aw_runtime.providers.provider_model import ProviderModel, Route

# Pydantic AI would ask Claude for 64,000 tokens, all of which count against the rate limit.
_ANTHROPIC_MAX_TOKENS = 8192
# No cap on connections: a replica's concurrency is the cap.
_POOL = httpx2.Limits(max_connections=1_000_000, keepalive_expiry=15)
# A redirect would take the key to another address.
_HTTP: dict[str, Any] = {"limits": _POOL, "follow_redirects": False}
_OPENAI = ("openai", "openai-chat", "openai-responses")
_RESPONSES_ONLY = re.compile(r"(gpt-[\d.]+|o\d)(-mini)?-(pro|codex|deep-research)|codex-|computer-use")
_OPENAI_MODEL = re.compile(r"gpt-\d|o\d")
_MISTRAL = re.compile(r"(mi|mix|mini|magi|dev|code|pix)s?tral", re.IGNORECASE)
_SHORTEST_ANSWERS: dict[str, dict[str, Any]] = {
    "OpenAIResponsesModel": {
        "created_at": 1,
        "status": "completed",
        "output": [
            {
                "type": "message",
                "id": "0",
                "content": [{"type": "output_text", "text": ".", "annotations": []}],
            }
        ],
    },
    "AnthropicModel": {
        "role": "assistant",
        "stop_reason": "end_turn",
        "content": [{"type": "text", "text": "."}],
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
            f"llm.provider: {name!r} is unknown; use openai, anthropic, mock or a Pydantic AI provider's name, "
            "such as google for Gemini. For a compatible server, use openai with base_url"
        ) from None


def open_model(
    llm: Llm, first: Llm | None = None, http: httpx2.AsyncClient | None = None, key: str | None = None
) -> ProviderModel:
    """Open a model. For a fallback, `first` is the agent's first model. `key` replaces the environment's key."""
    provider = check_provider(llm.provider)
    access = find_access(llm, first or llm, provider.credential_env_vars, key)
    if llm.provider in _OPENAI:
        model = _openai(llm, access, http)
    else:
        model = (
            _anthropic(llm, access, http) if llm.provider == "anthropic" else _other(llm, access, provider)
        )
    client = getattr(model, "client", None)
    sdk_clients.stop_retries(client)
    sdk_clients.keep_digits(client)
    sdk_clients.keep_connections(client)
    sdk_clients.drop_environment_headers(client, access.variable)
    breaker = Breaker.of(model.base_url or llm.provider, llm.model, access.key)
    short_ids = bool(_MISTRAL.search(llm.model))
    return ProviderModel(_routes(llm, model), llm.origin, breaker, short_ids, _limits_of(llm, model))


def open_warm_model(llm: Llm, first: Llm, key: str | None = None) -> ProviderModel:
    """Open a model, and make one call to a stub, since an SDK's first call imports modules and builds schemas.

    Call this in a thread that has no event loop.
    """
    model = open_model(llm, first, key=key)
    request = ModelRequest(".", [Message("user", ".")], [ToolSchema("tool", ".", {"type": "object"})])
    route = model.route_for(request)
    if isinstance(route, LibraryRoute) and llm.provider in (*_OPENAI, "anthropic"):
        answer = {"id": "0", "model": llm.model, "usage": {"input_tokens": 1, "output_tokens": 1}}
        answer |= _SHORTEST_ANSWERS[type(route.model).__name__]
        stub = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=answer)))
        with suppress(Exception):  # Warming only saves time, so a failure doesn't matter.
            asyncio.run(open_model(llm, first, stub, key).route_for(request).complete(request, None))
    return model


def _routes(llm: Llm, model: LibraryModel) -> list[Route]:
    # Pydantic AI's other chat models each add something that one provider needs, so they go through Pydantic AI.
    if type(model).__name__ not in ("OpenAIChatModel", "OllamaModel"):
        return [LibraryRoute(model, _settings(llm, model))]
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel

    from aw_runtime.providers.chat.route import ChatRoute

    assert isinstance(model, OpenAIChatModel) and model.provider
    chat = ChatRoute(model, _settings(llm, model))
    if llm.provider not in ("openai", "azure"):
        return [chat]
    other = OpenAIResponsesModel(llm.model, provider=model.provider)
    responses = LibraryRoute(other, _settings(llm, other))
    return [responses] if _RESPONSES_ONLY.match(llm.model) else [chat, responses]


def _limits_of(llm: Llm, model: LibraryModel) -> ModelLimits:
    name, host = llm.model.lower(), urlsplit(model.base_url or "").hostname or ""
    bedrock, claude = llm.provider == "bedrock", "claude" in name
    transformer = model.profile.get("json_schema_transformer")
    inlines = transformer and transformer({}).prefer_inlined_defs
    return ModelLimits(
        schemas="openapi" if "gemini" in name else "inlined" if inlines else "any",
        formats="closed" if bedrock or claude or llm.provider == "anthropic" else "any",
        # Any other address may be a vLLM, whatever it calls its model.
        format_beside_tools=host.endswith(("api.openai.com", "api.anthropic.com"))
        or (llm.provider == "azure" and bool(_OPENAI_MODEL.match(name)))
        or (bedrock and claude),
        placeholder_tool=bedrock,
    )


def _settings(llm: Llm, model: LibraryModel) -> ModelSettings:
    settings: dict[str, Any] = {"cache": llm.cache}
    if llm.max_tokens:
        settings["max_tokens"] = llm.max_tokens
    elif llm.provider == "anthropic" and not llm.reasoning:
        settings["max_tokens"] = _ANTHROPIC_MAX_TOKENS
    elif llm.provider == "bedrock" and model.profile.get("anthropic_max_output_tokens"):
        settings["max_tokens"] = _ANTHROPIC_MAX_TOKENS + ANTHROPIC_THINKING_BUDGET_MAP.get(
            llm.reasoning or False, 0
        )
    if not llm.cache and all(
        map(model.profile.get, ("supports_cache", "openai_supports_prompt_cache_breakpoints"))
    ):
        # By default these models write to the cache, and charge for it. In explicit mode they write only at marked
        # points, and we mark none.
        settings["openai_prompt_cache_options"] = {"mode": "explicit"}
    if llm.temperature is not None:
        settings["temperature"] = llm.temperature
    if llm.reasoning is not None:
        settings["thinking"] = llm.reasoning
    if type(model).__name__ == "OpenAIResponsesModel":
        # Have OpenAI store nothing, as in Chat Completions. `aw.forget` couldn't erase what it stored.
        settings["openai_store"] = False
    # Set this only where `stop_retries` had no effect, since it makes a client read the environment again.
    retries = getattr(getattr(model, "client", None), "max_retries", None)
    if retries != 0 and "max_retries" not in model.unsupported_settings:
        settings["max_retries"] = 0
    return cast(ModelSettings, settings)


def _client_options(llm: Llm, access: Access) -> dict[str, Any]:
    if not access.key and not access.url:
        raise ValueError(f"llm: set the variable {llm.provider.partition('-')[0].upper()}_API_KEY")
    return {"api_key": access.key or NO_KEY, "base_url": access.url}


def _openai(llm: Llm, access: Access, http: httpx2.AsyncClient | None) -> LibraryModel:
    from openai import DefaultAioHttpClient
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from aw_runtime.providers.library.responses import OpenAIClient

    client = OpenAIClient(**_client_options(llm, access), http_client=http or DefaultAioHttpClient(**_HTTP))
    kind = OpenAIResponsesModel if llm.provider == "openai-responses" else OpenAIChatModel
    return kind(llm.model, provider=OpenAIProvider(openai_client=client))


def _anthropic(llm: Llm, access: Access, http: httpx2.AsyncClient | None) -> LibraryModel:
    from anthropic import AsyncAnthropic, DefaultAioHttpClient
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    # The SDK's own spans would count each call a second time.
    client = AsyncAnthropic(
        **_client_options(llm, access),
        open_telemetry=False,
        http_client=http or DefaultAioHttpClient(**_HTTP),
    )
    return AnthropicModel(llm.model, provider=AnthropicProvider(anthropic_client=client))


def _other(llm: Llm, access: Access, provider: type[Provider[Any]]) -> LibraryModel:
    accepted = inspect.signature(provider).parameters
    key = "token" if "token" in accepted else "api_key"
    address = next((name for name in ("azure_endpoint", "api_base") if name in accepted), "base_url")
    for option, setting, value in (
        (key, "api_key_env", llm.api_key_env),
        (key, "credential_ref", llm.credential_ref),
        (address, "base_url", llm.base_url),
    ):
        if value and option not in accepted:
            raise ValueError(f"llm.{setting}: remove it, as the provider {llm.provider} has no such option")
    if access.url and address not in accepted:
        raise ValueError(
            f"llm: the provider {llm.provider} can't call {access.url}; unset that address's variable"
        )
    if access.key == NO_KEY and key not in accepted:
        raise ValueError(
            f"llm: the provider {llm.provider} signs in by itself, so it can't call {access.url}"
        )
    if address == "api_base" and not access.url:  # LiteLLM's key would go to OpenAI.
        raise ValueError(f"llm: add `base_url`, as the provider {llm.provider} has no host of its own")
    given = {key: access.key, address: access.url}
    options = {name: value for name, value in given.items() if value and name in accepted}
    try:
        model = infer_model(f"{llm.provider}:{llm.model}", lambda _: provider(**options))
    except UserError as error:
        raise ValueError(f"llm: {error}") from None
    # Without this, Pydantic AI treats a chat stream that was cut halfway as a whole answer.
    cast(dict[str, Any], model.profile)["openai_chat_streaming_requires_finish_reason"] = True
    return model
