"""Every setting, read from the environment and checked at start."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    DirectoryPath,
    Field,
    FilePath,
    SecretStr,
    ValidationError,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from aw_bridge.connection.access import server_urls
from aw_bridge.protocol.requests import ROOT

DEFAULT_HTTP = "127.0.0.1:9464"
OPTIONAL_STORES = ("database_url", "results_stream", "audit_stream")


class SettingsError(ValueError):
    """A setting is invalid. The message is one line, which names the variable."""


def _split(value: Any) -> Any:
    parts = (part.strip() for part in value.split(",")) if isinstance(value, str) else value
    return tuple(dict.fromkeys(filter(None, parts)))


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _unless_off(value: Any) -> bool:
    return str(value).strip().lower() not in ("0", "false", "no", "off")


def _is_url(url: str, *schemes: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in schemes and parts.port != 0 and bool(parts.hostname or parts.scheme == "unix")
    except ValueError:
        return False


def _nats_urls(urls: SecretStr) -> SecretStr:
    found = server_urls(urls.get_secret_value())
    if not found or not all(_is_url(url, "nats", "tls", "ws", "wss") for url in found):
        raise ValueError("must be like nats://host:4222, with commas between several")
    return SecretStr(",".join(found))


def _redis_url(url: SecretStr) -> SecretStr:
    if not _is_url(text := url.get_secret_value().strip(), "redis", "rediss", "unix"):
        raise ValueError("must be like redis://host:6379/0, or rediss:// for TLS")
    return SecretStr(text)


def _database_url(url: SecretStr) -> SecretStr:
    text = url.get_secret_value().strip()
    if not (re.fullmatch(r"sqlite:///(?!:memory:)[^?]+", text) or _is_url(text, "postgresql", "postgres")):
        raise ValueError("must be like postgresql://user:password@host/database, or sqlite:///PATH")
    if not text.startswith("sqlite") and text.count("@") > 1:  # The rest would be logged, as the host's name.
        raise ValueError("write each @ in the user or password as %40")
    return SecretStr(text)


def _console_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^/?#@\s]+/?", url := url.strip()):
        raise ValueError("must be like https://console.example, with no path")
    return url.rstrip("/")


def _roots(roots: tuple[str, ...]) -> tuple[str, ...]:
    if not roots or not all(map(ROOT.fullmatch, roots)):
        raise ValueError("must be subjects with no wildcards, such as greentic.agentic,agentic")
    return roots


def host_and_port(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"\[?([\w.:-]*?)\]?:(\d{1,5})", address)
    if not found or int(found[2]) > 65535:
        raise ValueError("must be host:port")
    return found[1] or "0.0.0.0", int(found[2])


def _http(address: str) -> str:
    return address if address == "off" else _address(address)


def _address(address: str) -> str:
    host_and_port(address)
    return address


def _addresses(addresses: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(_address, addresses))


Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,128}$")]
Switch = Annotated[bool, BeforeValidator(_lower)]
Lowered = BeforeValidator(_lower)


class Settings(BaseSettings):
    """A replica's settings. Keyword arguments override the environment.

    A keyword is its variable's name, in lower case and with no prefix.
    """

    model_config = SettingsConfigDict(
        env_prefix="AW_SERVE_", env_ignore_empty=True, validate_by_name=True, frozen=True, allow_inf_nan=False
    )

    packs: DirectoryPath | None = Field(
        None, validation_alias=AliasChoices("AW_SERVE_PACKS", "GREENTIC_AGENT_MANIFESTS_DIR")
    )
    """The packs folder. `GREENTIC_AGENT_MANIFESTS_DIR` is another name for it."""
    warm_packs: Words = Field((), validation_alias="GREENTIC_AW_WARM_PACKS")
    """Packs to load before `/readyz` passes, with commas. `*` is all of them."""
    require_warm: Switch = False
    """A warm pack that won't load keeps the replica unready, and it takes no request."""
    reload: Switch = False
    """Reloads a pack when its files change. `aw-serve dev` turns this on."""
    credentials_dir: DirectoryPath | None = None
    """A folder of tenants' own keys."""
    agent_id: str = "greeter"
    """With no packs folder, every tenant is served a canned agent of this name."""
    reply: Annotated[str, Field(pattern=r"\S")] = "Hello from aw-serve"
    """The canned agent's reply."""

    concurrency: int = Field(256, ge=1, le=100_000)
    """Turns that run at once in one replica."""
    fair: Switch = True
    """Tenants share the slots by weight. With `off`, requests are served in stream order."""
    tenants: Path | None = None
    """A file of tenants' weights and limits. It is read again when it changes."""
    lease_seconds: float = Field(15, ge=0.5, le=3600)
    """How soon a dead replica's work moves, at least 0.5. It is also a new consumer's `ack_wait`."""
    drain_seconds: float = Field(25, ge=0, le=86_400)
    """How long a replica works on after SIGTERM."""
    dedup: Annotated[Literal["auto", "key", "message"], Lowered] = "auto"
    """What makes a request a duplicate: `auto`, `key` or `message`."""
    on_ledger_error: Annotated[Literal["wait", "proceed"], Lowered] = "wait"
    """What requests do while Redis is away: `wait`, or `proceed` with only `read` tools."""
    http: Annotated[str, Lowered, AfterValidator(_http)] = DEFAULT_HTTP
    """The address of `/healthz`, `/readyz` and `/metrics`, or `off`. If the default is taken, the replica warns and
    serves."""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Lowered] = "info"
    """`debug`, `info`, `warning` or `error`."""
    log_format: Annotated[Literal["auto", "json", "text"], Lowered] = "auto"
    """`json` or `text`. `auto` is text on a terminal."""
    tracing: Switch = False
    """Sends OpenTelemetry traces."""

    database_url: Annotated[SecretStr, AfterValidator(_database_url)] | None = None
    """Keeps the record: `postgresql://...`, with any of libpq's options in its query, or `sqlite:///PATH`."""
    keep_days: float = Field(400, ge=1, le=36_500)
    """How long the record keeps a run."""

    console: Annotated[str, AfterValidator(_address)] = "127.0.0.1:8080"
    """Where `aw-serve console` listens."""
    console_users: Path | None = None
    """The console's file of users, which `aw-serve console` requires."""
    console_url: Annotated[str, AfterValidator(_console_url)] | None = None
    """The console's public address, such as `https://console.example`, for notifications and single sign-on."""
    notify: Path | None = None
    """A file of receivers for notifications."""

    nats_url: Annotated[SecretStr, AfterValidator(_nats_urls)] | None = Field(
        None, validation_alias="GREENTIC_EVENTS_NATS_URL"
    )
    """Required. One URL, or several with commas. It may hold `user:password@` or `token@`."""
    jetstream: Annotated[bool, BeforeValidator(_unless_off)] = Field(
        True, validation_alias="GREENTIC_AW_JETSTREAM"
    )
    """With `0`, `false`, `no` or `off`, requests come by core NATS."""
    subjects: Annotated[Words, AfterValidator(_roots)] = ("greentic.agentic", "agentic")
    """The subjects' roots. Commands publish on the first."""
    stream: Name = "greentic-agentic"
    """The stream in which requests wait."""
    consumer: Name = "agentic-workers"
    """The replicas' consumer, or in core mode their queue group."""
    stream_replicas: int = Field(1, ge=1, le=5)
    """For the streams that aw-serve creates."""
    results_stream: Name | None = None
    """A stream that keeps every outcome."""
    audit_stream: Name | None = None
    """A stream of parks, decisions, writes and ends."""
    audit_days: int = Field(400, ge=1, le=36_500)
    """How long a new audit stream keeps them."""
    nats_user: str | None = None
    nats_password: SecretStr | None = None
    nats_token: SecretStr | None = None
    nats_nkey_file: FilePath | None = None
    """A file with a user's seed."""
    nats_creds_file: FilePath | None = None
    """A `.creds` file."""
    nats_ca_file: FilePath | None = None
    """Turns TLS on, and trusts this CA. For a public CA, a `tls://` URL is enough."""
    nats_cert_file: FilePath | None = None
    """A client certificate."""
    nats_key_file: FilePath | None = None
    """The private key of the client certificate for NATS."""

    redis_url: Annotated[SecretStr, AfterValidator(_redis_url)] | None = Field(
        None, validation_alias="GREENTIC_AW_REDIS_URL"
    )
    """`redis://`, or `rediss://` for TLS. If it is unset, the ledger is in the replica's memory."""
    redis_password: SecretStr | None = None
    """In place of a password in the URL."""
    redis_password_file: FilePath | None = None
    """In place of both, for a password that expires. It is read for each new connection, less its final newline. A
    user name goes in the URL."""
    redis_ca_file: FilePath | None = None
    """A CA to trust."""
    redis_cert_file: FilePath | None = None
    """A client certificate."""
    redis_key_file: FilePath | None = None
    """The private key of the client certificate for Redis."""
    redis_cluster: Switch = False
    """The URL is a node of a Redis Cluster."""
    redis_sentinels: Annotated[Words, AfterValidator(_addresses)] = ()
    """Each sentinel's `host:port`, with commas. The URL's host is then the master's name."""
    redis_sentinel_password: SecretStr | None = None
    redis_sentinel_password_file: FilePath | None = None
    """In place of that password. It is read for each new connection."""
    redis_min_replicas: int | None = Field(None, ge=0, le=100)
    """How many Redis replicas must have a write's intent, a park or an outcome with effects before the turn goes
    on. Default: one, if the master has one. `0` never waits."""
    redis_prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9:._-]{1,64}$")] = "aw"
    """Starts every key. Give each deployment that shares a Redis its own."""
    result_ttl_seconds: int = Field(86_400, ge=1, le=10**9)
    """How long results are kept, and so how long most duplicates are noticed. If it is set, or there is a database,
    it goes for ended runs too. Otherwise those last as a session does."""
    session_ttl_seconds: int = Field(604_800, ge=1, le=10**9)
    """How long an idle session's history is kept, and a parked run."""

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]).lower().removeprefix("aw_serve_")
            variable = variable_of(name) if name in type(self).model_fields else first["loc"][0]
            raise SettingsError(f"{variable}: {first['msg'].removeprefix('Value error, ')}") from None
        other_streams = (self.stream, f"{self.stream}-dead", self.results_stream)
        if self.audit_stream and self.audit_stream in other_streams:
            raise SettingsError("AW_SERVE_AUDIT_STREAM: give it a name that no other stream has")

    @property
    def console_link(self) -> str:
        """What a link to the console begins with."""
        return self.console_url or f"http://{self.console}"

    @property
    def optional_stores(self) -> list[str]:
        """The variables that are set, of those that name a store which a deployment may do without."""
        return [variable_of(name) for name in OPTIONAL_STORES if getattr(self, name)]


def variable_of(field: str) -> str:
    alias = Settings.model_fields[field].validation_alias
    if isinstance(alias, AliasChoices):
        alias = next((name for name in map(str, alias.choices) if os.getenv(name)), None)
    return alias if isinstance(alias, str) else f"AW_SERVE_{field.upper()}"
