"""Gets a dispatch its session's lease, in its turn, or else a verdict."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from aw_bridge.worker.delivery import Abandon
from aw_ledger.ledger import Begun, Claim, Held, LedgerUnavailable, Mode, Stored, Wait
from aw_runtime.engine.timers import Timeout
from aw_serve.dispatch.scheduler import Place, Scheduler
from aw_serve.dispatch.verdicts import FORGOTTEN, OutOfTime, PutBack, Refuse, Verdict
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.retry import RETRY_SECONDS
from aw_serve.sessions.store import SessionStore

SUSPECT_CRASHES = 2
PUT_BACK_SECONDS = 1


@dataclass(frozen=True, slots=True)
class Unrecorded:
    """The ledger is away and the policy is to proceed. The dispatch has a slot, and no lease."""


Admitted = Lease | Unrecorded | Verdict


class Queue(Protocol):
    """What tells whether a message may yet come back."""

    @property
    def ack_wait(self) -> float: ...

    @property
    def behind(self) -> float: ...


class Admission:
    def __init__(
        self, store: SessionStore, scheduler: Scheduler, queue: Queue, clock: Callable[[], float]
    ) -> None:
        self._store, self._retry, self._scheduler = store, store.retry, scheduler
        self._queue, self._clock = queue, clock
        self._loop = asyncio.get_running_loop()

    async def admit(self, place: Place, turns: int) -> Admitted:
        """A lease comes with the session's last `turns` turns."""
        cutoff = place.dispatch.cutoff
        if self._clock() < cutoff:
            try:
                with Timeout(self._loop, cutoff):
                    return await self._wait(place, turns)
            except TimeoutError:
                pass
            finally:
                place.stop_waiting()
        return await self._last_look(place)

    async def _wait(self, place: Place, turns: int) -> Admitted:
        slot, suspect = place.dispatch.delivery.slot, False
        ahead, moved_at = -1, 0.0
        while not self._scheduler.closing and self._retry.giving_way_since is None:
            if earlier := place.held_up_by(stalled_too=self._retry.waits):
                place.stalled = True
                if earlier.barrier or not earlier.dispatch.delivery.slot.held:
                    slot.give_back()  # Other sessions can be served.
                if not place.may_wait():
                    return PutBack(PUT_BACK_SECONDS)
                await place.sleep(RETRY_SECONDS)
                continue
            may_run = slot.held and (not suspect or place.become_suspect())
            try:
                begun = await self._begin(place, "take" if may_run else "queue", turns)
            except LedgerUnavailable as error:
                self._retry.note(error)
                place.stalled = not place.known
                if error.partial and self._retry.waits:
                    slot.give_back()
                if not place.may_wait():
                    return PutBack(PUT_BACK_SECONDS)
                if slot.held and not self._retry.waits:
                    return Unrecorded()
                await place.sleep(RETRY_SECONDS, want_slot=not self._retry.waits)
                if self._retry.waits:
                    place.vacate(error)
                continue
            place.reached_ledger()
            if not isinstance(begun, Claim | Wait):
                return self._verdict(begun)
            place.known = True

            if isinstance(begun, Claim):
                suspect = place.crashes(begun) >= SUSPECT_CRASHES
                if not suspect or place.become_suspect():
                    return self._store.renewer.lease(place.ticket, begun)
                # It waits with no lease, so that another suspect's crash doesn't count against it.
                await self._retry.call(lambda: self._store.ledger.release(place.ticket, True))
                place.ticket.token = self._store.new_token()
                continue

            place.clear_suspect()
            ready = begun.ready and not (suspect and self._scheduler.suspect)
            if not ready:
                slot.give_back()
            if not place.may_wait():
                return PutBack(PUT_BACK_SECONDS)
            if begun.ahead != ahead:
                ahead, moved_at = begun.ahead, self._clock()
            # A poll renews the queue entry. Only the first in line has to notice another replica's commit.
            pause = min(1, self._store.lease_seconds / 3)
            if (suspect or not ready) and place.first:
                pause = min(pause, 0.25, 0.005 + (self._clock() - moved_at) / 4)
            await place.sleep(pause, want_slot=ready)
        return PutBack()

    async def _last_look(self, place: Place) -> Admitted:
        """Its time is up. A lease is for a run of its own, which must be closed."""
        dispatch = place.dispatch
        try:
            async with asyncio.timeout(dispatch.time_to_answer(self._clock())):
                begun = await self._begin(place, "own_run_only", 1)
        except (TimeoutError, LedgerUnavailable):
            begun = "nothing"
        if isinstance(begun, Claim):
            return self._store.renewer.lease(place.ticket, begun)
        if begun == "nothing" or isinstance(begun, Wait):
            return OutOfTime(place.lost_deliveries > 0)
        return self._verdict(begun)

    def _begin(self, place: Place, mode: Mode, turns: int) -> Awaitable[Begun]:
        return self._store.ledger.begin(place.ticket, mode, turns, self._queue.ack_wait, self._queue.behind)

    def _verdict(self, begun: Stored | Held | str) -> Verdict:
        if isinstance(begun, Stored):
            return begun
        if isinstance(begun, Held):
            return PutBack(min(begun.seconds, self._store.lease_seconds))
        if begun == "stale":
            return Abandon()
        if begun == "forgotten":
            return Refuse("cancelled", FORGOTTEN, remembered=False)
        return Refuse("session_busy", "Too many messages are waiting in this conversation.", retryable=True)
