"""Creates or adopts the consumer, and removes its delivery limits, since a request that hit one would be stuck.

If the server won't remove a limit, the consumer is deleted and created again. Meanwhile a note in the stream's
description holds the new configuration, so that any replica that finds no consumer can finish the job.
"""

import asyncio
import json
import re
from contextlib import suppress

import structlog

from aw_bridge.connection.errors import Denied, Unavailable
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.api import ApiError, Json, api, consumer_info, find

log = structlog.get_logger()
_UNLIMITED = {"max_deliver": -1, "max_ack_pending": -1, "backoff": None}
_INHERITED = re.compile(r" ?\[aw-serve: delivered before, up to (\d+)\]")
_SETTLE_SECONDS = 1
"""How long to keep the note, so that other replicas that are also replacing the consumer can finish."""


def limits_of(consumer: Json) -> Json:
    return {name: value for name in _UNLIMITED if (value := consumer["config"].get(name)) not in (None, -1)}


def inherited_until(consumer: Json) -> int:
    """Return the number of the last message that the consumer's predecessor delivered, or 0."""
    found = _INHERITED.search(consumer["config"].get("description", ""))
    return int(found[1]) if found else 0


def filters_of(consumer: Json) -> list[str]:
    return consumer["config"].get("filter_subjects") or [consumer["config"].get("filter_subject") or ">"]


class ConsumerSetup:
    def __init__(self, socket: Socket, stream: str, name: str) -> None:
        self._socket, self._stream, self._name = socket, stream, name
        self._stand_in = f"{name}-stand-in"
        self._note = re.compile(rf" ?\[aw-serve: making {re.escape(name)} (\{{.*?\}})\.\]")

    async def ensure(self, ack_wait_ns: int) -> Json:
        """Return the consumer's info. `ack_wait_ns` is for a consumer that has no predecessor."""
        consumer, stream = await self._find(), await self._stream_info()
        noted = self._noted(stream)
        # Look again, in case another replica created the consumer and removed its note between the two reads.
        if not (consumer := consumer or await self._find()):
            # `max_waiting` keeps its default, or Greentic's worker could not take the consumer over.
            new = {"ack_policy": "explicit", "ack_wait": ack_wait_ns, **_UNLIMITED}
            consumer = await self._put(noted or new, "create")
        if consumer["config"].get("deliver_subject") or consumer["config"]["ack_policy"] != "explicit":
            raise Unavailable(f"the consumer {self._name} must be a pull consumer with explicit acks")
        if limits := limits_of(consumer):
            try:
                consumer = await self._lift(consumer, stream) or await self._replace(consumer, stream)
            except Denied as error:
                raise Denied(
                    f"the consumer {self._name} has a {' and a '.join(limits)}, and {error}:"
                    " grant that, or run `aw-serve setup` as a user that has it"
                ) from None
        return await self._clean_up() if self._noted(await self._stream_info()) else consumer

    async def _lift(self, consumer: Json, stream: Json) -> Json | None:
        """Remove the limits in place. Return None if the server refuses, or if a request would stay stuck."""
        limits = limits_of(consumer)
        if limits.keys() != {"max_ack_pending"}:
            # A work queue keeps a message that has used up its deliveries, and only a new consumer delivers it.
            uncounted = stream["state"]["messages"] > consumer["num_pending"] + consumer["num_ack_pending"]
            spent = uncounted and consumer["delivered"]["consumer_seq"] and _keeps_only_unacked(stream)
            if spent or self._socket.server_version < (2, 10):
                return None
        try:
            lifted = await self._put(consumer["config"] | _UNLIMITED, "update")
        except ApiError as error:
            if error.passing:
                raise
            return None
        if limits_of(lifted):
            return None
        log.info("lifted the consumer's limits", **limits)
        return lifted

    async def _replace(self, old: Json, stream: Json) -> Json:
        # A consumer's info is unreliable while another replica deletes it, but that replica's note is reliable.
        known = filter(None, (_successor(old, stream), self._noted(stream)))
        config = max(known, key=lambda each: each.get("opt_start_seq", 0))
        if not await self._socket.may_publish(subject := f"$JS.API.{self._create(self._name)}".encode(), b""):
            raise Denied(f"NATS denies publishing to {subject.decode()}")
        try:
            await self._write_note(config)
        except Denied:
            captured = {*stream["config"].get("subjects", ())}
            if not _is_work_queue(stream) or not (filters_of(old) == [">"] or captured <= {*filters_of(old)}):
                raise  # A consumer with the default settings would deliver other messages than this one.
        if stream["config"]["retention"] == "interest":  # Such a stream drops what no consumer awaits.
            await self._put(config, "", self._stand_in)
        current = await self._find()
        if current and not limits_of(current):
            return current
        if current:
            await find(self._socket, f"CONSUMER.DELETE.{self._stream}.{self._name}")
        new = await self._put(config, "")
        log.info("replaced the consumer, to lift its limits", **limits_of(old))
        return new

    async def _clean_up(self) -> Json:
        """Remove the note and the stand-in consumer once nobody needs them. Return the consumer's current info."""
        await asyncio.sleep(_SETTLE_SECONDS)
        if not (current := await self._find()):
            raise Unavailable(f"the consumer {self._name} is being replaced")
        with suppress(Denied):
            if (await self._stream_info())["config"]["retention"] == "interest":
                await find(self._socket, f"CONSUMER.DELETE.{self._stream}.{self._stand_in}")
            await self._write_note(None)
        return current

    def _noted(self, stream: Json) -> Json | None:
        found = self._note.search(stream["config"].get("description", ""))
        return json.loads(found[1]) if found else None

    async def _write_note(self, config: Json | None) -> None:
        if self._noted(stream := await self._stream_info()) != config:
            description = self._note.sub("", stream["config"].get("description", ""))
            description += f" [aw-serve: making {self._name} {json.dumps(config)}.]" if config else ""
            changed = stream["config"] | {"description": description}
            await api(self._socket, f"STREAM.UPDATE.{self._stream}", changed)

    async def _find(self) -> Json | None:
        return await consumer_info(self._socket, self._stream, self._name)

    async def _stream_info(self) -> Json:
        return await api(self._socket, f"STREAM.INFO.{self._stream}")

    def _create(self, name: str) -> str:
        return f"CONSUMER.DURABLE.CREATE.{self._stream}.{name}"

    async def _put(self, config: Json, action: str, name: str = "") -> Json:
        """Create or update a consumer. An update resets the fields that it omits.

        With no `action`, or before nats-server 2.10, the server does whichever applies.
        """
        name = name or self._name
        body = {"stream_name": self._stream, "config": config | {"durable_name": name, "name": name}}
        made = await api(self._socket, self._create(name), body | ({"action": action} if action else {}))
        if "config" not in made:  # Another replica has just deleted the consumer.
            raise Unavailable(f"the consumer {name} is being replaced")
        return made


def _is_work_queue(stream: Json) -> bool:
    return bool(stream["config"]["retention"] == "workqueue")


def _keeps_only_unacked(stream: Json) -> bool:
    alone = stream["config"]["retention"] == "interest" and stream["state"]["consumer_count"] == 1
    return bool(alone or _is_work_queue(stream))


def _successor(old: Json, stream: Json) -> Json:
    """Return the configuration of a consumer that delivers exactly the messages that `old` had no ack for."""
    config: Json = old["config"] | _UNLIMITED
    delivered, first = old["delivered"]["stream_seq"], stream["state"]["first_seq"]
    if not _keeps_only_unacked(stream):
        first = max(first, old["ack_floor"]["stream_seq"] + 1) if old["num_ack_pending"] else delivered + 1
        if stream["config"]["retention"] == "limits" and delivered - first >= old["num_ack_pending"]:
            raise Unavailable(
                f"the consumer {old['name']} has limits, and under a new one answered requests would be delivered"
                f" again: let its workers finish, or purge the stream {old['stream_name']} up to message {delivered}"
            )
    if not _is_work_queue(stream):
        config |= {
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": max(first, 1),
            "opt_start_time": None,
        }
    if old["delivered"]["consumer_seq"] and first <= delivered:
        description = _INHERITED.sub("", config.get("description", ""))
        until = max(delivered, inherited_until(old))
        config["description"] = f"{description} [aw-serve: delivered before, up to {until}]".lstrip()
    return config
