"""Undoes what providers' SDKs do unasked. `client` is any SDK's, or None."""

import os
from typing import Any

import httpx2

from aw_runtime.providers import digits
from aw_runtime.providers.library.events import tidy_events

_KEPT_CONNECTIONS = 4096


def stop_retries(client: Any) -> None:
    """The turn does the retrying, so it must see each failure, and count each attempt."""
    if hasattr(client, "max_retries"):
        client.max_retries = 0
    elif events := getattr(getattr(client, "meta", None), "events", None):  # boto3
        events.unregister("needs-retry.bedrock-runtime", unique_id="retry-config-bedrock-runtime")


def keep_digits(client: Any) -> None:
    """An SDK would read the numbers in a call's arguments as floats, so it is given the arguments as text."""
    if isinstance(http := getattr(client, "_client", None), httpx2.AsyncClient):
        if tidy_events not in http.event_hooks["response"]:
            http.event_hooks["response"].append(tidy_events)
    elif events := getattr(getattr(client, "meta", None), "events", None):  # boto3
        events.register("before-parse.bedrock-runtime.Converse", _quote_input)


def _quote_input(response_dict: dict[str, Any], **_: Any) -> None:
    response_dict["body"] = digits.quoted(response_dict["body"], digits.INPUT)


def keep_connections(client: Any) -> None:
    """boto3 keeps ten connections, and opens a new one for each call beyond those."""
    if session := getattr(getattr(client, "_endpoint", None), "http_session", None):
        session._max_pool_connections = session._manager.connection_pool_kw["maxsize"] = _KEPT_CONNECTIONS


def drop_others_headers(client: Any, key_variable: str | None) -> None:
    """Some SDKs take headers from the environment, wherever they call. Such headers go only with the SDK's own key."""
    for sdk in ("OPENAI", "ANTHROPIC", "GROQ"):
        if key_variable != f"{sdk}_API_KEY" and (headers := getattr(client, "_custom_headers", None)):
            lines = (line.partition(":") for line in os.getenv(f"{sdk}_CUSTOM_HEADERS", "").split("\n"))
            theirs = [(name.strip(), value.strip()) for name, _, value in lines]
            client._custom_headers = dict(header for header in headers.items() if header not in theirs)
    if key_variable != "OPENAI_API_KEY" and hasattr(client, "organization"):
        client.organization = client.project = None
