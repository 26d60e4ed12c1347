"""Turns the messages that arrive into deliveries, and has each handled in a task of its own."""

import asyncio
import math
import secrets
import time
from collections.abc import Awaitable, Callable

from aw_bridge.jetstream.positions import read_ack_subject
from aw_bridge.jetstream.topology import Queue
from aw_bridge.protocol.frames import Frame
from aw_bridge.protocol.requests import REQUEST_SUFFIX, Request, read_request
from aw_bridge.worker.acks import Acks, HeldMessage
from aw_bridge.worker.delivery import Delivery
from aw_bridge.worker.outbox import Outbox
from aw_bridge.worker.slots import MAX_BYTES, Slot, Slots

Handle = Callable[[Delivery], Awaitable[None]]


class Intake:
    handle: Handle

    def __init__(self, slots: Slots, acks: Acks, outbox: Outbox, on_stale: Callable[[], None]) -> None:
        self.queue: Queue | None = None
        self.tasks: dict[str, asyncio.Task[None]] = {}
        self._slots, self._acks, self._outbox, self._on_stale = slots, acks, outbox, on_stale
        self._loop = asyncio.get_running_loop()
        self._last_arrival, self._suffix = 0, secrets.token_hex(4)

    def read_ack_subject(self, subject: bytes) -> tuple[str, int]:
        """A message's position and its deliveries. One by the consumer's predecessor counts too."""
        position, count = read_ack_subject(subject)
        inherited = self.queue and int(position[20:]) <= self.queue.inherited_until
        return position, count + bool(inherited)

    def from_stream(self, frame: Frame, slot: Slot | None, *, recalled: bool = False) -> None:
        position, count = self.read_ack_subject(frame.reply)
        if held := self._acks.held.get(position):  # Our heartbeats were missed, or the consumer is new.
            held.deliveries, held.deliveries_here, held.exposed = count, held.deliveries_here + 1, True
            held.ack_subject = held.ack_subject if held.leaving else frame.reply
            return
        held = self._acks.held[position] = HeldMessage(
            position, frame.reply, len(frame.head) + len(frame.body), count
        )
        stored = int(position[:19]) / 1e9
        # A message that is older than the consumer gets a head start, so that its fence goes on growing.
        head_start = max(0, math.ceil((self.queue.consumer_created - stored) * 1000)) if self.queue else 0
        self._start(
            frame, held, slot, fence=head_start + count, age=max(0, time.time() - stored), recalled=recalled
        )

    def from_core(self, frame: Frame) -> None:
        self._last_arrival = max(time.time_ns(), self._last_arrival + 1)
        self._start(frame, HeldMessage(f"{self._last_arrival:019}-{self._suffix}", b"", 0), None)

    def _start(
        self,
        frame: Frame,
        message: HeldMessage,
        slot: Slot | None,
        *,
        fence: int = 1,
        age: float = 0,
        recalled: bool = False,
    ) -> None:
        in_stream, stored_at = bool(message.ack_subject), self._loop.time() - age
        request = _read(frame, b"" if in_stream else frame.reply)
        slot = slot or Slot(
            self._slots, request.tenant, wants=self._slots.bytes < MAX_BYTES or not self.queue
        )
        slot.resize(request.weight)
        delivery = Delivery(
            request=request,
            frame=frame,
            message=message,
            slot=slot,
            in_stream=in_stream,
            fence=fence,
            recalled=recalled,
            stored_at=stored_at,
            deadline=math.inf if request.deadline_ms is None else stored_at + request.deadline_ms / 1000,
            acks=self._acks,
            outbox=self._outbox,
            on_stale=self._on_stale,
        )
        self.tasks[message.position] = self._loop.create_task(self._handle(delivery))

    async def _handle(self, delivery: Delivery) -> None:
        """The slot is kept until the ack, so that a slow server can't make answered requests pile up here."""
        try:
            await self.handle(delivery)
        finally:
            delivery.slot.close()
            self._acks.held.pop(delivery.message.position, None)
            del self.tasks[delivery.message.position]


def _read(frame: Frame, native_reply: bytes) -> Request:
    try:
        request = read_request(frame, native_reply)
    except Exception as error:
        request = Request([], fault=f"The request can't be read ({type(error).__name__}).")
    if not frame.subject.endswith(REQUEST_SUFFIX):
        request.fault, request.reply_to = "The subject is not one for requests.", b""
    return request
