"""The object store `aw-attachments`, in the form that every NATS client reads and writes.

An object is its chunks, on one subject, and a record that names that subject. What `Client` stores for a
session has chunks on `aw.ROOT.SESSION.NAME.RANDOM`, so that the server can find a session's objects.
"""

import json
import secrets
import time
from base64 import urlsafe_b64encode
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import blake2b, sha256

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.api import ApiError, Json, api, checked, find
from aw_bridge.jetstream.stored import StoredMessage, get_message, is_large, read_messages
from aw_bridge.protocol.frames import head_of

BUCKET = "aw-attachments"
_STREAM, _CHUNKS, _RECORDS = f"OBJ_{BUCKET}", f"$O.{BUCKET}.C", f"$O.{BUCKET}.M"
_CHUNK_BYTES = 128 * 1024
_WRONG_LAST_SEQUENCE, _STREAM_EXISTS = 10071, 10058


@dataclass(frozen=True, slots=True)
class Upload:
    """The chunks of an object that `Client` stored. An upload that was interrupted has no record."""

    session: str
    chunks: str
    record: str

    def is_named(self, name: str) -> bool:
        return self.record == _record_subject(name)


def digest_of(data: bytes) -> str:
    return "SHA-256=" + urlsafe_b64encode(sha256(data).digest()).decode()


class Objects:
    def __init__(self, socket: Socket) -> None:
        self._socket = socket

    async def ensure(self, replicas: int = 1) -> None:
        if not await find(self._socket, f"STREAM.INFO.{_STREAM}"):
            config = {
                "subjects": [f"{_CHUNKS}.>", f"{_RECORDS}.>"],
                "num_replicas": replicas,
                "discard": "new",
            }
            rules = {"allow_rollup_hdrs": True, "allow_direct": True}
            try:
                await api(self._socket, f"STREAM.CREATE.{_STREAM}", {"name": _STREAM, **config, **rules})
            except ApiError as error:
                if error.number != _STREAM_EXISTS:
                    raise

    async def describe(self, name: str) -> Json | None:
        """Return the object's record, with its `size` and `digest`. Return None if it is missing, or only a link."""
        record = _read_record(await self._last(_record_subject(name)))
        return record if record and not (record.get("options") or {}).get("link") else None

    async def get(self, name: str, size: int, digest: str | None) -> bytes | None:
        """Return the object's bytes, or None if it no longer has this size and digest."""
        record = await self.describe(name)
        if not record or (record["size"], record.get("digest")) != (size, digest):
            return None
        large = is_large(self._socket, min(size, (record.get("options") or {}).get("max_chunk_size") or size))
        data, subject = bytearray(), f"{_CHUNKS}.{record['nuid']}"
        async with aclosing(read_messages(self._socket, _STREAM, subject, 0, large=large)) as chunks:
            while len(data) < size and (chunk := await anext(chunks, None)):
                data += chunk.frame.body
        whole = bytes(data)
        return whole if len(whole) == size and digest_of(whole).startswith(digest or "") else None

    async def put(self, root: str, tenant: str, session: str, data: bytes) -> str:
        """Store an object and return its name. Bytes that the session already has aren't stored again."""
        await self.ensure()
        name = f"{tenant}/aw-{_root_digest(root)}-{session}-{sha256(data).hexdigest()[:32]}"
        subject = _record_subject(name)
        last = await self._last(subject)
        if record := _read_record(last):
            # Refresh the record's time, which forgetting and expiry use.
            await self._write_record(record, [])
            return name
        nuid = f"aw.{_root_digest(root)}.{session}.{subject.rpartition('.')[2]}.{secrets.token_hex(4)}"
        step = min(_CHUNK_BYTES, self._socket.max_payload // 2)
        starts = range(0, len(data), step)
        record = {"name": name, "bucket": BUCKET, "nuid": nuid, "size": len(data), "chunks": len(starts)}
        record |= {"digest": digest_of(data), "options": {"max_chunk_size": step}}
        try:
            for start in starts:
                await checked(self._socket, f"{_CHUNKS}.{nuid}".encode(), data[start : start + step])
            await self._write_record(
                record, [(b"Nats-Expected-Last-Subject-Sequence", b"%d" % (last.number if last else 0))]
            )
        except ApiError as error:
            with suppress(Unavailable):
                await self._purge(f"{_CHUNKS}.{nuid}")
            if error.number != _WRONG_LAST_SEQUENCE:
                raise
        return name

    async def uploads(self, root: str, before: float, session: str = "*") -> AsyncGenerator[Upload]:
        """Yield the uploads begun before `before`.

        They are found by their chunks, as a list could exceed `max_payload`.
        """
        pattern, after, seen = f"{_CHUNKS}.aw.{_root_digest(root)}.{session}.*.*", 0, set()
        while chunk := await get_message(self._socket, _STREAM, {"seq": after + 1, "next_by_subj": pattern}):
            if chunk.time.timestamp() >= before:
                return
            after, subject = chunk.number, chunk.frame.subject.decode()
            if subject not in seen:
                seen.add(subject)
                *_, tag, name, _ = subject.split(".")
                yield (upload := Upload(tag, subject, f"{_RECORDS}.{name}"))
                after = await self._end_of(upload, after)

    async def _end_of(self, upload: Upload, first: int) -> int:
        """Return the number of the upload's last chunk if its chunks are contiguous, and otherwise `first`."""
        record = _read_record(await self._last(upload.record)) or {}
        if upload.chunks != f"{_CHUNKS}.{record.get('nuid')}" or not (
            last := await self._last(upload.chunks)
        ):
            return first
        return last.number if last.number - first + 1 == record.get("chunks") else first

    async def remove(self, upload: Upload, before: float) -> bool:
        """Delete an upload, unless it was stored or sent again since `before`. Return whether it was deleted."""
        last = await self._last(upload.record)
        complete = upload.chunks == f"{_CHUNKS}.{(_read_record(last) or {}).get('nuid')}"
        last = last if complete else await self._last(upload.chunks)
        if not last or last.time.timestamp() >= before:
            return False
        if complete:
            await self._purge(upload.record)
        await self._purge(upload.chunks)
        return True

    async def _last(self, subject: str) -> StoredMessage | None:
        return await get_message(self._socket, _STREAM, {"last_by_subj": subject})

    async def _write_record(self, record: Json, headers: list[tuple[bytes, bytes]]) -> None:
        body = json.dumps(record | {"mtime": datetime.fromtimestamp(time.time(), UTC).isoformat()}).encode()
        head = head_of([(b"Nats-Rollup", b"sub"), *headers])
        await checked(self._socket, _record_subject(record["name"]).encode(), body, head)

    async def _purge(self, subject: str) -> None:
        await api(self._socket, f"STREAM.PURGE.{_STREAM}", {"filter": subject})


def _root_digest(root: str) -> str:
    """Return a digest of the root subject, which keeps apart the services that share the store."""
    return blake2b(root.encode(), digest_size=4).hexdigest()


def _record_subject(name: str) -> str:
    return f"{_RECORDS}.{urlsafe_b64encode(name.encode()).decode()}"


def _read_record(message: StoredMessage | None) -> Json | None:
    with suppress(ValueError, LookupError, TypeError):
        record: Json = json.loads(message.frame.body if message else b"")
        if isinstance(record["nuid"], str) and record["size"] >= 0 and not record.get("deleted"):
            return record
    return None
