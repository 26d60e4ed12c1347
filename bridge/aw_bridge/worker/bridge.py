"""A replica's side of NATS: it stays connected, sets up the streams, and takes requests while it is open."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial

import anyio
import structlog

from aw_bridge.connection.access import NatsAccess
from aw_bridge.connection.errors import Denied, Unavailable
from aw_bridge.connection.link import Link, connect
from aw_bridge.connection.patience import patience
from aw_bridge.connection.roll_call import Standing, answer_roll_calls, call_roll
from aw_bridge.connection.socket import Socket
from aw_bridge.jetstream.consumer import limits_of
from aw_bridge.jetstream.dead_letters import ensure_dead_letters
from aw_bridge.jetstream.stored import get_message
from aw_bridge.jetstream.topology import (
    Queue,
    Topology,
    consumer_fault,
    ensure_audit,
    ensure_queue,
    ensure_results,
    find_consumer,
)
from aw_bridge.protocol.frames import Frame
from aw_bridge.worker.acks import Acks
from aw_bridge.worker.announcements import Announcements
from aw_bridge.worker.aside import AsideMessages
from aw_bridge.worker.intake import Handle, Intake
from aw_bridge.worker.outbox import Outbox
from aw_bridge.worker.presence import Coexistence, Presence
from aw_bridge.worker.pull import Pull
from aw_bridge.worker.slots import Slots
from aw_bridge.worker.stale_acks import clear_stale_acks

log = structlog.get_logger()
DENIAL_SECONDS = 30
"""How long a denied pull or response counts as a fault."""
_NO_SEQUENCE = 10**18


class Bridge:
    def __init__(
        self, access: NatsAccess, topology: Topology, concurrency: int, name: str, coexistence: Coexistence
    ) -> None:
        self.slots = Slots(concurrency)
        self._access, self._topology = access, topology
        self._presence = Presence(topology, name, coexistence, self._stop_taking)
        self.link = Link(access)
        self.announcements = Announcements(self.link, topology.news, topology.feeds)
        self.outbox = Outbox(self.link, topology)
        self._loop = asyncio.get_running_loop()
        self._acks = Acks(self.link, topology)
        self._intake = Intake(self.slots, self._acks, self.outbox, self._retake)
        hold_recalled = partial(self._intake.from_stream, recalled=True)
        self.aside = AsideMessages(
            self.link, topology, self._acks, self.slots, hold_recalled, lambda: self.taking
        )
        self._pull: Pull | None = None
        self._core: dict[str, int] = {}
        self._fault: str | None = "not yet subscribed"
        self._denial, self._denial_until = "", 0.0
        self._opened = asyncio.Event()
        self._interrupted = asyncio.Event()
        self._caught_up = self._seen_until = self._redelivering_from = 0.0

    @property
    def ack_wait(self) -> float:
        return self._acks.ack_wait

    @property
    def behind(self) -> float:
        """Seconds since the queue was last seen to hold no redelivery."""
        return self._loop.time() - self._caught_up if self._topology.jetstream else 0

    @property
    def seen_until(self) -> float:
        """Requests that were stored before this time, in seconds since the epoch, have been delivered."""
        return self._seen_until if self._topology.jetstream else math.inf

    @property
    def taking(self) -> bool:
        return self._opened.is_set() and self._presence.may_serve and self.link.socket is not None

    async def run(self, handle: Handle, standing: Callable[[], Awaitable[Standing]]) -> None:
        """Stay connected until cancelled. Nothing is taken before `open`."""
        self._intake.handle, self._standing = handle, standing
        try:
            await self.link.run(self._serve)
        finally:
            for task in self._intake.tasks.values():
                task.cancel()

    async def stand_in(self) -> None:
        """Keep what the replica holds, from another thread and its own connection, until cancelled."""
        while True:
            async with aclosing(await connect(self._access)) as socket:
                await self._presence.stand_in(socket)
                await self._acks.stand_in(socket)

    def open(self) -> None:
        self._opened.set()

    def close(self) -> None:
        """Take nothing more, unless opened again."""
        self._opened.clear()
        self._stop_taking()

    def _stop_taking(self) -> None:
        self._retake()
        while self._core and (socket := self.link.socket):
            socket.unsubscribe(self._core.popitem()[1])

    async def has_healthy_peer(self) -> bool:
        if socket := self.link.socket:
            async with aclosing(call_roll(socket, self._topology.roll_call, 0.75)) as answers:
                async for standing in answers:
                    if standing.healthy:
                        return True
        return False

    def _retake(self) -> None:
        """End the pull, so that the queue is looked at again."""
        self._interrupted.set()
        if self._pull:
            self._pull.stop()

    async def settled(self) -> None:
        """Return once nothing is held, nothing is on its way here, and the server has our last ack."""
        while True:
            while self._intake.tasks:
                await asyncio.wait(self._intake.tasks.values())
            await asyncio.sleep(0.01)  # The pull has to be withdrawn first.
            if socket := self.link.socket:
                await self.aside.send_naks()
                await socket.confirm()
            if not self._intake.tasks and not self.aside.recalling:
                return

    async def faults(self) -> list[str]:
        """What keeps us from serving, found by a real round trip."""
        socket = self.link.socket
        if not socket:
            return [self.link.fault]
        try:
            if self._topology.jetstream:
                if fault := await self._queue_fault(socket):
                    return [self._fault or fault]
            else:
                async with patience(2):
                    await socket.confirm()
        except (Unavailable, TimeoutError) as error:
            return [self._fault or str(error) or "NATS doesn't answer"]
        denial = self._denial if self._loop.time() < self._denial_until else None
        return [
            fault
            for fault in (self._fault, denial, self.outbox.results.fault, self.outbox.audit.fault)
            if fault
        ]

    async def _queue_fault(self, socket: Socket) -> str | None:
        if not (consumer := await find_consumer(socket, self._topology)):
            self._retake()
            return f"the consumer {self._topology.consumer} is missing"
        async with patience(2):
            lacking = await self._lacking_permission(socket)
        if lacking or limits_of(consumer):
            self._retake()
        return consumer_fault(consumer) or lacking

    async def _serve(self, socket: Socket) -> None:
        self._core, self._fault = {}, "not yet subscribed"
        socket.on_denied = self._on_denied
        async with anyio.create_task_group() as group:
            group.start_soon(self._acks.heartbeat, socket)
            group.start_soon(self._answer_roll_calls, socket)
            group.start_soon(self._be_present, socket)
            group.start_soon(self.announcements.listen, socket)
            group.start_soon(self.aside.keep_sending_naks)
            while not socket.closed.is_set():
                try:
                    await self._take(socket, await self._prepare(socket))
                except Unavailable as error:
                    if str(error) != self._fault:
                        log.warning("can't take requests", error=str(error))
                    self._fault = str(error)
                    if isinstance(error, Denied):
                        await asyncio.sleep(1)  # The server logs each try.
                await asyncio.sleep(0.25)

    def _on_denied(self, subject: bytes) -> None:
        """nats-py gives the subject in lower case. A denial of a caller's own reply subject is no fault of ours."""
        if subject.startswith(b"$js.ack."):
            self._retake()
        elif denied := [ours for ours in self._topology.published if ours.lower().encode() == subject]:
            self._denial = f"NATS denies publishing to {denied[0]}"
            self._denial_until = self._loop.time() + DENIAL_SECONDS

    async def _answer_roll_calls(self, socket: Socket) -> None:
        with suppress(Unavailable):
            await answer_roll_calls(socket, self._topology.roll_call, self._standing)

    async def _be_present(self, socket: Socket) -> None:
        with suppress(Unavailable):
            await self._presence.run(socket)

    async def _prepare(self, socket: Socket) -> Queue | None:
        while not self._presence.may_serve:
            if self._presence.fault:
                raise Unavailable(self._presence.fault)
            await asyncio.sleep(0.02)
        queue = await ensure_queue(socket, self._topology) if self._topology.jetstream else None
        await ensure_results(socket, self._topology)
        await ensure_audit(socket, self._topology)
        if not queue:
            return None
        self._intake.queue, self._acks.ack_wait = queue, queue.ack_wait
        self._acks.saw_stream(socket, queue.created)
        try:
            await ensure_dead_letters(socket, self._topology)
        except Unavailable as error:
            log.warning("can't create the stream for dead letters", error=str(error))
        if fault := await self._lacking_permission(socket):
            raise Denied(fault)
        self.aside.possible = True
        return queue

    async def _lacking_permission(self, socket: Socket) -> str | None:
        """With no acks, a request would be answered again and again. With no reads, none could be set aside."""
        try:
            await get_message(socket, self._topology.stream, {"seq": _NO_SEQUENCE})
        except Denied as error:
            return f"{error}: grant that"
        return await self._acks.denied(socket)

    async def _take(self, socket: Socket, queue: Queue | None) -> None:
        await self._opened.wait()
        if not self._presence.may_serve:
            return
        self._interrupted.clear()
        subjects = queue.uncovered if queue else self._topology.subjects
        for subject in [subject for subject in self._core if subject not in subjects]:
            socket.unsubscribe(self._core.pop(subject))
        for subject in [subject for subject in subjects if subject not in self._core]:
            self._core[subject] = await socket.subscribe(
                subject, self._intake.from_core, self._topology.consumer
            )
            if queue:
                log.warning(
                    "the queue doesn't cover this subject, so it is served in core mode", subject=subject
                )
        if subjects and not await socket.confirm():  # Until the server has them, what is published is lost.
            raise Unavailable("the connection to NATS was lost")
        if self._fault:
            log.info("serving", subjects=self._topology.subjects, mode="jetstream" if queue else "core")
        self._fault = None
        if not self.taking:
            self._stop_taking()
        elif queue is None:
            await self._interrupted.wait()
        else:
            self._pull = Pull(
                socket,
                self._topology,
                queue,
                self.slots,
                self._on_pulled,
                self._catch_up,
                self._acks.pull_withdrawn,
            )
            # A server that has just started, or become the leader, may go an `ack_wait` before it redelivers.
            self._redelivering_from = self._loop.time() + queue.ack_wait + 0.5
            self.announcements.on_backlog()
            clearing = asyncio.create_task(clear_stale_acks(socket, self._topology))
            try:
                await self._pull.run()
            finally:
                clearing.cancel()
            await self._acks.look()

    def _catch_up(self, until: float | None = None) -> None:
        self._seen_until = until or time.time()
        if (now := self._loop.time()) > self._redelivering_from:
            self._caught_up = now

    def _on_pulled(self, frame: Frame) -> None:
        position, count = self._intake.read_ack_subject(frame.reply)
        self._acks.last_subject = frame.reply
        if count == 1:  # Redeliveries go first, so none is waiting.
            self._catch_up(int(position[:19]) / 1e9)
        self._intake.from_stream(
            frame, None if position in self._acks.held else self.aside.slot_kept_for(position)
        )
