"""Creates or adopts the streams and the consumer, and reads their state."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import structlog

from aw_bridge.connection.errors import Denied, Unavailable
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.api import ApiError, Json, api, consumer_info, find
from aw_bridge.jetstream.consumer import ConsumerSetup, filters_of, inherited_until, limits_of
from aw_bridge.jetstream.stored import first_message

log = structlog.get_logger()

_SECOND = 10**9
_AUDIT_KINDS = (
    "parked",
    "resumed",
    "write",
    "guardrail",
    "ended",
    "forgotten",
    "with_human",
    "said",
    "handed_back",
)
WEEK = 7 * 86_400 * _SECOND
_SIZE_ERRORS = (10002, 10047, 10113, 10122)
_SIZES = [size * 2**10 for size in (190_000, 44_000, 9000, 1900, 400)]
"""Smaller stream sizes to try. They aren't round, so that an account's round limit leaves room for another stream."""


@dataclass(frozen=True, slots=True)
class Topology:
    roots: tuple[str, ...] = ("greentic.agentic", "agentic")
    jetstream: bool = True
    stream: str = "greentic-agentic"
    consumer: str = "agentic-workers"
    replicas: int = 1
    ack_wait: float = 15
    results: str | None = None
    fair: bool = False
    audit: str | None = None
    audit_days: int = 400

    @property
    def subjects(self) -> list[str]:
        return [f"{root}.request.v1" for root in self.roots]

    @property
    def pull(self) -> str:
        return f"$JS.API.CONSUMER.MSG.NEXT.{self.stream}.{self.consumer}"

    @property
    def published(self) -> list[str]:
        """The subjects that a replica publishes to without getting an answer that would reveal a denial."""
        return [self.pull, *(f"{root}.response.v1" for root in self.roots)]

    @property
    def dead(self) -> str:
        return f"{self.stream}-dead"

    @property
    def roll_call(self) -> str:
        """The subject for health requests. It is under `_INBOX`, where replicas may already publish and subscribe."""
        return f"_INBOX.aw-serve.{self.stream}.{self.consumer}.{self.roots[0]}"

    @property
    def presence(self) -> list[str]:
        """The subjects on which replicas announce themselves. Any two that share a queue share one of these."""
        queues = [self.stream] if self.jetstream else self.roots
        return [f"_INBOX.aw-serve.presence.{queue}.{self.consumer}" for queue in queues]

    @property
    def feeds(self) -> str:
        """Replicas publish a session's live events under this subject and the session's tag, if a console asks."""
        return f"{self.roll_call}.feeds"

    @property
    def news(self) -> str:
        return f"{self.roll_call}.news"


@dataclass(frozen=True, slots=True)
class Queue:
    """The stream and its consumer, as the server has them."""

    created: str
    ack_wait: float
    uncovered: list[str]
    max_batch: int | None
    max_expires: float | None
    consumer_created: float
    """When the consumer was created, in seconds since the epoch."""
    inherited_until: int
    """Messages up to this number were delivered by a consumer that this one replaced."""


@dataclass(frozen=True, slots=True)
class Backlog:
    waiting: int
    in_progress: int
    oldest_seconds: float | None
    pulls: int
    fault: str | None


async def ensure_stream(socket: Socket, topology: Topology, name: str, **config: Any) -> Json:
    if found := await find(socket, f"STREAM.INFO.{name}"):
        return found
    config |= {"name": name, "storage": "file", "num_replicas": topology.replicas}
    wanted = config
    while True:
        try:
            created = await api(socket, f"STREAM.CREATE.{name}", config)
        except ApiError as error:
            if (config := _within_limits(tried := config, error)) == tried:
                raise Unavailable(f"can't create the stream {name}: {error}") from None
            continue
        if config != wanted:
            limits = {key: created["config"].get(key) for key in ("max_bytes", "duplicate_window")}
            log.warning("the stream was made to fit the account's limits", stream=name, **limits)
        return created


def _within_limits(config: Json, error: ApiError) -> Json:
    """Return the stream's configuration, reduced to avoid the limit that `error` reports."""
    if "duplicates window" in str(error):
        return {key: value for key, value in config.items() if key != "duplicate_window"}
    smaller = [size for size in _SIZES if size < config.get("max_bytes", math.inf)]
    if error.number in _SIZE_ERRORS and smaller:
        # A full queue refuses new requests, and never drops those that it has taken.
        return config | {"max_bytes": smaller[0], "discard": "new" if "retention" in config else "old"}
    return config


async def ensure_results(socket: Socket, topology: Topology) -> None:
    if name := topology.results:
        limits = {"max_age": WEEK, "duplicate_window": 1800 * _SECOND}
        await ensure_stream(socket, topology, name, subjects=[f"{name}.results"], **limits)


async def ensure_audit(socket: Socket, topology: Topology, *, extend: bool = False) -> None:
    """With `extend`, a stream that an earlier release made gets the subjects that it lacks."""
    if name := topology.audit:
        limits = {"max_age": topology.audit_days * 86_400 * _SECOND, "duplicate_window": 1800 * _SECOND}
        subjects = [f"{name}.{kind}" for kind in _AUDIT_KINDS]
        stream = await ensure_stream(socket, topology, name, subjects=subjects, **limits)
        if extend:
            await ensure_subject(socket, stream, *subjects)


async def ensure_subject(socket: Socket, stream: Json, *wanted: str) -> None:
    """Add subjects to a stream that was made without them. `stream` is the stream's info."""
    subjects = (config := stream["config"]).get("subjects", [])
    if lacking := [subject for subject in wanted if not _matches(subjects, subject)]:
        await api(socket, f"STREAM.UPDATE.{config['name']}", config | {"subjects": [*subjects, *lacking]})


async def ensure_queue(socket: Socket, topology: Topology) -> Queue:
    stream = await ensure_stream(
        socket, topology, topology.stream, subjects=topology.subjects, retention="workqueue"
    )
    setup = ConsumerSetup(socket, topology.stream, topology.consumer)
    consumer = await setup.ensure(int(topology.ack_wait * _SECOND))
    config, filters, captured = consumer["config"], filters_of(consumer), stream["config"].get("subjects", [])
    return Queue(
        created=stream["created"],
        ack_wait=config["ack_wait"] / _SECOND,
        uncovered=[s for s in topology.subjects if not (_matches(captured, s) and _matches(filters, s))],
        max_batch=config.get("max_batch"),
        max_expires=config.get("max_expires", 0) / _SECOND or None,
        consumer_created=datetime.fromisoformat(consumer["created"]).timestamp(),
        inherited_until=inherited_until(consumer),
    )


def _matches(patterns: list[str], subject: str) -> bool:
    tokens = subject.split(".")
    for pattern in (pattern.split(".") for pattern in patterns):
        fits = len(tokens) >= len(pattern) if pattern[-1] == ">" else len(tokens) == len(pattern)
        if fits and all(part in ("*", ">", token) for part, token in zip(pattern, tokens, strict=False)):
            return True
    return False


async def find_consumer(socket: Socket, topology: Topology) -> Json | None:
    return await consumer_info(socket, topology.stream, topology.consumer)


def consumer_fault(consumer: Json) -> str | None:
    if consumer.get("paused"):
        return f"the consumer {consumer['name']} is paused until {consumer['config'].get('pause_until')}"
    if limits := limits_of(consumer):
        return f"the consumer {consumer['name']} has a {' and a '.join(limits)}; run `aw-serve setup`"
    return None


async def _time_of_next(socket: Socket, stream: str, after: int) -> datetime | None:
    """Return when the stream stored its first message numbered above `after`, which may be too large to read."""
    with suppress(Denied):
        info = await api(socket, f"STREAM.INFO.{stream}")
        if info["state"]["messages"] and info["state"]["first_seq"] > after:
            return datetime.fromisoformat(info["state"]["first_ts"])
        if info["config"]["retention"] != "limits":
            return None  # A temporary consumer would change which messages the stream keeps.
    found = await first_message(socket, stream, ">", after, large=True)
    return found.time if found else None


async def backlog(socket: Socket, topology: Topology) -> Backlog | None:
    """Return the consumer's backlog, or None if there is no such consumer."""
    consumer = await find_consumer(socket, topology)
    if consumer is None:
        return None
    busy = consumer["num_pending"] or consumer["num_ack_pending"]
    oldest = (
        await _time_of_next(socket, topology.stream, consumer["ack_floor"]["stream_seq"]) if busy else None
    )
    age = time.time() - oldest.timestamp() if oldest else None
    return Backlog(
        consumer["num_pending"],
        consumer["num_ack_pending"],
        age,
        consumer["num_waiting"],
        consumer_fault(consumer),
    )
