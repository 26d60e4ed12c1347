"""Compares the addresses of providers' endpoints."""

from urllib.parse import urlsplit

OPENAI_URL = "https://api.openai.com/v1"


def same_address(one: str | None, other: str | None) -> bool:
    """A host's case, a last slash and a last `/v1`, which some SDKs add for themselves, make no difference."""
    first, second = (
        (parts.scheme, parts.netloc.lower(), parts.path.rstrip("/").removesuffix("/v1"))
        for parts in (urlsplit(one or ""), urlsplit(other or ""))
    )
    return first == second
