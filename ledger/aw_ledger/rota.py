"""Whose turn it is, when tenants share a replica's slots by weight. `lua/rota.lua` is the same in Redis."""

import heapq
from collections.abc import Callable, Mapping


class Rota:
    """Stride scheduling: each turn moves its tenant back by the inverse of its weight.

    That shares out starts. So that long turns don't end up with every slot, a tenant that has its share is passed over.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, str]] = []
        self._tags: dict[str, float] = {}
        self._weights: dict[str, float] = {}
        self._left: dict[str, float] = {}
        self._left_heap: list[tuple[float, str]] = []
        self._clock = self._total = 0.0

    def __len__(self) -> int:
        return len(self._tags)

    def join(self, tenant: str, weight: float) -> None:
        if tenant not in self._tags:
            self._place(tenant, max(self._clock, self._left.pop(tenant, 0)))
        self._total += weight - self._weights.get(tenant, 0)
        self._weights[tenant] = weight

    def leave(self, tenant: str) -> None:
        """Its place is remembered, so that it gains nothing by joining again."""
        if (tag := self._tags.pop(tenant, None)) is None:
            return
        weight = self._weights.pop(tenant)
        self._total = self._total - weight if self._tags else 0
        self._left[tenant] = tag
        heapq.heappush(self._left_heap, (tag, tenant))
        while self._left_heap and self._left_heap[0][0] <= self._clock:
            tag, tenant = heapq.heappop(self._left_heap)
            if self._left.get(tenant) == tag:
                del self._left[tenant]
        if not self._tags:
            self._heap.clear()

    def choose(
        self, slots: int, in_slots: Mapping[str, int], weight_of: Callable[[str], float]
    ) -> str | None:
        passed: dict[str, None] = {}
        chosen = None
        while self._heap and chosen is None:
            tag, tenant = heapq.heappop(self._heap)
            if self._tags.get(tenant) == tag and tenant not in passed:
                self.join(tenant, weight_of(tenant))
                passed[tenant] = None
                if in_slots.get(tenant, 0) < slots * self._weights[tenant] / self._total:
                    chosen = tenant
        for tenant in passed:  # Those that were passed over earn no credit by it.
            self._place(tenant, self._tags[chosen or tenant])
        return chosen or next(iter(passed), None)

    def charge(self, tenant: str) -> None:
        tag = self._tags[tenant]
        self._clock = max(self._clock + 1 / self._total, tag)
        self._place(tenant, tag + 1 / self._weights[tenant])

    def _place(self, tenant: str, tag: float) -> None:
        self._tags[tenant] = tag
        heapq.heappush(self._heap, (tag, tenant))
