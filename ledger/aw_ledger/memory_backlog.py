"""The backlog in one process's memory. It follows `lua/exchange.lua`, under the same tests."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from aw_ledger.backlog import (
    LAST_CALL_MS,
    RATE_WINDOW_SECONDS,
    Answer,
    Hint,
    Leave,
    Offer,
    Queued,
    Rank,
    Terms,
)
from aw_ledger.rota import Rota

_WINDOW = RATE_WINDOW_SECONDS * 1000


class MemoryBacklog:
    """It has one replica, so that one's holdings are the fleet's. `now` is in microseconds."""

    def __init__(self, lease_seconds: float, now: Callable[[], int]) -> None:
        self._lease, self._now = int(lease_seconds * 1000), now
        self._rota = Rota()
        self._aside: dict[str, dict[str, Hint]] = {}
        self._next: dict[str, list[tuple[Rank, str, int]]] = {}
        self._dues: list[tuple[int, str, str]] = []
        self._held: dict[str, int] = {}
        self._out: dict[tuple[str, Hint], int] = {}
        self._starts: defaultdict[str, deque[int]] = defaultdict(deque)
        self._start_order: deque[tuple[int, str]] = deque()
        self._digest = ""

    async def exchange(self, offer: Offer) -> Answer:
        self._offer, self._ms = offer, self._now() // 1000
        self._running = Counter({tenant: held.running for tenant, held in offer.holdings.items()})
        self._waiting = Counter({tenant: held.waiting for tenant, held in offer.holdings.items()})
        was_idle = not self._rota
        self._expire()
        for tenant in offer.refunds:
            if starts := self._starts.get(tenant):
                starts.pop()
        for tenant, position in offer.unlisted:
            if position in self._aside.get(tenant, ()):
                self._unlist(tenant, position)
        for out in offer.received:
            self._out.pop(out, None)
        again = [out for out, lapses in self._out.items() if lapses <= self._ms]
        for out in again:
            del self._out[out]
        hints = [(t, hint) for t, hint in again if hint.position not in self._aside.get(t, ())] + offer.hints
        for tenant, hint in hints:
            self._list(tenant, hint)
        depths = {tenant: len(self._aside.get(tenant, ())) for tenant, _ in hints}
        changed, self._digest = offer.table.digest != self._digest, offer.table.digest
        released = [tenant for tenant, retry in self._held.items() if changed or retry <= self._ms]
        for tenant in (*depths, *offer.ended, *released):
            self._held.pop(tenant, None)
            if tenant in self._next:
                self._rota.join(tenant, offer.table[tenant].weight)

        granted = [
            sum(self._grant(tenant, leave) for _ in range(times)) for tenant, leave, times in offer.asks
        ]
        for tenant in depths:
            self._first(tenant)
        recalled = self._recall()
        retry = (min(self._held.values()) - self._ms) / 1000 if self._held else None
        return Answer(recalled, granted, depths, len(self._rota), was_idle and bool(self._rota), retry)

    async def queued(self) -> dict[str, Queued]:
        self._ms = self._now() // 1000
        self._expire()
        return {tenant: Queued(len(hints), tenant in self._held) for tenant, hints in self._aside.items()}

    def hand_back(self) -> list[Hint]:
        hints = [hint for listed in self._aside.values() for hint in listed.values()]
        return sorted(hints, key=lambda hint: hint.position)

    def _expire(self) -> None:
        while self._dues and self._dues[0][0] <= self._ms:
            due, tenant, position = heapq.heappop(self._dues)
            if (hint := self._aside.get(tenant, {}).get(position)) and hint.due == due:
                self._unlist(tenant, position)
        while self._start_order and self._start_order[0][0] + _WINDOW <= self._ms:
            starts = self._starts[tenant := self._start_order.popleft()[1]]
            while starts and starts[0] + _WINDOW <= self._ms:
                starts.popleft()
            if not starts:
                del self._starts[tenant]

    def _list(self, tenant: str, hint: Hint) -> None:
        if hint.due > self._ms:
            self._aside.setdefault(tenant, {})[hint.position] = hint
            heapq.heappush(self._dues, (hint.due, tenant, hint.position))
            if hint.rank != Rank.BLOCKED:
                heapq.heappush(self._next.setdefault(tenant, []), (hint.rank, hint.position, hint.due))

    def _unlist(self, tenant: str, position: str) -> None:
        del self._aside[tenant][position]
        if not self._aside[tenant]:
            del self._aside[tenant]

    def _terms(self, tenant: str) -> Terms:
        return self._offer.table[tenant]

    def _held_until(self, tenant: str, new: bool) -> int | None:
        terms, starts = self._terms(tenant), self._starts.get(tenant, ())
        if new and 0 <= (rate := terms.requests_per_minute) <= len(starts):
            return (starts[-rate] if rate else self._ms) + _WINDOW
        return self._ms + 1000 if 0 <= terms.max_concurrency <= self._running[tenant] else None

    def _count_start(self, tenant: str, new: bool) -> None:
        self._running[tenant] += 1
        if new and self._terms(tenant).requests_per_minute > 0:
            self._starts[tenant].append(self._ms)
            self._start_order.append((self._ms, tenant))

    def _grant(self, tenant: str, leave: Leave) -> bool:
        if leave == "queue":
            queued = len(self._aside.get(tenant, ())) + self._waiting[tenant]
            fits = not 0 <= self._terms(tenant).max_queued <= queued
            self._waiting[tenant] += fits
            return fits
        new = leave == "start"
        if (new and self._offer.recalls and tenant in self._next) or self._held_until(tenant, new):
            return False
        self._count_start(tenant, new)
        return True

    def _first(self, tenant: str) -> Hint | None:
        """Its first hint that is up to date. With none, or at a limit, it leaves the rota."""
        line = self._next.get(tenant)
        while line:
            rank, position, due = line[0]
            hint = self._aside.get(tenant, {}).get(position)
            if hint and hint.due == due > self._ms + LAST_CALL_MS:
                if not (retry := self._held_until(tenant, rank != Rank.EXEMPT)):
                    return Hint(hint.session, position, hint.reference, due, rank)
                self._held[tenant] = retry
                break
            heapq.heappop(line)
        if not line:
            self._next.pop(tenant, None)
        self._rota.leave(tenant)
        return None

    def _recall(self) -> list[tuple[str, Hint]]:
        offer, in_slots = self._offer, Counter(self._offer.in_slots)
        recalled: list[tuple[str, Hint]] = []
        while len(recalled) < offer.wanted:
            if not (
                tenant := self._rota.choose(offer.slots, in_slots, lambda name: self._terms(name).weight)
            ):
                break
            if hint := self._first(tenant):
                self._unlist(tenant, hint.position)
                recalled.append((tenant, hint))
                self._out[tenant, hint] = self._ms + self._lease
                self._count_start(tenant, hint.rank != Rank.EXEMPT)
                in_slots[tenant] += 1
                self._rota.charge(tenant)
                self._first(tenant)
        return recalled
