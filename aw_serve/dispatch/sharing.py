"""This replica's part in sharing the fleet: it lists what is set aside, recalls it, and keeps tenants to their limits.

All of that goes to the ledger in one exchange at a time, so each serves whatever has gathered since the last.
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
from aw_bridge.worker.aside import AsideMessages
from aw_bridge.worker.delivery import Delivery
from aw_bridge.worker.news import News
from aw_bridge.worker.slots import Slot, Slots
from aw_ledger.backlog import NO_LIMIT, Answer, Backlog, Hint, Holding, Offer, Rank
from aw_ledger.errors import LedgerDamaged, LedgerUnavailable
from aw_serve.dispatch.identity import Dispatch
from aw_serve.dispatch.permits import Asked, Permit, Permits
from aw_serve.sessions.retry import BEST_EFFORT_SECONDS, RETRY_SECONDS
from aw_serve.sessions.store import SessionStore
from aw_serve.tenants.tenants import Tenants

log = structlog.get_logger()
ASKING_SECONDS = 0.1
"""Between exchanges, while a request that is held here waits for a limit."""
_MAX_DEPTHS = 10_000


class Sharing:
    def __init__(
        self, store: SessionStore, tenants: Tenants, slots: Slots, aside: AsideMessages, news: News
    ) -> None:
        self._store, self._backlog, self._retry = store, store.ledger.backlog, store.retry
        self._tenants, self._slots, self._aside = tenants, slots, aside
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
        self._contenders = self._expected = 0
        self._news = self._holding = False
        self._fault: LedgerUnavailable | LedgerDamaged | None = None
        self._loop = asyncio.get_running_loop()
        news.on_backlog, self._tell_others = self._hear_news, news.tell_backlog

    @property
    def looks_ahead(self) -> bool:
        return self._aside.possible

    @property
    def sets_aside(self) -> bool:
        return self._aside.possible and not self._fault

    @property
    def hindered(self) -> bool:
        """It would set requests aside, but can't list them."""
        return self._aside.possible and self._fault is not None

    @property
    def contended(self) -> bool:
        return self._contenders > 0

    def ahead_of(self, tenant: str) -> int:
        """About how many requests will be recalled before the tenant's next."""
        return (self._depths.get(tenant, 0) + 1) * max(1, self._contenders)

    def permit_for(self, dispatch: Dispatch) -> Permit | None:
        """None if its tenant has no limit. It lasts until `end`."""
        slot, terms = dispatch.delivery.slot, self._tenants.table[dispatch.request.tenant]
        if slot not in self._permit_of and (terms.needs_leave_to_run or terms.max_queued != NO_LIMIT):
            sent_at = int(dispatch.delivery.position[:10])
            self._permit_of[slot] = Permit(self._permits, dispatch.request.tenant, sent_at)
        return self._permit_of.get(slot)

    def end(self, slot: Slot, *, refund: bool) -> None:
        """With `refund`, no turn came of it, so it isn't to count against the rate."""
        if permit := self._permit_of.pop(slot, None):
            permit.close(refund=refund)

    def on_spare(self) -> None:
        if self._slots.kept:
            self._due.set()

    async def set_aside(self, delivery: Delivery, hints: list[Hint]) -> bool:
        """Whether the fleet has the hints. Then the stream is told when each is due, and the delivery is over."""
        if not await self._enlist(delivery.request.tenant, hints):
            return False
        delivery.ack_subject = b""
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

    async def move_on(self, tenant: str, session: str, gone: str = "") -> None:
        """List the session's next request that is set aside. With the ledger away, that is done later."""
        attempt = partial(self._list_next, tenant, session, gone)
        try:
            async with patience(BEST_EFFORT_SECONDS):
                await attempt()
        except (LedgerUnavailable, TimeoutError):
            self._retry.in_background(attempt)
        except LedgerDamaged:
            pass  # Each of them is refused when it is due.

    async def _list_next(self, tenant: str, session: str, gone: str) -> None:
        while hint := await self._store.ledger.next_aside(session, gone):
            found = await self._recall_unasked(tenant, hint) if hint.rank == Rank.OVER else None
            if found is None and not await self._enlist(tenant, [hint]):
                raise LedgerUnavailable("the backlog can't be reached", partial=True)
            if found is not False:
                return
            gone = hint.position

    async def _recall_unasked(self, tenant: str, hint: Hint) -> bool | None:
        """It is only to be answered, so it takes no slot. None if it must be listed after all."""
        if not (self._aside.possible and self._aside.open):
            return None
        slot, found = Slot(self._slots, tenant), None
        try:
            with suppress(Unavailable):
                found = await self._aside.recall(hint.position, hint.reference, slot)
        finally:
            if not found:
                slot.close()
        if found is not None:
            self._unlisted.append((tenant, hint.position))
            self._due.set()
        return found

    async def run(self) -> None:
        """Until cancelled. An exchange each second renews our holdings, and finds what no news told of."""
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
        for hint in self._backlog.hand_back():
            self._aside.postpone(hint.position, hint.reference, 0)
        with anyio.move_on_after(1):
            while (self._holding or self._received) and not self._fault:
                self._due.set()
                await asyncio.sleep(0.01)

    def _hear_news(self) -> None:
        self._news = True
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
        self._heed(offer, asked, answer, group)
        return math.inf if answer.retry_seconds is None else answer.retry_seconds

    def _offer(self, asked: Asked) -> Offer:
        slots, permits, room = self._slots, self._permits, self._aside.room
        # Only as many slots as may be needed are kept from new requests. Otherwise those would be set aside too.
        needed = slots.count if self._contenders else min(slots.count, self._expected + self._news)
        slots.kept = needed if self._aside.possible else 0
        wanted = min(room, slots.kept)
        offer = Offer(
            self._name,
            self._tenants.table,
            permits.holdings(),
            [*permits.ended],
            self._hints,
            self._received,
            self._unlisted,
            permits.refunds,
            [ask for ask, _ in asked],
            self._aside.possible,
            wanted,
            slots.count,
            dict(slots.by_tenant) if wanted else {},
        )
        self._hints, self._received, self._expected, self._news = [], [], 0, False
        self._unlisted, permits.refunds = [], []
        permits.ended.clear()
        return offer

    def _heed(self, offer: Offer, asked: Asked, answer: Answer, group: TaskGroup) -> None:
        self._permits.answer(asked, answer.granted)
        self._holding = bool(offer.holdings or answer.recalled or any(answer.granted))
        self._contenders = answer.contenders if self._aside.possible else 0
        if len(self._depths) > _MAX_DEPTHS:
            self._depths.clear()
        self._depths |= answer.depths
        for tenant, hint in answer.recalled:
            (slot := Slot(self._slots, tenant)).take()
            if offer.table[tenant].needs_leave_to_run:
                self._permit_of[slot] = permit = Permit(self._permits, tenant, 0)
                permit.count_running(charged=hint.rank != Rank.EXEMPT)
            if self._depths.get(tenant):
                self._depths[tenant] -= 1
            group.start_soon(self._recall, tenant, hint, slot)
        self._slots.kept = self._slots.count if self._contenders else 0
        self._last_holdings, self._exchanged_at = self._permits.holdings(), time.monotonic()
        if answer.news:
            self._tell_others()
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
        passes = [ask.times * (ask.leave == "queue" or not self._retry.waits) for ask, _ in asked]
        self._permits.answer(asked, passes)

    async def _recall(self, tenant: str, hint: Hint, slot: Slot) -> None:
        found = None
        try:
            with suppress(Unavailable):
                if (found := await self._aside.recall(hint.position, hint.reference, slot)) is False:
                    await self.move_on(tenant, hint.session, hint.position)
                self._received.append((tenant, hint))
                if self._aside.room:
                    self.on_spare()
                return
            await asyncio.sleep(RETRY_SECONDS)  # It keeps the slot, lest the whole backlog be tried in vain.
            self._hints.append((tenant, hint))
            self._hear_news()
        finally:
            if not found:
                self.end(slot, refund=True)
                slot.close()
