"""Turns off unwanted defaults of providers' SDKs. In each function, `client` is any SDK's client, or None."""

import os
from typing import Any

import httpx2

from aw_runtime.providers import digits
from aw_runtime.providers.library.events import rewrite_response

_KEPT_CONNECTIONS = 4096


def stop_retries(client: Any) -> None:
    """Turn off the SDK's retries. The turn retries, so it must see each failure and count each attempt."""
    if hasattr(client, "max_retries"):
        client.max_retries = 0
    elif events := getattr(getattr(client, "meta", None), "events", None):  # boto3
        events.unregister("needs-retry.bedrock-runtime", unique_id="retry-config-bedrock-runtime")


def keep_digits(client: Any) -> None:
    """Give the SDK a call's arguments as text, since it would parse their numbers as floats."""
    if isinstance(http := getattr(client, "_client", None), httpx2.AsyncClient):
        if rewrite_response not in http.event_hooks["response"]:
            http.event_hooks["response"].append(rewrite_response)
    elif events := getattr(getattr(client, "meta", None), "events", None):  # boto3
        events.register("before-parse.bedrock-runtime.Converse", _quote_input)


def _quote_input(response_dict: dict[str, Any], **_: Any) -> None:
    response_dict["body"] = digits.quote_objects(response_dict["body"], digits.INPUT)


def keep_connections(client: Any) -> None:
    """Enlarge boto3's pool. It keeps ten connections, and opens a new one for each call beyond those."""
    if session := getattr(getattr(client, "_endpoint", None), "http_session", None):
        session._max_pool_connections = session._manager.connection_pool_kw["maxsize"] = _KEPT_CONNECTIONS


def drop_environment_headers(client: Any, key_variable: str | None) -> None:
    """Remove the headers that an SDK took from the environment, unless the SDK's own key is in use.

    The SDK would send them to any address, and they may hold secrets.
    """
    for sdk in ("OPENAI", "ANTHROPIC", "GROQ"):
        if key_variable != f"{sdk}_API_KEY" and (headers := getattr(client, "_custom_headers", None)):
            lines = (line.partition(":") for line in os.getenv(f"{sdk}_CUSTOM_HEADERS", "").split("\n"))
            theirs = [(name.strip(), value.strip()) for name, _, value in lines]
            client._custom_headers = dict(header for header in headers.items() if header not in theirs)
    if key_variable != "OPENAI_API_KEY" and hasattr(client, "organization"):
        client.organization = client.project = None
