"""Sets messages aside in their stream, and takes them back.

One that is set aside is unacked, with a delay. To take it back, a replica reads it by its number and heartbeats its
ack subject. A nak would bring it back too, but to any replica, full or not, and would count as a delivery.
"""

import asyncio
import math
import time
from base64 import b64decode
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.link import Link
from aw_bridge.jetstream.topology import Topology, stored_message
from aw_bridge.protocol.frames import Frame
from aw_bridge.worker.acks import Acks, nak
from aw_bridge.worker.slots import MAX_BYTES, Slot, Slots

PULSE_SECONDS = 0.25
_EPOCH = datetime.fromtimestamp(0, UTC)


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
        """Have it handled in the slot. False if the stream no longer has it, and None if it is here already."""
        self.recalling += 1
        try:
            while (held := self._acks.held.get(position)) and held.leaving:
                await asyncio.sleep(0.001)
            frame = None if held else await self._fetch(position, reference.encode())
            if position in self._acks.held:
                return None
            if frame:
                self._hold(frame, slot)
            return frame is not None
        finally:
            self.recalling -= 1

    async def _fetch(self, position: str, ack_subject: bytes) -> Frame | None:
        if not (socket := self._link.socket):
            raise Unavailable("the connection to NATS was lost")
        self._naks.pop(position, None)
        stored_at, _, sequence = position.partition("-")
        await socket.request(
            ack_subject, b"+WPI"
        )  # With no consumer nothing answers, and no ack would count.
        if not (message := await stored_message(socket, self._topology, int(sequence))):
            return None
        microseconds = (datetime.fromisoformat(message["time"]) - _EPOCH) // timedelta(microseconds=1)
        if microseconds != int(stored_at) // 1000:
            return None  # The stream has been made again, and this is another message.
        head, body = (b64decode(message.get(part, "")) for part in ("hdrs", "data"))
        return Frame(message["subject"].encode(), ack_subject, head, body)
