"""This replica's part in sharing the fleet: it lists what is set aside, recalls it, and keeps tenants to their limits.

All of that goes to the ledger in exchanges, one at a time. Each carries whatever has gathered since the last.
"""

import asyncio
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import anyio
import structlog
from anyio.abc import TaskGroup

from aw_bridge.connection.errors import Unavailable
from aw_bridge.connection.patience import patience
from aw_bridge.worker.announcements import Announcements
from aw_bridge.worker.aside import AsideMessages, Recall
from aw_bridge.worker.slots import Slot, Slots
from aw_ledger.backlog import NO_LIMIT, Answer, Backlog, Holding, Offer
from aw_ledger.errors import LedgerDamaged, LedgerUnavailable
from aw_ledger.records import Hint, Rank, time_of
from aw_serve.sessions.retry import BEST_EFFORT_SECONDS, RETRY_SECONDS
from aw_serve.sessions.store import SessionStore
from aw_serve.sharing.permits import Asked, Permit, Permits
from aw_serve.tenants.tenants import Tenants

log = structlog.get_logger()
ASKING_SECONDS = 0.1
"""The pause between exchanges while a request in this replica waits for a limit."""
_MAX_DEPTHS = 10_000


class Fleet:
    def __init__(
        self,
        store: SessionStore,
        tenants: Tenants,
        slots: Slots,
        aside: AsideMessages,
        announcements: Announcements,
        fair: bool,
    ) -> None:
        self._store, self._backlog, self._retry = store, store.ledger.backlog, store.retry
        self._tenants, self._slots, self._aside, self._fair = tenants, slots, aside, fair
        self._name, self._due = store.new_token(), asyncio.Event()
        self._permits = Permits(tenants, self._due.set)
        self._permit_of: dict[Slot, Permit] = {}
        self._hints: list[tuple[str, Hint]] = []
        self._received: list[tuple[str, Hint]] = []
        self._unlisted: list[tuple[str, str]] = []
        self._listed: list[asyncio.Future[bool]] = []
        self._period = min(1, store.lease_seconds / 3)
        self._last_holdings: Mapping[str, Holding] = {}
        self._exchanged_at = 0.0
        self._depths: dict[str, int] = {}
        self._contenders = 0
        self._expected = 0
        """How many requests that could run we know to have been listed since the last exchange."""
        self._holding = False
        """The ledger may have holdings of ours."""
        self._fault: LedgerUnavailable | LedgerDamaged | None = None
        self._loop = asyncio.get_running_loop()
        announcements.on_backlog, self._announce_backlog = self._expect_one, announcements.announce_backlog

    @property
    def failing(self) -> bool:
        """Whether there is a stream to set requests aside in, but the ledger can't list them."""
        return self._aside.possible and self._fault is not None

    @property
    def contended(self) -> bool:
        """Whether some request that is set aside could run now."""
        return self._contenders > 0

    def ahead_of(self, tenant: str) -> int:
        """About how many requests will be recalled before the tenant's next."""
        return (self._depths.get(tenant, 0) + 1) * max(1, self._contenders)

    def permit_for(self, slot: Slot, position: str) -> Permit | None:
        """None if the request's tenant has no limit. A permit lasts until `end`."""
        terms = self._tenants.table[slot.tenant]
        if slot not in self._permit_of and (terms.limits_running or terms.max_queued != NO_LIMIT):
            self._permit_of[slot] = Permit(self._permits, slot.tenant, int(time_of(position)))
        return self._permit_of.get(slot)

    def end(self, slot: Slot, *, refund: bool) -> None:
        """With `refund`, no turn came of the request, so it isn't to count against its tenant's rate."""
        if permit := self._permit_of.pop(slot, None):
            permit.close(refund=refund)

    def on_spare(self) -> None:
        if self._slots.kept:
            self._due.set()

    async def set_aside(self, tenant: str, position: str, hints: list[Hint]) -> bool:
        """Returns whether the fleet has the hints. If so, the stream is told when each is due, and we let go."""
        if not await self._enlist(tenant, hints):
            return False
        self._aside.let_go(position)
        for hint in hints:
            if hint.seconds:
                self._aside.postpone(hint.position, hint.reference, hint.seconds)
        return True

    async def _enlist(self, tenant: str, hints: list[Hint]) -> bool:
        self._hints += [(tenant, replace(h, rank=Rank.EXEMPT) if h.rank == Rank.OVER else h) for h in hints]
        self._expected += sum(hint.rank != Rank.BLOCKED for hint in hints)
        listed: asyncio.Future[bool] = self._loop.create_future()
        self._listed.append(listed)
        self._due.set()
        return await listed

    async def list_next(self, tenant: str, session: str, gone: str | None = None) -> None:
        """List the session's next request that is set aside. With the ledger away, that is done later."""
        attempt = partial(self._try_to_list_next, tenant, session, gone)
        try:
            async with patience(BEST_EFFORT_SECONDS):
                await attempt()
        except (LedgerUnavailable, TimeoutError):
            self._retry.in_background(attempt)
        except LedgerDamaged:
            pass  # Each of its requests is refused when it is due.

    async def _try_to_list_next(self, tenant: str, session: str, gone: str | None) -> None:
        while hint := await self._store.ledger.next_aside(session, gone):
            found = await self._recall_unasked(tenant, hint) if hint.rank == Rank.OVER else "elsewhere"
            if found == "elsewhere" and not await self._enlist(tenant, [hint]):
                raise LedgerUnavailable("the backlog can't be reached", partial=True)
            if found != "gone":
                return
            gone = hint.position

    async def _recall_unasked(self, tenant: str, hint: Hint) -> Recall:
        """Recall a request that is only to be answered, and so needs no slot."""
        if not self._aside.can_recall:
            return "elsewhere"
        slot = Slot(self._slots, tenant)
        found: Recall = "elsewhere"
        try:
            with suppress(Unavailable):
                found = await self._aside.recall(hint.position, hint.reference, slot)
        finally:
            if found != "recalled":
                slot.close()
        if found != "elsewhere":
            self._unlisted.append((tenant, hint.position))
            self._due.set()
        return found

    async def run(self) -> None:
        """Run until cancelled. An exchange each second renews our holdings, and makes up for lost announcements."""
        async with anyio.create_task_group() as group:
            while True:
                self._due.clear()
                retry = await self._exchange(group)
                if self._fault:
                    await asyncio.sleep(RETRY_SECONDS)
                elif not self._due.is_set():
                    pause = min(self._period, retry, ASKING_SECONDS if self._permits.asking else math.inf)
                    timer = self._loop.call_later(pause, self._due.set)
                    await self._due.wait()
                    timer.cancel()

    async def stand_in(self, backlog: Backlog) -> None:
        """Renew our holdings from another thread, until cancelled, so that no tenant passes its limits."""
        while True:
            if (holdings := self._last_holdings) and time.monotonic() > self._exchanged_at + self._period:
                with suppress(LedgerUnavailable, LedgerDamaged):
                    await backlog.exchange(Offer(self._name, self._tenants.table, holdings))
            await asyncio.sleep(self._period)

    async def finish(self) -> None:
        """Give back what a stopping replica still has."""
        if not self._store.ledger.durable:
            # The hints go with this process, so the requests are to come back now.
            for position, reference in await self._store.ledger.all_set_aside():
                self._aside.postpone(position, reference, 0)
        with anyio.move_on_after(1):
            while (self._holding or self._received) and not self._fault:
                self._due.set()
                await asyncio.sleep(0.01)

    def _expect_one(self) -> None:
        self._expected += 1
        self._due.set()

    async def _exchange(self, group: TaskGroup) -> float:
        """Returns the seconds until a tenant may be past its limit."""
        asked, listed, self._listed = self._permits.asks(), self._listed, []
        offer = self._offer(asked)
        if not (self._aside.possible or offer.holdings or offer.asks or offer.hints or self._holding):
            self._fault = None
            return math.inf
        answer = None
        try:
            answer, self._fault = await self._backlog.exchange(offer), None
        except (LedgerUnavailable, LedgerDamaged) as error:
            self._fail(error, offer, asked)
        for future in listed:
            if not future.done():
                future.set_result(answer is not None)
        if answer is None:
            return math.inf
        self._take_answer(offer, asked, answer, group)
        return math.inf if answer.retry_seconds is None else answer.retry_seconds

    def _offer(self, asked: Asked) -> Offer:
        slots, permits, room = self._slots, self._permits, self._aside.room
        # Only as many slots as may be needed are kept from new requests. Otherwise those would be set aside too.
        needed = slots.count if self._contenders else min(slots.count, self._expected)
        slots.kept = needed if self._aside.possible else 0
        offer = Offer(
            self._name,
            self._tenants.table,
            holdings=permits.holdings(),
            ended=[*permits.ended],
            hints=self._hints,
            received=self._received,
            unlisted=self._unlisted,
            refunds=permits.refunds,
            asks=[ask for ask, _ in asked],
            recalls=self._aside.possible,
            wanted=min(room, slots.kept),
            fair=self._fair,
            slots=slots.count,
            slots_in_use=dict(slots.by_tenant) if slots.kept else {},
        )
        self._hints, self._received, self._unlisted, permits.refunds, self._expected = [], [], [], [], 0
        permits.ended.clear()
        return offer

    def _take_answer(self, offer: Offer, asked: Asked, answer: Answer, group: TaskGroup) -> None:
        self._permits.answer(asked, answer.granted)
        self._holding = bool(offer.holdings or answer.recalled or any(answer.granted))
        self._contenders = answer.contenders if self._aside.possible else 0
        if len(self._depths) > _MAX_DEPTHS:
            self._depths.clear()
        self._depths |= answer.depths
        for tenant, hint in answer.recalled:
            (slot := Slot(self._slots, tenant)).take()
            if offer.table[tenant].limits_running:
                self._permit_of[slot] = permit = Permit(self._permits, tenant, 0)
                permit.count_running(charged=hint.rank != Rank.EXEMPT)
            if self._depths.get(tenant):
                self._depths[tenant] -= 1
            group.start_soon(self._recall, tenant, hint, slot)
        self._slots.kept = self._slots.count if self._contenders else 0
        self._last_holdings, self._exchanged_at = self._permits.holdings(), time.monotonic()
        if answer.backlog_began:
            self._announce_backlog()
        if self._contenders and self._aside.room:
            self._due.set()

    def _fail(self, error: LedgerUnavailable | LedgerDamaged, offer: Offer, asked: Asked) -> None:
        """Nothing is refused for a limit that can't be checked. Under `wait`, nothing passes one either."""
        if isinstance(error, LedgerUnavailable):
            self._retry.note(error)
        elif not isinstance(self._fault, LedgerDamaged):
            log.error("the backlog's keys in Redis are damaged: delete them")
        self._fault, self._contenders, self._slots.kept = error, 0, 0
        self._holding = self._holding or bool(offer.holdings or offer.asks)
        self._received += offer.received
        passes = [ask.times if ask.permission == "wait" or not self._retry.waits else 0 for ask, _ in asked]
        self._permits.answer(asked, passes)

    async def _recall(self, tenant: str, hint: Hint, slot: Slot) -> None:
        found = None
        try:
            with suppress(Unavailable):
                if (found := await self._aside.recall(hint.position, hint.reference, slot)) == "gone":
                    await self.list_next(tenant, hint.session, hint.position)
                self._received.append((tenant, hint))
                if self._aside.room:
                    self.on_spare()
                return
            await asyncio.sleep(RETRY_SECONDS)  # Keeping the slot stops us trying the whole backlog in vain.
            self._hints.append((tenant, hint))
            self._expect_one()
        finally:
            if found != "recalled":
                self.end(slot, refund=True)
                slot.close()
