"""A standing pull on the consumer, sized to the replica's free slots and to the bytes that it holds."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress

from aw_bridge.connection.patience import patience
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.topology import Queue, Topology
from aw_bridge.protocol.frames import Frame
from aw_bridge.worker.slots import MAX_BYTES, Slots

EXPIRES = 10
HEARTBEAT = 0.5
SILENCE = 2
LOOK_AHEAD = 128
"""With fairness on, a replica pulls so many more than it has slots for, to find other tenants' requests."""


class Pull:
    """A pull lasts until the server stops honouring it."""

    def __init__(
        self,
        socket: Socket,
        topology: Topology,
        queue: Queue,
        slots: Slots,
        on_message: Callable[[Frame], None],
        on_empty: Callable[[], None],
        on_withdrawn: Callable[[], None],
    ) -> None:
        self._socket, self._queue, self._slots = socket, queue, slots
        self._on_message, self._on_empty, self._on_withdrawn = on_message, on_empty, on_withdrawn
        self._subject = topology.pull.encode()
        self._look_ahead = LOOK_AHEAD if topology.fair else 0
        self._inbox = socket.new_inbox()
        expires = min(EXPIRES, queue.max_expires or EXPIRES)
        self._terms = b'"expires":%d,"idle_heartbeat":%d' % (expires * 1e9, min(HEARTBEAT, expires / 3) * 1e9)
        self._loop = asyncio.get_running_loop()
        self._over = asyncio.Event()
        self._sid: int | None = None
        self._owed = 0
        """Messages that have been asked for, and have yet to arrive."""
        self._heard = True
        self._due = False

    async def run(self) -> None:
        self._sid = await self._socket.subscribe(self._inbox, self._on_frame)
        self._slots.on_room = self._schedule
        self._schedule()
        try:
            # A deleted consumer, or one with a new leader, may just fall silent.
            while (self._heard or not self._owed) and not self._over.is_set():
                self._heard = not self._owed
                with suppress(TimeoutError):
                    async with patience(SILENCE):
                        await self._over.wait()
        finally:
            self.stop()

    def stop(self) -> None:
        self._over.set()
        sid, self._sid = self._sid, None
        if sid is not None:
            self._socket.unsubscribe(sid)
            self._loop.call_later(60, self._socket.forget, sid)
            self._on_withdrawn()

    def _room(self) -> int:
        """Any message that is asked for may be as large as the server allows."""
        slots = self._slots
        held_bytes = slots.unsorted_bytes + (0 if self._look_ahead else slots.bytes)
        fitting = math.ceil((MAX_BYTES - held_bytes) / self._socket.max_payload)
        return min(slots.free + slots.awaiting + self._look_ahead - slots.unsorted, fitting)

    def _schedule(self) -> None:
        if not self._due:
            self._due = True
            self._loop.call_soon(self._top_up)

    def _top_up(self) -> None:
        self._due = False
        if (room := self._room()) >= 2 * self._owed:
            self._ask(room - self._owed)

    def _ask(self, batch: int) -> None:
        batch = min(batch, self._queue.max_batch or batch)
        if batch > 0 and not self._over.is_set():
            self._owed += batch
            self._socket.send(
                self._subject, b'{"batch":%d,%b}' % (batch, self._terms), reply=self._inbox.encode()
            )

    def _on_frame(self, frame: Frame) -> None:
        self._heard = True
        if frame.is_delivery:
            self._owed = max(0, self._owed - 1)
            self._on_message(frame)
        elif frame.status == b"100":
            self._on_empty()
        elif frame.status == b"408":
            self._on_empty()
            self._owed = max(0, self._owed - int(frame.headers.get(b"nats-pending-messages", self._owed)))
        else:
            self._over.set()
        self._schedule()
