"""Undoes what providers' SDKs do unasked. `client` is any SDK's, or None."""

import os
from typing import Any


def stop_retries(client: Any) -> None:
    """The turn does the retrying, so it must see each failure, and count each attempt."""
    if hasattr(client, "max_retries"):
        client.max_retries = 0
    elif events := getattr(getattr(client, "meta", None), "events", None):  # boto3
        events.unregister("needs-retry.bedrock-runtime", unique_id="retry-config-bedrock-runtime")


def drop_others_headers(client: Any, key_variable: str | None) -> None:
    """Some SDKs take headers from the environment, wherever they call. Such headers go only with the SDK's own key."""
    for sdk in ("OPENAI", "ANTHROPIC", "GROQ"):
        if key_variable != f"{sdk}_API_KEY" and (headers := getattr(client, "_custom_headers", None)):
            lines = (line.partition(":") for line in os.getenv(f"{sdk}_CUSTOM_HEADERS", "").split("\n"))
            theirs = [(name.strip(), value.strip()) for name, _, value in lines]
            client._custom_headers = dict(header for header in headers.items() if header not in theirs)
    if key_variable != "OPENAI_API_KEY" and hasattr(client, "organization"):
        client.organization = client.project = None
