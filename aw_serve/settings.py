"""Every setting, read from the environment and checked at start."""

import os
import re
import ssl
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

from aw_bridge.jetstream import Topology
from aw_bridge.requests import ROOT
from aw_bridge.socket import NatsAccess
from aw_ledger.ledger import Ledger, Lifetimes
from aw_ledger.memory_ledger import MemoryLedger

DEFAULT_HTTP = "127.0.0.1:9464"


class SettingsError(ValueError):
    """One line that names the variable."""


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
    found = [url if "://" in url else f"nats://{url}" for url in _split(urls.get_secret_value())]
    if not found or not all(_is_url(url, "nats", "tls", "ws", "wss") for url in found):
        raise ValueError("must be like nats://host:4222, with commas between several")
    return SecretStr(",".join(found))


def _redis_url(url: SecretStr) -> SecretStr:
    if not _is_url(text := url.get_secret_value().strip(), "redis", "rediss", "unix"):
        raise ValueError("must be like redis://host:6379/0, or rediss:// for TLS")
    return SecretStr(text)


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
    if address != "off":
        host_and_port(address)
    return address


def _addresses(addresses: tuple[str, ...]) -> tuple[str, ...]:
    for address in addresses:
        host_and_port(address)
    return addresses


Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,128}$")]
Switch = Annotated[bool, BeforeValidator(_lower)]
Lowered = BeforeValidator(_lower)


class Settings(BaseSettings):
    """Keywords override the environment. Each is its variable's name, in lower case and with no prefix."""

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
    require_warm: Switch = False
    agent_id: str = "greeter"
    reply: Annotated[str, Field(pattern=r"\S")] = "Hello from aw-serve"

    subjects: Annotated[Words, AfterValidator(_roots)] = ("greentic.agentic", "agentic")
    stream: Name = "greentic-agentic"
    consumer: Name = "agentic-workers"
    stream_replicas: int = Field(1, ge=1, le=5)
    results_stream: Name | None = None

    http: Annotated[str, Lowered, AfterValidator(_http)] = DEFAULT_HTTP
    concurrency: int = Field(256, ge=1, le=100_000)
    lease_seconds: float = Field(15, ge=0.5, le=3600)
    drain_seconds: float = Field(25, ge=0, le=86_400)
    dedup: Annotated[Literal["auto", "key", "message"], Lowered] = "auto"
    on_ledger_error: Annotated[Literal["wait", "proceed"], Lowered] = "wait"
    result_ttl_seconds: int = Field(86_400, ge=1, le=10**9)
    session_ttl_seconds: int = Field(604_800, ge=1, le=10**9)

    nats_user: str | None = None
    nats_password: SecretStr | None = None
    nats_token: SecretStr | None = None
    nats_nkey_file: FilePath | None = None
    nats_creds_file: FilePath | None = None
    nats_ca_file: FilePath | None = None
    nats_cert_file: FilePath | None = None
    nats_key_file: FilePath | None = None

    redis_password: SecretStr | None = None
    redis_ca_file: FilePath | None = None
    redis_cert_file: FilePath | None = None
    redis_key_file: FilePath | None = None
    redis_cluster: Switch = False
    redis_sentinels: Annotated[Words, AfterValidator(_addresses)] = ()
    redis_sentinel_password: SecretStr | None = None
    redis_prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9:._-]{1,64}$")] = "aw"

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


def variable_of(field: str) -> str:
    alias = Settings.model_fields[field].validation_alias
    if isinstance(alias, AliasChoices):
        alias = next((name for name in map(str, alias.choices) if os.getenv(name)), None)
    return alias if isinstance(alias, str) else f"AW_SERVE_{field.upper()}"


def _plain(value: object) -> str | None:
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    return None if value is None else str(value)


def _tls(settings: Settings, server: str) -> ssl.SSLContext | None:
    ca, cert, key = (getattr(settings, f"{server}_{part}_file") for part in ("ca", "cert", "key"))
    if not ca and not cert:
        return None
    field = f"{server}_ca_file"
    try:
        context = ssl.create_default_context(cafile=ca)
        if cert:
            field = f"{server}_cert_file"
            context.load_cert_chain(cert, key)
    except OSError:
        raise SettingsError(f"{variable_of(field)}: not a PEM certificate, or not the key's") from None
    return context


def nats_access(settings: Settings) -> NatsAccess:
    if settings.nats_url is None:
        raise SettingsError("GREENTIC_EVENTS_NATS_URL: set it, for example to nats://127.0.0.1:4222")
    return NatsAccess(
        urls=tuple(settings.nats_url.get_secret_value().split(",")),
        user=settings.nats_user,
        password=_plain(settings.nats_password),
        token=_plain(settings.nats_token),
        nkey_file=_plain(settings.nats_nkey_file),
        creds_file=_plain(settings.nats_creds_file),
        tls=_tls(settings, "nats"),
    )


def topology(settings: Settings) -> Topology:
    return Topology(
        roots=settings.subjects,
        jetstream=settings.jetstream,
        stream=settings.stream,
        consumer=settings.consumer,
        replicas=settings.stream_replicas,
        ack_wait=settings.lease_seconds,
        results=settings.results_stream,
    )


def open_ledger(settings: Settings) -> Ledger:
    lifetimes = Lifetimes(settings.lease_seconds, settings.result_ttl_seconds, settings.session_ttl_seconds)
    if settings.redis_url is None:
        return MemoryLedger(lifetimes)
    from aw_ledger.redis_ledger import RedisLedger
    from aw_ledger.redis_link import RedisAccess

    url = settings.redis_url.get_secret_value()
    if _tls(settings, "redis") and not url.startswith("rediss:"):
        raise SettingsError("GREENTIC_AW_REDIS_URL: start it with rediss://, as a TLS file is set")
    access = RedisAccess(
        url=url,
        password=_plain(settings.redis_password),
        ca_file=_plain(settings.redis_ca_file),
        cert_file=_plain(settings.redis_cert_file),
        key_file=_plain(settings.redis_key_file),
        cluster=settings.redis_cluster,
        sentinels=tuple(map(host_and_port, settings.redis_sentinels)),
        sentinel_password=_plain(settings.redis_sentinel_password),
    )
    try:
        return RedisLedger(access, lifetimes, settings.redis_prefix)
    except ValueError as error:
        raise SettingsError(f"GREENTIC_AW_REDIS_URL: {error}") from None
