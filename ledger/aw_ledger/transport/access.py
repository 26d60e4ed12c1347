"""Where Redis is, and how we sign in."""

import inspect
import ssl
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from redis import RedisError
from redis.asyncio import Connection, SSLConnection
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.credentials import CredentialProvider

from aw_ledger.errors import LedgerRefused

Address = tuple[str, int]
Options = dict[str, Any]


@dataclass(frozen=True, slots=True, repr=False)
class RedisAccess:
    url: str
    password: str | None = None
    password_file: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    cluster: bool = False
    sentinels: tuple[Address, ...] = ()
    """With these, the URL's host is the name of the master."""
    sentinel_password: str | None = None
    sentinel_password_file: str | None = None
    min_replicas: int | None = None
    """How many Redis replicas must have a replicated write. None: under Sentinel or Cluster, one if there is one."""

    @property
    def has_replicas(self) -> bool:
        """As far as is known without asking the server."""
        return bool(self.cluster or self.sentinels) if self.min_replicas is None else self.min_replicas > 0


class _PasswordFile(CredentialProvider):
    """Reads the file for each new connection, so that a password may expire."""

    def __init__(self, user: str | None, path: str) -> None:
        self._user, self._path = user, Path(path)

    async def get_credentials_async(self) -> tuple[str] | tuple[str, str]:
        with suppress(OSError, UnicodeError):
            password = self._path.read_text().rstrip("\r\n")
            # An empty file stands for no password, and Redis takes any from a user that needs none.
            return (self._user or "default", password) if self._user or not password else (password,)
        raise LedgerRefused(f"can't read a password from {self._path}")


class _AnnouncedTlsConnection(SSLConnection):
    """For a server that is announced by IP address. Its certificate must have that, or one of `names`."""

    def __init__(self, names: list[str], **options: Any) -> None:
        super().__init__(**options)
        self._names, self._name = names, self.host

    async def _connect(self) -> None:
        for name in (*self._names, self.host):
            self._name = name
            try:
                await super()._connect()  # type: ignore[no-untyped-call]
                return
            except ssl.SSLCertVerificationError:
                if name == self.host:
                    raise

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), "server_hostname": self._name}


def server_options(access: RedisAccess) -> Options:
    """The options with which redis-py reaches the server in the URL. Raises ValueError if the URL is at fault."""
    options = _url_options(access.url)
    if access.password_file:
        options["credential_provider"] = _PasswordFile(options.pop("username", None), access.password_file)
        options.pop("password", None)
    elif access.password:
        options["password"] = access.password
    return options | _common(access)


def sentinel_options(access: RedisAccess) -> Options:
    if access.sentinel_password_file:
        return _common(access) | {"credential_provider": _PasswordFile(None, access.sentinel_password_file)}
    return _common(access) | {"password": access.sentinel_password}


def at(address: Address, options: Options, announcers: Iterable[Address] = ()) -> Options:
    """`announcers` are the configured servers that told of the address. Their host names vouch for it under TLS."""
    options = options | {"host": address[0], "port": address[1]}
    if options.get("connection_class") is SSLConnection and _is_ip(address[0]):
        names = [*dict.fromkeys(host for host, _ in announcers if not _is_ip(host))]
        options |= {"connection_class": _AnnouncedTlsConnection, "names": names}
    return options


def _is_ip(host: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(host))
    return False


def _url_options(url: str) -> Options:
    """redis-py would fail on an unknown option only as it connects, which looks like an outage."""
    options: Options = {**parse_url(url)}
    classes = options.get("connection_class", Connection).__mro__
    known = {name for cls in classes for name in inspect.signature(cls.__init__).parameters}
    for name in sorted(options.keys() - known - {"connection_class", "max_connections"}):
        if name in inspect.signature(SSLConnection).parameters:
            raise ValueError(f"start it with rediss://, as {name} is set")
        # After a password with a question mark in it, the name would be part of that password.
        raise ValueError(
            "escape its password" if "@" in url.partition("?")[2] else f"there is no option {name}"
        )
    return options


def _common(access: RedisAccess) -> Options:
    # The client must not retry: it would reorder calls, and hide that Redis is away.
    options: Options = {"retry": Retry(NoBackoff(), 0), "protocol": 2}
    options |= {
        "socket_timeout": None,
        "socket_connect_timeout": None,
    }  # `connection.py` times silence itself.
    in_url = _url_options(access.url)
    if in_url.get("connection_class") is not SSLConnection:
        return options
    files = {"ssl_ca_certs": access.ca_file, "ssl_certfile": access.cert_file, "ssl_keyfile": access.key_file}
    tls = {name: value for name, value in in_url.items() if name.startswith("ssl_")}
    tls |= {name: path for name, path in files.items() if path}
    try:
        SSLConnection(**tls).ssl_context.get()
    except (OSError, RedisError, TypeError, ValueError) as error:
        raise ValueError(f"TLS can't be set up with {', '.join(tls)}: {error}") from None
    return options | tls | {"connection_class": SSLConnection}
