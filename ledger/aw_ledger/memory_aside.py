"""A session's requests that are set aside, in memory. `lua/aside.lua` explains."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass

from aw_ledger.backlog import LAST_CALL_MS
from aw_ledger.records import ASIDE_GAP_MS, MAX_ASIDE_SECONDS, MAX_WAITING


@dataclass(slots=True)
class Item:
    """`due` and `latest` are in milliseconds."""

    position: str
    dispatch: str
    due: int
    latest: int
    since: int
    kind: str
    overflow: bool
    reference: str


class AsideLine:
    __slots__ = ("_items", "hurry")

    def __init__(self) -> None:
        self._items: list[Item] = []
        self.hurry = ""

    def __bool__(self) -> bool:
        return bool(self._items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._items)

    def _index(self, position: str) -> int:
        return bisect_left(self._items, position, key=lambda item: item.position)

    def find(self, position: str) -> Item | None:
        found = self._items[(index := self._index(position)) : index + 1]
        return found[0] if found and found[0].position == position else None

    def remove(self, item: Item | None) -> None:
        if item:
            del self._items[self._index(item.position)]

    def first(self, but: str, horizon: int, ms: int) -> Item | None:
        while first := next((item for item in self._items if item.position != but), None):
            if first.due > (horizon if first.overflow else ms):
                break
            self.remove(first)
        return first

    def add(self, item: Item, ms: int, fixed: str) -> Iterator[Item]:
        """Yields it, and then the later ones that must now be due later. Those of the dispatch `fixed` stay."""
        index, limit = self._index(item.position), ms + MAX_ASIDE_SECONDS * 1000
        after = self._items[index - 1].due + ASIDE_GAP_MS if index else 0
        item.due = min(max(item.due, after), item.latest, limit)
        insort(self._items, item, key=lambda other: other.position)
        yield (last := item)
        for later in self._items[index + 1 : index + 1 + MAX_WAITING]:
            if later.due > last.due:
                return
            due = min(last.due + ASIDE_GAP_MS, later.latest, limit)
            if due > later.due > ms + LAST_CALL_MS and later.dispatch != fixed:
                later.due = due
                yield (last := later)
