"""Gets a dispatch its session's lease, in its turn, or else an outcome that needs no turn."""

import asyncio
import bisect
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress

from aw_bridge.jetstream.dead_letters import Letter
from aw_bridge.worker.bridge import Bridge
from aw_bridge.worker.delivery import Abandon, Outcome, PutBack, Reply
from aw_ledger.ledger import Begun, Claim, Held, LeaseLost, Ledger, LedgerUnavailable, Mode, Stored, Wait
from aw_runtime.core.codec import Unreadable
from aw_runtime.engine.alarm import Alarm
from aw_serve.dispatch.dispatch import Dispatch
from aw_serve.dispatch.identity import new_token
from aw_serve.dispatch.responses import run_id_in
from aw_serve.sessions.lease import state_from
from aw_serve.sessions.retry import Patience

MAX_WAITING = 1000
SUSPECT_CRASHES = 2
PUT_BACK_SECONDS = 1
EXPIRED = "It was delivered after its deadline."
_TIMEOUT = "The request's turn didn't come in time."


class Admission:
    def __init__(self, ledger: Ledger, patience: Patience, bridge: Bridge, lease: float) -> None:
        self._ledger, self._patience, self._bridge, self._lease = ledger, patience, bridge, lease
        self._loop = asyncio.get_running_loop()
        self._lines: dict[str, list[Dispatch]] = {}
        self._waiters: set[Dispatch] = set()
        self._suspect: Dispatch | None = None
        self._put_back: Counter[str] = Counter()
        self.closing = False

    def join_line(self, dispatch: Dispatch) -> None:
        """Keeps this replica's dispatches of one session in order, so that each wakes the next."""
        if line := self._lines.get(dispatch.ticket.session):
            bisect.insort(line, dispatch, key=lambda other: other.ticket.position)
        else:
            self._lines[dispatch.ticket.session] = [dispatch]

    def leave_line(self, dispatch: Dispatch) -> None:
        ticket = dispatch.ticket
        line = self._lines[ticket.session]
        line.remove(dispatch)
        self._clear_suspect(dispatch)
        if self._put_back and dispatch.outcome != "abandoned":
            self._put_back.pop(ticket.position, None)
        if not line:
            del self._lines[ticket.session]
            return
        line[0].wake()
        for other in line if dispatch.outcome != "replayed" else ():
            if other.ticket.dispatch == ticket.dispatch:
                other.wake()

    def close(self) -> None:
        self.closing = True
        for line in self._lines.values():
            for dispatch in line:
                dispatch.wake()

    def lost_deliveries(self, dispatch: Dispatch) -> int:
        """Earlier deliveries of which the ledger knows nothing, because it died with their replica."""
        if self._ledger.durable:
            return 0
        return dispatch.delivery.count - 1 - self._put_back[dispatch.ticket.position]

    async def enter(self, dispatch: Dispatch, turns: int) -> Claim | Outcome | None:
        """None means that the ledger is away and the policy is to proceed. Then the dispatch has a slot."""
        if self._loop.time() < dispatch.cutoff:
            try:
                with Alarm(self._loop, dispatch.cutoff):
                    return await self._wait(dispatch, turns)
            except TimeoutError:
                pass
            finally:
                self._waiters.discard(dispatch)
        return await self._give_up(dispatch)

    async def refuse(self, dispatch: Dispatch, reply: Reply) -> bool:
        """Leave the queue with a reply that is remembered only for this message and its waiting duplicates."""
        result = dispatch.result(reply.body, final=False)
        return await self._patience.insist(lambda: self._ledger.leave(dispatch.ticket, result))

    def leave_later(self, dispatch: Dispatch, reply: Reply) -> None:
        """Once the ledger is back, give up the place and the lease, lest the session wait for an orphan."""

        async def leave() -> None:
            with suppress(LeaseLost):
                await self._ledger.release(dispatch.ticket, True)
            await self._ledger.leave(dispatch.ticket, dispatch.result(reply.body, final=False))

        if dispatch.ticket.since or dispatch.crashes is not None:
            self._patience.later(leave)

    async def _wait(self, dispatch: Dispatch, turns: int) -> Claim | Outcome | None:
        slot, suspect = dispatch.delivery.slot, False
        ahead, moved_at = -1, 0.0
        if self._patience.retrying and self._patience.waits:
            await self._patience.next_round()
        while not self.closing:
            if suspect and slot.held:
                self._suspect = self._suspect or dispatch
            may_run = slot.held and (not suspect or self._suspect is dispatch)
            try:
                begun = await self._begin(dispatch, "take" if may_run else "queue", turns)
            except LedgerUnavailable as error:
                self._patience.note(error)
                if not self._may_wait(dispatch):
                    return self._shed(dispatch)
                if self._patience.waits:
                    await self._patience.next_round()
                elif slot.held:
                    return None
                else:
                    await self._doze(dispatch, 1, want_slot=True)
                continue

            if isinstance(begun, Claim):
                if max(begun.crashes, self.lost_deliveries(dispatch)) < SUSPECT_CRASHES:
                    return begun
                suspect, self._suspect = True, self._suspect or dispatch
                if self._suspect is dispatch:
                    return begun
                # It waits with no lease, so that another suspect's crash doesn't count against it.
                await self._patience.insist(lambda: self._ledger.release(dispatch.ticket, True))
                dispatch.ticket.token = new_token()
                continue
            if not isinstance(begun, Wait):
                return await self._settled(dispatch, begun)

            self._clear_suspect(dispatch)
            ready = begun.ready and not (suspect and self._suspect)
            if not ready:
                slot.give_back()
            if not self._may_wait(dispatch):
                return await self._turn_away(dispatch)
            if begun.ahead != ahead:
                ahead, moved_at = begun.ahead, self._loop.time()
            # A poll renews the queue entry. Only the first in line has to notice another replica's commit.
            pause = min(1, self._lease / 3)
            if (suspect or not ready) and self._lines[dispatch.ticket.session][0] is dispatch:
                pause = min(pause, 0.25, 0.005 + (self._loop.time() - moved_at) / 4)
            await self._doze(dispatch, pause, want_slot=ready)
        return await self._turn_away(dispatch, delay=0)

    def _may_wait(self, dispatch: Dispatch) -> bool:
        """Counts those that have been let in, not all that have arrived, so a burst loses only its tail."""
        if not dispatch.delivery.slot.held and len(self._waiters) < MAX_WAITING:
            self._waiters.add(dispatch)
        return dispatch.delivery.slot.held or dispatch in self._waiters

    def _begin(self, dispatch: Dispatch, mode: Mode, turns: int) -> Awaitable[Begun]:
        # Nobody could renew a lease while the ledger was away, so the wait for an orphan starts after that.
        outage = max(0, self._patience.failed_at - dispatch.arrived)
        grace = self._bridge.ack_wait + self._lease + outage
        return self._ledger.begin(dispatch.ticket, mode, turns, grace, self._bridge.behind)

    async def _doze(self, dispatch: Dispatch, seconds: float, *, want_slot: bool) -> None:
        woken = dispatch.woken = dispatch.woken or asyncio.Event()
        if want_slot:
            dispatch.delivery.slot.want(woken.set)
        timer = self._loop.call_later(seconds, woken.set)
        await woken.wait()
        woken.clear()
        timer.cancel()
        if self._lines[dispatch.ticket.session][0] is dispatch:
            dispatch.delivery.slot.try_take()

    def _clear_suspect(self, dispatch: Dispatch) -> None:
        if self._suspect is dispatch:
            self._suspect = None

    async def _settled(self, dispatch: Dispatch, begun: Stored | Held | str) -> Outcome:
        if isinstance(begun, Stored):
            dispatch.run_id = run_id_in(begun.body)
            return dispatch.replay(begun.body, begun.position)
        if isinstance(begun, Held):
            return PutBack(min(begun.seconds, self._lease))
        if begun == "stale":
            return Abandon()
        reply = dispatch.refusal(
            "session_busy", "Too many messages are waiting in this conversation.", retryable=True
        )
        await self.refuse(dispatch, reply)
        return reply

    def _shed(self, dispatch: Dispatch, delay: float = PUT_BACK_SECONDS) -> Outcome:
        if not dispatch.delivery.redeliverable:
            return dispatch.refusal("overloaded", "The service is busy. Please try again.", retryable=True)
        if not self._ledger.durable:
            if len(self._put_back) > 1_000_000:  # Only those that other replicas took are left to pile up.
                self._put_back.clear()
            self._put_back[dispatch.ticket.position] += 1
        return PutBack(delay)

    async def _turn_away(self, dispatch: Dispatch, delay: float = PUT_BACK_SECONDS) -> Outcome:
        """A message that will come again keeps its place in the queue."""
        outcome = self._shed(dispatch, delay)
        if isinstance(outcome, Reply):
            self.leave_later(dispatch, outcome)
        return outcome

    async def _give_up(self, dispatch: Dispatch) -> Claim | Outcome:
        """Its time is up. A claim is for a run of its own, which the caller must close."""
        letter = Letter("expired", EXPIRED) if dispatch.expired else None
        reply = dispatch.refusal("timeout", _TIMEOUT, retryable=True, letter=letter)
        seconds = 3 if letter else max(0.05, dispatch.delivery.deadline - 0.03 - self._loop.time())
        try:
            async with asyncio.timeout(seconds):
                if await self.refuse(dispatch, reply):
                    if letter:
                        letter.wrote = self.lost_deliveries(dispatch) > 0
                    return reply
                begun = await self._begin(dispatch, "own_run_only", 1)
                if isinstance(begun, Claim):
                    return begun
                if begun != "nothing" and not isinstance(begun, Wait):
                    outcome = await self._settled(dispatch, begun)
                    if letter and isinstance(outcome, Reply):
                        letter.run_id, letter.wrote = dispatch.run_id, await self._wrote(dispatch)
                        outcome.letter = letter
                    return outcome
            untouched = False
        except (TimeoutError, LedgerUnavailable):
            untouched = dispatch.delivery.count == 1
            self.leave_later(dispatch, reply)
        if letter:
            letter.wrote = not untouched
        return dispatch.refusal("timeout", _TIMEOUT, retryable=untouched, letter=letter)

    async def _wrote(self, dispatch: Dispatch) -> bool:
        try:
            return state_from(await self._ledger.journal(dispatch.ticket.session, dispatch.run_id)).writes > 0
        except Unreadable:
            return bool(dispatch.run_id)
