"""Reads what an OpenID Connect provider publishes about itself."""

from typing import Any
from urllib.parse import urlsplit

import aiohttp
from pydantic_core import from_json

_SECONDS, _MAX_BYTES = 5, 2**20


class ProviderAway(Exception):
    """The provider can't be reached, or its answer is of no use."""


def is_safe_address(url: str) -> bool:
    """Keys must come over TLS, except on this machine."""
    parts = urlsplit(url)
    is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")
    return bool(parts.hostname) and (parts.scheme == "https" or (parts.scheme == "http" and is_local))


async def discover(issuer: str) -> dict[str, Any]:
    found = await fetch_json(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
    if found.get("issuer") != issuer:
        raise ProviderAway(
            f"it calls itself {str(found.get('issuer'))[:200]!r}; write exactly that as `issuer`"
        )
    if not isinstance(found.get("jwks_uri"), str):
        raise ProviderAway("its configuration has no `jwks_uri`")
    return found


async def fetch_json(url: str, **options: Any) -> dict[str, Any]:
    """With `data` it is a POST."""
    try:
        if not is_safe_address(url):
            raise ValueError("it isn't https")
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_SECONDS), trust_env=True) as http,
            http.request(
                "POST" if "data" in options else "GET", url, allow_redirects=False, **options
            ) as response,
        ):
            body = bytearray()
            while len(body) <= _MAX_BYTES and (chunk := await response.content.readany()):
                body += chunk
            if response.status != 200 or not isinstance(found := from_json(body), dict):
                raise ValueError(f"it answered {response.status}, with no JSON object of use")
            return found
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise ProviderAway(f"{url[:200]}: {error or type(error).__name__}") from None
