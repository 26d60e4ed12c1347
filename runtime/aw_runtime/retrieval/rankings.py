"""Merges several rankings into one."""

from collections import defaultdict
from itertools import chain, zip_longest
from typing import TypeVar

T = TypeVar("T")
_RANK_DAMPING = 10


def fused(rankings: list[list[int]]) -> list[int]:
    """Reciprocal rank fusion, for searches whose scores can't be compared."""
    scores: defaultdict[int, float] = defaultdict(float)
    for ranking in rankings:
        for rank, number in enumerate(ranking):
            scores[number] += 1 / (_RANK_DAMPING + rank)
    return sorted(scores, key=scores.__getitem__, reverse=True)


def interleaved(rankings: list[list[T]]) -> list[T]:
    """The first of each ranking, then the second of each, and so on. Use it when only one ranking may be relevant."""
    return [*dict.fromkeys(each for each in chain(*zip_longest(*rankings)) if each is not None)]
