"""Gets a dispatch its session's lease, in its turn, or else a verdict."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aw_bridge.worker.delivery import Abandon
from aw_ledger.errors import LedgerUnavailable
from aw_ledger.records import Begun, Claim, Held, Mode, SetAside, Stored, Wait
from aw_serve.dispatch.due import aside_for, has_time, latest_return
from aw_serve.dispatch.scheduler import Place, Queue, Scheduler
from aw_serve.dispatch.sharing import Sharing
from aw_serve.dispatch.verdicts import FORGOTTEN, LeftAside, OutOfTime, Overdue, PutBack, Refuse, Verdict
from aw_serve.sessions.lease import Lease
from aw_serve.sessions.retry import RETRY_SECONDS
from aw_serve.sessions.store import SessionStore

SUSPECT_CRASHES = 2
PUT_BACK_SECONDS = 1
LIMITED_SECONDS = 10
HAND_BACK_SECONDS = 5
"""However short its lease, a replica needs so long to find that it alone can't reach Redis, and to hand a run back."""
FEW_WAITERS = 128
"""Up to so many wait here for their sessions. Each polls the ledger, so more are set aside."""
_RATE_LIMITED = Refuse(
    "rate_limited", "Too many requests are waiting. Please try again later.", retryable=True
)


@dataclass(frozen=True, slots=True)
class Unrecorded:
    """The ledger is away and the policy is to proceed. The dispatch has a slot, and no lease."""


Admitted = Lease | Unrecorded | Verdict


@dataclass(slots=True)
class _Wait:
    """What one dispatch has found so far."""

    leaving: bool
    """It is to be set aside."""
    suspect: bool = False
    ahead: int = -1
    moved_at: float = 0


class Admission:
    def __init__(
        self,
        store: SessionStore,
        scheduler: Scheduler,
        sharing: Sharing,
        queue: Queue,
        clock: Callable[[], float],
    ) -> None:
        self._store, self._retry, self._scheduler = store, store.retry, scheduler
        self._sharing, self._queue, self._clock = sharing, queue, clock

    async def admit(self, place: Place, turns: int) -> Admitted:
        """A lease comes with the session's last `turns` turns."""
        cutoff = place.dispatch.cutoff
        if self._clock() < cutoff:
            try:
                async with asyncio.timeout_at(cutoff):
                    return await self._wait(place, turns)
            except TimeoutError:
                pass
            finally:
                place.stop_waiting()
                place.dispatch.delivery.leaving = False
        return await self._last_look(place)

    async def _wait(self, place: Place, turns: int) -> Admitted:
        """Each step gives what became of the dispatch, or None to ask the ledger again."""
        wait = _Wait(leaving=not place.dispatch.delivery.slot.held and not place.permit)
        while not self._scheduler.closing and self._retry.giving_way_since is None:
            if earlier := place.held_up_by(stalled_too=self._retry.waits):
                admitted, wait.leaving = await self._wait_behind(place, earlier), False
            else:
                try:
                    begun = await self._begin(place, self._mode(place, wait), turns)
                except LedgerUnavailable as error:
                    admitted = await self._wait_for_ledger(place, error)
                else:
                    admitted = await self._act_on(place, wait, begun)
            if admitted:
                return admitted
            if not place.permit and place.dispatch.needs_slot:
                # Its tenant may have been given a limit meanwhile.
                place.adopt(self._sharing.permit_for(place.dispatch))
        return PutBack()

    def _mode(self, place: Place, wait: _Wait) -> Mode:
        dispatch, permit = place.dispatch, place.permit
        dispatch.delivery.leaving, wait.leaving = wait.leaving and self._may_leave(place), False
        if dispatch.delivery.leaving:
            place.offered = True
            ahead, paid = self._sharing.ahead_of(dispatch.request.tenant), bool(permit and permit.paid)
            return aside_for(dispatch, self._clock(), ahead, self._queue.ack_wait, paid=paid)
        may_run = (dispatch.delivery.slot.held or not dispatch.needs_slot) and place.permitted
        return "take" if may_run and (not wait.suspect or place.become_suspect()) else "queue"

    def _may_leave(self, place: Place) -> bool:
        dispatch = place.dispatch
        in_stream = bool(dispatch.delivery.ack_subject)
        return self._sharing.sets_aside and in_stream and has_time(dispatch, self._clock())

    async def _act_on(self, place: Place, wait: _Wait, begun: Begun) -> Admitted | None:
        place.reached_ledger()
        delivery = place.dispatch.delivery
        if isinstance(begun, Claim):
            place.known = True
            wait.suspect = place.crashes(begun) >= SUSPECT_CRASHES
            if not wait.suspect or place.become_suspect():
                return self._store.renewer.lease(place.ticket, begun)
            # It waits with no lease, so that another suspect's crash doesn't count against it.
            await self._retry.call(lambda: self._store.ledger.release(place.ticket, True))
            place.ticket.token = self._store.new_token()
            return None
        if isinstance(begun, SetAside):
            place.known = True
            place.stop_waiting()
            listed = await self._sharing.set_aside(delivery, begun.hints)
            return LeftAside() if listed else None
        delivery.leaving = False
        if isinstance(begun, Wait):
            place.known = True
            if begun.interrupted:
                self._store.renewer.interrupt(begun.interrupted)
            return await self._wait_for_turn(place, wait, begun)
        if begun == "full" and delivery.timer:
            return PutBack(PUT_BACK_SECONDS)
        if begun == "full" and not delivery.slot.held and self._may_leave(place):
            return await self._wait_for_turn(place, wait, Wait(False, 1, joined=True, behind_aside=True))
        if isinstance(begun, Held) and not delivery.redeliverable:
            await place.sleep(min(begun.seconds, 1))
            return None
        if begun == "stale" and delivery.recalled:
            # Its delay is now `ack_wait`, which may be past its deadline.
            left = latest_return(place.dispatch, self._clock())
            return PutBack(max(left, 0.01)) if left < self._queue.ack_wait else Abandon()
        return self._verdict(begun)

    async def _wait_for_turn(self, place: Place, wait: _Wait, begun: Wait) -> Admitted | None:
        """It waits for its session, its tenant's limits or a slot: set aside if that may be long, or else here."""
        slot, permit = place.dispatch.delivery.slot, place.permit
        new = not begun.recovers and not place.dispatch.resumes
        place.clear_suspect()
        place.urgent |= not new
        ready = begun.ready and not (wait.suspect and self._scheduler.suspect)
        if permit and not ready:
            permit.stop_running()
        elif permit and not permit.may_run and (slot.try_take() or not self._may_leave(place)):
            await permit.ask_to_run(new=new)
        if ready and place.permitted and place.take_slot():
            return None
        if not (ready and place.permitted):
            place.give_up_slot()
        if permit and begun.joined and new and not await permit.ask_to_wait():
            return _RATE_LIMITED
        if permit:
            permit.count_waiting()

        if place.dispatch.delivery.timer and (begun.behind_aside or (ready and not place.permitted)):
            return PutBack(PUT_BACK_SECONDS)  # A replica has room for only so many timers.
        waiters = self._scheduler.waiters
        lengthy = ready or begun.behind_aside or (len(waiters) >= FEW_WAITERS and place not in waiters)
        if lengthy and self._may_leave(place):
            if permit:
                permit.stop_running()
            place.give_up_slot()
            wait.leaving = True
            return None
        if not place.may_wait():
            in_time = has_time(place.dispatch, self._clock()) or not place.dispatch.delivery.in_stream
            delay = (
                PUT_BACK_SECONDS
                if place.permitted
                else min(LIMITED_SECONDS, latest_return(place.dispatch, self._clock()))
            )
            if in_time:
                return PutBack(delay)
            return self._overdue(place) if begun.recovers else OutOfTime(place.lost_deliveries > 0)
        if not (ready and place.permitted and self._sharing.hindered):
            slot.rest()
        await place.sleep(self._pause(place, wait, begun, ready), want_slot=ready and self._may_want(place))
        return None

    def _may_want(self, place: Place) -> bool:
        """One that is only back for its deadline doesn't go ahead of those that are set aside."""
        return place.permitted and not (self._sharing.contended and place.dispatch.delivery.in_stream)

    def _pause(self, place: Place, wait: _Wait, begun: Wait, ready: bool) -> float:
        """A poll renews the queue entry. Only the first in line has to notice another replica's commit."""
        if begun.ahead != wait.ahead:
            wait.ahead, wait.moved_at = begun.ahead, self._clock()
        pause = min(1, self._store.lease_seconds / 3)
        if (wait.suspect or not ready) and place.first:
            return min(pause, 0.25, 0.005 + (self._clock() - wait.moved_at) / 4)
        return pause

    async def _wait_behind(self, place: Place, earlier: Place) -> Admitted | None:
        place.stalled = True
        if earlier.barrier or not earlier.dispatch.delivery.slot.held:
            place.give_up_slot()  # Other sessions can be served.
            place.dispatch.delivery.slot.rest()
        if not place.may_wait():
            return PutBack(PUT_BACK_SECONDS)
        await place.sleep(RETRY_SECONDS)
        return None

    async def _wait_for_ledger(self, place: Place, error: LedgerUnavailable) -> Admitted | None:
        delivery, waits = place.dispatch.delivery, self._retry.waits
        self._retry.note(error)
        place.stalled, delivery.leaving = not place.known, False
        if error.partial and waits:
            place.give_up_slot()
            delivery.slot.rest()
            if place.permit:
                place.permit.stop_running()
        if delivery.timer or not place.may_wait():
            return PutBack(PUT_BACK_SECONDS)
        if delivery.slot.held and not waits:
            return Unrecorded()
        await place.sleep(RETRY_SECONDS, want_slot=not waits)
        if waits:
            place.vacate(error)
        return None

    async def _last_look(self, place: Place) -> Admitted:
        """Its time is up. A lease is for a run of its own, which must be closed."""
        dispatch = place.dispatch
        try:
            async with asyncio.timeout(dispatch.time_to_answer(self._clock())):
                if place.may_have_run and self._store.ledger.replicates:
                    await self._store.ledger.status(dispatch.session, sure=True)
                begun = await self._begin(place, "own_run_only", 1)
        except (TimeoutError, LedgerUnavailable):
            begun = Held(0) if place.may_have_run and self._retry.waits else "nothing"
        if begun == Held(0):
            return self._overdue(place)
        if isinstance(begun, Claim):
            return self._store.renewer.lease(place.ticket, begun)
        if begun == "nothing" or isinstance(begun, Wait | SetAside):
            return OutOfTime(place.lost_deliveries > 0)
        return self._verdict(begun)

    def _overdue(self, place: Place) -> Verdict:
        return Overdue() if place.dispatch.delivery.redeliverable else OutOfTime(maybe_ran=True)

    def _begin(self, place: Place, mode: Mode, turns: int) -> Awaitable[Begun]:
        store, ack_wait, behind = self._store, self._queue.ack_wait, self._queue.behind
        if (grace := ack_wait + store.lease_seconds) < HAND_BACK_SECONDS:
            behind += HAND_BACK_SECONDS - grace
        return store.ledger.begin(place.ticket, mode, turns, ack_wait, behind)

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
