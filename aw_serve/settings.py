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

    nats_url: Annotated[SecretStr, AfterValidator(_nats_urls)] | None = Field(
        None, validation_alias="GREENTIC_EVENTS_NATS_URL"
    )
    jetstream: Annotated[bool, BeforeValidator(_unless_off)] = Field(
        True, validation_alias="GREENTIC_AW_JETSTREAM"
    )
    redis_url: Annotated[SecretStr, AfterValidator(_redis_url)] | None = Field(
        None, validation_alias="GREENTIC_AW_REDIS_URL"
    )
    warm_packs: Words = Field((), validation_alias="GREENTIC_AW_WARM_PACKS")
    packs: DirectoryPath | None = Field(
        None, validation_alias=AliasChoices("AW_SERVE_PACKS", "GREENTIC_AGENT_MANIFESTS_DIR")
    )
    credentials_dir: DirectoryPath | None = None
    require_warm: Switch = False
    reload: Switch = False
    agent_id: str = "greeter"
    reply: Annotated[str, Field(pattern=r"\S")] = "Hello from aw-serve"

    subjects: Annotated[Words, AfterValidator(_roots)] = ("greentic.agentic", "agentic")
    stream: Name = "greentic-agentic"
    consumer: Name = "agentic-workers"
    stream_replicas: int = Field(1, ge=1, le=5)
    results_stream: Name | None = None
    audit_stream: Name | None = None
    audit_days: int = Field(400, ge=1, le=36_500)

    http: Annotated[str, Lowered, AfterValidator(_http)] = DEFAULT_HTTP
    concurrency: int = Field(256, ge=1, le=100_000)
    fair: Switch = True
    tenants: Path | None = None
    lease_seconds: float = Field(15, ge=0.5, le=3600)
    drain_seconds: float = Field(25, ge=0, le=86_400)
    dedup: Annotated[Literal["auto", "key", "message"], Lowered] = "auto"
    on_ledger_error: Annotated[Literal["wait", "proceed"], Lowered] = "wait"
    result_ttl_seconds: int = Field(86_400, ge=1, le=10**9)
    session_ttl_seconds: int = Field(604_800, ge=1, le=10**9)
    database_url: Annotated[SecretStr, AfterValidator(_database_url)] | None = None
    keep_days: float = Field(400, ge=1, le=36_500)

    nats_user: str | None = None
    nats_password: SecretStr | None = None
    nats_token: SecretStr | None = None
    nats_nkey_file: FilePath | None = None
    nats_creds_file: FilePath | None = None
    nats_ca_file: FilePath | None = None
    nats_cert_file: FilePath | None = None
    nats_key_file: FilePath | None = None

    redis_password: SecretStr | None = None
    redis_password_file: FilePath | None = None
    redis_ca_file: FilePath | None = None
    redis_cert_file: FilePath | None = None
    redis_key_file: FilePath | None = None
    redis_cluster: Switch = False
    redis_sentinels: Annotated[Words, AfterValidator(_addresses)] = ()
    redis_sentinel_password: SecretStr | None = None
    redis_sentinel_password_file: FilePath | None = None
    redis_min_replicas: int | None = Field(None, ge=0, le=100)
    redis_prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9:._-]{1,64}$")] = "aw"

    console: Annotated[str, AfterValidator(_address)] = "127.0.0.1:8080"
    console_users: Path | None = None
    console_url: Annotated[str, AfterValidator(_console_url)] | None = None
    notify: Path | None = None

    log_level: Annotated[Literal["debug", "info", "warning", "error"], Lowered] = "info"
    log_format: Annotated[Literal["auto", "json", "text"], Lowered] = "auto"
    tracing: Switch = False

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
