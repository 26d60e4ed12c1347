"""Takes the timers that are due, and sends each down the ordinary path as a delivery."""

import asyncio
import time
from contextlib import suppress
from functools import partial

import anyio
import structlog
from anyio.abc import TaskGroup

from aw_bridge.protocol.requests import Request
from aw_bridge.worker.bridge import Bridge
from aw_bridge.worker.slots import Slot
from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_ledger.timers import Changes, Wanted
from aw_runtime.core.state import Ending
from aw_serve.dispatch.identity import TIMER
from aw_serve.dispatch.notices import Notifier, stand_in
from aw_serve.dispatch.requesters import scope_of
from aw_serve.dispatch.responses import response_of
from aw_serve.dispatch.verdicts import UNFINISHED
from aw_serve.sessions.names import digest, tag_of
from aw_serve.sessions.queries import run_state
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.timers import MAX_AGAIN_SECONDS, RunTimer

log = structlog.get_logger()
POLL_SECONDS = 0.5
LOOK_AHEAD_SECONDS = 0.75
"""Timers are taken early, so that they don't wait for a poll."""
MAX_CHORES = 256
SPARE_TURNS = 8
"""So many may wait here for a slot."""
AGAIN_SECONDS = 1
_OVERDUE_SECONDS = 0.1


class TimerSource:
    def __init__(self, store: SessionStore, bridge: Bridge, notifier: Notifier, root: str) -> None:
        self._store, self._ledger, self._retry = store, store.ledger, store.retry
        self._bridge, self._notifier, self._root = bridge, notifier, root
        self._in_hand: dict[RunTimer, Slot | None] = {}
        self._changes, self._due = Changes(), asyncio.Event()
        self._more = False
        self._renewed_at = 0.0
        self._loop = asyncio.get_running_loop()
        store.timers.on_armed = self._on_armed

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            while True:
                self._due.clear()
                if self._bridge.taking or self._in_hand or self._changes != Changes():
                    await self._exchange(group)
                timer = self._loop.call_later(min(POLL_SECONDS, self._store.lease_seconds / 4), self._due.set)
                await self._due.wait()
                timer.cancel()

    async def finish(self) -> None:
        """Tell the ledger what became of the last ones."""
        self._changes.returned += [timer.alarm for timer in self._in_hand]
        self._in_hand = {}
        if self._changes != Changes():
            await self._retry.try_once(self._ledger.timers.exchange(self._changes))

    def _on_armed(self, timer: RunTimer) -> None:
        if timer.due < (time.time() + POLL_SECONDS) * 1000:
            self._due.set()

    def _wanted(self) -> list[Wanted]:
        turns = [slot for timer, slot in self._in_hand.items() if timer.kind == "wait"]
        unplaced = sum(not (slot and slot.held) for slot in turns)
        room = max(0, min(self._bridge.slots.free, MAX_CHORES) + SPARE_TURNS - unplaced)
        due_by = int((time.time() + LOOK_AHEAD_SECONDS) * 1000)
        return [
            Wanted("turn", room, due_by),
            Wanted("chore", MAX_CHORES - len(self._in_hand) + len(turns), due_by),
        ]

    async def _exchange(self, group: TaskGroup) -> None:
        changes, self._changes = self._changes, Changes()
        changes.wanted = self._wanted() if self._bridge.taking else []
        renews = self._loop.time() > self._renewed_at + self._store.lease_seconds / 4
        changes.held = [timer.alarm for timer in self._in_hand] if renews else []
        given = await self._retry.try_once(self._ledger.timers.exchange(changes))
        if given is None:  # Each that we had is given out again after a lease.
            return
        self._renewed_at = self._loop.time() if renews else self._renewed_at
        self._more = any(
            len(names) == wanted.most for names, wanted in zip(given, changes.wanted, strict=True)
        )
        for name in (name for names in given for name in names):
            with suppress(ValueError):
                if (timer := RunTimer.named(name)) not in self._in_hand:
                    self._in_hand[timer] = None
                    group.start_soon(self._see_to, timer)

    async def _see_to(self, timer: RunTimer) -> None:
        await asyncio.sleep(timer.due / 1000 - time.time())
        try:
            done = self._bridge.taking and await self._fire(timer)
        except LedgerUnavailable:
            done = False
        except (LedgerDamaged, LaterFormat) as error:
            done = isinstance(error, LedgerDamaged)
        if timer not in self._in_hand:
            return
        del self._in_hand[timer]
        if not done and not self._bridge.taking:
            self._changes.returned.append(timer.alarm)
        else:
            self._changes.done.append(timer.alarm)
            pause = min(max(AGAIN_SECONDS, (time.time() - timer.due / 1000) / 20), MAX_AGAIN_SECONDS)
            again = timer.alarm._replace(due=int((time.time() + pause) * 1000))
            self._changes.arm += [] if done else [again]
        if self._more:
            self._due.set()

    async def _fire(self, timer: RunTimer) -> bool:
        """Whether it has been dealt with."""
        if timer.kind == "tell":
            return await self._tell(timer)
        if timer.kind in ("wait", "expiry") and (
            not await self._has_seen(timer.due / 1000) or await self._has_yet_to_park(timer)
        ):
            return False
        while time.time() * 1000 < timer.due:  # The loop's timers may be early.
            await asyncio.sleep(0.001)
        request = Request(scope_of(timer.tenant, timer.env), "", "-", TIMER, False, timer)
        request.tenant, request.env = timer.tenant, timer.env
        frame = stand_in(self._root, timer.tenant, timer.env, timer.run_id)
        position = f"{timer.due * 10**6:019}-t{digest(timer.alarm.name, 5)}"
        self._in_hand[timer], handled = self._bridge.hold_timer(request, frame, position)
        if timer.kind == "deadline":
            await asyncio.wait([handled], timeout=_OVERDUE_SECONDS)
            if not handled.done():
                with suppress(LedgerUnavailable, LedgerDamaged, LaterFormat):
                    await self._answer_overdue(timer)
        return await handled

    async def _has_seen(self, until: float) -> bool:
        """An approval or a result that was sent in time may still be in the stream."""
        with anyio.move_on_after(AGAIN_SECONDS):
            while self._bridge.seen_until < until:
                await asyncio.sleep(0.05)
        return self._bridge.seen_until >= until

    async def _has_yet_to_park(self, timer: RunTimer) -> bool:
        """The commit that it was armed for is still to come. With the lease, it would take the run for an orphan."""
        with suppress(LedgerDamaged, LaterFormat):  # The handler reports those.
            run = (await self._ledger.status(tag_of(timer.run_id))).run
            if run and run.id == timer.run_id and not run.park:
                state = await run_state(self._ledger, run.id)
                return state.parks < timer.park if state else not run.progress
        return False

    async def _tell(self, timer: RunTimer) -> bool:
        """It is armed before the commit, so it is kept while that may be still to come."""
        status = await self._ledger.status(session := tag_of(timer.run_id))
        at_work = status.run and status.run.id == timer.run_id and status.leased
        await self._notifier.send(session)
        return not at_work

    async def _answer_overdue(self, timer: RunTimer) -> None:
        """The session is busy, with a write or a side turn, and the requester can't wait for that.

        So there is no lease to be had, and it is told how the run stood at its deadline.
        """
        if (state := await run_state(self._ledger, timer.run_id)) and state.phase != "ended":
            if not (state.park and state.in_doubt):
                state.park, state.ending = None, Ending("timeout", message=UNFINISHED)
            tell = partial(
                self._ledger.tell, session := tag_of(timer.run_id), timer.run_id, response_of(state)[1]
            )
            await self._retry.call(tell)
            await self._notifier.send(session)
