"""NATS addresses and credentials."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from nats.aio.client import RawCredentials

from aw_bridge.connection.errors import Refused


@dataclass(frozen=True, slots=True, repr=False)
class NatsAccess:
    urls: tuple[str, ...]
    user: str | None = None
    password: str | None = None
    token: str | None = None
    nkey_file: str | None = None
    creds_file: str | None = None
    tls: ssl.SSLContext | None = None
    handshake_first: set[str] = field(default_factory=set)
    """The URLs of servers that were found to require the TLS handshake before their greeting."""


@dataclass(frozen=True, slots=True)
class Server:
    url: str
    tls_name: str | None = None
    """The name on the server's certificate, if that isn't the URL's host."""


def server_urls(text: str) -> tuple[str, ...]:
    """Parse a comma-separated list of URLs, in which the scheme is optional."""
    urls = filter(None, (part.strip() for part in text.split(",")))
    return tuple(dict.fromkeys(url if "://" in url else f"nats://{url}" for url in urls))


def address_of(url: str) -> str:
    """The URL without its credentials."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def credentials(access: NatsAccess, url: str) -> dict[str, Any]:
    """Return nats-py's options for signing in to `url`.

    Explicit credentials come first, then any in `url`, then those of the first configured URL that has some.
    """
    user, password, token = access.user, access.password, access.token
    for candidate in (url, *access.urls):
        parts = urlsplit(candidate)
        if parts.username and not (user or token):
            if parts.password is None:
                token = unquote(parts.username)
            else:
                user, password = unquote(parts.username), unquote(parts.password)
    options: dict[str, Any] = {"user": user, "password": password, "token": token}
    if access.creds_file:
        options["user_credentials"] = RawCredentials(_key_file(access.creds_file, "BEGIN NATS USER JWT"))
    if access.nkey_file:
        options["nkeys_seed_str"] = _key_file(access.nkey_file, "")
    return options


def _key_file(path: str, marker: str) -> str:
    """Read and check a key file. nats-py misreads CRLF, and loops for ever on a file that lacks the marker."""
    text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    if marker not in text or not re.search(r"^SU[A-Z2-7]{56}$", text, re.MULTILINE):
        raise Refused(f"{path} doesn't hold a NATS user's credentials")
    return text
