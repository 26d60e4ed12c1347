"""Redis's sorted set: members in order of score, and then of their bytes."""

import math
from operator import itemgetter

from sortedcontainers import SortedList


class SortedSet:
    def __init__(self) -> None:
        self.scores: dict[bytes, float] = {}
        self._order = SortedList()

    def __len__(self) -> int:
        return len(self.scores)

    def add(self, member: bytes, score: float) -> None:
        self.remove(member)
        self.scores[member] = score
        self._order.add((score, member))

    def remove(self, member: bytes) -> bool:
        if (score := self.scores.pop(member, None)) is not None:
            self._order.remove((score, member))
        return score is not None

    def members(self, ranks: range) -> list[bytes]:
        """The ranks count up or down by one."""
        if not ranks:
            return []
        first, last = sorted((ranks[0], ranks[-1]))
        return [*map(itemgetter(1), self._order.islice(first, last + 1, reverse=ranks.step < 0))]

    def ranks_by_score(self, low: bytes, high: bytes) -> range:
        """The bounds are as Redis takes them: `5` includes that score, and `(5` leaves it out."""
        start, stop = float(low.removeprefix(b"(")), float(high.removeprefix(b"("))
        start = math.nextafter(start, math.inf) if low.startswith(b"(") else start
        stop = stop if high.startswith(b"(") else math.nextafter(stop, math.inf)
        return range(self._order.bisect_left((start,)), self._order.bisect_left((stop,)))

    def ranks_by_member(self, low: bytes, high: bytes) -> range:
        """For a set whose scores are all 0. A bound is `-`, `+`, `[member` to include it, or `(member`."""
        return range(self._rank(low, after=low[:1] == b"("), self._rank(high, after=high[:1] == b"["))

    def _rank(self, bound: bytes, *, after: bool) -> int:
        if bound in (b"-", b"+"):
            return 0 if bound == b"-" else len(self)
        rank: int = (self._order.bisect_right if after else self._order.bisect_left)((0, bound[1:]))
        return rank
