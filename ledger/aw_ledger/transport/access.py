"""Where Redis is, and how we sign in."""

from dataclasses import dataclass
from typing import Any

from redis.asyncio import SSLConnection
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

Address = tuple[str, int]
Options = dict[str, Any]


@dataclass(frozen=True, slots=True, repr=False)
class RedisAccess:
    url: str
    password: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    cluster: bool = False
    sentinels: tuple[Address, ...] = ()
    """With these, the URL's host is the name of the master."""
    sentinel_password: str | None = None
    min_replicas: int | None = None
    """How many Redis replicas must have a replicated write. None: under Sentinel or Cluster, one if there is one."""


def server_options(access: RedisAccess) -> Options:
    """For redis-py, to reach the server in the URL. Raises ValueError if the URL is at fault."""
    password = {"password": access.password} if access.password else {}
    return {**parse_url(access.url), **_common(access), **password}


def sentinel_options(access: RedisAccess) -> Options:
    return {**_common(access), "password": access.sentinel_password}


def at(address: Address, options: Options) -> Options:
    return options | {"host": address[0], "port": address[1]}


def _common(access: RedisAccess) -> Options:
    # The client must not retry: it would reorder calls, and hide that Redis is away.
    options: Options = {"retry": Retry(NoBackoff(), 0), "protocol": 2, "socket_timeout": None}
    if access.url.startswith("rediss:"):
        options |= {"connection_class": SSLConnection, "ssl_ca_certs": access.ca_file}
        options |= {"ssl_certfile": access.cert_file, "ssl_keyfile": access.key_file}
    return options
