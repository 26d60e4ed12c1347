"""Timers that are due. Each goes to the handler as a dispatch for its run, which decides what is due, if anything."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from aw_bridge.protocol.frames import Frame
from aw_bridge.protocol.outcomes import Reply
from aw_bridge.protocol.requests import Request
from aw_bridge.worker.bridge import Bridge
from aw_bridge.worker.slots import Slot
from aw_ledger.errors import LaterFormat, LedgerDamaged, LedgerUnavailable
from aw_ledger.timers import TimerChanges, Wanted
from aw_serve.dispatch.handler import Handler
from aw_serve.dispatch.notices import Notifier
from aw_serve.dispatch.rules.identity import TIMERS, Dispatch
from aw_serve.dispatch.rules.notices import request_for_result
from aw_serve.dispatch.rules.requesters import scope_of
from aw_serve.dispatch.rules.responses import response_of, run_id_in, unfinished_response
from aw_serve.sessions.names import digest, tag_of
from aw_serve.sessions.queries import run_state
from aw_serve.sessions.store import SessionStore
from aw_serve.sessions.timer_book import alarm_of
from aw_serve.sessions.timers import MAX_RETRY_SECONDS, RunTimer

POLL_SECONDS = 0.5
LOOK_AHEAD_SECONDS = 0.75
"""Timers are taken this early, so that they don't wait for a poll."""
MAX_CHORES = 256
SPARE_TURNS = 8
"""How many timers may wait in this replica for a slot."""
RETRY_SECONDS = 1
_OVERDUE_SECONDS = 0.1


class _Firing:
    """A timer as `Work`. It has nobody to answer, and is armed again unless it is finished."""

    deliveries, may_be_elsewhere = 1, True
    early_answer: bytes | None = None

    def __init__(self, dispatch: Dispatch, frame: Frame, bridge: Bridge) -> None:
        self.dispatch, self.frame, self._outbox = dispatch, frame, bridge.outbox
        self.slot, self.finished = Slot(bridge.slots, dispatch.request.tenant, wants=True), False

    async def answer(self, reply: Reply) -> str | None:
        """The results stream gets only the run's outcome, and no refusal of the timer itself."""
        is_outcome = reply.to_results and (reply.headers or run_id_in(reply.body))
        return (
            await self._outbox.store_result(self.dispatch.request, self.dispatch.position, reply)
            if is_outcome
            else None
        )

    async def finish(self) -> None:
        self.finished = True

    async def put_back(self, delay: float) -> None: ...

    def abandon(self) -> None: ...

    def answer_early(self, body: bytes) -> None: ...

    def emit(self, event: dict[str, Any]) -> None: ...


class TimerSource:
    def __init__(
        self, store: SessionStore, bridge: Bridge, handler: Handler, notifier: Notifier, root: str
    ) -> None:
        self._store, self._ledger, self._retry = store, store.ledger, store.retry
        self._bridge, self._handler, self._notifier, self._root = bridge, handler, notifier, root
        self._in_hand: dict[RunTimer, _Firing | None] = {}
        self._changes, self._due = TimerChanges(), asyncio.Event()
        self._more_are_due, self._renewed_at = False, 0.0
        store.timers.on_armed = self._on_armed

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            while True:
                self._due.clear()
                if self._bridge.taking or self._in_hand or self._changes != TimerChanges():
                    await self._exchange(group)
                with anyio.move_on_after(min(POLL_SECONDS, self._store.lease_seconds / 4)):
                    await self._due.wait()

    async def settled(self) -> None:
        """Return once the handler has no timer."""
        while any(self._in_hand.values()):
            await asyncio.sleep(0.01)

    async def finish(self) -> None:
        """Tell the ledger what became of the last timers, and give back the rest."""
        self._changes.returned += map(alarm_of, self._in_hand)
        self._in_hand = {}
        if self._changes != TimerChanges():
            await self._retry.try_once(self._ledger.timers.exchange(self._changes))

    def _on_armed(self, timer: RunTimer) -> None:
        if timer.due < (time.time() + POLL_SECONDS) * 1000:
            self._due.set()

    def _wanted(self) -> list[Wanted]:
        turns = [firing for timer, firing in self._in_hand.items() if timer.runs_a_turn]
        without_slot = sum(not (firing and firing.slot.held) for firing in turns)
        room = max(0, min(self._bridge.slots.free, MAX_CHORES) + SPARE_TURNS - without_slot)
        due_by = int((time.time() + LOOK_AHEAD_SECONDS) * 1000)
        return [
            Wanted("turn", room, due_by),
            Wanted("chore", MAX_CHORES - len(self._in_hand) + len(turns), due_by),
        ]

    async def _exchange(self, group: TaskGroup) -> None:
        changes, self._changes = self._changes, TimerChanges()
        changes.wanted = self._wanted() if self._bridge.taking else []
        renews = time.monotonic() > self._renewed_at + self._store.lease_seconds / 4
        changes.held = [*map(alarm_of, self._in_hand)] if renews else []
        given = await self._retry.try_once(self._ledger.timers.exchange(changes))
        if given is None:  # Each timer that we had is given out again after a lease.
            return
        self._renewed_at = time.monotonic() if renews else self._renewed_at
        self._more_are_due = any(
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
        except (LedgerUnavailable, LedgerDamaged, LaterFormat) as error:
            done = isinstance(error, LedgerDamaged)
        if timer not in self._in_hand:
            return
        del self._in_hand[timer]
        alarm = alarm_of(timer)
        if not done and not self._bridge.taking:
            self._changes.returned.append(alarm)
        else:
            self._changes.done.append(alarm)
            pause = min(max(RETRY_SECONDS, (time.time() - timer.due / 1000) / 20), MAX_RETRY_SECONDS)
            self._changes.arm += [] if done else [replace(alarm, due=int((time.time() + pause) * 1000))]
        if self._more_are_due:
            self._due.set()

    async def _fire(self, timer: RunTimer) -> bool:
        """Returns whether the timer has been dealt with."""
        if timer.kind == "tell":
            return await self._send_notices(timer)
        ends_a_park = timer.kind in ("wait", "expiry")
        if ends_a_park and (not await self._has_seen(timer.due / 1000) or await self._has_yet_to_park(timer)):
            return False
        while time.time() * 1000 < timer.due:  # An event loop's timers may be a little early.
            await asyncio.sleep(0.001)
        firing = self._in_hand[timer] = self._firing(timer)
        try:
            async with anyio.create_task_group() as group:
                handled = asyncio.Event()
                if timer.kind == "deadline":
                    group.start_soon(self._answer_if_slow, timer, handled)
                await self._handler.handle(firing.dispatch, firing)
                handled.set()
        finally:
            firing.slot.close()
        return firing.finished

    def _firing(self, timer: RunTimer) -> _Firing:
        request = Request(scope_of(timer.tenant, timer.env), target="-", operation="aw.timer", awaited=False)
        request.tenant, request.env, now = timer.tenant, timer.env, asyncio.get_running_loop().time()
        position = f"{timer.due * 10**6:019}-t{digest(timer.name, 5)}"
        dispatch = Dispatch(
            request=request, source=TIMERS, position=position, stored_at=now, arrived=now, timer=timer
        )
        return _Firing(
            dispatch, request_for_result(self._root, timer.tenant, timer.env, timer.run_id), self._bridge
        )

    async def _has_seen(self, until: float) -> bool:
        """An approval or a result that was sent in time may still be in the stream, and must go first."""
        with anyio.move_on_after(RETRY_SECONDS):
            while self._bridge.seen_until < until:
                await asyncio.sleep(0.05)
        return self._bridge.seen_until >= until

    async def _has_yet_to_park(self, timer: RunTimer) -> bool:
        """Whether the commit that the timer was armed for is still to come. The run would be taken for an orphan."""
        with suppress(LedgerDamaged, LaterFormat):  # The handler reports those.
            run = (await self._ledger.status(tag_of(timer.run_id))).run
            if run and run.id == timer.run_id and not run.park:
                state = await run_state(self._ledger, run.id)
                return state.parks < timer.park if state else not run.progress
        return False

    async def _send_notices(self, timer: RunTimer) -> bool:
        """The timer is armed before its commit, so it is kept for as long as that commit may be still to come."""
        status = await self._ledger.status(session := tag_of(timer.run_id))
        await self._notifier.send(session)
        await self._store.list_for_record(session)
        return not (status.run and status.run.id == timer.run_id and status.leased)

    async def _answer_if_slow(self, timer: RunTimer, handled: asyncio.Event) -> None:
        """Tell a requester at its deadline how its run stands, without the lease.

        The session may be busy with a write or a side turn, and the requester can't wait for that.
        """
        with anyio.move_on_after(_OVERDUE_SECONDS):
            await handled.wait()
        with suppress(LedgerUnavailable, LedgerDamaged, LaterFormat):
            if (
                not handled.is_set()
                and (state := await run_state(self._ledger, timer.run_id))
                and state.phase != "ended"
            ):
                body = response_of(state)[1] if state.park and state.in_doubt else unfinished_response(state)
                session = tag_of(timer.run_id)
                await self._retry.call(
                    partial(self._ledger.notices.owe_response, session, timer.run_id, body)
                )
                await self._notifier.send(session)
