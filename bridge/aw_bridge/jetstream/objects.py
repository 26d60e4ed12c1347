"""The object store `aw-attachments`, in the form that every NATS client reads and writes.

An object is its chunks, on one subject, and a record that names that subject. What `Client` stores for a
session has chunks on `aw.ROOT.SESSION.NAME.RANDOM`, so that the server can list a session's objects.
"""

import json
import secrets
from base64 import b64decode, urlsafe_b64encode
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import blake2b, sha256

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.api import ApiError, Json, api, checked, find
from aw_bridge.protocol.frames import head_of

BUCKET = "aw-attachments"
_STREAM, _CHUNKS, _RECORDS = f"OBJ_{BUCKET}", f"$O.{BUCKET}.C", f"$O.{BUCKET}.M"
_CHUNK_BYTES = 128 * 1024
_ANOTHER_WAS_FIRST = 10071


@dataclass(frozen=True, slots=True)
class Upload:
    """Chunks that `Client` stored. They have no record if it was cut off."""

    session: str
    chunks: str
    record: str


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
            await api(self._socket, f"STREAM.CREATE.{_STREAM}", {"name": _STREAM, **config, **rules})

    async def describe(self, name: str) -> Json | None:
        """Its `size`, `digest` and so on. None if there is no such object, or it is only a link."""
        record = _read_record(await self._last(_record_subject(name)))
        return record if record and not (record.get("options") or {}).get("link") else None

    async def get(self, name: str, size: int, digest: str | None) -> bytes | None:
        """None unless it is still the object that had this size and digest."""
        record = await self.describe(name)
        if not record or (record["size"], record.get("digest")) != (size, digest):
            return None
        data, after = bytearray(), 0
        while len(data) < size:
            wanted = {"seq": after + 1, "next_by_subj": f"{_CHUNKS}.{record['nuid']}"}
            if not (found := await find(self._socket, f"STREAM.MSG.GET.{_STREAM}", wanted)):
                return None
            data += b64decode(found["message"].get("data", ""))
            after = found["message"]["seq"]
        whole = bytes(data)
        return whole if len(whole) == size and digest_of(whole).startswith(digest or "") else None

    async def put(self, root: str, tenant: str, session: str, data: bytes) -> str:
        """Returns the object's name. Bytes that the session already has aren't stored again."""
        await self.ensure()
        name = f"{tenant}/aw-{_short(root)}-{session}-{sha256(data).hexdigest()[:32]}"
        subject = _record_subject(name)
        last = await self._last(subject)
        if record := _read_record(last):
            await self._write_record(record, [])  # Its time is what forgetting and expiry go by.
            return name
        nuid = f"aw.{_short(root)}.{session}.{subject.rpartition('.')[2]}.{secrets.token_hex(4)}"
        step = min(_CHUNK_BYTES, self._socket.max_payload // 2)
        starts = range(0, len(data), step)
        record = {"name": name, "bucket": BUCKET, "nuid": nuid, "size": len(data), "chunks": len(starts)}
        record |= {"digest": digest_of(data), "options": {"max_chunk_size": step}}
        try:
            for start in starts:
                await checked(self._socket, f"{_CHUNKS}.{nuid}".encode(), data[start : start + step])
            await self._write_record(
                record, [(b"Nats-Expected-Last-Subject-Sequence", b"%d" % (last or {}).get("seq", 0))]
            )
        except ApiError as error:
            with suppress(Unavailable):
                await self._purge(f"{_CHUNKS}.{nuid}")
            if error.number != _ANOTHER_WAS_FIRST:
                raise
        return name

    async def uploads(self, root: str, session: str = "*") -> list[Upload]:
        subjects: list[str] = []
        while True:
            wanted = {
                "subjects_filter": f"{_CHUNKS}.aw.{_short(root)}.{session}.*.*",
                "offset": len(subjects),
            }
            info = await find(self._socket, f"STREAM.INFO.{_STREAM}", wanted) or {"state": {}}
            subjects += (page := info["state"].get("subjects") or {})
            if not page or len(subjects) >= info.get("total", 0):
                return [Upload(s.split(".")[-3], s, f"{_RECORDS}.{s.split('.')[-2]}") for s in subjects]

    async def remove(self, upload: Upload, before: float) -> bool:
        """Unless it was stored, or sent again, since that time."""
        last = await self._last(upload.record)
        complete = upload.chunks == f"{_CHUNKS}.{(_read_record(last) or {}).get('nuid')}"
        last = last if complete else await self._last(upload.chunks)
        if not last or datetime.fromisoformat(last["time"]).timestamp() >= before:
            return False
        if complete:
            await self._purge(upload.record)
        await self._purge(upload.chunks)
        return True

    async def _last(self, subject: str) -> Json | None:
        found = await find(self._socket, f"STREAM.MSG.GET.{_STREAM}", {"last_by_subj": subject})
        return found and found["message"]

    async def _write_record(self, record: Json, headers: list[tuple[bytes, bytes]]) -> None:
        body = json.dumps(record | {"mtime": datetime.now(UTC).isoformat()}).encode()
        head = head_of([(b"Nats-Rollup", b"sub"), *headers])
        await checked(self._socket, _record_subject(record["name"]).encode(), body, head)

    async def _purge(self, subject: str) -> None:
        await api(self._socket, f"STREAM.PURGE.{_STREAM}", {"filter": subject})


def _short(root: str) -> str:
    """Services on other subjects share the store, and each knows only its own sessions."""
    return blake2b(root.encode(), digest_size=4).hexdigest()


def _record_subject(name: str) -> str:
    return f"{_RECORDS}.{urlsafe_b64encode(name.encode()).decode()}"


def _read_record(message: Json | None) -> Json | None:
    with suppress(ValueError, LookupError, TypeError):
        record: Json = json.loads(b64decode((message or {})["data"]))
        if isinstance(record["nuid"], str) and record["size"] >= 0 and not record.get("deleted"):
            return record
    return None
