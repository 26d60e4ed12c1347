"""A mapping that is bounded in count, size and age."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

V = TypeVar("V")


class BoundedStore(Generic[V]):
    """Drops what was least recently put. Something `pinned` goes only when it has expired."""

    def __init__(self, max_count: int, max_bytes: int, pinned: Callable[[V], bool] = lambda _: False) -> None:
        self._items: OrderedDict[str, tuple[V, int, float]] = OrderedDict()
        self._max_count, self._max_bytes, self._pinned = max_count, max_bytes, pinned
        self._bytes = 0

    def get(self, key: str) -> V | None:
        item = self._items.get(key)
        return item[0] if item and item[2] > time.monotonic() else None

    def put(self, key: str, value: V, size: int, lifetime: float) -> None:
        self.pop(key)
        now = time.monotonic()
        self._items[key] = (value, size, now + lifetime)
        self._bytes += size
        for _ in range(min(len(self._items) - 1, 64)):
            if len(self._items) <= self._max_count and self._bytes <= self._max_bytes:
                return
            oldest, (old, _, expires) = next(iter(self._items.items()))
            if expires > now and self._pinned(old):
                self._items.move_to_end(oldest)
            else:
                self.pop(oldest)

    def pop(self, key: str) -> bool:
        if item := self._items.pop(key, None):
            self._bytes -= item[1]
        return item is not None

    def prefixed(self, prefix: str) -> dict[str, V]:
        return {key: item[0] for key, item in self._items.items() if key.startswith(prefix)}
