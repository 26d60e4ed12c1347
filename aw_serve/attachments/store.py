"""Receives a request's attachments, and gives their bytes to the turns of its session."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import TypeVar
from weakref import WeakValueDictionary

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
from aw_runtime.documents.attachments import READ_TYPES, open_as, type_of
from aw_runtime.engine.usercode import in_thread
from aw_serve.attachments.budget import ByteBudget
from aw_serve.sessions.store import SessionStore

T = TypeVar("T")
UNREADABLE = "The attachments can't be read right now. Please try again later."
_RETRY_SECONDS = 20


class AttachmentStore:
    def __init__(self, store: SessionStore, link: Link) -> None:
        self._ledger, self._retry, self._link = store.ledger, store.retry, link
        self.budget = ByteBudget()
        self._reading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def receive(self, request: Request, team: list[AgentSpec], until: float) -> list[Attachment]:
        """Check and convert the request's attachments.

        Raises InvalidAttachment, or Unavailable if they can't be read before `until`, which is in loop time.
        """
        files, accepted = read_attachments(request.input, team), taken_by(team)
        for number, file in enumerate(files):
            try:
                if file.object is not None:
                    files[number] = await self._with_retries(
                        partial(self._fetch_object, file, request.tenant, accepted), until
                    )
                elif file.data is not None:
                    async with asyncio.timeout_at(until):
                        files[number] = await self._open(file, file.data, request.tenant, accepted)
            except ValueError as error:
                raise InvalidAttachment(str(error), number, file.name) from None
            except TimeoutError:
                raise Unavailable("an attachment took too long to read") from None
        return files

    async def keep(self, ticket: Ticket, files: list[Attachment]) -> None:
        """Store the files' bytes in the ledger. Call this before writing any record that names them."""
        for file in files:
            if file.data is not None:
                await self._retry.call(partial(self._ledger.attach, ticket, file.digest or "", file.data))

    async def read(self, session: str, file: Attachment, hand_back: Callable[[], None]) -> bytes | None:
        try:
            if name := file.object:
                return await self._with_retries(lambda objects: objects.get(name, file.size, file.digest))
            data = await self._retry.call_or_hand_back(
                partial(self._ledger.attachment, session, file.digest or "", file.size), hand_back=hand_back
            )
        except (LedgerDamaged, LedgerUnavailable):
            return None  # The turn goes on, and the model is told that the file is missing.
        except Unavailable as error:
            raise Stop(
                Stopped(reason="error", message=UNREADABLE, transient=True, detail=str(error))
            ) from None
        return data if data is not None and sha256(data).hexdigest() == file.digest else None

    async def _fetch_object(
        self, file: Attachment, tenant: str, accepted: list[str], objects: Objects
    ) -> Attachment:
        """Fetch and open a file from the object store. The name is always looked up under the tenant's prefix."""
        name = f"{tenant}/{(file.object or '').removeprefix(f'{tenant}/')}"
        if record := await objects.describe(name):
            check_size(file := replace(file, object=name, size=record["size"], digest=record.get("digest")))
            async with self.budget.hold(tenant, file.size):
                if (data := await objects.get(name, file.size, file.digest)) is not None:
                    return await self._open(file, data, tenant, accepted)
        raise ValueError(f"the object store {BUCKET} has no {name[:200]!r}")

    async def _open(self, file: Attachment, data: bytes, tenant: str, accepted: list[str]) -> Attachment:
        """Open a file. The runtime's readers are few, so each tenant may use only one of them at a time."""
        media_type = await in_thread(partial(type_of, data, file.media_type, file.name))
        lock = self._reading.setdefault(tenant, asyncio.Lock())
        async with lock if media_type in READ_TYPES else nullcontext():
            opened: Attachment = await in_thread(partial(open_as, media_type, file, data, accepted))
            return opened

    async def _with_retries(self, call: Callable[[Objects], Awaitable[T]], until: float = float("inf")) -> T:
        """Call the object store, and retry while NATS is unavailable."""
        loop, fault = asyncio.get_running_loop(), "NATS doesn't answer"
        give_up = min(until, loop.time() + _RETRY_SECONDS)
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
    """The attachments that one turn can read. Bytes that came with its request are served from memory."""

    store: AttachmentStore
    tenant: str
    session: str
    ticket: Ticket | None
    """The turn's ticket in the ledger, or None if it is served with no ledger."""
    received: list[Attachment]
    hand_back: Callable[[], None] = lambda: None
    """Interrupts the turn and leaves its run unfinished, for the next delivery."""

    @property
    def recorded(self) -> tuple[Attachment, ...]:
        return tuple(replace(file, data=None) for file in self.received)

    def room_for(self, size: int) -> AbstractAsyncContextManager[object]:
        return self.store.budget.hold(self.tenant, size)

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
        return await self.store.read(self.session, attachment, self.hand_back)
