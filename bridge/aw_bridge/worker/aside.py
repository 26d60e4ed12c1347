"""Sets messages aside in their stream, and takes them back.

A message that is set aside is unacked, with a delay. To take it back, a replica reads it by its number and
heartbeats its ack subject. A nak would bring it back too, but to any replica, full or not, and would count as a
delivery. So only a message that is too large to read comes back by a nak. A full replica that gets it sets it aside
again.
"""

import asyncio
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.positions import read_ack_subject, read_position
from aw_bridge.jetstream.stored import get_message, is_gone, is_large
from aw_bridge.jetstream.topology import Topology
from aw_bridge.protocol.frames import Frame
from aw_bridge.worker.acks import Acks, nak
from aw_bridge.worker.slots import MAX_BYTES, Slot, Slots

PULSE_SECONDS = 0.25
REDELIVERY_SECONDS, LONGEST_REDELIVERY = 0.03, 1
"""How long a slot is kept for a large message, which may go to another replica.

The first is multiplied by the message's deliveries so far, so that a slow link comes to have time enough.
"""
_SIZE = re.compile(r"\.0(\d+)$")

Recall = Literal["recalled", "gone", "elsewhere"]
"""The message is being handled in the slot; the stream no longer has it; it is handled some other way."""


class AsideMessages:
    """`hold` has a recalled message handled, and `taking` says whether the replica is taking requests."""

    def __init__(
        self,
        link: Link,
        topology: Topology,
        acks: Acks,
        slots: Slots,
        hold: Callable[[Frame, Slot], None],
        taking: Callable[[], bool],
    ) -> None:
        self.possible = False
        """Set once the queue has been found. In core mode there is none."""
        self.recalling = 0
        self._link, self._topology, self._acks, self._slots = link, topology, acks, slots
        self._hold, self._taking = hold, taking
        self._loop = asyncio.get_running_loop()
        self._naks: dict[str, tuple[bytes, float]] = {}
        self._has_naks = asyncio.Event()
        self._expected: dict[str, tuple[Slot, asyncio.Future[bool]]] = {}

    @property
    def can_recall(self) -> bool:
        return self.possible and self._taking()

    @property
    def room(self) -> int:
        """How many messages may be recalled now. Each may be as large as the server allows."""
        if not (self.can_recall and (socket := self._link.socket)):
            return 0
        most = math.ceil((MAX_BYTES - self._slots.bytes) / socket.max_payload) - self.recalling
        return max(0, min(self._slots.free, most))

    def reference_to(self, position: str) -> str | None:
        """What takes a held message back, if the stream has it.

        That is its ack subject, with a 0 and its size in place of the last token, which the server ignores.
        """
        if not ((held := self._acks.held.get(position)) and held.ack_subject):
            return None
        return f"{held.ack_subject.decode().rpartition('.')[0]}.0{held.size}"

    @contextmanager
    def leaving(self, position: str) -> Iterator[None]:
        """Marks a message while it is being set aside. Another replica may recall it even if that seems to fail."""
        held = self._acks.held[position]
        held.leaving = held.exposed = True
        try:
            yield
        finally:
            held.leaving = False

    def let_go(self, position: str) -> None:
        """Stop heartbeating a held message, now that it is set aside."""
        self._acks.held[position].ack_subject = b""

    async def keep_sending_naks(self) -> None:
        """Run until cancelled.

        After each delayed nak, nats-server puts off all redeliveries for 10 ms, and then looks at every unacked
        message. So those naks go in pulses, which the replicas' clocks keep in step.
        """
        while await self._has_naks.wait():
            period = min(PULSE_SECONDS, self._acks.ack_wait / 4)
            await asyncio.sleep(period - time.time() % period)
            await self.send_naks()

    def postpone(self, position: str, reference: str, seconds: float) -> None:
        """Have the message come back in that time. If this is lost, it only comes back sooner."""
        if (held := self._acks.held.get(position)) and held.ack_subject:
            return
        if abs(seconds - self._acks.ack_wait) < 0.002 and (socket := self._link.socket):
            self._naks.pop(position, None)
            socket.send(reference.encode(), b"+WPI")
        else:
            self._naks[position] = reference.encode(), self._loop.time() + seconds
            self._has_naks.set()

    async def send_naks(self) -> None:
        def words() -> Iterator[tuple[str, bytes, bytes]]:
            naks, self._naks = self._naks, {}
            self._has_naks.clear()
            for position, (subject, due) in naks.items():
                if position not in self._acks.held:
                    yield position, subject, nak(due - self._loop.time())

        if self._naks:
            await self._acks.send_all(words)
        else:
            self._has_naks.clear()

    async def recall(self, position: str, reference: str, slot: Slot) -> Recall:
        self.recalling += 1
        try:
            while (held := self._acks.held.get(position)) and held.leaving:
                await asyncio.sleep(0.001)
            if held:
                return "elsewhere"
            if not (socket := self._link.socket):
                raise Unavailable("the connection to NATS was lost")
            if (size := _SIZE.search(reference)) and not is_large(socket, int(size[1])):
                frame = await self._fetch(socket, position, reference.encode())
                if position in self._acks.held:
                    return "elsewhere"
                if frame:
                    self._hold(frame, slot)
                return "recalled" if frame else "gone"
        finally:
            self.recalling -= 1
        if await self._redeliver(position, reference, slot):
            return "recalled"
        return "gone" if await is_gone(socket, self._topology.stream, position) else "elsewhere"

    def slot_kept_for(self, position: str) -> Slot | None:
        """The slot that awaits a large message which has just been delivered. The caller must close it."""
        if position not in self._expected:
            return None
        slot, arrived = self._expected.pop(position)
        arrived.set_result(True)
        return slot

    async def _redeliver(self, position: str, reference: str, slot: Slot) -> bool:
        """Whether the message came to this replica, and has the slot."""
        self.postpone(position, reference, 0)
        if position in self._expected or not slot.held:
            await self.send_naks()
            return False
        arrived: asyncio.Future[bool] = self._loop.create_future()
        self._expected[position] = slot, arrived
        self._slots.awaiting += 1
        try:
            await self.send_naks()
            self._slots.on_room()
            deliveries = read_ack_subject(reference.encode())[1]
            await asyncio.wait([arrived], timeout=min(REDELIVERY_SECONDS * deliveries, LONGEST_REDELIVERY))
        finally:
            self._slots.awaiting -= 1
            if not arrived.done():
                del self._expected[position]
        return arrived.done()

    async def _fetch(self, socket: Socket, position: str, ack_subject: bytes) -> Frame | None:
        self._naks.pop(position, None)
        number, stored_at = read_position(position)
        # With no consumer nothing answers, and no ack would count.
        await socket.request(ack_subject, b"+WPI")
        message = await get_message(socket, self._topology.stream, {"seq": number})
        if not message or message.time != stored_at:
            return None  # With another time, the stream has been made again, and this is another message.
        return replace(message.frame, reply=ack_subject)
