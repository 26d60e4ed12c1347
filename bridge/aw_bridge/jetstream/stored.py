"""Reads stored messages without causing an answer over `max_payload`, at which a leaf node closes its link.

STREAM.MSG.GET answers in base64, which adds a third, so large messages are read through a temporary consumer.
"""

import asyncio
from base64 import b64decode
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from datetime import datetime

from aw_bridge.connection.errors import Denied, Unavailable
from aw_bridge.connection.patience import patience
from aw_bridge.connection.socket import DENIED, REQUEST_TIMEOUT, Socket
from aw_bridge.jetstream.api import ApiError, Json, api, find
from aw_bridge.jetstream.positions import read_ack_subject, read_position
from aw_bridge.protocol.frames import Frame

_ENVELOPE_BYTES = 1024
_PULL = b'{"batch":%d,"expires":30000000000,"idle_heartbeat":50000000}'
"""A heartbeat marks the stream's end. It comes after 50 ms with no message, so a lagging server can catch up.

An expiry can't mark the end: a pull may expire while a slow server loads its message, and nats-server 2.9.10
then drops the pull without a word.
"""
_HEARTBEAT, _EXPIRED, _NO_RESPONDERS = b"100", b"408", b"503"
_BATCH_BYTES = 2**25
"""Half of what a server lets a connection fall behind by."""
_IDLE_NANOSECONDS = 30 * 10**9
"""The server deletes a temporary consumer that has been idle for this long, as when its reader dies."""


@dataclass(frozen=True, slots=True)
class StoredMessage:
    number: int
    time: datetime
    frame: Frame


def is_large(socket: Socket, size: int) -> bool:
    """Whether a message with that many bytes of headers and body is too large for `get_message`."""
    return size * 4 // 3 + _ENVELOPE_BYTES > socket.max_payload


async def get_message(socket: Socket, stream: str, wanted: Json) -> StoredMessage | None:
    """Read a message with STREAM.MSG.GET. The message must be known not to be large."""
    if not (found := await find(socket, f"STREAM.MSG.GET.{stream}", wanted)):
        return None
    message = found["message"]
    head, body = (b64decode(message.get(part, "")) for part in ("hdrs", "data"))
    frame = Frame(message["subject"].encode(), b"", head, body)
    return StoredMessage(message["seq"], datetime.fromisoformat(message["time"]), frame)


async def read_messages(
    socket: Socket, stream: str, subject: str, after: int, *, large: bool, many: bool = False
) -> AsyncGenerator[StoredMessage]:
    """Yield the subject's messages numbered above `after`, oldest first.

    Set `large` if some may be too large for `get_message`; the stream must then not be a work queue. A user that may
    not create a consumer falls back to STREAM.MSG.GET, which works except through a leaf node. With `many`, the
    consumer reads ahead.
    """
    if large:
        with suppress(Denied):
            batch = max(1, _BATCH_BYTES // socket.max_payload) if many else 1
            async with aclosing(_consume(socket, stream, subject, after, batch)) as delivered:
                async for message in delivered:
                    after = message.number
                    yield message
    # A consumer's server may lag, so ask the stream's leader for any later messages.
    while found := await get_message(socket, stream, {"seq": after + 1, "next_by_subj": subject}):
        after = found.number
        yield found


async def first_message(
    socket: Socket, stream: str, subject: str, after: int, *, large: bool
) -> StoredMessage | None:
    async with aclosing(read_messages(socket, stream, subject, after, large=large)) as messages:
        return await anext(messages, None)


async def _consume(
    socket: Socket, stream: str, subject: str, after: int, batch: int
) -> AsyncGenerator[StoredMessage]:
    config: Json = {"deliver_policy": "by_start_sequence", "opt_start_seq": after + 1, "ack_policy": "none"}
    config |= {"inactive_threshold": _IDLE_NANOSECONDS, "mem_storage": True, "num_replicas": 1}
    config |= {} if subject == ">" else {"filter_subject": subject}
    frames, inbox = asyncio.Queue[Frame](), socket.new_inbox()
    if not (
        made := await find(socket, f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": config})
    ):
        return
    pull = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{made['name']}"
    sid = await socket.subscribe(inbox, frames.put_nowait)
    denials = socket.listen(frames.put_nowait, pull.encode())
    due = 0  # How many more messages the last pull may bring

    async def ask() -> Frame:
        nonlocal due
        while True:
            if not due:
                socket.send(pull.encode(), _PULL % batch, reply=inbox.encode())
                due = batch
            frame = await frames.get()
            if frame.is_delivery or frame.status not in (_EXPIRED, _NO_RESPONDERS):
                return frame
            due = 0  # The pull has expired, or the cluster has yet to learn of the consumer.
            await asyncio.sleep(0.01)

    try:
        while True:
            async with patience(REQUEST_TIMEOUT):
                frame = await ask()
            if frame.is_delivery:
                due -= 1
                yield StoredMessage(
                    *read_position(read_ack_subject(frame.reply)[0]), replace(frame, reply=b"")
                )
            elif frame.status != _HEARTBEAT:
                raise (Denied if frame.status == DENIED else Unavailable)(f"NATS refuses {pull}")
            elif frames.empty():  # Otherwise the heartbeat is old, and messages may have followed it.
                return
    except TimeoutError:
        raise Unavailable(f"NATS gave no answer to {pull} in {REQUEST_TIMEOUT} s") from None
    finally:
        socket.send(f"$JS.API.CONSUMER.DELETE.{stream}.{made['name']}".encode(), reply=denials)
        socket.stop_listening(denials)
        socket.unsubscribe(sid)
        socket.forget(sid)


async def stream_with_gaps(socket: Socket, name: str) -> Json | None:
    """Return the stream's info, with the `deleted` numbers in its state if they fit in `max_payload`."""
    if not (stream := await find(socket, call := f"STREAM.INFO.{name}")):
        return None
    size = stream["state"].get("num_deleted", 0) * len(f"{stream['state']['last_seq']},")
    # nats-server 2.9 needs the list most, to discard stale acks, and its leaf links survive an answer of any size.
    fits = socket.server_version < (2, 10) or not is_large(socket, size)
    return await find(socket, call, {"deleted_details": True}) if size and fits else stream


async def is_gone(socket: Socket, name: str, position: str) -> bool:
    """Whether the stream is known to no longer hold the message. The message itself isn't read."""
    number = read_position(position)[0]
    if not (stream := await stream_with_gaps(socket, name)):
        return True
    state = stream["state"]
    in_range = state["messages"] and state["first_seq"] <= number <= state["last_seq"]
    return not in_range or number in (state.get("deleted") or ())


async def delete_message(socket: Socket, stream: str, number: int) -> bool:
    """Delete a message that has been read, and overwrite it. Return False if it was already gone.

    Never guess the number: in a cluster, one past the stream's last makes the stream reset itself again and again.
    """
    try:
        await api(socket, f"STREAM.MSG.DELETE.{stream}", {"seq": number})
    except ApiError:
        if await get_message(socket, stream, {"seq": number}):
            raise
        return False
    return True
