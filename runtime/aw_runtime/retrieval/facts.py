"""Ranks a user's facts. They are few and short, so an index would cost more than it saves."""

import math
from collections import Counter
from functools import partial

from aw_runtime.engine.parts import Memory
from aw_runtime.engine.usercode import in_thread
from aw_runtime.retrieval.terms import guess_language, terms

_INLINE = 20


async def best_facts(memory: Memory, query: str, count: int) -> list[str]:
    """Those that match come first. The newest fill the rest, since a fact may matter and share no word."""
    rank = partial(_ranked, facts := await memory.facts(), query)
    ranked: list[str] = rank() if len(facts) <= _INLINE else await in_thread(rank)
    return ranked[:count]


def _ranked(facts: list[str], query: str) -> list[str]:
    language = guess_language(" ".join([query[:200], *facts[:20]])) or "english"
    asked = set(terms(query, language))
    shared = {fact: asked.intersection(terms(fact, language)) for fact in facts}
    holders = Counter(term for found in shared.values() for term in found)
    return sorted(
        facts, key=lambda fact: -math.fsum(math.log1p(len(facts) / holders[t]) for t in shared[fact])
    )
