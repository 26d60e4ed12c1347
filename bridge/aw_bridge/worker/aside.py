"""Sets messages aside in their stream, and takes them back.

One that is set aside is unacked, with a delay. To take it back, a replica reads it by its number and heartbeats its
ack subject. A nak would bring it back too, but to any replica, full or not, and would count as a delivery.
So only a message that is too large to read comes back by a nak. A full replica that gets it sets it aside again.
"""

import asyncio
import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.positions import read_ack_subject, read_position
from aw_bridge.jetstream.stored import get_message, is_gone, is_large
from aw_bridge.jetstream.topology import Topology
from aw_bridge.protocol.frames import Frame
from aw_bridge.worker.acks import Acks, nak
from aw_bridge.worker.delivery import Delivery
from aw_bridge.worker.slots import MAX_BYTES, Slot, Slots

PULSE_SECONDS = 0.25
REDELIVERY_SECONDS, LONGEST_REDELIVERY = 0.03, 1
"""How long a slot is kept for a large message, which may go to another replica.

The first is multiplied by the message's deliveries so far, so that a slow link comes to have time enough.
"""
_SIZE = re.compile(r"\.0(\d+)$")


def reference_to(delivery: Delivery) -> str:
    """The delivery's ack subject, with a 0 and its size as the last token. The server ignores that token."""
    frame = delivery.frame
    return f"{delivery.ack_subject.decode().rpartition('.')[0]}.0{len(frame.head) + len(frame.body)}"


class AsideMessages:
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
        """There is a queue, and fairness is on."""
        self._taking = taking
        self.recalling = 0
        self._link, self._topology, self._acks, self._slots, self._hold = link, topology, acks, slots, hold
        self._loop = asyncio.get_running_loop()
        self._naks: dict[str, tuple[bytes, float]] = {}
        self._has_naks = asyncio.Event()
        self._expected: dict[str, tuple[Slot, asyncio.Future[bool]]] = {}

    @property
    def open(self) -> bool:
        """The replica is taking requests."""
        return self._taking()

    @property
    def room(self) -> int:
        """How many may be recalled now. Each may be as large as the server allows."""
        if not (self.possible and self.open and (socket := self._link.socket)):
            return 0
        most = math.ceil((MAX_BYTES - self._slots.bytes) / socket.max_payload) - self.recalling
        return max(0, min(self._slots.free, most))

    async def keep_sending_naks(self) -> None:
        """Until cancelled.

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

    async def recall(self, position: str, reference: str, slot: Slot) -> bool | None:
        """Have it handled in the slot. False if the stream no longer has it, and None if it is handled otherwise."""
        self.recalling += 1
        try:
            while (held := self._acks.held.get(position)) and held.leaving:
                await asyncio.sleep(0.001)
            if held:
                return None
            if not (socket := self._link.socket):
                raise Unavailable("the connection to NATS was lost")
            if (size := _SIZE.search(reference)) and not is_large(socket, int(size[1])):
                frame = await self._fetch(socket, position, reference.encode())
                if position in self._acks.held:
                    return None
                if frame:
                    self._hold(frame, slot)
                return frame is not None
        finally:
            self.recalling -= 1
        if await self._redeliver(position, reference, slot):
            return True
        return False if await is_gone(socket, self._topology.stream, position) else None

    def slot_kept_for(self, position: str) -> Slot | None:
        """For a message that has just been delivered. The caller must close the slot."""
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
        try:
            await self.send_naks()
            deliveries = read_ack_subject(reference.encode())[1]
            await asyncio.wait([arrived], timeout=min(REDELIVERY_SECONDS * deliveries, LONGEST_REDELIVERY))
        finally:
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
