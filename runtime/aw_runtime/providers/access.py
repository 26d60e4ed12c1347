"""Finds a model's address, and the key that was set for that address."""

import os
from typing import NamedTuple
from urllib.parse import urlsplit

from aw_runtime.core.addresses import OPENAI_URL, same_address
from aw_runtime.core.spec import Llm
from aw_runtime.engine.faults import keep_secret

NO_KEY = "none"
"""A placeholder key. An SDK that is given no key at all looks for one in the environment."""
_GATEWAY_URL, _GATEWAY_KEY = "GREENTIC_LLM_BASE_URL", "GREENTIC_LLM_API_KEY"
_HOSTS = {"openai": OPENAI_URL, "anthropic": "https://api.anthropic.com"}
# The variables that SDKs read, where their names don't follow from the provider's.
_OTHER_KEYS = {
    "azure": ["AZURE_OPENAI_API_KEY"],
    "bedrock": ["AWS_BEARER_TOKEN_BEDROCK"],
    "cloudflare": ["CLOUDFLARE_API_TOKEN"],
    "openai": ["OPENAI_API_KEY"],
    "snowflake": ["SNOWFLAKE_TOKEN"],
}
_OTHER_URLS = {
    "azure": ["AZURE_OPENAI_ENDPOINT"],
    "bedrock": ["AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL"],
    "cohere": ["CO_BASE_URL"],
    "heroku": ["HEROKU_INFERENCE_URL"],
    "litellm": ["OPENAI_BASE_URL"],
    "openai": ["OPENAI_BASE_URL"],
}


class Access(NamedTuple):
    key: str | None
    """The API key. None lets the SDK sign in by itself, as with an AWS role."""
    url: str | None
    """The base URL. None means the provider's own host."""
    variable: str | None = None
    """The variable that held the key."""


def find_access(llm: Llm, first: Llm, key_variables: tuple[str, ...], key: str | None = None) -> Access:
    """Choose a model's address and key, so that no key goes to an address that it wasn't set for.

    A key belongs to the address in its matching variable, as OPENAI_API_KEY does to OPENAI_BASE_URL. If that
    variable is unset, the key belongs to the address of `first`, the agent's first model.

    `key_variables` are the ones that Pydantic AI names for this provider. `key` is a tenant's own key.
    """
    family, gateway = _family(llm.provider), _getenv(_GATEWAY_URL)
    is_greentics_provider = _family(_getenv("GREENTIC_LLM_PROVIDER") or family) == family
    like_first = family == _family(first.provider) and same_address(llm.base_url, first.base_url)
    own_url = _getenv(f"{_prefix(llm.provider)}_BASE_URL", *_OTHER_URLS.get(family, ()))
    uses_gateway = is_greentics_provider and like_first and family != "xai"  # Its SDK takes no address.
    url = llm.base_url or own_url or (gateway if uses_gateway else None)

    if key or llm.api_key_env:
        if url and not (llm.base_url or own_url) and (key or llm.api_key_env != _GATEWAY_KEY):
            raise ValueError(
                f"llm: add `base_url` to say where its own key goes, since {_GATEWAY_URL} gets only {_GATEWAY_KEY}"
            )
        if key:
            return Access(key, url)
        if found := _from_variables(url, llm.api_key_env or ""):
            return found
        raise ValueError(f"llm.api_key_env: set the variable {llm.api_key_env}")

    if own_url:
        own_keys_fit = same_address(url, own_url)
    else:
        is_default_host = not url or same_address(url, _HOSTS.get(family))
        own_keys_fit = is_default_host or (
            like_first and urlsplit(url).netloc.lower() != urlsplit(gateway or "").netloc.lower()
        )
    variables = [
        f"{_prefix(llm.provider)}_API_KEY",
        *key_variables,
        *_OTHER_KEYS.get(family, ()),
    ] * own_keys_fit
    if is_greentics_provider and (same_address(url, gateway) if gateway else like_first):
        variables.append(_GATEWAY_KEY)
    return _from_variables(url, *variables) or Access(None if own_keys_fit else NO_KEY, url)


def _from_variables(url: str | None, *names: str) -> Access | None:
    return next((Access(keep_secret(key), url, name) for name in names if (key := _getenv(name))), None)


def _family(provider: str) -> str:
    return provider.lower().partition("-")[0]


def _prefix(provider: str) -> str:
    return provider.upper().replace("-", "_")


def _getenv(*names: str) -> str | None:
    """The value of the first of these variables that is set."""
    return next((value for name in names if (value := os.getenv(name, "").strip())), None)
