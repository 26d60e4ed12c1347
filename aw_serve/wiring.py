"""Builds the parts that a replica and the commands share, from the settings."""

import ssl
from typing import TYPE_CHECKING, Any

from pydantic import SecretStr

from aw_bridge.client.client import Client, reaching
from aw_bridge.connection.access import NatsAccess
from aw_bridge.jetstream.topology import Topology
from aw_bridge.worker.presence import Coexistence
from aw_ledger.ledger import Ledger
from aw_ledger.limits import Lifetimes
from aw_ledger.transport.access import RedisAccess
from aw_serve.sessions.retry import LedgerRetry
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.stores import Stores
from aw_serve.settings import Settings, SettingsError, host_and_port, variable_of

if TYPE_CHECKING:
    from aw_serve.record.database import Record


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
        raise SettingsError(
            "GREENTIC_EVENTS_NATS_URL: set it, for example to nats://127.0.0.1:4222,"
            " or paste the line that `aw-serve dev` prints"
        )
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
        fair=settings.fair,
        audit=settings.audit_stream,
        audit_days=settings.audit_days,
    )


def coexistence(settings: Settings) -> Coexistence:
    """The canned agent has no effects, so a duplicate of its request does no harm."""
    if not settings.packs:
        return "hidden"
    return "visible" if settings.redis_url else "alone"


def open_ledger(settings: Settings) -> Ledger:
    recording = settings.database_url is not None
    results, sessions = settings.result_ttl_seconds, settings.session_ttl_seconds
    has_no_other_copy = not recording and "result_ttl_seconds" not in settings.model_fields_set
    ended_runs = max(results, sessions) if has_no_other_copy else results
    lifetimes = Lifetimes(settings.lease_seconds, results, sessions, ended_runs)
    if settings.redis_url is None:
        return Ledger(None, lifetimes, recording=recording)
    url = settings.redis_url.get_secret_value()
    if _tls(settings, "redis") and not url.startswith("rediss:"):
        raise SettingsError("GREENTIC_AW_REDIS_URL: start it with rediss://, as a TLS file is set")
    access = RedisAccess(
        url=url,
        password=_plain(settings.redis_password),
        password_file=_plain(settings.redis_password_file),
        ca_file=_plain(settings.redis_ca_file),
        cert_file=_plain(settings.redis_cert_file),
        key_file=_plain(settings.redis_key_file),
        cluster=settings.redis_cluster,
        sentinels=tuple(map(host_and_port, settings.redis_sentinels)),
        sentinel_password=_plain(settings.redis_sentinel_password),
        sentinel_password_file=_plain(settings.redis_sentinel_password_file),
        min_replicas=settings.redis_min_replicas,
    )
    try:
        queue = f"{settings.stream}.{settings.consumer}"
        return Ledger(access, lifetimes, settings.redis_prefix, queue, recording=recording)
    except ValueError as error:
        raise SettingsError(f"GREENTIC_AW_REDIS_URL: {error}") from None


def open_record(settings: Settings, *, may_migrate: bool = False) -> "Record | None":
    if settings.database_url is None:
        return None
    from aw_serve.record.database import Record

    return Record(settings.database_url.get_secret_value(), may_migrate=may_migrate)


def open_stores(settings: Settings, *, may_migrate: bool = False) -> Stores:
    return Stores(open_ledger(settings), open_record(settings, may_migrate=may_migrate))


def open_store(settings: Settings, retry: LedgerRetry, *, may_migrate: bool = False) -> SessionStore:
    return SessionStore(open_stores(settings, may_migrate=may_migrate), retry)


def open_client(settings: Settings, tenant: str, env: str, timeout: float, **options: Any) -> Client:
    client = Client(tenant=tenant, env=env, root=settings.subjects[0], timeout=timeout, **options)
    return reaching(client, nats_access(settings))
