"""Deletes a forgotten session's or user's messages from the streams."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from aw_bridge.connection.errors import Denied, Unavailable
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream import dead_letters
from aw_bridge.jetstream.api import ApiError, api
from aw_bridge.jetstream.stored import StoredMessage, delete_message
from aw_bridge.jetstream.topology import ensure_subject
from aw_bridge.worker.outbox import Outbox
from aw_digits import dumps, loads
from aw_ledger.records import time_of
from aw_runtime.core.parks import iso
from aw_serve.record.values import RecordUnavailable, Scope
from aw_serve.sessions.store import SessionStore
from aw_serve.streams.search import Kind, Owner, StreamSearch

_RECORDS_IN_ONE = 1000
"""The most deleted audit records that one `forgotten` record stands for."""


@dataclass(frozen=True, slots=True)
class Forget:
    scope: Scope
    position: str
    runs: Collection[str] = ()
    """The user's runs that have been erased from the shared sessions."""


class StreamEraser:
    """To be used once the ledger and the record are erased. Each method returns a count, or raises Unavailable."""

    def __init__(self, store: SessionStore, outbox: Outbox, search: StreamSearch) -> None:
        self._store, self._outbox, self._search, self.streams = store, outbox, search, search.streams

    async def erase(self, kind: Kind, forget: Forget) -> int:
        socket, count = await self._outbox.link.connected(), 0
        async for message, owner in self._search.find(socket, kind, forget.scope):
            if await self._covers(forget, kind, message, owner):
                count += await delete_message(socket, self.streams[kind], message.number)
        return count

    async def erase_when_possible(self, kind: Kind, forget: Forget) -> None:
        """Wait out any outage of NATS or the database. Does nothing if NATS permits no deletion."""
        while True:
            try:
                await self.erase(kind, forget)
                return
            except Denied:
                return
            except (Unavailable, RecordUnavailable):
                await asyncio.sleep(1)

    async def erase_audit(self, forget: Forget, about: dict[str, Any], *, always: bool) -> int:
        """Store a `forgotten` record with the fields `about`, and only then delete the records that it stands for.

        Unless `always`, nothing is stored if there are no such records.
        """
        socket = await self._outbox.link.connected()
        traces = {
            message.number: _trace_of(message)
            async for message, owner in self._search.find(socket, "audit", forget.scope)
            if await self._covers(forget, "audit", message, owner)
        }
        if not (traces or always):
            return 0
        await self._check_audit_stream(socket, deletes=bool(traces))
        numbers = [*traces]
        for first in range(0, max(1, len(numbers)), _RECORDS_IN_ONE):
            batch = numbers[first : first + _RECORDS_IN_ONE]
            body = dumps({"at": iso(time.time()), **about, "records": [traces[number] for number in batch]})
            # The last record goes last, so an attempt that follows a crash has the same id.
            id_ = f"{forget.position}.forgotten.{batch[-1] if batch else 0}"
            if refusal := await self._outbox.audit.store("forgotten", id_, (), partial(_whole, body)):
                raise Denied(refusal)
            for number in batch:
                await delete_message(socket, self.streams["audit"], number)
        return len(numbers)

    async def _check_audit_stream(self, socket: Socket, *, deletes: bool) -> None:
        """Fail now, and not once a `forgotten` record has said that others are gone."""
        name = self.streams["audit"]
        if not (stream := await self._search.info(socket, "audit")):
            return
        if deletes and (stream["config"].get("deny_delete") or stream["config"].get("sealed")):
            raise Denied(f"the stream {name} allows no deletion")
        if deletes:
            with suppress(ApiError):  # NATS refuses an empty request, so this only shows whether we may.
                await api(socket, f"STREAM.MSG.DELETE.{name}")
        await ensure_subject(socket, stream, f"{name}.forgotten")

    async def _covers(self, forget: Forget, kind: Kind, message: StoredMessage, owner: Owner) -> bool:
        if not (forget.scope.covers(owner.session, owner.user) or owner.run_id in forget.runs):
            return False
        if kind == "dead_letters":
            return dead_letters.decode(message).origin < forget.position
        if message.time.timestamp() < time_of(forget.position):
            return True
        # The run may have ended after the forget was sent. If it was requested after that, it is still there.
        return bool(owner.run_id) and not await self._store.retry.call(
            partial(self._store.stores.has_run, owner.run_id)
        )


def _whole(body: bytes, _room: int) -> bytes:
    return body


def _trace_of(message: StoredMessage) -> dict[str, Any]:
    """What stays of an audit record: that it happened, with no arguments or reasons."""
    record = loads(message.frame.body)
    verdicts = {*record.get("approve", {}).values()}
    decision = verdicts and (
        "partly_approved" if len(verdicts) > 1 else "approved" if True in verdicts else "denied"
    )
    trace = {
        "kind": message.frame.subject.decode().rpartition(".")[2],
        "at": record["at"],
        "run_id": record["run_id"],
        "tool": ", ".join(dict.fromkeys(call["name"] for call in record.get("calls", ()))),
        "by": record.get("by"),
        "outcome": record.get("outcome") or decision,
    }
    return {name: value for name, value in trace.items() if value}
