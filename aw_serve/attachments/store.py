"""Takes a request's attachments in, and gives their bytes to the turns of its session."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import TypeVar

from aw_bridge.connection.errors import Denied, Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.jetstream.objects import BUCKET, Objects
from aw_bridge.protocol.requests import Request
from aw_ledger.errors import LedgerDamaged, LedgerUnavailable
from aw_ledger.records import Ticket
from aw_runtime.core.attachments import InvalidAttachment, check_size, read_attachments, taken_by
from aw_runtime.core.events import Stopped
from aw_runtime.core.messages import Attachment
from aw_runtime.core.spec import AgentSpec
from aw_runtime.core.stops import Stop
from aw_runtime.documents.attachments import READ_TYPES, open_attachment, type_of
from aw_runtime.engine.usercode import in_thread
from aw_serve.attachments.room import MAX_BYTES, Room
from aw_serve.sessions.store import SessionStore

T = TypeVar("T")
UNREADABLE = "The attachments can't be read right now. Please try again later."
PATIENCE_SECONDS = 20


class AttachmentStore:
    def __init__(self, store: SessionStore, link: Link) -> None:
        self._ledger, self._retry, self._link = store.ledger, store.retry, link
        self.room, self._readers = Room(), Room()

    async def receive(self, request: Request, team: list[AgentSpec], until: float) -> list[Attachment]:
        """Raises InvalidAttachment, or Unavailable if they can't be read before `until`, in loop time."""
        files, taken = read_attachments(request.input, team), taken_by(team)
        for number, file in enumerate(files):
            try:
                if file.object is not None:
                    files[number] = await self._patiently(
                        partial(self._find, file, request.tenant, taken), until
                    )
                elif file.data is not None:
                    async with asyncio.timeout_at(until):
                        files[number] = await self._open(file, file.data, request.tenant, taken)
            except ValueError as error:
                raise InvalidAttachment(str(error), number, file.name) from None
            except TimeoutError:
                raise Unavailable("an attachment took too long to read") from None
        return files

    async def keep(self, ticket: Ticket, files: list[Attachment]) -> None:
        """Store the files' bytes, before any record names them."""
        for file in files:
            if file.data is not None:
                await self._retry.call(partial(self._ledger.attach, ticket, file.digest or "", file.data))

    async def read(self, session: str, file: Attachment) -> bytes | None:
        try:
            if name := file.object:
                return await self._patiently(lambda objects: objects.get(name, file.size, file.digest))
            data = await self._retry.call(
                partial(self._ledger.attachment, session, file.digest or "", file.size)
            )
        except LedgerDamaged:
            return None
        except (Unavailable, LedgerUnavailable) as error:
            if isinstance(error, LedgerUnavailable) and not self._retry.waits:
                return (
                    None  # Under `proceed` the turn goes on, and the model is told that the file is missing.
                )
            raise Stop(
                Stopped(reason="error", message=UNREADABLE, transient=True, detail=str(error))
            ) from None
        return data if data is not None and sha256(data).hexdigest() == file.digest else None

    async def _find(self, file: Attachment, tenant: str, taken: list[str], objects: Objects) -> Attachment:
        """Its name may have the tenant in front or not. Either way it is one of that tenant's."""
        name = f"{tenant}/{(file.object or '').removeprefix(f'{tenant}/')}"
        if record := await objects.describe(name):
            check_size(file := replace(file, object=name, size=record["size"], digest=record.get("digest")))
            async with self.room.hold(tenant, file.size):
                if (data := await objects.get(name, file.size, file.digest)) is not None:
                    return await self._open(file, data, tenant, taken)
        raise ValueError(f"the object store {BUCKET} has no {name[:200]!r}")

    async def _open(self, file: Attachment, data: bytes, tenant: str, taken: list[str]) -> Attachment:
        """A replica reads two documents at a time, and tenants take turns."""
        is_document = await in_thread(partial(type_of, data, file.media_type, file.name)) in READ_TYPES
        async with self._readers.hold(tenant, MAX_BYTES // 2 if is_document else 0):
            opened: Attachment = await in_thread(partial(open_attachment, file, data, taken))
            return opened

    async def _patiently(self, call: Callable[[Objects], Awaitable[T]], until: float = float("inf")) -> T:
        loop, fault = asyncio.get_running_loop(), "NATS doesn't answer"
        give_up = min(until, loop.time() + PATIENCE_SECONDS)
        try:
            async with asyncio.timeout_at(until):
                while loop.time() < give_up:
                    try:
                        return await call(Objects(await self._link.connected()))
                    except Denied:
                        raise
                    except Unavailable as error:
                        fault = str(error)
                    await asyncio.sleep(0.25)
        except TimeoutError:
            pass
        raise Unavailable(fault)


@dataclass(slots=True)
class SessionFiles:
    """For one turn. The bytes that came with its request needn't be read back."""

    store: AttachmentStore
    tenant: str
    session: str
    ticket: Ticket | None
    """None if the turn is served with no ledger."""
    received: list[Attachment]

    @property
    def recorded(self) -> tuple[Attachment, ...]:
        return tuple(replace(file, data=None) for file in self.received)

    def room_for(self, size: int) -> AbstractAsyncContextManager[object]:
        return self.store.room.hold(self.tenant, size)

    async def keep(self, attachment: Attachment) -> Attachment:
        sent = (file.data for file in self.received if file.digest == attachment.digest)
        file = replace(attachment, data=next(sent, attachment.data))
        self.received.append(file)
        if self.ticket:
            await self.store.keep(self.ticket, [file])
        return replace(file, data=None)

    async def read(self, attachment: Attachment) -> bytes | None:
        for file in self.received:
            if file.data is not None and file.digest == attachment.digest:
                return file.data
        return await self.store.read(self.session, attachment)
