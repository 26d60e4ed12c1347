"""Compares the addresses of providers' endpoints."""

from urllib.parse import urlsplit

OPENAI_URL = "https://api.openai.com/v1"


def same_address(one: str | None, other: str | None) -> bool:
    """Compare two URLs, ignoring the host's case, a final slash and a final `/v1`, which some SDKs add."""
    first, second = (
        (parts.scheme, parts.netloc.lower(), parts.path.rstrip("/").removesuffix("/v1"))
        for parts in (urlsplit(one or ""), urlsplit(other or ""))
    )
    return first == second
