"""Keeps a queue in the ledger for each receiver, and works through it. Any replica sends what any has queued."""

import asyncio
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

import anyio
import structlog

from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_ledger.timers import Alarm, TimerChanges, Wanted
from aw_runtime.core.codec import Unreadable
from aw_runtime.engine.faults import locate
from aw_serve.notifications import contents, sending
from aw_serve.notifications.receivers import Receiver
from aw_serve.record.values import RecordUnavailable
from aw_serve.sessions.names import tag_of
from aw_serve.sessions.store import SessionStore
from aw_serve.telemetry.metrics import Metrics

log = structlog.get_logger()
RETRY_FOR_SECONDS = 86_400
_AT_ONCE, _POLL_SECONDS, _LONGEST_PAUSE = 16, 1, 3600


def pause_after(age: float) -> float | None:
    """The seconds until the next attempt, for a notification of that age. None if it is given up on."""
    return min(max(1, age / 2), _LONGEST_PAUSE) if age < RETRY_FOR_SECONDS else None


class Notifications:
    def __init__(
        self, receivers: Sequence[Receiver], store: SessionStore, console: str, metrics: Metrics
    ) -> None:
        self._receivers, self._store = receivers, store
        self._queues = {each.name: _Queue(each, store, console, metrics) for each in receivers}
        self.kinds = frozenset(kind for each in receivers for kind in each.events)

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            for queue in self._queues.values():
                group.start_soon(queue.run)

    async def add(self, kind: str, name: str, tenant: str, groups: Collection[str] = ()) -> None:
        """Safe to repeat. Raises LedgerUnavailable."""
        for each in dict.fromkeys(each.name for each in self._receivers if each.wants(kind, tenant, groups)):
            await self._queues[each].add(name)

    async def add_letter(self, id_: str, tenant: str, env: str, reason: str, run_id: str) -> None:
        """A letter may be the result of Redis being away, so this doesn't wait for it."""
        name = contents.name_of_letter(
            id_, int(time.time()), tenant=tenant, env=env, reason=reason, run_id=run_id
        )
        try:
            await self.add("dead_letter", name, tenant)
        except LedgerUnavailable:
            self._store.retry.in_background(partial(self.add, "dead_letter", name, tenant))


class _Queue:
    def __init__(self, receiver: Receiver, store: SessionStore, console: str, metrics: Metrics) -> None:
        self._receiver, self._store, self._console = receiver, store, console
        self._timers, self._count = store.ledger.timers_of(f"notify.{receiver.name}"), metrics.notifications
        self._sending: set[str] = set()
        self._settled: dict[str, float | None] = {}
        """What the ledger has yet to hear: when each is due again, or None if it is done."""
        self._woken = asyncio.Event()

    async def add(self, name: str) -> None:
        await self._timers.exchange(TimerChanges(arm=[Alarm("chore", name, int(time.time() * 1000))]))
        self._woken.set()

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            while True:
                self._woken.clear()
                with suppress(LedgerUnavailable, LedgerDamaged):
                    for name in sorted({*await self._exchange()} - self._sending):
                        self._sending.add(name)
                        group.start_soon(self._attempt, name)
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(_POLL_SECONDS, self._store.lease_seconds / 3)):
                        await self._woken.wait()

    async def _exchange(self) -> list[str]:
        settled = dict(self._settled)
        changes = TimerChanges(
            done=[Alarm("chore", name) for name in settled],
            arm=[Alarm("chore", name, int(due * 1000)) for name, due in settled.items() if due],
            held=[Alarm("chore", name) for name in sorted(self._sending)],
            wanted=[Wanted("chore", _AT_ONCE - len(self._sending), int(time.time() * 1000))],
        )
        (given,) = await self._timers.exchange(changes)
        self._settled = {name: due for name, due in self._settled.items() if name not in settled}
        return given

    async def _attempt(self, name: str) -> None:
        try:
            pause = await self._send(name)
        except (LedgerUnavailable, RecordUnavailable, LaterFormat):
            pause = self._store.lease_seconds
        except Exception as error:  # A channel's library may raise anything, and the replica must go on.
            log.error("unexpected error", error=locate(error), receiver=self._receiver.name)
            pause = _LONGEST_PAUSE
        self._sending.remove(name)
        self._settled[name] = pause and time.time() + pause
        self._woken.set()

    async def _send(self, name: str) -> float | None:
        """Returns the seconds until the next attempt, if there is to be one."""
        if not (notification := await self._read(name)):
            return None
        receiver, about = self._receiver, {"receiver": self._receiver.name, "id": notification.id}
        try:
            if receiver.is_webhook:
                await sending.post(receiver.address, receiver.secret, notification)
            else:
                await sending.tell(receiver.address, notification)
        except sending.NotTaken as error:
            if pause := pause_after(time.time() - notification.at):
                log.warning("a notification wasn't taken, and is to be sent again", error=str(error), **about)
            else:
                log.error("a notification wasn't taken for a day, and is dropped", error=str(error), **about)
            self._count.labels("failed" if pause else "dropped").inc()
            return pause
        self._count.labels("sent").inc()
        return None

    async def _read(self, name: str) -> contents.Notification | None:
        """None if the run has been erased."""
        if name.startswith("["):
            return contents.of_letter(name, self._console)
        run_id, stores = name.partition(".")[0], self._store.stores
        with suppress(Unreadable, LedgerDamaged):
            journal = await stores.ledger.journal(tag_of(run_id), run_id) or await stores.recorded_journal(
                run_id
            )
            return contents.of_run(name, journal, self._console)
        return None
